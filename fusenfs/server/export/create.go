package export

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Create makes a file of any type but a device in f. It fails with EEXIST if the name is taken.
func (f *File) Create(b *Batch, name string, what nfs.Object) (*File, Change, error) {
	if err := f.checkNewEntry(name); err != nil {
		return nil, Change{}, err
	}
	if what.Type == nfs.Symlink {
		what.Set.Mode = nil
	}
	if err := checkSet(what.Type, what.Set, nil); err != nil {
		return nil, Change{}, err
	}
	if !f.tree.syncCoversName || what.Type != nfs.Regular && what.Type != nfs.Directory {
		b.add(f)
	}
	var child *File
	var opened error
	change, err := f.addEntry(func() error {
		fd, err := f.makeEntry(name, what)
		if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EXDEV) {
			b.add(f) // this may be a retry, whose first attempt died before its fsync
			return f.whyTaken(name)
		} else if err != nil {
			return err
		}
		if fd < 0 {
			child, opened = f.child(name)
		} else if child, opened = f.tree.adopt(fd); opened == nil {
			child.setPlace(place{f.id.inode, name})
		}
		return nil
	})
	if err != nil {
		return nil, Change{}, err
	} else if opened != nil {
		return nil, Change{}, opened
	}
	child.wanted.Store(true)
	if err := child.finishCreation(b, what.Set); err != nil {
		child.Release()
		return nil, Change{}, err
	}
	return child, change, nil
}

// whyTaken never says that a name exists if a lookup would deny it.
func (f *File) whyTaken(name string) error {
	child, err := f.child(name)
	if child.Release(); errors.Is(err, errHidden) {
		return nfs.ErrAccess
	}
	return unix.EEXIST
}

// makeEntry returns a descriptor for a regular file, and -1 for the other types.
func (f *File) makeEntry(name string, what nfs.Object) (int, error) {
	mode := uint32(0o644)
	if what.Set.Mode != nil {
		mode = *what.Set.Mode
	} else if what.Type == nfs.Directory {
		mode = 0o755
	}
	switch what.Type {
	case nfs.Regular:
		return openBeneath(f.fd, name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, mode)
	case nfs.Directory:
		return -1, unix.Mkdirat(f.fd, name, mode)
	case nfs.Symlink:
		if what.Target == "" || strings.Contains(what.Target, "\x00") {
			return -1, nfs.ErrInval
		}
		return -1, unix.Symlinkat(what.Target, f.fd, name)
	case nfs.FIFO:
		return -1, unix.Mknodat(f.fd, name, unix.S_IFIFO|mode, 0)
	case nfs.Socket:
		return -1, unix.Mknodat(f.fd, name, unix.S_IFSOCK|mode, 0)
	case nfs.BlockDevice, nfs.CharDevice:
		return -1, nfs.ErrPerm
	}
	return -1, nfs.ErrBadType
}

func (f *File) finishCreation(b *Batch, set nfs.SetAttr) error {
	stat, err := statx(f.fd)
	if err != nil {
		return err
	}
	if flags, err := unix.FcntlInt(uintptr(f.fd), unix.F_GETFL, 0); err == nil && flags&unix.O_ACCMODE == unix.O_RDWR {
		f.mu.Lock()
		if f.writer < 0 {
			f.writer = f.fd
		}
		f.mu.Unlock()
	}
	if set.Mode != nil && f.kind == nfs.Directory {
		set.Mode = new(*set.Mode | uint32(stat.Mode)&unix.S_ISGID) // inherited from the parent
	}
	// The mode is set again only if the umask or a default ACL changed it.
	if set.Mode != nil && *set.Mode == uint32(stat.Mode)&modeBits {
		set.Mode = nil
	}
	if set.Size != nil && *set.Size == 0 {
		set.Size = nil
	}
	return f.SetAttr(b, set)
}
