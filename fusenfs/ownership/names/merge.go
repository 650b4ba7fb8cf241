package names

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"iter"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
)

const mostReserved = 1 << 30

// cursor reads a segment from start to end.
type cursor struct {
	segment
	offset uint64
	data   []byte
	rank   int // orders the entries of one position
}

func (c *cursor) fill(ctx context.Context) (err error) {
	if len(c.data) == 0 && c.offset < c.Attr.Size {
		c.data, err = c.read(ctx, c.offset, runSize)
		c.offset += uint64(len(c.data))
	}
	return err
}

// cursors is a heap of those that have data, by their next entries.
type cursors []*cursor

func (h *cursors) Len() int      { return len(*h) }
func (h *cursors) Swap(i, j int) { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *cursors) Push(c any)    { *h = append(*h, c.(*cursor)) }

func (h *cursors) Less(i, j int) bool {
	a, b := (*h)[i], (*h)[j]
	return cmp.Or(positionOf(a.data).compare(positionOf(b.data)), a.rank-b.rank) < 0
}

func (h *cursors) Pop() (last any) {
	*h, last = (*h)[:len(*h)-1], (*h)[len(*h)-1]
	return last
}

func startCursors(ctx context.Context, all []*cursor) (h cursors, _ error) {
	for rank, c := range all {
		if err := c.fill(ctx); err != nil {
			return nil, err
		}
		if c.rank = rank; len(c.data) > 0 {
			heap.Push(&h, c)
		}
	}
	return h, nil
}

// take returns the least entry as it is stored. There must be one.
func (h *cursors) take(ctx context.Context) (stored []byte, _ error) {
	c := (*h)[0]
	stored, c.data = c.data[:EntrySize], c.data[EntrySize:]
	if err := c.fill(ctx); err != nil {
		return nil, err
	}
	if len(c.data) == 0 {
		heap.Pop(h)
	} else {
		heap.Fix(h, 0)
	}
	return stored, nil
}

// takeLeast returns all the entries at the least position.
func (h *cursors) takeLeast(ctx context.Context) (entries []Entry, _ error) {
	for len(*h) > 0 && (entries == nil || positionOf((*h)[0].data) == entries[0].position()) {
		stored, err := h.take(ctx)
		if err != nil {
			return nil, err
		}
		e, _ := Decode(stored)
		entries = append(entries, e)
	}
	return entries, nil
}

// mergeInMemory returns the stored entries of all the segments, in order. That is nil only with an error.
func mergeInMemory(ctx context.Context, segments map[string]*segment) ([]byte, error) {
	var all []*cursor
	var size uint64
	for _, s := range segments {
		all, size = append(all, &cursor{segment: *s}), size+s.Attr.Size
	}
	h, err := startCursors(ctx, all)
	if err != nil {
		return nil, err
	}
	// A size is only what the server says, so a wrong one must not take the memory before the entries do.
	merged := make([]byte, 0, min(size, mostReserved))
	for len(h) > 0 {
		stored, err := h.take(ctx)
		if err != nil {
			return nil, err
		}
		merged = append(merged, stored...)
	}
	return merged, nil
}

// merge yields the entries of some parts, in order, all those of one directory and name at a time.
func merge(ctx context.Context, c nfs.Client, parts []part) iter.Seq2[[]Entry, error] {
	return func(yield func([]Entry, error) bool) {
		all, err := cursorsOf(ctx, c, parts)
		for err == nil {
			var entries []Entry
			if entries, err = all.takeLeast(ctx); len(entries) == 0 {
				break
			}
			for len(entries) > 0 {
				dir := entries[0].Dir
				same := slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.Dir != dir })
				if entries = slices.DeleteFunc(entries, func(e Entry) bool { return e.Dir == dir }); !yield(same, nil) {
					return
				}
			}
		}
		if err != nil {
			yield(nil, err)
		}
	}
}

// cursorsOf gives all the journals one cursor, in memory.
func cursorsOf(ctx context.Context, c nfs.Client, parts []part) (cursors, error) {
	all := []*cursor{{}}
	var recent []Entry
	for i, p := range parts {
		if !p.isJournal() {
			all = append(all, &cursor{segment: segment{part: p, client: c}})
			continue
		}
		read, err := readJournal(ctx, c, p, 0)
		if err != nil {
			return nil, err
		}
		recent, parts[i].holed = append(recent, read.entries...), read.holed
	}
	slices.SortFunc(recent, byPosition)
	for _, e := range recent {
		all[0].data = e.Append(all[0].data)
	}
	return startCursors(ctx, all)
}

// Histories yields the holder of each name, its open moves, and its open intents unless it is held. It also yields
// every alias, and every entry of the root. If a segment proves damaged, that counts as lost from
// then on, and it starts again.
func (l *Listing) Histories(ctx context.Context, c nfs.Client) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		for entries, err := range merge(ctx, c, l.parts) {
			if name, damaged := errors.AsType[damagedError](err); damaged {
				l.parts = slices.DeleteFunc(l.parts, func(p part) bool { return p.Name == string(name) })
				l.Lost = append(l.Lost, string(name))
				l.Histories(ctx, c)(yield)
				return
			} else if err != nil {
				yield(Entry{}, err)
				return
			}
			if name := entries[0].Name; name != formerlyName && name != RootName {
				h := historyOf(entries)
				entries = append(slices.DeleteFunc(h.Intents, func(e Entry) bool { return e.Kind != Intent || h.Held }), h.Moving...)
				if h.Holder.Kind != 0 {
					entries = append(entries, h.Holder)
				}
			}
			for _, e := range entries {
				if !yield(e, nil) {
					return
				}
			}
		}
	}
}
