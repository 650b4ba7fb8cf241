package fs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Open opens a regular file, and gives close-to-open consistency: it asks the
// server for the attributes, and keeps the kernel's pages only if nothing changed.
func (fs *FS) Open(signal <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	r := fs.begin(signal, &in.InHeader)
	if accessOf(in.Flags)&nfs.WriteAccess != 0 && fs.options.ReadOnly {
		return fuse.EROFS
	}
	f, err := useFile(fs.nodes.get(in.NodeId))
	if err != nil {
		return r.status(err)
	}
	defer f.unuse()
	return r.status(f.gate.hold(r, func() error { return open(r, f, in.Flags, out) }))
}

func open(r request, f *file, flags uint32, out *fuse.OpenOut) error {
	n := f.node
	if err := f.openOnServer(r, accessOf(flags)); err != nil {
		return err
	}
	if err := f.guard.settle(r); err != nil {
		return err
	}
	// A replay may be the kernel's second try already, which must not be sent back.
	var lookUpAgain bool
	n.with(func(c *nodeCache) { lookUpAgain = !r.Replayed && c.MustLookUpAgain() })
	if lookUpAgain {
		return syscall.ESTALE
	}
	if err := n.notify((*nodeCache).Opening); err != nil {
		return err
	}
	h, err := newHandle(r, f, flags, out)
	if err != nil {
		return err
	}
	n.with(func(c *nodeCache) {
		if keepPages := c.Opened(&h.pages); keepPages {
			out.OpenFlags |= fuse.FOPEN_KEEP_CACHE
		}
	})
	return nil
}

func accessOf(flags uint32) nfs.Access {
	switch flags & syscall.O_ACCMODE {
	case syscall.O_RDONLY:
		return nfs.ReadAccess
	case syscall.O_WRONLY:
		return nfs.WriteAccess
	}
	return nfs.ReadAccess | nfs.WriteAccess
}

// Flush comes with every close(2). What was written is stable when it returns.
func (fs *FS) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	r, h := fs.begin(nil, &in.InHeader), fs.handles.get(in.Fh)
	h.file.node.with(func(*nodeCache) { h.flushedAt = fs.clock.Now() })
	var err error
	if h.writable {
		err = h.sync(r, true)
	}
	for _, released := range h.file.locks.release(func(owner, _ uint64) bool { return owner == in.LockOwner }) {
		// A dying caller sends no interrupt. If we cannot see it, any outage must end this wait.
		signal := make(chan struct{})
		close(signal)
		r.signal = signal
		_ = r.wait(released)
	}
	return r.status(err)
}

// Fsync returns once the file's data and its owner are on stable storage.
func (fs *FS) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	r := fs.begin(nil, &in.InHeader)
	return r.status(fs.handles.get(in.Fh).sync(r, false))
}

// Release comes after the last close of a description. It must not wait: the kernel
// counts it among the background requests, and holds page reads back when there are many.
func (fs *FS) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	h := fs.handles.get(in.Fh)
	if h == nil {
		return // its first run got this far
	}
	f := h.file
	h.ahead.Drop()
	// The kernel sends no unlock for the description's own OFD and flock locks.
	f.locks.release(func(_, handle uint64) bool { return handle == h.id })
	f.node.with(func(c *nodeCache) {
		c.Released(&h.pages)
		delete(f.handles, h.id)
		fs.handles.delete(h.id)
		h.record.Free()
	})
	if h.writable && fs.outageAt.Load() != 0 {
		f.guard.raiseIfDeserted()
	}
	f.unuse()
}
