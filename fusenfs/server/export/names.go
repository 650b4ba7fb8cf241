package export

import (
	"cmp"
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// The longest name and symlink target, in bytes.
const (
	MaxName   = 255
	MaxTarget = 4095
)

// Change holds a directory's change attribute just before and just after one operation.
type Change struct{ Before, After uint64 }

func checkName(name string) error {
	switch {
	case name == "":
		return nfs.ErrInval
	case len(name) > MaxName:
		return nfs.ErrNameTooLong
	case name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return nfs.ErrBadName
	}
	return nil
}

func (f *File) checkEntry(name string) error { return cmp.Or(f.kind.NeedDir(), checkName(name)) }

func (f *File) checkNewEntry(name string) error {
	if f == f.tree.root && name == StateName || name == draftName {
		return nfs.ErrAccess
	}
	return f.checkEntry(name)
}

// visibleChild is child for a name that a client sent.
func (f *File) visibleChild(name string) (*File, error) {
	if err := f.checkEntry(name); err != nil {
		return nil, err
	}
	if name == draftName {
		return nil, unix.ENOENT
	}
	child, err := f.child(name)
	if errors.Is(err, errHidden) {
		return nil, unix.ENOENT
	}
	return child, err
}

// Lookup returns an entry of a directory.
func (f *File) Lookup(name string) (*File, error) {
	f.tree.names.RLock()
	defer f.tree.names.RUnlock()
	child, err := f.visibleChild(name)
	if err == nil {
		child.wanted.Store(true)
	}
	return child, err
}

// Parent returns the directory above a directory.
func (f *File) Parent() (*File, error) {
	if err := f.kind.NeedDir(); err != nil {
		return nil, err
	}
	if f == f.tree.root {
		return nil, nfs.ErrNoEnt
	}
	var above unix.Stat_t
	if err := unix.Fstatat(f.fd, "..", &above, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return nil, err
	}
	// Never open "..": someone on the server may have moved f out of the export.
	return f.tree.find(above.Ino)
}

// Target returns what a symlink holds.
func (f *File) Target() (string, error) {
	if f.kind != nfs.Symlink {
		return "", nfs.ErrWrongType
	}
	buf := make([]byte, MaxTarget+1)
	n, err := unix.Readlinkat(f.fd, "", buf)
	return string(buf[:max(n, 0)]), err
}

// Link gives file another name in f.
func (f *File) Link(b *Batch, name string, file *File) (Change, error) {
	if err := f.checkNewEntry(name); err != nil {
		return Change{}, err
	}
	if file.kind == nfs.Directory {
		return Change{}, nfs.ErrIsDir
	}
	b.add(f)
	b.add(file)
	return f.addEntry(name, false, func() error {
		if err := unix.Linkat(unix.AT_FDCWD, procPath(file.fd), f.fd, name, unix.AT_SYMLINK_FOLLOW); err != nil {
			return err
		}
		file.setPlace(place{f.id.inode, name})
		file.changed()
		return nil
	})
}

func (f *File) addEntry(name string, newFile bool, add func() error) (Change, error) {
	f.tree.names.RLock()
	defer f.tree.names.RUnlock()
	f.entries.Lock()
	defer f.entries.Unlock()
	before := f.ChangeAttr()
	if err := f.grow(name, newFile, add); err != nil {
		return Change{}, err
	}
	f.changed()
	return Change{before, f.ChangeAttr()}, nil
}

// Remove removes a name of any kind; a directory must be empty.
func (f *File) Remove(b *Batch, name string) (Change, error) {
	if err := f.checkEntry(name); err != nil {
		return Change{}, err
	}
	b.add(f)
	var victim *File
	defer func() { b.releaseLater(victim) }() // outside the lock
	f.tree.names.Lock()
	defer f.tree.names.Unlock()
	victim, err := f.visibleChild(name)
	if err == nil {
		err = b.guard(victim)
	}
	if err != nil {
		return Change{}, err
	}
	before, flags := f.ChangeAttr(), 0
	if victim.kind == nfs.Directory {
		flags = unix.AT_REMOVEDIR
	}
	if err := victim.despiteDraft(func() error { return unix.Unlinkat(f.fd, name, flags) }); err != nil {
		return Change{}, err
	}
	victim.lostPlace()
	f.changed()
	return Change{before, f.ChangeAttr()}, nil
}

// Rename moves an entry of f, and replaces whatever had the new name. The reserve never stops it,
// since removing a claim or an open file begins with one.
func (f *File) Rename(b *Batch, name string, to *File, newName string) (source, target Change, err error) {
	if err := errors.Join(f.checkEntry(name), to.checkNewEntry(newName)); err != nil {
		return source, target, err
	}
	b.add(to)
	b.add(f)
	var moved, victim *File
	defer func() { moved.Release(); b.releaseLater(victim) }()
	f.tree.names.Lock()
	defer f.tree.names.Unlock()
	if moved, err = f.visibleChild(name); err != nil {
		return source, target, err
	}
	if victim, err = to.child(newName); errors.Is(err, errHidden) {
		return source, target, nfs.ErrAccess
	} else if err != nil && !errors.Is(err, unix.ENOENT) {
		return source, target, err
	}
	if err := cmp.Or(b.guard(moved), b.guard(victim)); err != nil {
		return source, target, err
	}
	source.Before, target.Before = f.ChangeAttr(), to.ChangeAttr()
	if moved != victim { // rename(2) leaves two names of one file alone
		if err := victim.despiteDraft(func() error { return unix.Renameat(f.fd, name, to.fd, newName) }); err != nil {
			return source, target, err
		}
		f.tree.places.set(moved.id.inode, place{to.id.inode, newName})
		if victim != nil {
			victim.lostPlace()
		}
		if moved.kind == nfs.Directory {
			f.tree.scanner.include(moved.id.inode)
		}
		moved.changed()
		f.changed()
		to.changed()
	}
	source.After, target.After = f.ChangeAttr(), to.ChangeAttr()
	return source, target, nil
}
