package property_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// operation is one system call, or a few that belong together, on a tree.
type operation struct {
	Call         string
	Tree         string // the directory that Path and Other start from
	Path, Other  string
	Slot         int // which of the user's open files
	Flags        int
	Mode         uint32
	UID, GID     int
	Offset, Size int64
	Seed         byte
}

func (o operation) path() string  { return filepath.Join(o.Tree, o.Path) }
func (o operation) other() string { return filepath.Join(o.Tree, o.Other) }
func (o operation) data() []byte  { return lab.Data(o.Seed, int(o.Size)) }

type slot struct {
	tree  string
	index int
}

// openFiles belongs to the child process of one user.
var openFiles = map[slot]int{}

func (o operation) fd() int {
	if fd, ok := openFiles[slot{o.Tree, o.Slot}]; ok {
		return fd
	}
	return -1
}

// apply describes the outcome in a way that does not depend on the tree.
var apply = lab.NewFunc(func(o operation) (string, error) {
	unix.Umask(0)
	outcome, err := o.observe()
	if errors.Is(err, errChanges) {
		err = o.change()
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return unix.ErrnoName(errno), nil
	}
	return "ok " + outcome, err
})

var errChanges = errors.New("not a call that only observes")

func (o operation) observe() (string, error) {
	var stat unix.Stat_t
	switch o.Call {
	case "lstat":
		err := unix.Lstat(o.path(), &stat)
		return describe(stat), err
	case "fstat":
		err := unix.Fstat(o.fd(), &stat)
		return describe(stat), err
	case "readlink":
		return os.Readlink(o.path())
	case "readdir":
		entries, err := os.ReadDir(o.path())
		return fmt.Sprint(entries), err
	case "pread":
		data := make([]byte, o.Size)
		n, err := unix.Pread(o.fd(), data, o.Offset)
		return digest(data[:max(n, 0)]), err
	case "walk":
		return walk(o.Tree)
	}
	return "", errChanges
}

func (o operation) change() error {
	switch o.Call {
	case "open":
		return o.open()
	case "close":
		defer delete(openFiles, slot{o.Tree, o.Slot})
		return unix.Close(o.fd())
	case "pwrite":
		n, err := unix.Pwrite(o.fd(), o.data(), o.Offset)
		if err == nil && int64(n) != o.Size {
			return fmt.Errorf("wrote %d bytes of %d", n, o.Size)
		}
		return err
	case "mmap":
		return o.writeMapped()
	case "fsync":
		return unix.Fsync(o.fd())
	case "ftruncate":
		return unix.Ftruncate(o.fd(), o.Offset)
	case "fchmod":
		return unix.Fchmod(o.fd(), o.Mode)
	case "truncate":
		return unix.Truncate(o.path(), o.Offset)
	case "chmod":
		return unix.Chmod(o.path(), o.Mode)
	case "lchown":
		return unix.Lchown(o.path(), o.UID, o.GID)
	case "utimes":
		when := unix.Timespec{Sec: int64(o.Seed), Nsec: o.Offset}
		return unix.UtimesNanoAt(unix.AT_FDCWD, o.path(), []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
	case "mkdir":
		return unix.Mkdir(o.path(), o.Mode)
	case "mkfifo":
		return unix.Mkfifo(o.path(), o.Mode)
	case "symlink":
		return unix.Symlink(o.Other, o.path())
	case "link":
		return unix.Link(o.path(), o.other())
	case "rename":
		return unix.Rename(o.path(), o.other())
	case "unlink":
		return unix.Unlink(o.path())
	case "rmdir":
		return unix.Rmdir(o.path())
	}
	return fmt.Errorf("unknown call %q", o.Call)
}

// open keeps only regular files open.
func (o operation) open() error {
	fd, err := unix.Open(o.path(), o.Flags|unix.O_NONBLOCK, o.Mode)
	if err != nil {
		return err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return errors.Join(err, unix.Close(fd), unix.EBADF)
	}
	openFiles[slot{o.Tree, o.Slot}] = fd
	return nil
}

func (o operation) writeMapped() error {
	var stat unix.Stat_t
	if err := unix.Fstat(o.fd(), &stat); err != nil {
		return err
	}
	memory, err := unix.Mmap(o.fd(), 0, int(stat.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	copy(memory[o.Offset%stat.Size:], o.data())
	return errors.Join(unix.Msync(memory, unix.MS_SYNC), unix.Munmap(memory))
}

func describe(stat unix.Stat_t) string {
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		stat.Size = 0
	}
	mtime := "recent"
	// Only utimes gives so early a time, and Ganesha ignores it on a symlink.
	if stat.Mtim.Sec < 256 && stat.Mode&unix.S_IFMT != unix.S_IFLNK {
		mtime = fmt.Sprint(stat.Mtim)
	}
	return fmt.Sprintf("mode=%o owner=%d:%d links=%d size=%d mtime=%s", stat.Mode, stat.Uid, stat.Gid, stat.Nlink, stat.Size, mtime)
}

func digest(data []byte) string { return fmt.Sprintf("%d bytes %.6x", len(data), sha256.Sum256(data)) }

// walk describes a whole tree, with its contents and which names are the same file.
func walk(tree string) (string, error) {
	var b strings.Builder
	firstName := map[uint64]string{}
	err := filepath.WalkDir(tree, func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err = errors.Join(err, unix.Lstat(path, &stat)); err != nil {
			return err
		}
		name := "." + strings.TrimPrefix(path, tree)
		if firstName[stat.Ino] == "" {
			firstName[stat.Ino] = name
		}
		var content string
		switch entry.Type() {
		case 0:
			var data []byte
			data, err = os.ReadFile(path)
			content = digest(data)
		case fs.ModeSymlink:
			content, err = os.Readlink(path)
		}
		fmt.Fprintf(&b, "\n%s (%s) %s %s", name, firstName[stat.Ino], describe(stat), content)
		return err
	})
	return b.String(), err
}
