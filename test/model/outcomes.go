package model

import (
	"maps"
	"path"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// trial works out how one call may end.
type trial struct {
	*checker
	*Call
	now, lately span // when it may have looked at what must be current, and at what may be cached

	errnos set[syscall.Errno] // zero is among them only if what the call showed is right too
	seen   set[*file]         // those that it may have shown
}

func (t *trial) allow(when bool, errnos ...syscall.Errno) bool {
	if when {
		t.errnos.add(errnos...)
	}
	return when
}

// require notes that a test of a file's owner may fail, and reports whether it may pass.
func (t *trial) require(f *file, during span, errno syscall.Errno, test func(Owner) bool) bool {
	passes, fails := t.owners(f, during, t.Call).decide(test)
	t.allow(fails, errno)
	return passes
}

func (t *trial) access(f *file, during span, access uint32) bool {
	return t.User.UID == 0 || t.require(f, during, syscall.EACCES, func(o Owner) bool { return t.User.May(o, access) })
}

// entry is a name in one of the directories that a path may lead to.
type entry struct {
	dir *file
	*register[*file]
}

// walk needs the permission of the last directory only: those above it are open to all.
func (t *trial) walk(p string) (entries []entry) {
	dirs, mayBeGone := t.directories(path.Dir(p), t.lately, t.Call)
	t.allow(mayBeGone, syscall.ENOENT, syscall.ESTALE)
	for _, dir := range dirs {
		if t.access(dir, t.lately, unix.X_OK) {
			entries = append(entries, entry{dir, dir.name(path.Base(p))})
		}
	}
	return entries
}

// find returns the files that a name may have had during a span. The kernel tries only twice, so a
// name that changes under the call can end it with ESTALE.
func (t *trial) find(e entry, during span) set[*file] {
	t.allow(e.read(t.lately, t.Call).has(nil), syscall.ENOENT)
	isOpen := t.Op == Open || t.Op == OpenOrCreate
	t.allow(e.changes(t.now, t.Call) && (!isOpen || e.read(t.now, t.Call).has(nil)), syscall.ESTALE)
	return existing(e.read(during, t.Call))
}

func (t *trial) run() {
	t.allow(t.Full && !slices.Contains([]Op{Unlink, Rmdir, Open, Stat, List}, t.Op), syscall.ENOSPC)
	switch t.Op {
	case ApplyGroup:
		t.allow(true, 0)
		return
	case List:
		t.list()
		return
	}
	if t.Path == "." {
		t.shows(t.root, t.lately)
		return
	}
	for _, e := range t.walk(t.Path) {
		switch t.Op {
		case Create, Mkdir, Symlink:
			if t.mayAdd(e) {
				t.shows(t.made[t.Call], t.now)
			}
		case Open, OpenOrCreate:
			t.open(e)
		case Stat:
			for _, f := range t.find(e, t.lately) {
				t.shows(f, t.lately)
			}
		case Chmod, Chown:
			t.setattr(e)
		case Link:
			t.link(e)
		case Unlink, Rmdir:
			for _, f := range t.find(e, t.now) {
				t.allow(t.mayRemove(e.dir, f) && t.mayBeEmpty(f), 0)
			}
			t.refuseCached(e)
		case Rename:
			t.rename(e)
		}
	}
}

// shows allows success if the call's attributes and content may be this file's.
func (t *trial) shows(f *file, during span) {
	if f == nil {
		return
	}
	if a := t.Attr; a != nil && (a.Type != f.fileType || f.ino != 0 && a.Ino != f.ino || !t.owners(f, during, t.Call).has(a.Owner)) {
		return
	}
	if t.Moved && t.Op != Create && t.Content != f.content {
		if written := f.maker == nil || f.maker.Moved && f.maker.End < during.from; written || t.Content != "" {
			return
		}
	}
	t.errnos.add(0)
	t.seen.add(f)
}

func (t *trial) mayChange(dir *file) bool { return t.access(dir, t.lately, unix.W_OK|unix.X_OK) }

func (t *trial) mayAdd(e entry) bool {
	t.allow(t.Op != OpenOrCreate && len(existing(e.read(t.lately, t.Call))) > 0, syscall.EEXIST)
	return e.read(t.lately, t.Call).has(nil) && t.mayChange(e.dir) && e.read(t.now, t.Call).has(nil)
}

func (t *trial) open(e entry) {
	access := uint32(unix.R_OK)
	if t.Write {
		access = unix.W_OK
	}
	for _, f := range t.find(e, t.now) {
		if f.is(syscall.S_IFREG) && t.access(f, t.now, access) {
			t.shows(f, t.now)
		}
	}
	for _, f := range e.read(t.lately, t.Call) {
		if t.allow(f.is(syscall.S_IFLNK), syscall.ELOOP); t.Errno == syscall.EACCES && f.is(syscall.S_IFREG) && t.isOpenOnNode(f) {
			t.access(f, t.lately, access)
		}
	}
	if t.Op == OpenOrCreate && t.mayAdd(e) {
		t.shows(t.made[t.Call], t.now)
	}
}

// isOpenOnNode reports whether another call may have the file open. The plugin must then take the
// GETATTR that comes before a refusal for an fstat, which it cannot send back.
func (t *trial) isOpenOnNode(f *file) bool {
	return slices.ContainsFunc(t.history, func(c *Call) bool {
		opened := c.Errno == 0 && (c.Op == Create || c.Op == Open || c.Op == OpenOrCreate)
		return opened && c.Node == t.Node && (span{c.Start, c.End + c.Closing}).overlaps(t.span()) && (c.Attr == nil || f.ino == 0 || c.Attr.Ino == f.ino)
	})
}

func (t *trial) setattr(e entry) {
	u := t.User
	for _, f := range t.find(e, t.lately) {
		if t.allow(t.Op == Chmod && f.is(syscall.S_IFLNK), syscall.ENOENT) {
			continue
		}
		t.allow(t.require(f, t.lately, syscall.EPERM, func(o Owner) bool {
			mayGive := (t.UID == Keep || t.UID == o.UID) && (t.GID == Keep || t.GID == o.GID || u.In(t.GID))
			return u.UID == 0 || u.UID == o.UID && (t.Op == Chmod || mayGive)
		}), 0)
	}
}

func (t *trial) link(from entry) {
	t.allow(from.changes(t.lately, t.Call), syscall.ENOENT) // the cached file may have no name left
	for _, f := range t.find(from, t.lately) {
		// The kernel refuses some of these if fs.protected_hardlinks is set.
		t.require(f, t.lately, syscall.EPERM, func(o Owner) bool { return t.User.UID == 0 || t.User.UID == o.UID })
		for _, to := range t.walk(t.To) {
			t.allow(t.mayAdd(to), 0)
		}
	}
}

func (t *trial) mayRemove(dir, f *file) bool {
	if !t.mayChange(dir) {
		return false
	}
	uid, during := t.User.UID, t.now
	if f.is(syscall.S_IFDIR) {
		during = t.lately
	}
	free, guarded := t.owners(dir, t.lately, t.Call).decide(func(o Owner) bool { return uid == 0 || uid == o.UID || o.Mode&syscall.S_ISVTX == 0 })
	return guarded && t.require(f, during, syscall.EPERM, func(o Owner) bool { return o.UID == uid }) || free
}

// refuseCached allows the refusals that the kernel makes without asking. In a sticky directory it
// keeps the names of directories, and those that it was given before it knew of the sticky bit.
func (t *trial) refuseCached(e entry) {
	t.mayChange(e.dir)
	_, wasPlain := t.owners(e.dir, span{t.lately.from - lag, t.End}, t.Call).decide(func(o Owner) bool { return o.Mode&syscall.S_ISVTX != 0 })
	cached := *t
	cached.now = t.lately
	for _, f := range existing(e.read(t.lately, t.Call)) {
		if wasPlain || f.is(syscall.S_IFDIR) {
			cached.mayRemove(e.dir, f)
		}
	}
	t.errnos = cached.errnos
}

func (t *trial) mayBeEmpty(f *file) bool {
	may := true
	for _, name := range f.names {
		files := name.read(t.now, t.Call)
		t.allow(len(existing(files)) > 0, syscall.ENOTEMPTY)
		may = may && files.has(nil)
	}
	return may
}

func (t *trial) rename(from entry) {
	moved := t.find(from, t.now)
	t.refuseCached(from)
	for _, to := range t.walk(t.To) {
		// Under its lock for a rename between directories, the kernel cannot follow a directory that has moved.
		t.allow(to.changes(t.now, t.Call) || isDirName(t.Path) && from.dir != to.dir, syscall.ESTALE)
		t.refuseCached(to)
		t.allow(t.maySkipRename(t.Call) && len(common(from.read(t.lately, t.Call), to.read(t.now, t.Call))) > 0, 0)
		// The kernel may refuse to replace the target before anyone finds that the source has gone.
		if len(existing(from.read(t.lately, t.Call))) > 0 {
			for _, replaced := range existing(to.read(t.now, t.Call)) {
				t.mayRemove(to.dir, replaced)
			}
		}
		for _, f := range moved {
			mayLeave := t.mayRemove(from.dir, f)
			if f.is(syscall.S_IFDIR) && from.dir != to.dir {
				mayLeave = t.access(f, t.lately, unix.W_OK) && mayLeave // its ".." changes
			}
			for _, replaced := range to.read(t.now, t.Call) {
				mayArrive := t.mayChange(to.dir) && (replaced == nil || t.mayRemove(to.dir, replaced) && t.mayBeEmpty(replaced))
				t.allow(replaced == f || mayLeave && mayArrive, 0)
			}
		}
	}
}

// list says nothing of a name that changes while the directory is read, and neither does POSIX.
func (t *trial) list() {
	dirs, mayBeGone := t.directories(t.Path, t.lately, t.Call)
	t.allow(mayBeGone, syscall.ENOENT, syscall.ESTALE)
	for _, dir := range dirs {
		for _, name := range t.Names {
			dir.name(name)
		}
		wrong := slices.ContainsFunc(slices.Collect(maps.Keys(dir.names)), func(name string) bool {
			return !dir.name(name).changes(t.now, t.Call) && len(t.listed(dir, name)) == 0
		})
		t.allow(t.access(dir, t.lately, unix.R_OK) && !wrong, 0)
	}
}

// listed returns those of a name's values that agree with the listing.
func (t *trial) listed(dir *file, name string) set[*file] {
	return slices.DeleteFunc(dir.name(name).read(t.now, t.Call), func(f *file) bool { return (f != nil) != slices.Contains(t.Names, name) })
}

// learn narrows the registers to what a call that was right has shown.
func (t *trial) learn() {
	during, dirPath := t.now, path.Dir(t.Path)
	switch t.Op {
	case Stat:
		during = t.lately
	case List:
		dirPath = t.Path
	}
	if len(t.seen) == 1 && t.Attr != nil {
		t.settleOwner(t.seen[0], during, t.Call)
	}
	dirs, _ := t.directories(dirPath, t.lately, t.Call)
	if len(dirs) != 1 || t.Path == "." && t.Op != List {
		return
	}
	narrow := func(name string, seen set[*file]) {
		if r := dirs[0].name(name); len(seen) < len(r.read(during, t.Call)) {
			r.settle(during, seen...)
		}
	}
	switch t.Op {
	case Open, Stat:
		narrow(path.Base(t.Path), t.seen)
	case List:
		for name := range dirs[0].names {
			narrow(name, t.listed(dirs[0], name))
		}
	}
}
