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
	"fusenfs.io/csi/fusenfs/ownership"
)

// Create makes and opens a regular file.
func (fs *FS) Create(signal <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	r := fs.beginChange(signal, &in.InHeader)
	c := creation{dir: fs.nodes.get(in.NodeId), name: name, what: nfs.Object{Type: nfs.Regular}}
	err := c.make(r, in.Mode)
	if errors.Is(err, nfs.ErrExist) && in.Flags&syscall.O_EXCL == 0 {
		// Another node made it first. On ESTALE the kernel looks again, checks permission and opens it.
		return fuse.Status(syscall.ESTALE)
	}
	if err == nil {
		err = c.open(r.uninterruptible(), in.Flags, nil, out)
	}
	return r.status(err)
}

// Tmpfile makes and opens a file with no name. It starts where an unlinked file ends up, in the trash.
func (fs *FS) Tmpfile(signal <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	if fs.owners.ActsAsCallers() {
		return fuse.ENOSYS // the server would give it the trash's group and ACL, not those of its directory
	}
	r := fs.beginChange(signal, &in.InHeader)
	c := creation{dir: fs.nodes.get(in.NodeId), what: nfs.Object{Type: nfs.Regular}}
	name := fmt.Sprintf(".tmp%016x%08x", fs.nodes.mount.Fields().nonce, r.Unique) // the same in a replay
	var trash nfs.Handle
	create := func(step journal.Step) error {
		return fs.trash.use(r, func(dir nfs.Handle) error {
			trash = dir
			return c.send(r, step, func() nfs.Handle { return dir }, name)
		})
	}
	err := c.chooseOwner(r, in.Mode)
	if err == nil {
		if err = create(journal.MainStep); errors.Is(err, nfs.ErrStale) {
			err = create(journal.TrashStep)
		}
	}
	if err == nil {
		err = c.open(r.uninterruptible(), in.Flags, func(f *file) error { return f.markHidden(trash, name) }, out)
	}
	return r.status(err)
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
	r, c := fs.beginChange(signal, header), creation{dir: fs.nodes.get(header.NodeId), name: name, what: what}
	if err := c.make(r, mode); err != nil {
		return r.status(err)
	}
	r = r.uninterruptible()
	r.AfterReply(func() { fs.client.Close(c.created.File()) })
	n, err := c.introduce(r, nil, out)
	if err != nil {
		return r.status(err)
	}
	if err = syncOwner(r, n); err != nil {
		fs.nodes.forget(n.id, 1)
		r.Entry = journal.Entry{} // the removal is not this request's own mutation
		_ = remove(r, c.dir, name, what.Type == nfs.Directory)
	}
	return r.status(err)
}

func syncOwner(r request, n *node) error {
	return r.run(func(ctx context.Context) error { return r.fs.owners.Sync(ctx, n.fileID()) })
}

// creation is a new file on its way.
type creation struct {
	dir  *node
	name string // empty for an O_TMPFILE
	what nfs.Object

	owner   ownership.Owner
	created nfs.Created
	trip    coherence.RoundTrip
}

// make gives the file its name on the server.
func (c *creation) make(r request, mode uint32) error {
	if err := r.fs.checkNewName(c.name); err != nil {
		return err
	}
	if err := c.chooseOwner(r, mode); err != nil {
		return err
	}
	if err := c.send(r, journal.MainStep, c.dir.handle, c.name, c.dir); err != nil {
		c.dir.expire()
		return err
	}
	r.fs.caches.Created()
	c.dir.withNames(func(names *dircache.Names) {
		names.Changed(c.created.Dir, c.trip)
		names.Set(c.name, dircache.Name{Node: dircache.Unknown, SeenAt: c.trip.Sent})
	})
	return nil
}

func (c *creation) chooseOwner(r request, mode uint32) error {
	attr, err := c.dir.anyAttr(r)
	if err != nil {
		return err
	}
	parent, err := c.dir.owner(r, attr)
	c.owner, mode = r.fs.owners.NewFile(c.what.Type, ownership.Owner{UID: r.caller.UID, GID: r.caller.GID, Mode: mode & 0o7777}, parent)
	c.what.Set.Mode = &mode
	return err
}

func (c *creation) send(r request, step journal.Step, dir func() nfs.Handle, name string, about ...*node) (err error) {
	c.trip, err = r.change(step, func(ctx context.Context) (err error) {
		if c.what.Type == nfs.Regular {
			c.created, err = r.fs.client.Create(ctx, dir(), name, c.what.Set)
		} else {
			c.created, err = r.fs.client.Make(ctx, dir(), name, c.what)
		}
		return err
	}, about...)
	if err == nil {
		_ = r.fs.quota.Grow(0, 1) // only bytes are ever refused
	}
	return err
}

// introduce gives the file its owner, and only then the node through which others can find it.
func (c *creation) introduce(r request, prepare func(*node) error, out *fuse.EntryOut) (*node, error) {
	owner, err := r.fs.owners.Created(c.created.Entry, c.owner)
	if err != nil {
		return nil, err
	}
	return child{c.dir, c.name, c.created.Entry, c.trip, coherence.OwnChange}.introduce(r, func(n *node) error {
		n.keepOwner(owner)
		if n.fileType == nfs.Directory {
			n.withNames(func(names *dircache.Names) { names.Made(c.trip.Sent) })
		}
		if prepare == nil {
			return nil
		}
		return prepare(n)
	}, out)
}

// open is introduce for a file that the caller keeps open. hide, if set, runs once it has
// its handle: a successor removes a hidden file that has none.
func (c *creation) open(r request, flags uint32, hide func(*file) error, out *fuse.CreateOut) error {
	open := c.created.File()
	_, err := c.introduce(r, func(n *node) error {
		f, err := useFile(n)
		if err != nil {
			return err
		}
		defer f.unuse()
		n.with(func(*nodeCache) {
			if f.openID() == 0 {
				f.setOpen(open.Open, nfs.ReadAccess|nfs.WriteAccess)
			}
			if f.openID() == open.Open {
				open.Open = 0 // it is the file's to close
			}
		})
		if _, err = newHandle(r, f, flags, &out.OpenOut); err == nil && hide != nil {
			err = hide(f)
		}
		return err
	}, &out.EntryOut)
	if open.Open != 0 {
		r.fs.client.Close(open)
	}
	if err != nil {
		r.fs.Release(nil, &fuse.ReleaseIn{Fh: r.Unique})
	}
	return err
}

// Link gives a file another name.
func (fs *FS) Link(signal <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	r, dir, n := fs.beginChange(signal, &in.InHeader), fs.nodes.get(in.NodeId), fs.nodes.get(in.Oldnodeid)
	if err := fs.checkNewName(name); err != nil {
		return r.status(err)
	}
	var attr nfs.Attr
	var change nfs.DirChange
	trip, err := r.change(journal.MainStep, func(ctx context.Context) (err error) {
		attr, change, err = fs.client.Link(ctx, n.handle(), dir.handle(), name)
		if err == nil && r.Replayed {
			// The first run's reply may be older than writes that have been committed since.
			attr, err = fs.client.GetAttr(ctx, n.handle())
		}
		return err
	}, dir, n)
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
