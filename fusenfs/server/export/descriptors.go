package export

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Open holds f, and keeps its handle valid even with no name left, until Close.
func (f *File) Open() { f.Hold().opens.Add(1) }

// Close undoes Open.
func (f *File) Close() {
	f.opens.Add(-1)
	f.Release()
}

// descriptor returns one for the contents of a regular file. It stays open as long as f.
func (f *File) descriptor(access nfs.Access) (int, error) {
	if err := f.kind.NeedRegular(); err != nil {
		return -1, err
	}
	if runByRoot && access&nfs.WriteAccess != 0 {
		if err := f.clearSetID(); err != nil {
			return -1, err
		}
	}
	return f.reopen(access)
}

var runByRoot = os.Geteuid() == 0

// clearSetID does what the kernel does before anyone's write but root's.
func (f *File) clearSetID() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	stat, err := statx(f.fd)
	if err != nil || stat.Mode&setIDBits == 0 {
		return err
	}
	return unix.Chmod(procPath(f.fd), uint32(stat.Mode)&modeBits&^setIDBits)
}

func (f *File) reopen(access nfs.Access) (fd int, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.writer >= 0 {
		return f.writer, nil
	}
	slot, flags := &f.reader, unix.O_RDONLY
	if access&nfs.WriteAccess != 0 {
		slot, flags = &f.writer, unix.O_RDWR
	}
	if *slot < 0 {
		*slot, err = f.openAsOwner(flags)
	}
	return *slot, err
}

// openAsOwner opens a file of the server's user whatever its mode. A program may go on writing to a
// file that it created read-only, also across a restart, so NFS servers let the owner through.
// The caller holds f.mu, which keeps clients from seeing the borrowed mode.
func (f *File) openAsOwner(flags int) (int, error) {
	path := procPath(f.fd)
	stat, err := statx(f.fd)
	if err != nil {
		return -1, err
	}
	mode := uint32(stat.Mode) & modeBits
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if !errors.Is(err, unix.EACCES) || unix.Chmod(path, mode|0o600) != nil {
		return fd, err
	}
	fd, err = unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if restore := unix.Chmod(path, mode); restore != nil && err == nil {
		_ = unix.Close(fd)
		return -1, restore
	}
	return fd, err
}
