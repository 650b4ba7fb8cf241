package fs

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/crossing"
)

// Create makes and opens a regular file.
func (fs *FS) Create(signal <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	r, mode, flags := fs.beginChange(signal, &in.InHeader), in.Mode, in.Flags
	c := &creation{dir: fs.nodes.get(in.NodeId), name: name, what: nfs.Object{Type: nfs.Regular}}
	_, second := fs.tries.use(r, nil)
	exclusive := flags&syscall.O_EXCL != 0
	err := c.run(r, out, func(r request) error {
		if second && !exclusive {
			return c.makeOrOpen(r, mode, flags)
		}
		return c.makeAndOpen(r, mode, flags)
	})
	if errors.Is(err, nfs.ErrExist) && !exclusive {
		err = syscall.ESTALE // another node made it first, so the kernel must look again and check permission
	}
	return r.answer(err, c.dir, accessOf(flags))
}

// Tmpfile makes and opens a file with no name. It starts where an unlinked file ends up, in the trash.
func (fs *FS) Tmpfile(signal <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	if fs.owners.ActsAsCallers() {
		return fuse.ENOSYS // the server would give it the trash's group and ACL, not those of its directory
	}
	r, mode, flags := fs.beginChange(signal, &in.InHeader), in.Mode, in.Flags
	c := &creation{dir: fs.nodes.get(in.NodeId), what: nfs.Object{Type: nfs.Regular}}
	if crossing.Apart(c.dir.handle(), fs.nodes.root.handle()) {
		return fuse.ENOTSUP // it could not be linked from the trash. ENOSYS would hold for the whole mount
	}
	name := fmt.Sprintf(".tmp%016x%08x", fs.nodes.mount.Fields().nonce, r.Unique) // the same in a replay
	return r.status(c.run(r, out, func(r request) error {
		var trash nfs.Handle
		create := func(step journal.Step) error {
			return fs.trash.use(r, func(dir nfs.Handle) error {
				trash = dir
				return c.send(r, step, func() nfs.Handle { return dir }, name)
			})
		}
		err := c.prepare(r, mode)
		if err == nil {
			if err = create(journal.MainStep); errors.Is(err, nfs.ErrStale) {
				err = create(journal.TrashStep)
			}
		}
		if err != nil {
			return err
		}
		return c.open(r.uninterruptible(), flags, func(f *file) error { return f.markHidden(trash, name) })
	}))
}

// Mkdir makes a directory.
func (fs *FS) Mkdir(signal <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(signal, &in.InHeader, name, nfs.Object{Type: nfs.Directory}, in.Mode, out)
}

// Symlink makes a symbolic link.
func (fs *FS) Symlink(signal <-chan struct{}, header *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(signal, header, name, nfs.Object{Type: nfs.Symlink, Target: target}, 0o777, out)
}

// Mknod makes a FIFO, a socket or an empty file, but no device.
func (fs *FS) Mknod(signal <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	for _, fileType := range []nfs.FileType{nfs.FIFO, nfs.Socket, nfs.Regular} {
		if typeBits[fileType] == in.Mode&syscall.S_IFMT {
			return fs.make(signal, &in.InHeader, name, nfs.Object{Type: fileType}, in.Mode, out)
		}
	}
	return fuse.EPERM
}

// make creates what will not be closed, so its owner is stored before the reply.
func (fs *FS) make(signal <-chan struct{}, header *fuse.InHeader, name string, what nfs.Object, mode uint32, out *fuse.EntryOut) fuse.Status {
	r, c := fs.beginChange(signal, header), &creation{dir: fs.nodes.get(header.NodeId), name: name, what: what}
	var made fuse.CreateOut
	err := c.run(r, &made, func(r request) error {
		if err := c.make(r, mode); err != nil {
			return err
		}
		r = r.uninterruptible()
		r.AfterReply(func() { fs.client.Close(c.created.File()) })
		n, err := c.introduce(r, nil)
		if err != nil {
			return err
		}
		if err = syncOwner(r, n); err != nil {
			fs.nodes.forget(n.id, 1)
		}
		return err
	})
	*out = made.EntryOut
	return r.status(err)
}

func syncOwner(r request, n *node) error {
	return r.run(func(ctx context.Context) error { return r.fs.owners.Sync(ctx, n.fileID()) })
}

// Link gives a file another name.
func (fs *FS) Link(signal <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	r, dir, n := fs.beginChange(signal, &in.InHeader), fs.nodes.get(in.NodeId), fs.nodes.get(in.Oldnodeid)
	if err := fs.checkNewName(name); err != nil {
		return r.status(err)
	}
	if err := recheckLink(r, n); err != nil {
		return r.answer(err, n, 0)
	}
	attr, err := n.anyAttr(r)
	if err != nil {
		return r.status(err)
	}
	file := namedFile{entry: nfs.Entry{Handle: n.handle(), Attr: attr}, node: n}
	n.with(func(c *nodeCache) { file.at = c.at })
	link, err := file.naming(r, place{dir, name}.forModel())
	if err != nil {
		return r.status(err)
	}
	var change nfs.DirChange
	var trip coherence.RoundTrip
	err = link(func(first *nfs.FirstWrite) (_ nfs.DirChange, err error) {
		trip, err = r.change(journal.MainStep, func(ctx context.Context) (err error) {
			attr, change, err = fs.client.Link(nfs.WithPiggyback(ctx, nfs.Piggyback{First: first}), n.handle(), dir.handle(), name)
			if err == nil && r.Replayed {
				// The first run's reply may be older than writes that have been committed since.
				attr, err = fs.client.GetAttr(ctx, n.handle())
			}
			return err
		}, dir, n)
		return timed(change, file, nfs.Entry{Handle: n.handle(), Attr: attr}), err
	})
	if err != nil {
		dir.expire()
		return r.status(err)
	}
	dir.withNames(func(names *dircache.Names) {
		names.Changed(change, trip)
		names.Set(name, dircache.Name{Node: n.id, SeenAt: trip.Sent})
	})
	_, err = child{dir, name, nfs.Entry{Handle: n.handle(), Attr: attr}, trip, coherence.OwnChange}.introduce(r.uninterruptible(), nil, out)
	return r.status(err)
}
