package rpc

import (
	"math/bits"
	"sync"
)

// A size class holds a power of two of data, and the headers that travel with it.
const (
	headerRoom = 1024
	classes    = 13
)

var pools [classes]sync.Pool

// Buffer is pooled memory. The garbage collector empties the pools of an idle process.
type Buffer struct {
	Bytes []byte
	class int
}

// GetBuffer returns a buffer of size bytes, at most 4 MiB, that are not zeroed.
func GetBuffer(size int) *Buffer {
	class := bits.Len(uint(max(size-headerRoom-1, 0)) >> 10)
	b, ok := pools[class].Get().(*Buffer)
	if !ok {
		b = &Buffer{Bytes: make([]byte, 1024<<class+headerRoom), class: class}
	}
	b.Bytes = b.Bytes[:size]
	return b
}

// Fits reports whether the buffer holds no more than data bytes and their headers.
func (b *Buffer) Fits(data int) bool { return len(b.Bytes) <= data+headerRoom }

// Release gives the memory back. Nothing may refer to it afterwards.
func (b *Buffer) Release() { pools[b.class].Put(b) }

// grow returns a buffer that starts with b's bytes and is n longer.
func (b *Buffer) grow(n int) *Buffer {
	size := len(b.Bytes) + n
	if size <= cap(b.Bytes) {
		b.Bytes = b.Bytes[:size]
		return b
	}
	larger := GetBuffer(size)
	copy(larger.Bytes, b.Bytes)
	b.Release()
	return larger
}
