package export

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// ErrSearching means that a scan must finish before a handle can be found or called stale.
var ErrSearching = errors.New("still searching the export for a file")

var (
	errHidden    = errors.New("the server's own directory, or another filesystem")
	errUnplaced  = errors.New("no place is recorded")
	errMisplaced = errors.New("the file is not at its recorded place")
)

const searchPatience = 2 * time.Second

// Resolve returns the file that h names, or nfs.ErrStale if that no longer exists.
func (t *Tree) Resolve(h nfs.Handle) (*File, error) {
	id, err := parseHandle(h)
	if err != nil {
		return nil, err
	}
	f, err := t.find(id.inode)
	if err != nil {
		return nil, err
	}
	if f.id != id || f.checkRemoved() && f.opens.Load() == 0 {
		f.Release()
		return nil, nfs.ErrStale
	}
	f.wanted.Store(true)
	return f, nil
}

func (t *Tree) find(inode uint64) (*File, error) {
	if f := t.hold(inode); f != nil {
		return f, nil
	}
	for deadline := time.Now().Add(searchPatience); ; {
		before := t.scanner.progress()
		t.names.RLock()
		f, err := t.locate(inode)
		if errors.Is(err, errMisplaced) {
			t.scanner.distrust(inode)
		}
		t.names.RUnlock()
		switch {
		case !errors.Is(err, errUnplaced) && !errors.Is(err, errMisplaced):
			return f, err
		case before.complete() && before == t.scanner.progress():
			return nil, nfs.ErrStale
		}
		if err := t.scanner.await(deadline); err != nil {
			return nil, err
		}
	}
}

// locate climbs the table to a directory that is open, and comes down by name. The caller holds t.names.
func (t *Tree) locate(inode uint64) (*File, error) {
	type step struct {
		inode uint64
		name  string
	}
	var steps []step
	visited := map[uint64]bool{}
	f := t.hold(inode)
	for f == nil {
		r, err := t.places.get(inode)
		switch {
		case err != nil:
			return nil, err
		case r.place == place{} && steps == nil:
			return nil, errUnplaced
		case checkName(r.name) != nil || visited[inode]:
			return nil, errMisplaced
		}
		visited[inode] = true
		steps = append(steps, step{inode, r.name})
		inode = r.parent
		f = t.hold(inode)
	}
	for _, next := range slices.Backward(steps) {
		child, err := f.child(next.name)
		f.Release()
		if isAbsent(err) || err == nil && child.id.inode != next.inode {
			child.Release()
			return nil, errMisplaced
		} else if err != nil {
			return nil, err
		}
		f = child
	}
	return f, nil
}

func isAbsent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, errHidden)
}

// child opens one entry of a directory and records its place. The caller holds t.names.
func (f *File) child(name string) (*File, error) {
	fd, err := openBeneath(f.fd, name, unix.O_PATH, 0)
	if errors.Is(err, unix.EXDEV) {
		return nil, errHidden
	} else if err != nil {
		return nil, err
	}
	child, err := f.tree.adopt(fd)
	if err == nil {
		child.setPlace(place{f.id.inode, name})
	}
	return child, err
}

func (f *File) setPlace(at place) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if old := f.tree.places.set(f.id.inode, at); old != at {
		f.otherPlace = old
	}
}

// checkRemoved reports whether the file has no name left, and if so forgets its place.
func (f *File) checkRemoved() bool {
	if stat, err := statx(f.fd); err == nil && stat.Nlink == 0 && !f.removed.Swap(true) {
		f.tree.places.forget(f.id.inode)
	}
	return f.removed.Load()
}

// lostPlace follows the removal of the recorded name. The caller holds t.names exclusively.
func (f *File) lostPlace() {
	if f.checkRemoved() {
		return
	}
	f.changed()
	f.mu.Lock()
	defer f.mu.Unlock()
	// With no other name known, the wrong place stays: it starts a scan if the file is ever needed.
	if f.otherPlace != (place{}) {
		f.tree.places.set(f.id.inode, f.otherPlace)
		f.otherPlace = place{}
	}
}
