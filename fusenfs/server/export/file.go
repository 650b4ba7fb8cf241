package export

import (
	"container/list"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// idleTime bounds how long a descriptor keeps alive a file that was removed behind the server's back.
const idleTime = 30 * time.Second

// File is a file of any type. There is one File for an inode. Whoever is given one must Release it.
type File struct {
	tree *Tree
	id   identity
	kind nfs.FileType
	fd   int // O_PATH, unless the file was created through it

	wanted  atomic.Bool  // a client named it, so it is worth keeping open
	removed atomic.Bool  // its last name is gone
	opens   atomic.Int32 // which keep its handle valid after that

	// Guarded by Tree.mu.
	holds     int
	idleEntry *list.Element
	idleSince time.Time

	entries sync.Mutex // makes each addition to a directory atomic with its change attribute

	mu             sync.Mutex
	reader, writer int    // opened on demand; -1 until then
	otherPlace     place  // a second name, in case the recorded one is removed
	changeFloor    uint64 // the least change attribute to report
	changeSeen     uint64 // the highest that a client may know

	durability
}

// Handle returns the file's handle, which is the same under all its names.
func (f *File) Handle() nfs.Handle { return f.id.handle() }

// Type returns the kind of file.
func (f *File) Type() nfs.FileType { return f.kind }

// adopt takes over fd, and returns the File for the inode that it is open on.
func (t *Tree) adopt(fd int) (*File, error) {
	fresh, err := t.newFile(fd)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	t.mu.Lock()
	f := t.holdLocked(fresh.id.inode)
	if f == nil {
		t.files[fresh.id.inode] = fresh
	}
	t.mu.Unlock()
	if f == nil {
		return fresh, nil
	}
	_ = unix.Close(fd)
	return f, nil
}

func (t *Tree) newFile(fd int) (*File, error) {
	stat, err := statx(fd)
	if err != nil {
		return nil, err
	}
	f := &File{tree: t, fd: fd, kind: typeOf(stat.Mode), holds: 1, reader: -1, writer: -1}
	if f.kind == nfs.Directory && t.root != nil {
		// A Btrfs subvolume is no mount, but numbers its inodes by itself.
		root, err := statx(t.root.fd)
		if err != nil {
			return nil, err
		}
		if stat.Dev_major != root.Dev_major || stat.Dev_minor != root.Dev_minor || stat.Ino == t.state.inode {
			return nil, errHidden
		}
	}
	if f.id, err = t.state.Generation.identityOf(fd, "", &stat); err != nil {
		return nil, err
	}
	r, err := t.places.get(stat.Ino)
	f.changeFloor, f.changeSeen = r.changeFloor, max(r.changeFloor, nanoseconds(stat.Ctime))
	f.changes.Store(1) // an earlier process may have died between a change and its fsync
	return f, err
}

func (t *Tree) hold(inode uint64) *File {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.holdLocked(inode)
}

func (t *Tree) isOpen(inode uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.files[inode] != nil
}

func (t *Tree) holdLocked(inode uint64) *File {
	f := t.files[inode]
	if f == nil {
		return nil
	}
	if f.holds++; f.idleEntry != nil {
		t.idle.Remove(f.idleEntry)
		f.idleEntry = nil
	}
	return f
}

// Hold returns f, to be released once more.
func (f *File) Hold() *File { return f.tree.hold(f.id.inode) }

// Release ends a hold. It does nothing on nil.
func (f *File) Release() {
	if f != nil && f.letGo() {
		f.tree.evictOldest(false)
	}
}

// letGo reports whether too many files are idle now.
func (f *File) letGo() (crowded bool) {
	t := f.tree
	t.mu.Lock()
	f.holds--
	drop := f.holds == 0 && (f.removed.Load() || !f.wanted.Load() && !f.unstable.Load())
	if drop {
		delete(t.files, f.id.inode)
	} else if f.holds == 0 {
		f.idleEntry, f.idleSince = t.idle.PushFront(f), time.Now()
		crowded = t.idle.Len() > t.maxIdle
	}
	t.mu.Unlock()
	if drop {
		if f.removed.Load() {
			t.state.Generation.awaitNextGeneration(f.id)
		}
		f.closeDescriptors()
	}
	return crowded
}

// CloseIdle closes the files that have not been used for a while.
func (t *Tree) CloseIdle() {
	for more := true; more; {
		more = t.evictOldest(true)
	}
}

func (t *Tree) evictOldest(onlyIfOld bool) bool {
	t.mu.Lock()
	var f *File
	if last := t.idle.Back(); last != nil {
		if oldest := last.Value.(*File); !onlyIfOld || time.Since(oldest.idleSince) > idleTime {
			f = t.holdLocked(oldest.id.inode)
		}
	}
	t.mu.Unlock()
	if f == nil {
		return false
	}
	f.wanted.Store(false)
	if f.unstable.Load() {
		// With no descriptor open, the kernel may forget a writeback error before the COMMIT.
		_ = f.Sync()
	}
	f.letGo()
	return true
}

func (f *File) closeDescriptors() {
	_ = unix.Close(f.fd)
	for _, fd := range []int{f.reader, f.writer} {
		if fd >= 0 && fd != f.fd {
			_ = unix.Close(fd)
		}
	}
}
