package xdr

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// ErrMalformed is in the chain of every decoding error.
var ErrMalformed = errors.New("malformed XDR")

// Decoder reads untrusted XDR from memory. After the first error every read
// returns a zero value, so callers check Err once, at the end.
type Decoder struct {
	buf []byte
	err error
}

// NewDecoder returns a decoder over buf.
func NewDecoder(buf []byte) *Decoder { return &Decoder{buf: buf} }

// Err returns the first error met.
func (d *Decoder) Err() error { return d.err }

// Rest returns the bytes not yet read, without consuming them.
func (d *Decoder) Rest() []byte { return d.buf }

// Failf records an error that the caller found in a well-formed value.
func (d *Decoder) Failf(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
	}
	d.buf = nil
}

// Fixed reads n opaque bytes and their padding. The result aliases the input.
func (d *Decoder) Fixed(n int) []byte {
	padded := n + -n&3
	if n < 0 || n > len(d.buf) || padded > len(d.buf) {
		d.Failf("%d bytes wanted, %d left", n, len(d.buf))
		return nil
	}
	data := d.buf[:n:n]
	d.buf = d.buf[padded:]
	return data
}

// Uint32 reads an unsigned int or an enum.
func (d *Decoder) Uint32() uint32 {
	if b := d.Fixed(4); b != nil {
		return binary.BigEndian.Uint32(b)
	}
	return 0
}

// Uint64 reads an unsigned hyper.
func (d *Decoder) Uint64() uint64 {
	if b := d.Fixed(8); b != nil {
		return binary.BigEndian.Uint64(b)
	}
	return 0
}

// Bool reads a boolean.
func (d *Decoder) Bool() bool {
	v := d.Uint32()
	if v > 1 {
		d.Failf("%d is not a boolean", v)
	}
	return v == 1
}

// Opaque reads at most limit bytes of variable-length data. The result aliases the input.
func (d *Decoder) Opaque(limit int) []byte { return d.Fixed(d.Count(limit, 1)) }

// String reads a string of at most limit bytes, which need not be UTF-8.
func (d *Decoder) String(limit int) string { return string(d.Opaque(limit)) }

// Words reads a counted array of at most limit unsigned ints.
func (d *Decoder) Words(limit int) (words []uint32) {
	for range d.Count(limit, 4) {
		words = append(words, d.Uint32())
	}
	return words
}

// Count reads the length of an array. It refuses one above limit, or one whose
// elements of at least elementSize bytes cannot fit in the rest of the input,
// so the result is safe to allocate for.
func (d *Decoder) Count(limit, elementSize int) int {
	n := uint64(d.Uint32())
	switch {
	case n > uint64(limit):
		d.Failf("length %d is above the limit of %d", n, limit)
	case n*uint64(elementSize) > uint64(len(d.buf)):
		d.Failf("length %d does not fit in the %d bytes left", n, len(d.buf))
	default:
		return int(n)
	}
	return 0
}
