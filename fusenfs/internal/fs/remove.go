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
	moved := r.fs.nodes.get(movedID)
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
	}, nodesOf(from, to, moved, v.node)...)
	if err != nil {
		if hiding {
			v.file.dropHidden(r)
		}
		from.expire()
		to.expire()
		return err
	}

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
	if moved != nil {
		moved.changed()
		if moved.fileType == nfs.Directory {
			moved.withNames(func(names *dircache.Names) { names.Parent = to.fileID() })
		}
	}
	lostName(raced || unsure)
	return nil
}
