package model

import (
	"math"
	"slices"
	"time"
)

// longAgo is before every call.
const longAgo = time.Duration(math.MinInt64 / 2)

type span struct{ from, to time.Duration }

func (c *Call) span() span { return span{c.Start, c.End} }

func (s span) overlaps(other span) bool { return s.from <= other.to && other.from <= s.to }

// set is small, and keeps its order so that reports repeat.
type set[T comparable] []T

func (s set[T]) has(value T) bool { return slices.Contains(s, value) }

// add reports whether the set grew.
func (s *set[T]) add(values ...T) bool {
	before := len(*s)
	for _, value := range values {
		if !s.has(value) {
			*s = append(*s, value)
		}
	}
	return len(*s) > before
}

// write gave a register one of its values, at some instant of its span.
type write[T comparable] struct {
	span
	values set[T]
	by     *Call // nil for a first value, and for one that was only observed
	maybe  bool  // it may not have happened
	undone bool  // if it happened, it was taken back within its span
}

// register is all that is known of one name, or of one field of a file's owner.
type register[T comparable] struct{ writes []*write[T] }

func newRegister[T comparable](first ...T) *register[T] {
	return &register[T]{[]*write[T]{{span: span{longAgo, longAgo}, values: first}}}
}

func (r *register[T]) add(w *write[T]) *write[T] {
	r.writes = append(r.writes, w)
	return w
}

// visible returns the writes that a reader may see during a span, apart from its own. A write is
// out of sight once another has surely come wholly after it, and wholly before the span.
func (r *register[T]) visible(during span, reader *Call) (writes []*write[T]) {
	horizon := longAgo
	for _, w := range r.writes {
		if !w.maybe && w.to < during.from {
			horizon = max(horizon, w.from)
		}
	}
	for _, w := range r.writes {
		if w.to >= horizon && w.from <= during.to && w.by != reader && (!w.undone || w.to >= during.from) {
			writes = append(writes, w)
		}
	}
	return writes
}

func (r *register[T]) read(during span, reader *Call) (values set[T]) {
	for _, w := range r.visible(during, reader) {
		values.add(w.values...)
	}
	return values
}

// changes reports whether another call may have written during a span.
func (r *register[T]) changes(during span, reader *Call) bool {
	return slices.ContainsFunc(r.writes, func(w *write[T]) bool { return w.by != nil && w.by != reader && w.overlaps(during) })
}

// settle notes what was seen while no call was writing. That decides earlier races for good.
func (r *register[T]) settle(during span, seen ...T) {
	if !r.changes(during, nil) {
		r.add(&write[T]{span: span{during.from, during.from}, values: seen})
	}
}
