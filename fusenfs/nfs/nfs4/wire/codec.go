package wire

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// codec either encodes or decodes, so that each layout is written down once.
// Encoding never changes a value.
type codec struct {
	out *Message
	in  *xdr.Decoder
}

func (c codec) decoding() bool { return c.in != nil }

// refuse rejects the arm of a union that has no such arm.
func (c codec) refuse(union string, arm uint32) {
	if c.decoding() {
		c.in.Failf("%d is not a supported %s", arm, union)
	}
}

func (c codec) uint32(v *uint32) {
	if c.decoding() {
		*v = c.in.Uint32()
	} else {
		c.out.Uint32(*v)
	}
}

func (c codec) uint64(v *uint64) {
	if c.decoding() {
		*v = c.in.Uint64()
	} else {
		c.out.Uint64(*v)
	}
}

func (c codec) bool(v *bool) {
	if c.decoding() {
		*v = c.in.Bool()
	} else {
		c.out.Bool(*v)
	}
}

func (c codec) fixed(v []byte) {
	if c.decoding() {
		copy(v, c.in.Fixed(len(v)))
	} else {
		c.out.Fixed(v)
	}
}

func (c codec) string(v *string, limit int) {
	if c.decoding() {
		*v = c.in.String(limit)
	} else {
		c.out.String(*v)
	}
}

func (c codec) name(v *string) { c.string(v, MaxName) }

func (c codec) handle(v *nfs.Handle) { c.string((*string)(v), nfs.MaxHandle) }

func (c codec) bulk(v *[]byte) {
	if c.decoding() {
		*v = c.in.Opaque(MaxData)
		return
	}
	c.out.Uint32(uint32(len(*v)))
	c.out.splice(*v)
	padding := xdr.Padding(len(*v))
	c.out.Encoder = *xdr.NewEncoder(append(c.out.Bytes(), padding...))
}

func (c codec) time(v *nfs.Time) {
	seconds := uint64(v.Sec)
	c.uint64(&seconds)
	c.uint32(&v.Nsec)
	if c.decoding() {
		v.Sec = int64(seconds)
	}
}

// ignored stands for an array that is sent empty, and whose elements skip reads past.
func (c codec) ignored(limit int, skip func(*xdr.Decoder)) {
	if !c.decoding() {
		c.out.Uint32(0)
		return
	}
	for range c.in.Count(limit, 4) {
		skip(c.in)
	}
}

// array codes at most limit elements that take at least size bytes each.
func array[T any](c codec, v *[]T, limit, size int, element func(codec, *T)) {
	if c.decoding() {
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
