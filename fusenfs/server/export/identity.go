package export

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// ErrBadHandle is the answer to bytes that this server never gave out as a handle.
var ErrBadHandle = errors.New("not a handle of this server")

const (
	handleMagic = "FNS\x01" // the last byte is the version
	handleSize  = len(handleMagic) + 16
)

// identity tells a file from every other that had or will have its inode number.
type identity struct{ inode, generation uint64 }

func (id identity) handle() nfs.Handle {
	h := append(make([]byte, 0, handleSize), handleMagic...)
	return nfs.Handle(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(h, id.inode), id.generation))
}

func parseHandle(h nfs.Handle) (identity, error) {
	if len(h) != handleSize || h[:len(handleMagic)] != handleMagic {
		return identity{}, ErrBadHandle
	}
	body := []byte(h[len(handleMagic):])
	return identity{binary.BigEndian.Uint64(body), binary.BigEndian.Uint64(body[8:])}, nil
}

type generationSource string

const (
	// Anyone may ask for the kernel's handle of a file, though only root may open one.
	fromKernelHandle generationSource = "kernel-handle"
	// Overlayfs has no such handles, and older seccomp profiles forbid the call.
	fromBirthTime generationSource = "birth-time"
)

func chooseGeneration(fd int) (generationSource, error) {
	for _, source := range []generationSource{fromKernelHandle, fromBirthTime} {
		if _, err := source.identify(fd); err == nil {
			return source, nil
		}
	}
	return "", errors.New("this filesystem has neither file handles nor birth times, so a reused inode would pass for the old file; use ext4, XFS or Btrfs")
}

func (s generationSource) identify(fd int) (identity, error) {
	stat, err := statx(fd)
	if err != nil {
		return identity{}, err
	}
	return s.identityOf(fd, "", &stat)
}

func (s generationSource) identityOf(fd int, name string, stat *unix.Statx_t) (identity, error) {
	switch {
	case s == fromKernelHandle:
		handle, _, err := unix.NameToHandleAt(fd, name, unix.AT_EMPTY_PATH)
		if err != nil {
			return identity{}, err
		}
		return identity{stat.Ino, generationOfHandle(handle.Bytes())}, nil
	case s == fromBirthTime && stat.Mask&unix.STATX_BTIME != 0:
		return identity{stat.Ino, nanoseconds(stat.Btime)}, nil
	}
	return identity{}, fmt.Errorf("inode %d has no %s", stat.Ino, s)
}

func generationOfHandle(kernelHandle []byte) uint64 {
	sum := sha256.Sum256(kernelHandle)
	return binary.BigEndian.Uint64(sum[:])
}

// awaitNextGeneration returns once a new file with id's inode number could not have its
// generation too. Birth times come from a clock that ticks as seldom as every 10 ms.
func (s generationSource) awaitNextGeneration(id identity) {
	for range 20 {
		var now unix.Timespec
		if s != fromBirthTime || unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) != nil || uint64(now.Nano()) > id.generation {
			return
		}
		time.Sleep(time.Millisecond)
	}
}
