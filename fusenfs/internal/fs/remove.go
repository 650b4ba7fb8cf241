package fs

import (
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
	r, dir := fs.beginChange(signal, header), fs.nodes.get(header.NodeId)
	return r.answer(changeNames(r, func(c *nameChange) error { return c.remove(r, dir, name, false) }), dir, 0)
}

// Rmdir removes an empty directory.
func (fs *FS) Rmdir(signal <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	r, dir := fs.beginChange(signal, header), fs.nodes.get(header.NodeId)
	return r.answer(notEmpty(changeNames(r, func(c *nameChange) error { return c.remove(r, dir, name, true) })), dir, 0)
}

// notEmpty picks the errno that Linux uses, of the two that POSIX allows.
func notEmpty(err error) error {
	if errors.Is(err, nfs.ErrExist) {
		return syscall.ENOTEMPTY
	}
	return err
}

// checkType refuses what the kernel would have. NFSv4 removes either kind with one call.
func checkType(found nfs.FileType, isDir bool) error {
	switch {
	case found == 0 || isDir == (found == nfs.Directory):
		return nil
	case isDir:
		return syscall.ENOTDIR
	}
	return syscall.EISDIR
}

func (c *nameChange) remove(r request, dir *node, name string, isDir bool) error {
	v, err := c.findVictim(r, place{dir, name}, false)
	if err != nil {
		return err
	}
	defer v.release()
	if err = checkType(v.entry.Attr.Type, isDir); err != nil && v.askedAt == 0 {
		err = nfs.ErrUnexpected // a listing has shown another file than the kernel has
	}
	if err == nil {
		err = c.admit(r, &v.namedFile)
	}
	if err != nil {
		return err
	}
	unnamed, err := v.depart(r, asVictim)
	if err != nil {
		return err
	}

	var change nfs.DirChange
	var trip coherence.RoundTrip
	lostName := func(bool) { v.node.changed() }
	if v.mustHide(r) {
		trip, err = v.file.hide(r, dir, func(ctx context.Context, to nfs.Handle, hiddenName string) (err error) {
			ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: v.expect(true)})
			change, _, err = r.fs.client.Rename(ctx, dir.handle(), name, to, hiddenName)
			return err
		})
	} else {
		remove := r.fs.client.Remove
		if isDir {
			remove = r.fs.client.RemoveDir
		}
		if lostName, err = v.losingName(r, false); err != nil {
			return err
		}
		trip, err = r.change(journal.MainStep, func(ctx context.Context) (err error) {
			ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: v.expect(false)})
			change, err = remove(ctx, dir.handle(), name)
			return err
		}, nodesOf(dir, v.node)...)
	}
	if err != nil {
		dir.expire()
		return v.blame(r, err)
	}
	unnamed(change)
	var raced bool
	dir.withNames(func(names *dircache.Names) {
		raced = names.Changed(change, trip)
		names.Delete(name)
	})
	r.fs.dentries.set(dir, name, 0)
	unsure := raced || !change.HasBefore
	v.unname(change, unsure)
	lostName(unsure)
	return nil
}

func nodesOf(nodes ...*node) []*node {
	return slices.DeleteFunc(nodes, func(n *node) bool { return n == nil })
}
