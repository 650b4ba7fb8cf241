package names

import (
	"context"
	"fmt"
	"slices"
	"sort"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	pageSize = 32 << 10
	// runSize is how much is read or written at a time where all of a segment is.
	runSize = 1 << 20
)

// damagedError names a segment that does not hold what was written.
type damagedError string

func (e damagedError) Error() string {
	return fmt.Sprintf("the stored names in %s are damaged", string(e))
}

// segment finds entries in a sorted part, which never changes.
type segment struct {
	part
	client nfs.Client
	pages  map[uint64][]byte
	starts map[uint64]position // of each page that was read or probed
}

func (s *segment) read(ctx context.Context, offset, size uint64) ([]byte, error) {
	size = min(size, s.Attr.Size-offset)
	data, err := metadir.ReadAt(ctx, s.client, s.Handle, offset, int(size))
	if err != nil {
		return nil, err
	}
	for stored := range slices.Chunk(data, EntrySize) {
		if _, whole := Decode(stored); whole {
			size -= EntrySize
		}
	}
	if size != 0 {
		return nil, damagedError(s.Name)
	}
	return data, nil
}

// page makes room by dropping one that has nothing of dir. A directory's names are sought in no
// order, so a walk of a large one would otherwise read a page for each.
func (s *segment) page(ctx context.Context, number, dir uint64) (_ []byte, err error) {
	data := s.pages[number]
	if data != nil {
		return data, nil
	}
	if data, err = s.read(ctx, number*pageSize, pageSize); err != nil {
		return nil, err
	}
	for other, held := range s.pages {
		if len(s.pages) < pagesKept {
			break
		}
		if positionOf(held).dir > dir || positionOf(held[len(held)-EntrySize:]).dir < dir {
			delete(s.pages, other)
			break
		}
	}
	s.pages[number], s.starts[number] = data, positionOf(data)
	return data, nil
}

func (s *segment) start(ctx context.Context, number uint64) (position, error) {
	if _, known := s.starts[number]; !known {
		first, err := s.read(ctx, number*pageSize, EntrySize)
		if err != nil {
			return position{}, err
		}
		s.starts[number] = positionOf(first)
	}
	return s.starts[number], nil
}

// find appends the entries at a position.
func (s *segment) find(ctx context.Context, found []Entry, at position) ([]Entry, error) {
	count := (s.Attr.Size + pageSize - 1) / pageSize
	// They begin in the last page that starts before the position, or else in the first.
	low, high := uint64(0), count
	for high-low > 1 {
		middle := (low + high) / 2
		start, err := s.start(ctx, middle)
		if err != nil {
			return nil, err
		}
		if start.compare(at) < 0 {
			low = middle
		} else {
			high = middle
		}
	}
	for number := low; number < count; number++ {
		if start, known := s.starts[number]; known && start.compare(at) > 0 {
			break
		}
		data, err := s.page(ctx, number, at.dir)
		if err != nil {
			return nil, err
		}
		var reachesEnd bool
		if found, reachesEnd = findIn(found, data, at); !reachesEnd {
			break
		}
	}
	return found, nil
}

// findIn appends the entries that sorted data has at a position, and reports whether none of a later one follows.
func findIn(found []Entry, data []byte, at position) (_ []Entry, reachesEnd bool) {
	first := sort.Search(len(data)/EntrySize, func(i int) bool { return positionOf(data[i*EntrySize:]).compare(at) >= 0 })
	for data = data[first*EntrySize:]; len(data) > 0 && positionOf(data) == at; data = data[EntrySize:] {
		e, _ := Decode(data)
		found = append(found, e)
	}
	return found, len(data) == 0
}

// segmentWriter takes entries in the order of their positions.
type segmentWriter struct {
	client  nfs.Client
	dir     nfs.Handle
	draft   string
	file    nfs.Handle
	written uint64
	buffer  []byte
}

func (w *segmentWriter) add(ctx context.Context, entries ...Entry) error {
	for _, e := range entries {
		if w.buffer = e.Append(w.buffer); len(w.buffer) >= runSize {
			if err := w.flush(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *segmentWriter) flush(ctx context.Context) error {
	if len(w.buffer) == 0 {
		return nil
	}
	if w.file == "" {
		w.draft = randomName(draftPrefix)
		file, err := metadir.EnsureFile(ctx, w.client, w.dir, w.draft)
		if err != nil {
			return err
		}
		w.file = file.Handle
	}
	err := metadir.WriteAt(ctx, w.client, w.file, w.written, w.buffer)
	w.written, w.buffer = w.written+uint64(len(w.buffer)), w.buffer[:0]
	return err
}

// finish puts the segment in place, unless there was an error in filling it.
func (w *segmentWriter) finish(ctx context.Context, err error) error {
	if err == nil {
		err = w.flush(ctx)
	}
	if w.file == "" {
		return err
	}
	name := fmt.Sprint(randomName(segmentPrefix), ".", w.written/EntrySize)
	if err == nil {
		_, _, err = w.client.Rename(ctx, w.dir, w.draft, w.dir, name)
	}
	if err != nil {
		_ = remove(ctx, w.client, w.dir, w.draft) // a later fold sees to it otherwise
		return err
	}
	_, err = metadir.EnsureFile(ctx, w.client, w.dir, hasPrefix+name)
	return err
}

// WriteSegment sorts entries, and stores them as a new part.
func WriteSegment(ctx context.Context, c nfs.Client, dir nfs.Handle, entries []Entry) error {
	slices.SortFunc(entries, byPosition)
	w := segmentWriter{client: c, dir: dir}
	return w.finish(ctx, w.add(ctx, entries...))
}
