// Package state keeps a mount's resumable state in a memfd, which the holder
// carries from a process to its successor.
//
// The file is a header and then slabs, each of cells of one size. A cell counts once
// its sequence number is stored, which is the last step of writing it, so the file
// is consistent wherever its writer is killed. Which cells are free is known only to
// the process, and Open works it out again. docs/formats/holder.md has the layout.
package state

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	magic         = "fusenfsS"
	layoutVersion = 1
	// fileHeaderSize keeps slabs aligned with pages of up to 64 KiB.
	fileHeaderSize = 64 << 10
)

var (
	// ErrUnreadable means that the file is not state that this release knows.
	ErrUnreadable = errors.New("unreadable state")
	// ErrClosed is returned by calls that need new room in a closed Store.
	ErrClosed = errors.New("state store is closed")
)

// Store is one mount's records. It is safe for concurrent use on different records.
type Store struct {
	file     *os.File
	sequence atomic.Uint64 // the last one given out

	mu      sync.Mutex // guards what follows, and every slab's bitmap
	classes []class    // parallel to cellSizes
	slabs   []*slab    // in the order of the file
	closed  bool
}

// New makes an empty Store. The name shows only in /proc.
func New(name string) (*Store, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create the memfd for resumable state: %w", err)
	}
	file := os.NewFile(uintptr(fd), name)
	_, err = file.WriteAt(binary.LittleEndian.AppendUint32([]byte(magic), layoutVersion), 0)
	if err == nil {
		err = file.Truncate(fileHeaderSize)
	}
	if err == nil {
		// A file that shrinks would kill whoever maps it with SIGBUS.
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("prepare the memfd for resumable state: %w", err), file.Close())
	}
	return &Store{file: file, classes: make([]class, len(cellSizes))}, nil
}

// File returns the memfd, which stays the Store's.
func (s *Store) File() *os.File { return s.file }

// Close lets go of the file and leaves its records to a successor. Records stay safe
// to touch: they read as zeros, and what is written to them goes nowhere.
func (s *Store) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	var err error
	for _, slab := range s.slabs {
		err = errors.Join(err, slab.disconnect())
	}
	return errors.Join(err, s.file.Close())
}

// Put stores and publishes a copy of data.
func (s *Store) Put(kind Kind, data []byte) (Record, error) {
	r, err := s.Alloc(kind, len(data))
	if err != nil {
		return Record{}, err
	}
	copy(r.Bytes(), data)
	r.Publish()
	return r, nil
}

// Alloc returns a record of up to MaxSize bytes, which are not zeroed.
// A successor sees it only after Publish.
func (s *Store) Alloc(kind Kind, size int) (Record, error) {
	if size < 0 || size > MaxSize {
		return Record{}, fmt.Errorf("a state record of %d bytes is past the limit of %d", size, MaxSize)
	}
	r, cold, err := s.take(kind, size)
	if cold && size >= worthPopulating {
		r.slab.populate(int(r.cell), size)
	}
	return r, err
}

// take also reports whether the cell's pages are yet to be faulted in.
func (s *Store) take(kind Kind, size int) (r Record, cold bool, err error) {
	index, _ := slices.BinarySearch(cellSizes, cellHeaderSize+size)

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return Record{}, false, ErrClosed
	}
	slab := s.classes[index].withRoom()
	if slab == nil {
		if slab, err = s.grow(index); err != nil {
			return Record{}, false, err
		}
	}
	reached := slab.reached
	r = Record{slab: slab, cell: uint32(slab.take()), size: uint32(size)}
	header := r.header()
	header.size, header.kind, header.replaced = r.size, kind, 0
	return r, int(r.cell) >= reached, nil
}

func (s *Store) grow(classIndex int) (*slab, error) {
	if err := s.file.Truncate(slabOffset(len(s.slabs) + 1)); err != nil {
		return nil, fmt.Errorf("grow the resumable state: %w", err)
	}
	slab, err := s.mapSlab()
	if err != nil {
		return nil, err
	}
	slab.header().cellSize.Store(uint32(cellSizes[classIndex]))
	s.classes[classIndex].add(slab, cellSizes[classIndex])
	return slab, nil
}

// Records yields the records of a kind that are published when the loop starts, in the
// order of their publication. The loop may free or replace the one that it is given.
func (s *Store) Records(kind Kind) iter.Seq[Record] {
	type ordered struct {
		sequence uint64
		Record
	}
	return func(yield func(Record) bool) {
		var found []ordered
		s.mu.Lock()
		for r := range s.allocated() {
			if sequence := r.header().sequence.Load(); sequence != 0 && r.header().kind == kind {
				found = append(found, ordered{sequence, r})
			}
		}
		s.mu.Unlock()
		slices.SortFunc(found, func(a, b ordered) int { return cmp.Compare(a.sequence, b.sequence) })
		for _, r := range found {
			if !yield(r.Record) {
				return
			}
		}
	}
}

// Trim gives the pages of freed records back to the kernel. Until then they are
// reused with no page fault, so call it when the mount is quiet.
func (s *Store) Trim() {
	s.mu.Lock()
	slabs := s.slabs
	s.mu.Unlock()
	for _, slab := range slabs {
		s.mu.Lock()
		if !s.closed {
			slab.trim()
		}
		s.mu.Unlock()
	}
}

func (s *Store) allocated() iter.Seq[Record] {
	return func(yield func(Record) bool) {
		for _, slab := range s.slabs {
			for cell := range slab.reached {
				if slab.taken(cell) && !yield(slab.record(cell)) {
					return
				}
			}
		}
	}
}
