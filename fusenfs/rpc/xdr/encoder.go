// Package xdr reads and writes the External Data Representation of RFC 4506.
package xdr

import "encoding/binary"

// Encoder appends XDR values to a buffer. The zero value is ready to use.
type Encoder struct {
	buf []byte
}

// NewEncoder returns an encoder that appends to buf.
func NewEncoder(buf []byte) *Encoder { return &Encoder{buf: buf} }

// Bytes returns what has been encoded so far, without copying it.
func (e *Encoder) Bytes() []byte { return e.buf }

// Len returns the number of bytes encoded so far.
func (e *Encoder) Len() int { return len(e.buf) }

// Truncate drops all but the first n bytes.
func (e *Encoder) Truncate(n int) { e.buf = e.buf[:n] }

// Uint32 appends an unsigned int or an enum.
func (e *Encoder) Uint32(v uint32) { e.buf = binary.BigEndian.AppendUint32(e.buf, v) }

// Words appends several unsigned ints, with no count.
func (e *Encoder) Words(words ...uint32) {
	for _, word := range words {
		e.Uint32(word)
	}
}

// Uint64 appends an unsigned hyper.
func (e *Encoder) Uint64(v uint64) { e.buf = binary.BigEndian.AppendUint64(e.buf, v) }

// Bool appends a boolean.
func (e *Encoder) Bool(v bool) {
	if v {
		e.Uint32(1)
	} else {
		e.Uint32(0)
	}
}

// Fixed appends fixed-length opaque data and its padding.
func (e *Encoder) Fixed(data []byte) {
	e.buf = append(append(e.buf, data...), Padding(len(data))...)
}

// Opaque appends variable-length opaque data.
func (e *Encoder) Opaque(data []byte) {
	e.Uint32(uint32(len(data)))
	e.Fixed(data)
}

// String appends a string as the bytes that it holds.
func (e *Encoder) String(s string) {
	e.Uint32(uint32(len(s)))
	e.buf = append(append(e.buf, s...), Padding(len(s))...)
}

// PatchUint32 overwrites the word at offset, for a count that is known only later.
func (e *Encoder) PatchUint32(offset int, v uint32) { binary.BigEndian.PutUint32(e.buf[offset:], v) }

var zeros [3]byte

// Padding returns the zero bytes that follow n bytes of opaque data.
func Padding(n int) []byte { return zeros[:-n&3] }
