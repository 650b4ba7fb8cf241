package names

import (
	"context"
	"errors"
	"iter"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
)

// cursor reads a segment from start to end.
type cursor struct {
	segment
	offset uint64
	data   []byte
}

func (c *cursor) fill(ctx context.Context) (err error) {
	if len(c.data) == 0 && c.offset < c.Attr.Size {
		c.data, err = c.read(ctx, c.offset, runSize)
		c.offset += uint64(len(c.data))
	}
	return err
}

// merge yields the entries of some parts, in order, all those of one directory and name at a time.
func merge(ctx context.Context, c nfs.Client, parts []part) iter.Seq2[[]Entry, error] {
	return func(yield func([]Entry, error) bool) {
		cursors, err := cursorsOf(ctx, c, parts)
		for err == nil {
			var entries []Entry
			if entries, err = takeLeast(ctx, cursors); len(entries) == 0 {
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
func cursorsOf(ctx context.Context, c nfs.Client, parts []part) ([]*cursor, error) {
	cursors := []*cursor{{}}
	var recent []Entry
	for i, p := range parts {
		if !p.isJournal() {
			cursors = append(cursors, &cursor{segment: segment{part: p, client: c}})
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
		cursors[0].data = e.Append(cursors[0].data)
	}
	return cursors, nil
}

func takeLeast(ctx context.Context, cursors []*cursor) (entries []Entry, err error) {
	var least *position
	for _, c := range cursors {
		if err := c.fill(ctx); err != nil {
			return nil, err
		}
		if len(c.data) > 0 && (least == nil || positionOf(c.data).compare(*least) < 0) {
			least = new(positionOf(c.data))
		}
	}
	for _, c := range cursors {
		for len(c.data) > 0 && positionOf(c.data) == *least {
			e, _ := Decode(c.data)
			entries, c.data = append(entries, e), c.data[EntrySize:]
			if err := c.fill(ctx); err != nil {
				return nil, err
			}
		}
	}
	return entries, nil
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
