package lab

import (
	"testing"

	"golang.org/x/sys/unix"
)

// File is a descriptor in a Process. Each method is one system call, and returns its errno.
// Like any program that catches signals, it tries again after EINTR.
type File struct {
	FD int
	p  *Process
}

type fileCall struct {
	FD, Command int
	Path        string
	Offset      int64
	Data        []byte
	Lock        unix.Flock_t
}

func fileFunc[Out any](f func(fileCall) (Out, error)) Func[fileCall, Out] {
	return NewFunc(func(c fileCall) (Out, error) {
		for {
			if out, err := f(c); err != unix.EINTR { //nolint:errorlint // a bare errno
				return out, err
			}
		}
	})
}

var (
	openFile = fileFunc(func(c fileCall) (int, error) { return unix.Open(c.Path, c.Command|unix.O_CLOEXEC, 0o666) })
	readAt   = fileFunc(func(c fileCall) ([]byte, error) {
		data := make([]byte, c.Command)
		n, err := unix.Pread(c.FD, data, c.Offset)
		return data[:max(n, 0)], err
	})
	write     = fileFunc(func(c fileCall) (int, error) { return unix.Write(c.FD, c.Data) })
	writeAt   = fileFunc(func(c fileCall) (int, error) { return unix.Pwrite(c.FD, c.Data, c.Offset) })
	truncate  = fileFunc(func(c fileCall) (None, error) { return None{}, unix.Ftruncate(c.FD, c.Offset) })
	syncFile  = fileFunc(func(c fileCall) (None, error) { return None{}, unix.Fsync(c.FD) })
	flockFile = fileFunc(func(c fileCall) (None, error) { return None{}, unix.Flock(c.FD, c.Command) })
	closeFile = NewFunc(func(fd int) (None, error) { return None{}, unix.Close(fd) })
	statFile  = fileFunc(func(c fileCall) (stat unix.Stat_t, err error) {
		err = unix.Fstat(c.FD, &stat)
		return stat, err
	})
	lockFile = fileFunc(func(c fileCall) (unix.Flock_t, error) {
		err := unix.FcntlFlock(uintptr(c.FD), c.Command, &c.Lock)
		return c.Lock, err
	})
)

// TryOpen opens a file. A new one gets mode 0644.
func (p *Process) TryOpen(path string, flags int) (File, error) {
	fd, err := openFile.Call(p, fileCall{Path: path, Command: flags})
	return File{fd, p}, err
}

// Open is TryOpen, but a failure ends the test.
func (p *Process) Open(t testing.TB, path string, flags int) File {
	t.Helper()
	f, err := p.TryOpen(path, flags)
	if err != nil {
		t.Fatalf("open %s: %v", path, err)
	}
	return f
}

// ReadAt reads up to size bytes.
func (f File) ReadAt(size int, offset int64) ([]byte, error) {
	return readAt.Call(f.p, fileCall{FD: f.FD, Command: size, Offset: offset})
}

// Write writes all of data at the file's position.
func (f File) Write(data []byte) error {
	for len(data) > 0 {
		n, err := write.Call(f.p, fileCall{FD: f.FD, Data: data})
		if err != nil {
			return err
		}
		data = data[n:]
	}
	return nil
}

// WriteAt writes all of data at offset.
func (f File) WriteAt(data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := writeAt.Call(f.p, fileCall{FD: f.FD, Data: data, Offset: offset})
		if err != nil {
			return err
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

// Truncate is ftruncate(2).
func (f File) Truncate(size int64) error {
	_, err := truncate.Call(f.p, fileCall{FD: f.FD, Offset: size})
	return err
}

// Sync is fsync(2).
func (f File) Sync() error {
	_, err := syncFile.Call(f.p, fileCall{FD: f.FD})
	return err
}

// Close is close(2).
func (f File) Close() error {
	_, err := closeFile.Call(f.p, f.FD)
	return err
}

// Stat is fstat(2).
func (f File) Stat() (unix.Stat_t, error) { return statFile.Call(f.p, fileCall{FD: f.FD}) }

// Flock is flock(2).
func (f File) Flock(how int) error {
	_, err := flockFile.Call(f.p, fileCall{FD: f.FD, Command: how})
	return err
}

// Lock is fcntl(2) with a command such as F_SETLK or F_OFD_SETLKW, and a kind such as F_WRLCK.
// A length of 0 reaches to the end of any file.
func (f File) Lock(command int, kind int16, start, length int64) error {
	_, err := lockFile.Call(f.p, fileCall{FD: f.FD, Command: command, Lock: unix.Flock_t{Type: kind, Start: start, Len: length}})
	return err
}

// Conflict is fcntl(2) with F_GETLK.
func (f File) Conflict(kind int16, start, length int64) (unix.Flock_t, error) {
	return lockFile.Call(f.p, fileCall{FD: f.FD, Command: unix.F_GETLK, Lock: unix.Flock_t{Type: kind, Start: start, Len: length}})
}
