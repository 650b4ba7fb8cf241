package state

import (
	"iter"
	"unsafe"
)

// Typed is a record that holds a T and then perhaps a tail of bytes. T must be a struct of
// 64-bit words, which lie in the machine's byte order. A field that changes after the record
// is published must be an atomic.Uint64.
type Typed[T any] struct{ Record }

// Fields returns the record itself, not a copy.
func (r Typed[T]) Fields() *T {
	var fields *T
	return (*T)(unsafe.Pointer(unsafe.SliceData(r.Bytes()[:unsafe.Sizeof(*fields)])))
}

// Tail returns the bytes after the fields.
func (r Typed[T]) Tail() []byte { return r.Bytes()[unsafe.Sizeof(*r.Fields()):] }

// Encode returns the bytes of a Typed record, for Replace.
func Encode[T any](fields *T, tail string) []byte {
	size := unsafe.Sizeof(*fields)
	return append(unsafe.Slice((*byte)(unsafe.Pointer(fields)), size)[:size:size], tail...)
}

// Put stores and publishes a Typed record.
func Put[T any](s *Store, kind Kind, fields *T, tail string) (Typed[T], error) {
	r, err := s.Put(kind, Encode(fields, tail))
	return Typed[T]{r}, err
}

// All is Store.Records for Typed records.
func All[T any](s *Store, kind Kind) iter.Seq[Typed[T]] {
	return func(yield func(Typed[T]) bool) {
		for r := range s.Records(kind) {
			if !yield(Typed[T]{r}) {
				return
			}
		}
	}
}
