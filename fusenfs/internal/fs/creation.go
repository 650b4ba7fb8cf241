package fs

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// creation is a new file on its way.
type creation struct {
	dir  *node
	name string // empty for an O_TMPFILE
	what nfs.Object

	thread  uint32 // the caller's, which the worker's request does not have
	file    ownership.NewFile
	owner   ownership.Cached
	created nfs.Created
	trip    coherence.RoundTrip
	out     fuse.CreateOut
}

// run does work in a goroutine that outlives the caller. A create that has been sent may take
// effect whenever the server is back, and if nobody then stored its owner, the file would be
// root's. So a caller who is let go takes only an unsent create with them.
func (c *creation) run(r request, out *fuse.CreateOut, work func(request) error) error {
	fs, worker, callerGone, done := r.fs, r, make(chan struct{}), make(chan struct{})
	c.thread, worker.ctx, worker.thread = r.thread, fs.life, 0
	if r.thread != 0 && !r.Replayed {
		worker.signal = callerGone
	}
	var result error
	go func() {
		defer close(done)
		result = work(worker)
	}()
	err := r.uninterruptible().wait(done)
	if err == nil {
		*out = c.out
		return result
	}

	close(callerGone)
	release := r.Hold()
	fs.orphans.put(r.Unique, done)
	go func() {
		if <-done; result == nil { // the kernel never heard of the file
			fs.release(r.Unique)
			fs.nodes.forget(c.out.NodeId, 1)
		}
		release()
		fs.orphans.delete(r.Unique)
	}()
	return err
}

// make gives the file its name on the server.
func (c *creation) make(r request, mode uint32) error {
	if err := r.fs.checkNewName(c.name); err != nil {
		return err
	}
	if err := c.prepare(r, mode); err != nil {
		return err
	}
	if err := c.send(r, journal.MainStep, c.dir.handle, c.name, c.dir); err != nil {
		c.dir.expire()
		return err
	}
	r.fs.caches.Created(c.thread)
	c.dir.withNames(func(names *dircache.Names) {
		names.Changed(c.created.Dir, c.trip)
		names.Set(c.name, dircache.Name{Node: dircache.Unknown, SeenAt: c.trip.Sent})
	})
	return nil
}

func (c *creation) makeAndOpen(r request, mode, flags uint32) error {
	if err := c.make(r, mode); err != nil {
		return err
	}
	return c.open(r.uninterruptible(), flags, nil)
}

// prepare gathers all that the ownership model needs but where the file goes.
func (c *creation) prepare(r request, mode uint32) error {
	c.file = ownership.NewFile{
		Object: c.what, Asked: ownership.Owner{UID: r.caller.UID, GID: r.caller.GID, Mode: mode & 0o7777},
		Hidden: c.name == "", Replayed: r.Replayed,
	}
	c.dir.withNames(func(names *dircache.Names) {
		if known := names.Get(c.name); known.Node == dircache.Absent && known.SeenAt != 0 {
			c.file.FreeAt = r.fs.clock.Std(known.SeenAt)
		}
	})
	attr, err := c.dir.anyAttr(r)
	if err == nil {
		c.file.Parent, err = c.dir.owner(r, attr)
	}
	if err == nil {
		c.file.Set.Atime, err = birthmark(r)
	}
	return err
}

// birthmark returns an access time that is all but now, that no other node will pick, and that is
// the same in a replay. A replay that finds none leaves it to the client, which may have chosen one.
func birthmark(r request) (_ *nfs.SetTime, err error) {
	mark, decided := r.Decided()
	if r.Replayed && !decided {
		return nil, nil //nolint:nilnil // nil leaves the time unset
	}
	if !decided {
		mark = uint64(time.Now().Add(-rand.N(time.Millisecond)).UnixNano())
		err = r.Decide(mark)
	}
	return &nfs.SetTime{Time: nfs.TimeOf(time.Unix(0, int64(mark)))}, err
}

func (c *creation) send(r request, step journal.Step, dir func() nfs.Handle, name string, about ...*node) (err error) {
	c.trip, err = r.change(step, func(ctx context.Context) (err error) {
		c.file.Dir, c.file.Name = dir(), name
		c.created, c.owner, err = r.fs.owners.Create(ctx, c.file)
		return err
	}, about...)
	if err == nil {
		_ = r.fs.count(c.created.Handle, 0, 1) // only bytes are ever refused
	}
	return err
}

// introduce gives the file its node.
func (c *creation) introduce(r request, prepare func(*node) error) (*node, error) {
	return child{c.dir, c.name, c.created.Entry, c.trip, coherence.OwnChange}.introduce(r, func(n *node) error {
		n.keepOwner(c.owner)
		if n.fileType == nfs.Directory {
			n.withNames(func(names *dircache.Names) { names.Made(c.trip.Sent) })
		}
		if prepare == nil {
			return nil
		}
		return prepare(n)
	}, &c.out.EntryOut)
}

// open is introduce for a file that the caller keeps open. hide, if set, runs once it has
// its handle: a successor removes a hidden file that has none.
func (c *creation) open(r request, flags uint32, hide func(*file) error) error {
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
		if _, err = newHandle(r, f, flags, &c.out.OpenOut); err == nil && hide != nil {
			err = hide(f)
		}
		return err
	})
	if open.Open != 0 {
		r.fs.client.Close(open)
	}
	if err != nil {
		r.fs.release(r.Unique)
	}
	return err
}
