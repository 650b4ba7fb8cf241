package state

import (
	"errors"
	"sync/atomic"
	"unsafe"
)

// MaxSize is the size of the largest record.
const MaxSize = 1<<20 + 256

const cellHeaderSize = 16

type cellHeader struct {
	sequence atomic.Uint64 // zero while the cell is free or unpublished
	size     uint32
	kind     Kind
	replaced uint16 // another cell may have the same sequence number, and then wins
}

// Record refers to one record of a Store. The zero Record is none.
type Record struct {
	slab       *slab
	cell, size uint32
}

// IsZero reports whether r is no record.
func (r Record) IsZero() bool { return r.slab == nil }

func (r Record) header() *cellHeader { return r.slab.cellHeader(int(r.cell)) }

// Bytes returns the record itself, not a copy. It is 8-aligned, and stays where it
// is until Replace or Free. The zero Record has no bytes.
func (r Record) Bytes() []byte {
	if r.IsZero() {
		return nil
	}
	start := r.slab.cellOffset(int(r.cell)) + cellHeaderSize
	end := start + int(r.size)
	return r.slab.memory[start:end:end]
}

// Word returns the eight bytes at offset, a multiple of 8. One store to them changes
// a published record atomically.
func (r Record) Word(offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer((*[8]byte)(r.Bytes()[offset:])))
}

// Publish makes the record visible to a successor. Publishing it again does nothing.
func (r Record) Publish() {
	if sequence := &r.header().sequence; sequence.Load() == 0 {
		sequence.Store(r.slab.store.sequence.Add(1))
	}
}

// Replace gives the record new contents, of any size: a successor finds either the
// old or the new ones. It keeps its place in the order of publication, but moves in
// memory, so copies of r and earlier results of Bytes and Word are void.
func (r *Record) Replace(data []byte) error {
	if r.IsZero() {
		return errors.New("replace a state record that does not exist")
	}
	old := r.header()
	next, err := r.slab.store.Alloc(old.kind, len(data))
	if err != nil {
		return err
	}
	copy(next.Bytes(), data)
	old.replaced = 1
	next.header().sequence.Store(old.sequence.Load())
	r.Free()
	*r = next
	return nil
}

// Free drops the record and makes r the zero Record.
func (r *Record) Free() {
	if r.IsZero() {
		return
	}
	r.header().sequence.Store(0)
	r.slab.store.mu.Lock()
	defer r.slab.store.mu.Unlock()
	r.slab.release(int(r.cell))
	*r = Record{}
}
