package wire

import (
	"bytes"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Codec either encodes or decodes, so that each layout is written down once.
// Encoding never changes a value.
type Codec struct {
	out *Message
	in  *xdr.Decoder
}

// Encode returns the bytes of a layout.
func Encode(layout func(Codec)) []byte {
	m := NewMessage(make([]byte, 0, 256))
	layout(Codec{out: m})
	return bytes.Join(m.Buffers(), nil)
}

// Decode fills in a layout's values from data.
func Decode(data []byte, layout func(Codec)) error {
	d := xdr.NewDecoder(data)
	layout(Codec{in: d})
	return d.Err()
}

// Decoding says whether values are filled in, not written out.
func (c Codec) Decoding() bool { return c.in != nil }

// refuse rejects the arm of a union that has no such arm.
func (c Codec) refuse(union string, arm uint32) {
	if c.Decoding() {
		c.in.Failf("%d is not a supported %s", arm, union)
	}
}

type (
	// opaque is an owner or the like. Any other string is a name.
	opaque string
	// seqID is an owner's sequence number, which sessions made obsolete.
	seqID = uint32
)

// Fields codes the values that fields point to, in order. Each one's Go type gives its XDR type.
func (c Codec) Fields(fields ...any) {
	for _, f := range fields {
		switch v := f.(type) {
		case *[]byte:
			c.bulk(v)
		case *Bitmap:
			c.bitmap(v)
		case *Attrs:
			c.attrs(v)
		case *Channel:
			c.channel(v)
		case *nfs.Time:
			c.time(v)
		case *nfs.SetTime:
			c.setTime(v)
		case *nfs.FSID:
			c.scalars(&v.Major, &v.Minor)
		case *Device:
			c.scalars(&v.Major, &v.Minor)
		case *StateID:
			c.scalars(&v.Seq, &v.Other)
		case *Owner:
			c.scalars(&v.ClientID, (*opaque)(&v.Name))
		case *Range:
			c.scalars(&v.Offset, &v.Length)
		case *ChangeInfo:
			c.scalars(&v.Atomic, &v.Before, &v.After)
		case *Binding:
			c.scalars(&v.Session, &v.Direction, &v.RDMA)
		default:
			c.scalars(f)
		}
	}
}

// scalars stands apart from Fields, whose recursion would move its arguments to the heap.
func (c Codec) scalars(fields ...any) {
	for _, f := range fields {
		switch v := f.(type) {
		case *uint32:
			if c.Decoding() {
				*v = c.in.Uint32()
			} else {
				c.out.Uint32(*v)
			}
		case *uint64:
			if c.Decoding() {
				*v = c.in.Uint64()
			} else {
				c.out.Uint64(*v)
			}
		case *bool:
			if c.Decoding() {
				*v = c.in.Bool()
			} else {
				c.out.Bool(*v)
			}
		case *string:
			c.string(v, MaxName)
		case *opaque:
			c.string((*string)(v), MaxOpaque)
		case *nfs.Handle:
			c.string((*string)(v), nfs.MaxHandle)
		case *nfs.Verifier:
			c.fixed(v[:])
		case *SessionID:
			c.fixed(v[:])
		case *[12]byte:
			c.fixed(v[:])
		default:
			panic("wire: a field's type has no layout")
		}
	}
}

func field[T any](c Codec, v *T) { c.Fields(v) }

func (c Codec) fixed(v []byte) {
	if c.Decoding() {
		copy(v, c.in.Fixed(len(v)))
	} else {
		c.out.Fixed(v)
	}
}

func (c Codec) string(v *string, limit int) {
	if c.Decoding() {
		*v = c.in.String(limit)
	} else {
		c.out.String(*v)
	}
}

func (c Codec) bulk(v *[]byte) {
	if c.Decoding() {
		*v = c.in.Opaque(MaxData)
		return
	}
	c.out.Uint32(uint32(len(*v)))
	c.out.splice(*v)
	padding := xdr.Padding(len(*v))
	c.out.Encoder = *xdr.NewEncoder(append(c.out.Bytes(), padding...))
}

func (c Codec) time(v *nfs.Time) {
	seconds := uint64(v.Sec)
	if c.scalars(&seconds, &v.Nsec); c.Decoding() {
		v.Sec = int64(seconds)
	}
}

// Ops codes the numbers and arguments of operations, which reach to the end of the data.
func (c Codec) Ops(v *[]Op) {
	for c.Decoding() && len(c.in.Rest()) > 0 {
		*v = append(*v, DecodeArgs(c.in))
	}
	for i := 0; !c.Decoding() && i < len(*v); i++ {
		c.out.Args((*v)[i])
	}
}

// ignored stands for an array that is sent empty, and whose elements skip reads past.
func (c Codec) ignored(limit int, skip func(*xdr.Decoder)) {
	if !c.Decoding() {
		c.out.Uint32(0)
		return
	}
	for range c.in.Count(limit, 4) {
		skip(c.in)
	}
}

// Array codes at most limit elements that take at least size bytes each.
func Array[T any](c Codec, v *[]T, limit, size int, element func(Codec, *T)) {
	if c.Decoding() {
		*v = make([]T, c.in.Count(limit, size))
	} else {
		c.out.Uint32(uint32(len(*v)))
	}
	for i := range *v {
		element(c, &(*v)[i])
	}
}

func skipWord(d *xdr.Decoder)   { d.Uint32() }
func skipOpaque(d *xdr.Decoder) { d.Opaque(MaxOpaque) }
