package model

import (
	"path"
	"slices"
	"strings"
	"syscall"
)

// This file enters what calls did, or may have done, in the registers.

// directories returns those that a path may lead to. A name in it that has changed may also lead
// to a directory that is gone.
func (k *checker) directories(p string, during span, reader *Call) (dirs set[*file], mayBeGone bool) {
	dirs = set[*file]{k.root}
	if p == "." {
		return dirs, false
	}
	for name := range strings.SplitSeq(p, "/") {
		var next set[*file]
		for _, dir := range dirs {
			next.add(dir.name(name).read(during, reader)...)
			mayBeGone = mayBeGone || dir.name(name).changes(during, reader)
		}
		dirs, mayBeGone = existing(next), mayBeGone || next.has(nil)
	}
	return dirs, mayBeGone
}

func existing(files set[*file]) set[*file] {
	return slices.DeleteFunc(slices.Clone(files), func(f *file) bool { return f == nil })
}

func common(some, others set[*file]) set[*file] {
	return slices.DeleteFunc(existing(some), func(f *file) bool { return !others.has(f) })
}

// maySkipRename reports whether the kernel may have names of a directory of which the plugin knows nothing.
// It sends no request for a rename if its cached source is the file that has the target name.
func (k *checker) maySkipRename(c *Call) bool {
	return isDirName(c.Path) && slices.ContainsFunc(k.history, func(e *Call) bool {
		restart := e.Op == event && strings.HasSuffix(e.Tag, string(Restart))
		return restart && e.Node == c.Node && k.lagging(c).overlaps(span{e.Start, e.Start})
	})
}

// filesAt returns what a call may find at a path during a span.
func (k *checker) filesAt(c *Call, p string, during span) (files set[*file]) {
	dirs, _ := k.directories(path.Dir(p), k.lagging(c), c)
	for _, dir := range dirs {
		files.add(dir.name(path.Base(p)).read(during, c)...)
	}
	return files
}

// writeName enters a write, still with no value, for each directory that the path may be in.
func (k *checker) writeName(c *Call, p string) (writes []*write[*file]) {
	dirs, _ := k.directories(path.Dir(p), k.lagging(c), c)
	for _, dir := range dirs {
		writes = append(writes, dir.name(path.Base(p)).add(&write[*file]{
			span: c.span(), by: c, maybe: c.Errno != 0 || len(dirs) > 1, undone: c.Errno != 0 && !c.uncertain(),
		}))
	}
	return writes
}

func fill(writes []*write[*file], files ...*file) (grew bool) {
	for _, w := range writes {
		grew = w.values.add(files...) || grew
		for _, f := range existing(files) {
			f.calls.add(w.by)
		}
	}
	return grew
}

// changeNames enters what overlapping calls did to names. What one of them moves or links may be
// what another has put there, so it goes round until nothing is added.
func (k *checker) changeNames(calls []*Call) {
	var steps []func() (grew bool)
	for _, c := range calls {
		// A create that finds the share full may show its file before it takes it back.
		if c.Errno == 0 || c.uncertain() || c.Errno == syscall.ENOSPC && c.makes() {
			if step := k.changeName(c); step != nil {
				steps = append(steps, step)
			}
		}
	}
	for grew := true; grew; {
		grew = false
		for _, step := range steps {
			grew = step() || grew
		}
	}
}

func (k *checker) changeName(c *Call) (step func() (grew bool)) {
	switch c.Op {
	case Create, Mkdir, Symlink:
		fill(k.writeName(c, c.Path), k.make(c))
	case Unlink, Rmdir:
		fill(k.writeName(c, c.Path), nil)
	case OpenOrCreate:
		writes, made := k.writeName(c, c.Path), k.make(c)
		return func() bool {
			found := k.filesAt(c, c.Path, c.span())
			if i := slices.Index(found, nil); i >= 0 {
				found[i] = made
			}
			return fill(writes, found...)
		}
	case Link:
		writes := k.writeName(c, c.To)
		return func() bool { return fill(writes, existing(k.filesAt(c, c.Path, k.lagging(c)))...) }
	case Rename:
		from, to := k.writeName(c, c.Path), k.writeName(c, c.To)
		fill(from, nil)
		return func() (grew bool) {
			moved := existing(k.filesAt(c, c.Path, c.span()))
			// Two names of one file both stay.
			sourceAt := c.span()
			if k.maySkipRename(c) {
				sourceAt = k.lagging(c)
			}
			if same := common(k.filesAt(c, c.Path, sourceAt), k.filesAt(c, c.To, c.span())); len(same) > 0 {
				moved.add(same...)
				for _, w := range from {
					grew, w.maybe = grew || !w.maybe, true
				}
			}
			return fill(to, moved...) || grew
		}
	}
	return nil
}

func (k *checker) make(c *Call) *file {
	f := newFile(syscall.S_IFREG, c, Owner{c.User.UID, c.User.GID, c.Mode})
	switch c.Op {
	case Create:
		f.content = c.Tag
	case Mkdir:
		f.fileType = syscall.S_IFDIR
	case Symlink:
		f.fileType, f.mode = syscall.S_IFLNK, newRegister[uint32](0o777)
	}
	if c.Attr != nil {
		f.ino = c.Attr.Ino
	}
	k.made[c] = f
	return f
}

// inherit gives a new file what it takes from a setgid directory.
func (k *checker) inherit(c *Call, f *file) {
	var gids, modes set[uint32]
	mode := f.mode.writes[0].values[0]
	dirs, _ := k.directories(path.Dir(c.Path), k.lagging(c), c)
	for _, dir := range dirs {
		parent := k.owners(dir, k.lagging(c), c)
		setgid, plain := parent.decide(func(o Owner) bool { return o.Mode&syscall.S_ISGID != 0 })
		if setgid {
			gids.add(parent.gid...)
		}
		if plain {
			gids.add(c.User.GID)
		}
		if setgid && c.Op == Mkdir {
			modes.add(mode | syscall.S_ISGID)
		}
		if plain || c.Op != Mkdir {
			modes.add(mode)
		}
	}
	f.gid.writes[0].values, f.mode.writes[0].values = gids, modes
}

func (k *checker) changeOwner(c *Call) {
	if c.Errno != 0 && !c.Cut {
		return
	}
	files := slices.DeleteFunc(k.filesAt(c, c.Path, k.lagging(c)), func(f *file) bool {
		return f == nil || c.Op == Chmod && f.is(syscall.S_IFLNK)
	})
	put := func(field *register[uint32], value uint32) {
		if value != Keep {
			field.add(&write[uint32]{span: c.span(), by: c, values: set[uint32]{value}, maybe: c.Cut || len(files) > 1})
		}
	}
	for _, f := range files {
		if f.calls.add(c); c.Op == Chmod {
			put(f.mode, c.Mode)
		} else {
			put(f.uid, c.UID)
			put(f.gid, c.GID)
		}
	}
}

// applyGroup relies on Run, which never applies two groups at once.
func (k *checker) applyGroup(c *Call) {
	if c.Errno != 0 && !c.Cut {
		return
	}
	// The group that was applied last changes nothing.
	if !slices.Equal(k.lastGroup, []uint32{c.GID}) {
		k.groups = append(k.groups, fsGroup{span{c.Start, c.End + lag}, c.GID, c.Cut || k.lastGroup.has(c.GID)})
	}
	if !c.Cut {
		k.lastGroup = nil
	}
	k.lastGroup.add(c.GID)
}
