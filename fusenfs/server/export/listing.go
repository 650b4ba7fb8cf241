package export

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Cookies are the kernel's own offsets, so they are as stable as a local telldir.
// NFS reserves 0, 1 and 2 (RFC 8881 section 18.23.3): those offsets move up here.
const lowCookies = 1 << 62

type dirent struct {
	inode, next uint64
	kind        uint8
	name        string
}

// List calls visit for each entry after cookie, until it returns false. It must not look up or change any name.
func (f *File) List(cookie uint64, visit func(name string, cookie uint64, file nfs.Entry) (bool, error)) (eof bool, err error) {
	if err := f.kind.NeedDir(); err != nil {
		return false, err
	}
	if cookie-lowCookies <= 2 {
		cookie -= lowCookies
	}
	return f.readEntries(cookie, 0, func(entry dirent) (bool, error) {
		if entry.name == draftName {
			return true, nil
		}
		child, err := f.describe(entry)
		if isAbsent(err) {
			return true, nil
		} else if err != nil {
			return false, err
		}
		if entry.next <= 2 {
			entry.next += lowCookies
		}
		return visit(entry.name, entry.next, child)
	})
}

// describe also records the entry's place. The caller holds Tree.names.
func (f *File) describe(entry dirent) (nfs.Entry, error) {
	if described, ok := f.describeByName(entry); ok {
		return described, nil
	}
	child, err := f.child(entry.name)
	if err != nil {
		return nfs.Entry{}, err
	}
	defer child.Release()
	attr, err := child.Attr()
	return nfs.Entry{Handle: child.Handle(), Attr: attr}, err
}

// describeByName saves opening the entry. It declines directories and mount points, which may be hidden.
// If the name is replaced on the server between two calls, the handle matches neither file.
func (f *File) describeByName(entry dirent) (described nfs.Entry, ok bool) {
	t := f.tree
	if entry.kind == unix.DT_DIR {
		return described, false
	}
	if open := t.hold(entry.inode); open != nil {
		defer open.Release()
		return f.describeOpen(entry, open)
	}
	known, err := t.places.get(entry.inode)
	if err != nil {
		return described, false
	}
	stat, ok := f.statPlainEntry(entry)
	if !ok {
		return described, false
	}
	id, err := t.state.Generation.identityOf(f.fd, entry.name, &stat)
	if err != nil || t.isOpen(entry.inode) {
		return described, false
	}
	if at := (place{f.id.inode, entry.name}); at != known.place {
		t.places.set(entry.inode, at)
	}
	return nfs.Entry{Handle: id.handle(), Attr: t.attrOf(&stat, known.changeFloor)}, true
}

// describeOpen is for a file that is open: only it knows its mode and change attribute while these are changing.
func (f *File) describeOpen(entry dirent, open *File) (described nfs.Entry, ok bool) {
	open.mu.Lock()
	stat, ok := f.statPlainEntry(entry)
	if ok {
		described = nfs.Entry{Handle: open.Handle(), Attr: open.attrFrom(&stat)}
	}
	open.mu.Unlock()
	if ok {
		open.setPlace(place{f.id.inode, entry.name})
	}
	return described, ok
}

// statPlainEntry fails unless the name still leads to the listed inode, and that is no directory or mount point.
func (f *File) statPlainEntry(entry dirent) (stat unix.Statx_t, ok bool) {
	stat, err := statxAt(f.fd, entry.name)
	unmounted := stat.Attributes_mask&^stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 // Linux tells since 5.8
	return stat, err == nil && unmounted && stat.Ino == entry.inode && typeOf(stat.Mode) != nfs.Directory
}

// readEntries calls visit with Tree.names held, but lets go of that between batches.
func (f *File) readEntries(offset uint64, statusFlags int, visit func(dirent) (bool, error)) (eof bool, err error) {
	fd, err := unix.Open(procPath(f.fd), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false, err
	}
	defer func() { _ = unix.Close(fd) }()
	if statusFlags != 0 {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, statusFlags) // only the directory's owner may set O_NOATIME
	}
	if _, err := unix.Seek(fd, int64(offset), io.SeekStart); err != nil {
		return false, nfs.ErrBadCookie
	}
	buf := make([]byte, 8<<10)
	for more := true; more && err == nil; {
		more, err = f.readBatch(fd, buf, visit)
	}
	if errors.Is(err, io.EOF) {
		return true, nil
	}
	return false, err
}

func (f *File) readBatch(fd int, buf []byte, visit func(dirent) (bool, error)) (more bool, err error) {
	f.tree.names.RLock()
	defer f.tree.names.RUnlock()
	n, err := unix.Getdents(fd, buf)
	if err != nil {
		return false, err
	} else if n == 0 {
		return false, io.EOF
	}
	for rest := buf[:n]; len(rest) > 0; { // of struct linux_dirent64
		size := binary.NativeEndian.Uint16(rest[16:])
		name, _, _ := bytes.Cut(rest[19:size], []byte{0})
		entry := dirent{binary.NativeEndian.Uint64(rest), binary.NativeEndian.Uint64(rest[8:]), rest[18], string(name)}
		rest = rest[size:]
		if checkName(entry.name) != nil {
			continue
		}
		if more, err := visit(entry); !more || err != nil {
			return false, err
		}
	}
	return true, nil
}
