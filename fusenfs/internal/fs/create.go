package fs

import (
	"context"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Create makes and opens a regular file.
func (fs *FS) Create(cancel <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	c := fs.begin(cancel, &in.InHeader)
	n, open, err := c.create(in.NodeId, name, nfs.Object{Type: nfs.Regular}, in.Mode, &out.EntryOut)
	if errors.Is(err, nfs.ErrExist) && in.Flags&syscall.O_EXCL == 0 {
		// Another node made it first. On ESTALE the kernel looks again, checks permission and opens it.
		return fuse.Status(syscall.ESTALE)
	}
	if err != nil {
		return c.status(err)
	}
	if err := c.uninterruptible().openCreated(n, open, in.Flags, &out.OpenOut); err != nil {
		fs.Forget(n.id, 1)
		return c.status(err)
	}
	return fuse.OK
}

// Mkdir makes a directory.
func (fs *FS) Mkdir(cancel <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.begin(cancel, &in.InHeader).make(in.NodeId, name, nfs.Object{Type: nfs.Directory}, in.Mode, out)
}

// Symlink makes a symbolic link.
func (fs *FS) Symlink(cancel <-chan struct{}, header *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.begin(cancel, header).make(header.NodeId, name, nfs.Object{Type: nfs.Symlink, Target: target}, 0o777, out)
}

// Mknod makes a FIFO, a socket or an empty file, but no device.
func (fs *FS) Mknod(cancel <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	for _, kind := range []nfs.FileType{nfs.FIFO, nfs.Socket, nfs.Regular} {
		if typeBits[kind] == in.Mode&syscall.S_IFMT {
			return fs.begin(cancel, &in.InHeader).make(in.NodeId, name, nfs.Object{Type: kind}, in.Mode, out)
		}
	}
	return fuse.EPERM
}

// make creates what will not be closed, so its owner is stored before the reply.
func (c call) make(dirID uint64, name string, what nfs.Object, mode uint32, out *fuse.EntryOut) fuse.Status {
	fs := c.fs
	n, open, err := c.create(dirID, name, what, mode, out)
	if err != nil {
		return c.status(err)
	}
	c.afterReply(func() { fs.client.Close(open) })
	c = c.uninterruptible()
	if err := c.syncOwner(n); err != nil {
		fs.parkIfDetached()
		fs.Forget(n.id, 1)
		c.unique = 0 // the removal is not this request's own mutation
		_ = c.remove(fs.nodes.get(dirID), name, what.Type == nfs.Directory)
		return c.status(err)
	}
	return fuse.OK
}

func (c call) syncOwner(n *node) error {
	if c.fs.owners == nil {
		return nil
	}
	return c.fs.owners.Sync(c.ctx, n.fileID.Load())
}

func (c call) create(dirID uint64, name string, what nfs.Object, mode uint32, out *fuse.EntryOut) (*node, nfs.File, error) {
	fs, dir := c.fs, c.fs.nodes.get(dirID)
	if err := fs.checkNewName(name); err != nil {
		return nil, nfs.File{}, err
	}
	owner, err := c.newOwner(dir, what.Type, mode&0o7777)
	if err != nil {
		return nil, nfs.File{}, err
	}
	askedAt := now()
	created, err := c.createOnServer(mainStep, dir.handle, name, what, owner, dir)
	if err != nil {
		dir.expire()
		return nil, nfs.File{}, err
	}
	fs.bulk.created()
	fs.changedDirectory(dir, created.Dir, askedAt, func(m *names) { m.note(name, unknownNode, askedAt) })

	n, err := c.uninterruptible().introduce(dir, name, created.Entry, owner, askedAt, out)
	if err != nil {
		fs.client.Close(created.File())
	}
	return n, created.File(), err
}

// createOnServer makes a file in a directory, if the claim has room for it.
func (c call) createOnServer(s step, in func() nfs.Handle, name string, what nfs.Object, owner owners.Owner, about ...*node) (created nfs.Created, err error) {
	fs := c.fs
	what.Set.Mode = new(fs.modeOnServer(what.Type, owner.Mode))
	if err := fs.grow(0, 1); err != nil && !c.replayed() {
		return created, err
	}
	err = c.change(s, func(ctx context.Context) (err error) {
		if what.Type == nfs.Regular {
			created, err = fs.client.Create(ctx, in(), name, what.Set)
		} else {
			created, err = fs.client.Make(ctx, in(), name, what)
		}
		return err
	}, about...)
	if err != nil {
		fs.shrink(0, 1)
	}
	return created, err
}

// lendCreated gives a new file its owner, and then its node by calling lend.
func (fs *FS) lendCreated(entry nfs.Entry, owner owners.Owner, lend func() (*node, error)) (*node, error) {
	if fs.owners == nil {
		return lend()
	}
	if err := fs.owners.Create(entry, owner); err != nil {
		return nil, err
	}
	n, err := lend()
	if err == nil {
		fs.rememberOwner(n, owner, fs.owners.Generation())
	}
	return n, err
}

// introduce tells the kernel of a new name.
func (c call) introduce(dir *node, name string, entry nfs.Entry, owner owners.Owner, askedAt instant, out *fuse.EntryOut) (*node, error) {
	fs := c.fs
	n, err := fs.lendCreated(entry, owner, func() (*node, error) {
		return fs.lendChild(dir, name, entry, answeredNow(askedAt), byOurChange)
	})
	if err != nil {
		return nil, err
	}
	if n.kind == nfs.Directory && !c.replayed() {
		fs.withNames(n, func(m *names) { m.wholeAt = askedAt })
	}
	return n, c.describeChild(dir, n, askedAt, out)
}

// newOwner works out whose a new file is. With native ownership the server does.
func (c call) newOwner(dir *node, kind nfs.FileType, mode uint32) (owners.Owner, error) {
	owner := owners.Owner{UID: c.caller.Uid, GID: c.caller.Gid, Mode: mode}
	if c.fs.owners == nil {
		return owner, nil
	}
	attr, err := c.anyAttr(dir)
	if err != nil {
		return owner, err
	}
	parent, err := c.ownerOf(dir, attr)
	if err == nil && parent.Mode&syscall.S_ISGID != 0 {
		owner.GID = parent.GID
		if kind == nfs.Directory {
			owner.Mode |= syscall.S_ISGID
		}
	}
	return owner, err
}

func (fs *FS) modeOnServer(kind nfs.FileType, mode uint32) uint32 {
	switch {
	case fs.owners != nil:
		return fs.owners.RealMode(kind, mode)
	case kind == nfs.Regular && !fs.options.NativeSetID:
		return mode &^ setIDBit
	}
	return mode
}

// Link gives a file another name.
func (fs *FS) Link(cancel <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	c, dir, n := fs.begin(cancel, &in.InHeader), fs.nodes.get(in.NodeId), fs.nodes.get(in.Oldnodeid)
	if err := fs.checkNewName(name); err != nil {
		return c.status(err)
	}
	var attr nfs.Attr
	var change nfs.DirChange
	askedAt := now()
	err := c.change(mainStep, func(ctx context.Context) (err error) {
		attr, change, err = fs.client.Link(ctx, n.handle(), dir.handle(), name)
		if err == nil && c.replayed() {
			// The first run's reply may be older than writes that have been committed since.
			attr, err = fs.client.GetAttr(interrupt.With(ctx, nil), n.handle())
		}
		return err
	}, dir, n)
	if err != nil {
		dir.expire()
		return c.status(err)
	}
	fs.changedDirectory(dir, change, askedAt, func(m *names) { m.note(name, n.id, askedAt) })
	linked, err := fs.lendChild(dir, name, nfs.Entry{Handle: n.handle(), Attr: attr}, answeredNow(askedAt), byOurChange)
	if err != nil {
		return c.status(err)
	}
	return c.status(c.uninterruptible().describeChild(dir, linked, askedAt, out))
}
