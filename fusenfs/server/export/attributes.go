package export

import (
	"math"
	"os"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	modeBits  = 0o7777
	setIDBits = unix.S_ISUID | unix.S_ISGID
)

var fileTypes = map[uint16]nfs.FileType{
	unix.S_IFREG: nfs.Regular, unix.S_IFDIR: nfs.Directory, unix.S_IFLNK: nfs.Symlink, unix.S_IFIFO: nfs.FIFO,
	unix.S_IFSOCK: nfs.Socket, unix.S_IFBLK: nfs.BlockDevice, unix.S_IFCHR: nfs.CharDevice,
}

func typeOf(mode uint16) nfs.FileType { return fileTypes[mode&unix.S_IFMT] }

// Attr returns the file's attributes. Its file id is its inode number.
func (f *File) Attr() (nfs.Attr, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	stat, err := statx(f.fd)
	if err != nil {
		return nfs.Attr{}, err
	}
	return f.attrFrom(&stat), nil
}

// attrFrom needs f.mu to have been held since before stat was read.
func (f *File) attrFrom(stat *unix.Statx_t) nfs.Attr {
	attr := f.tree.attrOf(stat, f.changeFloor)
	f.changeSeen = max(f.changeSeen, attr.Change)
	return attr
}

func (t *Tree) attrOf(stat *unix.Statx_t, changeFloor uint64) nfs.Attr {
	timeOf := func(t unix.StatxTimestamp) nfs.Time { return nfs.Time{Sec: t.Sec, Nsec: t.Nsec} }
	return nfs.Attr{
		Type: typeOf(stat.Mode), Mode: uint32(stat.Mode) & modeBits, Nlink: stat.Nlink, UID: stat.Uid, GID: stat.Gid,
		RdevMajor: stat.Rdev_major, RdevMinor: stat.Rdev_minor, Size: stat.Size, Used: stat.Blocks * 512,
		FSID: t.FSID(), FileID: stat.Ino, Change: max(changeFloor, nanoseconds(stat.Ctime)),
		Atime: timeOf(stat.Atime), Mtime: timeOf(stat.Mtime), Ctime: timeOf(stat.Ctime), Birth: timeOf(stat.Btime),
	}
}

// ChangeAttr returns the change attribute, or zero, which no client has cached, if it cannot be read.
func (f *File) ChangeAttr() uint64 {
	attr, _ := f.Attr()
	return attr.Change
}

// changed follows every change to f. The change attribute is the ctime, but that may tick
// only every 10 ms: when it has not passed what a client may have seen, a floor makes up for it.
func (f *File) changed() {
	f.changes.Add(1)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.changeFloor > f.changeSeen {
		return
	}
	if stat, err := statx(f.fd); err == nil && nanoseconds(stat.Ctime) > f.changeSeen {
		return
	}
	f.changeFloor = f.changeSeen + 1
	if !f.removed.Load() {
		f.tree.places.update(f.id.inode, func(r *record) { r.changeFloor = f.changeFloor })
	}
}

// Allows reports whether the server's user has the access of unix.R_OK, W_OK and X_OK.
func (f *File) Allows(access uint32) bool { return unix.Access(procPath(f.fd), access) == nil }

// checkSet refuses, even to a server run by root, what would give a client more than the server's user has.
func checkSet(kind nfs.FileType, set nfs.SetAttr, now *nfs.Attr) error {
	switch {
	case set.UID != nil && int(*set.UID) != os.Geteuid() && (now == nil || *set.UID != now.UID),
		set.GID != nil && int(*set.GID) != os.Getegid() && (now == nil || *set.GID != now.GID),
		set.Mode != nil && *set.Mode&setIDBits != 0 && kind == nfs.Regular:
		return nfs.ErrPerm
	case set.Mode != nil && (*set.Mode > modeBits || kind == nfs.Symlink),
		set.Size != nil && kind != nfs.Regular && kind != nfs.Directory,
		!validTime(set.Atime), !validTime(set.Mtime):
		return nfs.ErrInval
	case set.Size != nil && kind == nfs.Directory:
		return nfs.ErrIsDir
	case set.Size != nil && *set.Size > math.MaxInt64:
		return nfs.ErrFBig
	}
	return nil
}

func validTime(t *nfs.SetTime) bool { return t == nil || t.Now || t.Time.Nsec < 1e9 }

// SetAttr changes attributes.
func (f *File) SetAttr(b *Batch, set nfs.SetAttr) error {
	now, err := f.Attr()
	if err != nil {
		return err
	}
	if err := checkSet(f.kind, set, &now); err != nil {
		return err
	}
	b.add(f)
	if set == (nfs.SetAttr{}) {
		return nil
	}
	defer f.changed()
	if !f.syncable() {
		// The nearest thing: a directory's fsync commits ext4's journal, and this change with it.
		b.add(f.tree.root)
		defer f.tree.root.changes.Add(1)
	}
	if set.Size != nil {
		fd, err := f.descriptor(nfs.WriteAccess)
		if err != nil {
			return err
		}
		if err := unix.Ftruncate(fd, int64(*set.Size)); err != nil {
			return err
		}
	}
	if set.UID != nil || set.GID != nil {
		if err := unix.Fchownat(f.fd, "", idOrKeep(set.UID), idOrKeep(set.GID), unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	if set.Mode != nil {
		if err := f.chmod(*set.Mode); err != nil {
			return err
		}
	}
	if set.Atime == nil && set.Mtime == nil {
		return nil
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, procPath(f.fd), []unix.Timespec{timespec(set.Atime), timespec(set.Mtime)}, 0)
}

func (f *File) chmod(mode uint32) error {
	f.mu.Lock() // see reopen
	defer f.mu.Unlock()
	return unix.Chmod(procPath(f.fd), mode)
}

func idOrKeep(id *uint32) int {
	if id == nil {
		return -1
	}
	return int(*id)
}

func timespec(t *nfs.SetTime) unix.Timespec {
	switch {
	case t == nil:
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	case t.Now:
		return unix.Timespec{Nsec: unix.UTIME_NOW}
	}
	return unix.Timespec{Sec: t.Time.Sec, Nsec: int64(t.Time.Nsec)}
}
