package fusedev

import (
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/state"
)

// A slot is the tag of a connection, or zero, and then a request as the kernel wrote it.
const (
	slotSize      = 1<<20 + 64<<10
	slotCount     = 12
	requestOffset = 48 // puts the data of a WRITE on a cache line
	maxRequest    = state.MaxSize
	// At most maxPinned slots stay with handlers, which may wait for ever.
	// The others are busy only for one read and one copy, so no mount can starve another.
	maxPinned = 8
)

// slots is the memory into which all connections of a process read.
type slots struct {
	fd     int
	pinned atomic.Int32

	mu     sync.Mutex
	freed  sync.Cond
	free   []slot // the warmest is last
	mapped int
}

type slot []byte

func (s slot) tag() *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&s[0])) }

func (s slot) buffer() []byte { return s[requestOffset : requestOffset+maxRequest] }

func newSlots() (*slots, error) {
	fd, err := unix.MemfdCreate("fusenfs requests", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create the memfd for FUSE requests: %w", err)
	}
	s := &slots{fd: fd}
	s.freed.L = &s.mu
	if err = unix.Ftruncate(fd, slotSize*slotCount); err == nil {
		err = s.grow()
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("prepare the memfd for FUSE requests: %w", err)
	}
	return s, nil
}

// grow faults one more slot in. A page fault during a read of the device would fail
// in a process that is being killed, and the kernel would give the caller EIO.
func (s *slots) grow() error {
	memory, err := unix.Mmap(s.fd, int64(s.mapped)*slotSize, slotSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return err
	}
	for i := 0; i < len(memory); i += os.Getpagesize() {
		memory[i] = 0 // makes the page dirty too, which some processors need a fault for
	}
	s.mapped++
	s.free = append(s.free, memory)
	return nil
}

// take returns an empty slot marked with tag.
func (s *slots) take(tag uint64) slot {
	s.mu.Lock()
	for len(s.free) == 0 {
		if s.mapped == slotCount || s.grow() != nil {
			s.freed.Wait()
		}
	}
	taken := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	s.mu.Unlock()

	// In this order, so that the last request is never seen under the new tag.
	clear(taken.buffer()[:inHeaderSize])
	taken.tag().Store(tag)
	return taken
}

func (s *slots) release(taken slot) {
	taken.tag().Store(0)
	s.mu.Lock()
	s.free = append(s.free, taken)
	s.mu.Unlock()
	s.freed.Signal()
}

// tryPin reports whether one more slot may stay with a handler, until unpin.
func (s *slots) tryPin() bool {
	if s.pinned.Add(1) <= maxPinned {
		return true
	}
	s.pinned.Add(-1)
	return false
}

func (s *slots) unpin(taken slot) {
	s.release(taken)
	s.pinned.Add(-1)
}

// readSlots returns copies of the requests with a tag in a predecessor's slots.
// It changes nothing, since those of other connections may have other successors.
func readSlots(fd int, tag uint64) ([][]byte, error) {
	var found [][]byte
	for offset := int64(0); ; offset += slotSize {
		var head [requestOffset + inHeaderSize]byte
		if n, err := unix.Pread(fd, head[:], offset); err != nil || n < len(head) {
			return found, err
		}
		size := header(head[requestOffset:]).size()
		if binary.NativeEndian.Uint64(head[:]) != tag || size < inHeaderSize || size > maxRequest {
			continue
		}
		message := make([]byte, size)
		if _, err := unix.Pread(fd, message, offset+requestOffset); err != nil {
			return nil, err
		}
		found = append(found, message)
	}
}
