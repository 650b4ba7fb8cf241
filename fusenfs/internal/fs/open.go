package fs

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// bounceInterval keeps two racing opens from sending each other back twice, which would fail one.
const bounceInterval = time.Second

// Open opens a regular file, and gives close-to-open consistency: it asks the
// server for the attributes, and keeps the kernel's pages only if nothing changed.
func (fs *FS) Open(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	c, n := fs.begin(cancel, &in.InHeader), fs.nodes.get(in.NodeId)
	f, err := fs.useFile(n)
	if err != nil {
		return c.status(err)
	}
	defer f.unuse()
	if err := f.gate.enter(c); err != nil {
		return c.status(err)
	}
	defer f.gate.leave()
	return c.status(c.open(f, in.Flags, out))
}

func (c call) open(f *file, flags uint32, out *fuse.OpenOut) error {
	fs, n := c.fs, f.node
	access := accessOf(flags)
	if access&nfs.WriteAccess != 0 && fs.options.ReadOnly {
		return syscall.EROFS
	}
	formerEnd := f.knownEnd()
	if err := c.openOnServer(f, access); err != nil {
		return err
	}
	if fs.opens.handle(c.unique) == nil && !c.replayed() && n.mustLookAgain() {
		return syscall.ESTALE
	}
	if err := fs.tellKernel(f, formerEnd, false); err != nil {
		return err
	}
	h, err := c.newHandle(f, flags, out)
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	attr := &fs.cacheOf(n).attr
	if settled(attr) && !f.isBeingWritten() {
		h.change = attr.Change
	}
	// While a descriptor here writes, pages go only on evidence, as tellKernel has just seen to.
	if n.pagesAsOf == attr.Change && attr.Change != 0 || fs.options.NoCloseToOpen || f.isBeingWritten() {
		out.OpenFlags |= fuse.FOPEN_KEEP_CACHE
	} else {
		n.pagesAsOf = 0
		f.recentReads.hasDropped, f.recentReads.goneBefore = true, now()
		f.version.Add(1)
	}
	return nil
}

func accessOf(flags uint32) nfs.Access {
	if flags&syscall.O_ACCMODE == syscall.O_RDONLY {
		return nfs.ReadAccess
	}
	if flags&syscall.O_ACCMODE == syscall.O_WRONLY {
		return nfs.WriteAccess
	}
	return nfs.ReadAccess | nfs.WriteAccess
}

// openOnServer opens f or widens its open, and takes in fresh attributes. It needs f.gate.
func (c call) openOnServer(f *file, access nfs.Access) error {
	n := f.node
	var before, opened nfs.File
	var attr nfs.Attr
	askedAt := now()
	open := func(ctx context.Context) (err error) {
		before = f.target()
		opened, attr, err = c.fs.client.Open(ctx, before, access)
		return err
	}
	err := c.ask(open, n)
	if errors.Is(err, nfs.ErrLockLost) {
		f.loseLocks(before.Open)
		err = c.ask(open, n)
	}
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if f.openID() == before.Open { // or else it was lost meanwhile, and I/O goes on without one
		f.setOpen(opened.Open, access|nfs.Access(f.record.get(fileAccess)))
	}
	if err := n.confirm(attr); err != nil {
		return err
	}
	c.fs.learnLocked(n, attr, answeredNow(askedAt), byHandle)
	return nil
}

// mustLookAgain reports whether the open should fail with ESTALE, on which the kernel
// looks the path up and checks permission again. It does that once only.
func (n *node) mustLookAgain() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	cache := n.cache
	bounce := cache.nameInDoubt && !cache.bounced && !cache.bouncedAt.within(bounceInterval)
	cache.bounced = bounce
	if bounce {
		cache.bouncedAt, cache.nameInDoubt = now(), false
	}
	return bounce
}

func (c call) openCreated(n *node, open nfs.File, flags uint32, out *fuse.OpenOut) error {
	fs := c.fs
	f, err := fs.useFile(n)
	if err != nil {
		fs.client.Close(open)
		return err
	}
	defer f.unuse()
	n.mu.Lock()
	if f.openID() == 0 {
		f.setOpen(open.Open, nfs.ReadAccess|nfs.WriteAccess)
	} else if f.openID() != open.Open {
		fs.client.Close(open)
	}
	n.mu.Unlock()
	_, err = c.newHandle(f, flags, out)
	return err
}

func (c call) newHandle(f *file, flags uint32, out *fuse.OpenOut) (*handle, error) {
	out.Fh = c.unique
	if h := c.fs.opens.handle(c.unique); h != nil {
		return h, nil
	}
	w := c.writerFor(f.node)
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	writable := accessOf(flags)&nfs.WriteAccess != 0
	r, err := c.fs.put(handleRecord, nil, c.unique, f.node.id, flag(writable), w.identity(), uint64(w.group), f.record.get(fileReported), 0, 0)
	if err != nil {
		return nil, err
	}
	return f.addHandle(r), nil
}

// Flush comes with every close(2). What was written is stable when it returns.
func (fs *FS) Flush(cancel <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	c, h := fs.begin(cancel, &in.InHeader).uninterruptible(), fs.opens.handle(in.Fh)
	f := h.file
	f.node.mu.Lock()
	h.flushedAt = now()
	f.node.mu.Unlock()
	var err error
	if h.writable {
		c.closing = true
		err = c.sync(h)
	}
	c.awaitReleases(f.releaseLocks(func(owner, _ uint64) bool { return owner == in.LockOwner }))
	return c.status(err)
}

// Fsync returns once the file's data and its owner are on stable storage.
func (fs *FS) Fsync(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	c := fs.begin(cancel, &in.InHeader).uninterruptible()
	return c.status(c.sync(fs.opens.handle(in.Fh)))
}

func (c call) sync(h *handle) error {
	n := h.file.node
	c, stop := c.untilKilled()
	defer stop()
	if err := h.file.commit(c); err != nil {
		return err
	}
	ownerErr := c.syncOwner(n)
	c.fs.parkIfDetached()
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := c.takeFailure(h); err != nil {
		return err
	}
	return ownerErr
}

// Release comes after the last close of a description. It must not wait: the kernel
// counts it among the background requests, and holds page reads back when there are many.
func (fs *FS) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	h := fs.opens.handle(in.Fh)
	if h == nil {
		return // replayed
	}
	f, n := h.file, h.file.node
	h.ahead.drop(fs)
	// The kernel sends no unlock for the description's own OFD and flock locks.
	f.releaseLocks(func(_, handle uint64) bool { return handle == h.id })
	n.mu.Lock()
	if h.change != 0 {
		n.pagesAsOf = h.change // only now is the open sure to have emptied the cache
	}
	delete(f.handles, h.id)
	fs.opens.dropHandle(h)
	h.record.Free()
	n.mu.Unlock()
	f.unuse()
}
