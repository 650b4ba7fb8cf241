package fs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
)

// Unlink removes a name that is not a directory.
func (fs *FS) Unlink(signal <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	r := fs.beginChange(signal, header)
	return r.status(remove(r, fs.nodes.get(header.NodeId), name, false))
}

// Rmdir removes an empty directory.
func (fs *FS) Rmdir(signal <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	r := fs.beginChange(signal, header)
	return r.status(notEmpty(remove(r, fs.nodes.get(header.NodeId), name, true)))
}

// notEmpty picks the errno that Linux uses, of the two that POSIX allows.
func notEmpty(err error) error {
	if errors.Is(err, nfs.ErrExist) {
		return syscall.ENOTEMPTY
	}
	return err
}

func remove(r request, dir *node, name string, isDir bool) error {
	v, err := findVictim(r, dir, name)
	if err != nil {
		return err
	}
	defer v.release()

	var change nfs.DirChange
	var trip coherence.RoundTrip
	unnamed := v.unnaming(r)
	lostName := func(bool) { v.node.changed() }
	if v.mustHide(r) {
		trip, err = v.file.hide(r, dir, func(ctx context.Context, to nfs.Handle, hiddenName string) (err error) {
			change, _, err = r.fs.client.Rename(ctx, dir.handle(), name, to, hiddenName)
			return err
		})
	} else {
		remove := r.fs.client.Remove
		if isDir {
			remove = r.fs.client.RemoveDir
		}
		lostName = v.losingName(r)
		trip, err = r.change(journal.MainStep, func(ctx context.Context) (err error) {
			change, err = remove(ctx, dir.handle(), name)
			return err
		}, nodesOf(dir, v.node)...)
	}
	if err != nil {
		dir.expire()
		return err
	}
	unnamed(change)
	var raced bool
	dir.withNames(func(names *dircache.Names) {
		raced = names.Changed(change, trip)
		names.Delete(name)
	})
	r.fs.dentries.set(dir, name, 0)
	lostName(raced)
	return nil
}

func nodesOf(nodes ...*node) []*node {
	return slices.DeleteFunc(nodes, func(n *node) bool { return n == nil })
}

// Rename moves a name. NFS cannot exchange two, or refuse to replace one, in a single step.
func (fs *FS) Rename(signal <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	if in.Flags != 0 {
		return fuse.EINVAL
	}
	r := fs.beginChange(signal, &in.InHeader)
	err := fs.checkNewName(newName)
	if err == nil {
		err = rename(r, fs.nodes.get(in.NodeId), oldName, fs.nodes.get(in.Newdir), newName)
	}
	return r.status(notEmpty(err))
}

func rename(r request, from *node, oldName string, to *node, newName string) error {
	var movedID uint64
	from.withNames(func(names *dircache.Names) { movedID = cmp.Or(names.Get(oldName).Node, dircache.Unknown) })
	source, err := findSource(r, place{from, oldName}, r.fs.nodes.get(movedID))
	if err != nil {
		return err
	}
	v, err := findVictim(r, to, newName)
	if err != nil {
		return err
	}
	defer v.release()
	// Unless its first run had chosen the victim, a replay may find the renamed file itself there.
	_, decided := r.Decided()
	unsure := r.Replayed && !decided
	if unsure && v.entry.Handle != "" {
		if _, _, err := askForName(r, from, oldName); err != nil {
			v.entry, v.node = nfs.Entry{}, nil
		}
	}
	named := func(nfs.DirChange) {}
	if source.entry.Handle != "" {
		if named, err = source.naming(r, v.at); err != nil {
			return err
		}
	}
	left, replaced := source.unnaming(r), v.unnaming(r)
	hiding := v.node != nil && v.mustHide(r) && v.file.hideByLink(r, to)
	lostName := func(bool) { v.node.changed() }
	if hiding {
		r = r.uninterruptible()
	} else {
		lostName = v.losingName(r)
	}

	var fromChange, toChange nfs.DirChange
	trip, err := r.change(journal.MainStep, func(ctx context.Context) (err error) {
		fromChange, toChange, err = r.fs.client.Rename(ctx, from.handle(), oldName, to.handle(), newName)
		return err
	}, nodesOf(from, to, source.node, v.node)...)
	if err != nil {
		if hiding {
			v.file.dropHidden(r)
		}
		from.expire()
		to.expire()
		return err
	}

	if source.entry.Handle == "" {
		source, named = findMoved(r.uninterruptible(), source.at, v.at)
	}
	replaced(toChange)
	left(fromChange)
	named(toChange)

	var raced bool
	to.withNames(func(names *dircache.Names) {
		raced = names.Changed(toChange, trip)
		names.Set(newName, dircache.Name{Node: movedID, SeenAt: trip.Sent})
	})
	from.withNames(func(names *dircache.Names) {
		if from != to {
			names.Changed(fromChange, trip)
		}
		names.Delete(oldName)
	})
	r.fs.dentries.set(to, newName, r.fs.dentries.set(from, oldName, 0))
	if moved := source.node; moved != nil {
		moved.changed()
		moved.with(func(c *nodeCache) { c.at = v.at })
		if moved.fileType == nfs.Directory {
			moved.withNames(func(names *dircache.Names) { names.Parent = to.fileID() })
		}
	}
	lostName(raced || unsure)
	return nil
}

// findSource returns the file that a rename will move. A replay cannot tell until afterwards.
func findSource(r request, at place, known *node) (source namedFile, err error) {
	source = namedFile{at: at, node: known}
	switch {
	case r.Replayed:
		source.node = nil
	case known != nil:
		source.entry.Handle = known.handle()
		source.entry.Attr, err = known.anyAttr(r)
	default:
		source.entry, _, err = askForName(r, at.dir, at.name)
		source.node = r.fs.nodes.find(source.entry)
	}
	return source, err
}

// findMoved tells the ownership model of a rename that has been done. That stands even if this fails.
func findMoved(r request, from, to place) (moved namedFile, named func(nfs.DirChange)) {
	entry, _, err := askForName(r, to.dir, to.name)
	if err == nil {
		moved = namedFile{from, entry, r.fs.nodes.find(entry)}
		named, err = moved.naming(r, to)
	}
	if err != nil {
		return moved, func(nfs.DirChange) {}
	}
	return moved, named
}
