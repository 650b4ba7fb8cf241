package nfs3

import (
	"math"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Limits on what a server may send. RFC 1813 bounds only the handle.
const (
	maxHandle = 64
	maxName   = 1024
	maxPath   = 4096
)

// The values of time_how.
const (
	keepTime = iota
	serverTime
	clientTime
)

func decodeHandle(d *xdr.Decoder) nfs.Handle {
	h := nfs.Handle(d.Opaque(maxHandle))
	if h == "" {
		d.Failf("empty file handle")
	}
	return h
}

// decodeOptionalHandle reads a post_op_fh3.
func decodeOptionalHandle(d *xdr.Decoder) nfs.Handle {
	if !d.Bool() {
		return ""
	}
	return decodeHandle(d)
}

func decodeTime(d *xdr.Decoder) nfs.Time {
	return nfs.Time{Sec: int64(d.Uint32()), Nsec: min(d.Uint32(), uint32(time.Second-1))}
}

func changeOf(ctime nfs.Time) uint64 {
	return uint64(ctime.Sec)*uint64(time.Second) + uint64(ctime.Nsec)
}

// decodeAttr reads a fattr3.
func decodeAttr(d *xdr.Decoder) nfs.Attr {
	a := nfs.Attr{
		Type: nfs.FileType(d.Uint32()), Mode: d.Uint32() & 0o7777, Nlink: d.Uint32(),
		UID: d.Uint32(), GID: d.Uint32(),
		Size: d.Uint64(), Used: d.Uint64(),
		RdevMajor: d.Uint32(), RdevMinor: d.Uint32(),
		FSID: nfs.FSID{Major: d.Uint64()}, FileID: d.Uint64(),
		Atime: decodeTime(d), Mtime: decodeTime(d), Ctime: decodeTime(d),
	}
	if a.Type < nfs.Regular || a.Type > nfs.FIFO {
		d.Failf("%d is not a file type", a.Type)
	}
	a.Change = changeOf(a.Ctime)
	return a
}

// decodeOptionalAttr reads a post_op_attr.
func decodeOptionalAttr(d *xdr.Decoder) *nfs.Attr {
	if !d.Bool() {
		return nil
	}
	a := decodeAttr(d)
	return &a
}

// decodeChange reads a wcc_data.
func decodeChange(d *xdr.Decoder) nfs.DirChange {
	var change nfs.DirChange
	if change.HasBefore = d.Bool(); change.HasBefore {
		d.Uint64()    // size
		decodeTime(d) // mtime
		change.Before = changeOf(decodeTime(d))
	}
	change.After = decodeOptionalAttr(d)
	return change
}

// found is a file as a reply describes it: the server may leave out either half.
type found struct {
	handle nfs.Handle
	attr   *nfs.Attr
}

func (f found) complete() bool { return f.handle != "" && f.attr != nil }

func decodeLookup(d *xdr.Decoder) found {
	f := found{decodeHandle(d), decodeOptionalAttr(d)}
	decodeOptionalAttr(d)
	return f
}

// decodeCreated reads the results of CREATE, MKDIR, SYMLINK and MKNOD.
func decodeCreated(d *xdr.Decoder) (found, nfs.DirChange) {
	return found{decodeOptionalHandle(d), decodeOptionalAttr(d)}, decodeChange(d)
}

func decodeFSStat(d *xdr.Decoder) nfs.FSStat {
	decodeOptionalAttr(d)
	return nfs.FSStat{
		TotalBytes: d.Uint64(), FreeBytes: d.Uint64(), AvailBytes: d.Uint64(),
		TotalFiles: d.Uint64(), FreeFiles: d.Uint64(), AvailFiles: d.Uint64(),
	}
}

func decodeVerifier(d *xdr.Decoder) (v nfs.Verifier) {
	copy(v[:], d.Fixed(len(v)))
	return v
}

// argsOn starts the arguments of a call on a file.
func argsOn(h nfs.Handle) *xdr.Encoder {
	e := xdr.NewEncoder(make([]byte, 0, 192))
	e.String(string(h))
	return e
}

// argsIn starts the arguments of a call on a name: a diropargs3.
func argsIn(dir nfs.Handle, name string) *xdr.Encoder {
	e := argsOn(dir)
	e.String(name)
	return e
}

// encodeSetAttr appends a sattr3.
func encodeSetAttr(e *xdr.Encoder, set nfs.SetAttr) {
	for _, word := range []*uint32{set.Mode, set.UID, set.GID} {
		if e.Bool(word != nil); word != nil {
			e.Uint32(*word)
		}
	}
	if e.Bool(set.Size != nil); set.Size != nil {
		e.Uint64(*set.Size)
	}
	encodeSetTime(e, set.Atime)
	encodeSetTime(e, set.Mtime)
}

// encodeSetTime clamps a time to the years 1970 to 2106, as Linux does for any filesystem's range.
func encodeSetTime(e *xdr.Encoder, set *nfs.SetTime) {
	switch {
	case set == nil:
		e.Uint32(keepTime)
	case set.Now:
		e.Uint32(serverTime)
	default:
		t := set.Time
		if t.Sec < 0 || t.Sec > math.MaxUint32 {
			t = nfs.Time{Sec: min(max(t.Sec, 0), math.MaxUint32)}
		}
		e.Words(clientTime, uint32(t.Sec), t.Nsec)
	}
}
