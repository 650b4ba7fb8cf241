package state

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
)

// Open takes over the file of an earlier Store, which nobody may be using. If it
// fails, the file is unchanged and still the caller's.
func Open(file *os.File) (*Store, error) {
	var header [len(magic) + 4]byte
	if _, err := file.ReadAt(header[:], 0); err != nil {
		return nil, fmt.Errorf("%w: read its header: %w", ErrUnreadable, err)
	}
	if string(header[:len(magic)]) != magic {
		return nil, fmt.Errorf("%w: it does not start with %q", ErrUnreadable, magic)
	}
	if version := binary.LittleEndian.Uint32(header[len(magic):]); version != layoutVersion {
		return nil, fmt.Errorf("%w: its layout is version %d and this release reads version %d; run the release that wrote it",
			ErrUnreadable, version, layoutVersion)
	}
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	count := int(max(info.Size()-fileHeaderSize, 0) / slabSize)
	if info.Size() != slabOffset(count) {
		return nil, fmt.Errorf("%w: %d bytes are not a whole number of slabs", ErrUnreadable, info.Size())
	}

	s := &Store{file: file, classes: make([]class, len(cellSizes))}
	replaced := map[uint64]Record{}
	for i := range count {
		if err := s.load(i, replaced); err != nil {
			return nil, err
		}
	}
	s.finishReplacements(replaced)
	s.Trim() // the scan faulted holes in
	return s, nil
}

// load reads one slab, and notes in replaced the records that a Replace had begun on.
func (s *Store) load(index int, replaced map[uint64]Record) error {
	slab, err := s.mapSlab()
	if err != nil {
		return err
	}
	cellSize, reached := int(slab.header().cellSize.Load()), int(slab.header().reached.Load())
	if cellSize == 0 {
		return nil // its writer died while adding it
	}
	classIndex, known := slices.BinarySearch(cellSizes, cellSize)
	if !known || reached > cellsPerSlab(cellSize) {
		return fmt.Errorf("%w: slab %d claims %d cells of %d bytes", ErrUnreadable, index, reached, cellSize)
	}
	s.classes[classIndex].add(slab, cellSize)
	slab.reached, slab.bitmap, slab.untrimmed = reached, make([]uint64, (reached+63)/64), true
	last := s.sequence.Load()
	for cell := range reached {
		r := slab.record(cell)
		sequence := r.header().sequence.Load()
		if sequence == 0 {
			continue
		}
		if int(r.size) > cellSize-cellHeaderSize {
			return fmt.Errorf("%w: slab %d has a record of %d bytes in a cell of %d", ErrUnreadable, index, r.size, cellSize)
		}
		slab.mark(cell)
		last = max(last, sequence)
		if r.header().replaced != 0 {
			replaced[sequence] = r
		}
	}
	s.sequence.Store(last)
	return nil
}

// finishReplacements drops each old record whose replacement was published, and keeps the others.
func (s *Store) finishReplacements(replaced map[uint64]Record) {
	if len(replaced) == 0 {
		return
	}
	for r := range s.allocated() {
		sequence := r.header().sequence.Load()
		if old, ok := replaced[sequence]; ok && old != r {
			old.Free()
			delete(replaced, sequence)
		}
	}
	for _, old := range replaced {
		old.header().replaced = 0
	}
}
