package fs

import (
	"context"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Rename moves a name. NFS cannot exchange two, or refuse to replace one, in a single step.
func (fs *FS) Rename(cancel <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	if in.Flags != 0 {
		return fuse.EINVAL
	}
	c := fs.begin(cancel, &in.InHeader)
	return c.status(c.rename(fs.nodes.get(in.NodeId), oldName, fs.nodes.get(in.Newdir), newName))
}

func (c call) rename(from *node, oldName string, to *node, newName string) error {
	fs := c.fs
	if err := fs.checkNewName(newName); err != nil {
		return err
	}
	source := name{node: unknownNode}
	fs.withNames(from, func(m *names) {
		if known := m.known[oldName]; known.node != absent {
			source = known
		}
	})
	moved := fs.nodes.get(source.node)
	v, err := c.findVictim(to, newName)
	if err != nil {
		return err
	}
	defer v.done()
	// A replay may find the renamed file itself under its new name.
	_, wasHiding := c.decided()
	unsure := c.replayed() && !wasHiding
	if unsure && v.entry.Handle != "" {
		if _, err := c.askForName(from, oldName); err != nil {
			v.entry, v.node = nfs.Entry{}, nil
		}
	}
	hiding := v.node != nil && c.mustHide(v) && c.hideByLink(v.file, to)
	lostName := func(bool) { fs.touched(v.node) }
	if hiding {
		c = c.uninterruptible()
	} else {
		lostName = c.losingName(v)
	}

	var fromChange, toChange nfs.DirChange
	askedAt := now()
	err = c.change(mainStep, func(ctx context.Context) (err error) {
		fromChange, toChange, err = fs.client.Rename(ctx, from.handle(), oldName, to.handle(), newName)
		return err
	}, nodesOf(from, to, moved, v.node)...)
	if err != nil {
		if hiding {
			v.file.dropHidden(c)
		}
		from.expire()
		to.expire()
		if errors.Is(err, nfs.ErrExist) {
			return syscall.ENOTEMPTY
		}
		return err
	}

	if from != to {
		fs.changedDirectory(from, fromChange, askedAt, func(*names) {})
	}
	raced := fs.changedDirectory(to, toChange, askedAt, func(m *names) { m.note(newName, source.node, askedAt) })
	fs.withNames(from, func(m *names) { delete(m.known, oldName) })
	if moved != nil {
		fs.touched(moved)
		if moved.kind == nfs.Directory {
			fs.withNames(moved, func(m *names) { m.parent = to.fileID.Load() })
		}
	}
	lostName(raced || unsure)
	return nil
}
