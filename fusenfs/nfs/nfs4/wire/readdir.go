package wire

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// ReadDir is READDIR.
type ReadDir struct {
	Cookie             uint64
	Verifier           nfs.Verifier
	DirCount, MaxCount uint32
	Request            Bitmap
	Res                struct {
		Verifier nfs.Verifier
		Entries  DirList
		EOF      bool
	}
}

// ReadDirOverhead is what a result needs of MaxCount besides its entries.
const ReadDirOverhead = 16

// DirEntry is entry4.
type DirEntry struct {
	Cookie uint64
	Name   string
	Attrs  Attrs
}

// DirList holds entries in their encoded form, so that its length is what they
// take of MaxCount, and a large listing is never in memory twice.
type DirList []byte

// Append returns the list with one more entry.
func (l DirList) Append(entry *DirEntry) DirList {
	m := NewMessage(l)
	m.Bool(true)
	Codec{out: m}.dirEntry(entry)
	return m.Bytes()
}

// Each calls visit for each entry, which is valid until visit returns.
func (l DirList) Each(visit func(*DirEntry)) error {
	var entry DirEntry
	d := xdr.NewDecoder(l)
	for len(d.Rest()) > 0 && d.Bool() {
		entry = DirEntry{}
		if (Codec{in: d}).dirEntry(&entry); d.Err() == nil {
			visit(&entry)
		}
	}
	return d.Err()
}

func (c Codec) dirEntry(v *DirEntry) { c.Fields(&v.Cookie, &v.Name, &v.Attrs) }

func (o *ReadDir) args(c Codec) {
	c.Fields(&o.Cookie, &o.Verifier, &o.DirCount, &o.MaxCount, &o.Request)
}

func (o *ReadDir) result(c Codec) {
	c.Fields(&o.Res.Verifier)
	if c.Decoding() {
		o.Res.Entries = scanDirList(c.in)
	} else {
		c.out.splice(o.Res.Entries)
		c.out.Bool(false)
	}
	c.Fields(&o.Res.EOF)
}

func scanDirList(d *xdr.Decoder) DirList {
	start := d.Rest()
	for d.Bool() {
		d.Uint64()
		d.Opaque(MaxName)
		d.Fixed(4 * d.Count(maxBitmapWords, 4))
		d.Opaque(MaxData)
	}
	if d.Err() != nil {
		return nil
	}
	n := len(start) - len(d.Rest()) - 4
	return DirList(start[:n:n])
}
