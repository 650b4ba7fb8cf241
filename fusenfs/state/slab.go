package state

import (
	"fmt"
	"math/bits"
	"os"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// slabSize fits four of the largest cells. Pages that no cell has reached cost nothing.
	slabSize       = 4<<20 + 64<<10
	slabHeaderSize = 64
	// worthPopulating is the size of record from which one system call is cheaper than a fault for each page.
	worthPopulating = 64 << 10
)

// cellSizes is part of the layout. The large ones are a power of two and a little,
// so that a buffer with a header of its own does not spill into the next size.
var cellSizes = func() []int {
	var sizes []int
	for size := 32; size <= 256; size += 16 {
		sizes = append(sizes, size)
	}
	sizes = append(sizes, 384, 512, 768, 1152, 1536, 2304, 3072)
	for size := 4 << 10; size <= 1<<20; size *= 2 {
		sizes = append(sizes, size+320)
	}
	return sizes
}()

func slabOffset(index int) int64 { return fileHeaderSize + int64(index)*slabSize }

func cellsPerSlab(cellSize int) int { return (slabSize - slabHeaderSize) / cellSize }

// class is the slabs of one cell size. The lowest free cell is always taken first,
// which reuses warm pages and leaves the rest to Trim.
type class struct {
	slabs []*slab
	full  int // slabs below this index have no room
}

func (c *class) add(s *slab, cellSize int) {
	s.class, s.rank, s.cellSize = c, len(c.slabs), cellSize
	c.slabs = append(c.slabs, s)
}

func (c *class) withRoom() *slab {
	for ; c.full < len(c.slabs); c.full++ {
		if s := c.slabs[c.full]; s.used < cellsPerSlab(s.cellSize) {
			return s
		}
	}
	return nil
}

type slabHeader struct {
	cellSize atomic.Uint32
	reached  atomic.Uint32 // cells from here on are free, so Open need not fault them in
}

type slab struct {
	store    *Store
	memory   []byte
	class    *class
	rank     int // in class.slabs
	cellSize int

	// Guarded by store.mu.
	bitmap    []uint64 // of cells in use
	fullWords int      // words of bitmap below this index have no free cell
	used      int
	reached   int
	untrimmed bool
}

// mapSlab maps the next slab of the file.
func (s *Store) mapSlab() (*slab, error) {
	memory, err := unix.Mmap(int(s.file.Fd()), slabOffset(len(s.slabs)), slabSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map the resumable state: %w", err)
	}
	// One huge page for each size of record would make an idle volume dear. This fails where there are none.
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE)
	mapped := &slab{store: s, memory: memory}
	runtime.AddCleanup(mapped, func(memory []byte) {
		// The collector does not see a slice from Bytes, which may outlive its Record a little.
		time.AfterFunc(time.Minute, func() { _ = unix.Munmap(memory) })
	}, memory)
	s.slabs = append(s.slabs, mapped)
	return mapped, nil
}

// disconnect puts private zero pages in the file's place.
func (s *slab) disconnect() error {
	_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&s.memory[0]), slabSize, unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_FIXED|unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	return err
}

func (s *slab) header() *slabHeader { return (*slabHeader)(unsafe.Pointer(&s.memory[0])) }

func (s *slab) cellOffset(cell int) int { return slabHeaderSize + cell*s.cellSize }

func (s *slab) cellHeader(cell int) *cellHeader {
	return (*cellHeader)(unsafe.Pointer(&s.memory[s.cellOffset(cell)]))
}

func (s *slab) record(cell int) Record {
	return Record{slab: s, cell: uint32(cell), size: s.cellHeader(cell).size}
}

func (s *slab) taken(cell int) bool { return s.bitmap[cell/64]&(1<<(cell%64)) != 0 }

func (s *slab) mark(cell int) {
	s.bitmap[cell/64] |= 1 << (cell % 64)
	s.used++
}

// take returns the lowest free cell, of which there must be one.
func (s *slab) take() int {
	for s.fullWords < len(s.bitmap) && ^s.bitmap[s.fullWords] == 0 {
		s.fullWords++
	}
	if s.fullWords == len(s.bitmap) {
		s.bitmap = append(s.bitmap, 0)
	}
	cell := s.fullWords*64 + bits.TrailingZeros64(^s.bitmap[s.fullWords])
	s.mark(cell)
	if cell >= s.reached {
		s.reach(cell + 1)
	}
	return cell
}

func (s *slab) reach(cells int) {
	s.reached = cells
	s.header().reached.Store(uint32(cells))
}

func (s *slab) release(cell int) {
	if !s.taken(cell) {
		return
	}
	s.bitmap[cell/64] &^= 1 << (cell % 64)
	s.used--
	s.untrimmed = true
	s.fullWords = min(s.fullWords, cell/64)
	s.class.full = min(s.class.full, s.rank)
}

// populate faults a cell's pages in. Linux before 5.14 cannot, and they then come one by one.
func (s *slab) populate(cell, size int) {
	start := s.cellOffset(cell)
	_ = unix.Madvise(s.memory[start&^(os.Getpagesize()-1):start+cellHeaderSize+size], unix.MADV_POPULATE_WRITE)
}

// trim punches out the pages that lie wholly in runs of free cells.
func (s *slab) trim() {
	if !s.untrimmed {
		return
	}
	s.untrimmed = false
	runStart := 0
	for cell := range s.reached {
		if s.taken(cell) {
			s.punch(s.cellOffset(runStart), s.cellOffset(cell))
			runStart = cell + 1
		}
	}
	s.punch(s.cellOffset(runStart), slabSize)
	s.reach(runStart)
}

func (s *slab) punch(start, end int) {
	page := os.Getpagesize()
	start, end = (start+page-1)&^(page-1), end&^(page-1)
	if start < end {
		_ = unix.Madvise(s.memory[start:end], unix.MADV_REMOVE) // a failure only leaves the pages in use
	}
}
