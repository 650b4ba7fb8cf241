package fs

import (
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Open opens a regular file, and gives close-to-open consistency: it asks the
// server for the attributes, and keeps the kernel's pages only if nothing changed.
func (fs *FS) Open(signal <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	r, n, access := fs.begin(signal, &in.InHeader), fs.nodes.get(in.NodeId), accessOf(in.Flags)
	pass, _ := fs.tries.use(r, n)
	defer pass.release()
	if err := n.refuseOpen(r, access); err != nil {
		return r.answer(err, n, access)
	}
	f, err := useFile(n)
	if err == nil {
		defer f.unuse()
		err = f.gate.hold(r, func() error {
			f.planFirstRead(in.Flags)
			defer f.endFirstRead(r)
			if err := f.openChecked(r, in.Flags, pass.forOpen(r, n, neededToOpen(in.Flags))); err != nil {
				return err
			}
			return f.finishOpen(r, in.Flags, out)
		})
	}
	return r.answer(err, n, access)
}

// openChecked opens f on the server, or sends the open back if the kernel went by an outdated name or owner.
func (f *file) openChecked(r request, flags uint32, pass pass) (err error) {
	access := accessOf(flags)
	switch {
	case r.fs.handles.get(r.Unique) != nil: // its first run has checked
		err = f.openOnServer(r, access, nil, nil)
	case !pass.second || pass.spent:
		err = f.node.recheck(r, neededToOpen(flags), pass.spent, func(names []givenName, peek *nfs.Peek) error {
			return f.openOnServer(r, access, names, peek)
		})
	default:
		err = f.node.confirmAccess(r, neededToOpen(flags))
		if err == nil && (pass.file == nil || access&^pass.access != 0) { // or else its LOOKUP has opened it
			err = f.openOnServer(r, access, nil, nil)
		}
	}
	if pass.found && errors.Is(err, nfs.ErrStale) {
		return nil // it had the name during this system call, so it is as if it were removed just after
	}
	return err
}

// openForSecondTry follows the LOOKUP, sent then, by which a second try has found a regular file. It
// opens that at once, since the OPEN would come too late to look the name up again.
func openForSecondTry(r request, dir, n *node, sent coherence.Time) error {
	access := r.fs.tries.found(r, n)
	var peek *nfs.Peek
	if access != 0 {
		f, err := useFile(n)
		if err != nil {
			return err
		}
		peek = n.peek()
		if err = f.gate.hold(r, func() error { return f.openOnServer(r, access, nil, peek) }); err == nil {
			r.fs.tries.opened(r, f, access)
		} else if f.unuse(); errors.Is(err, nfs.ErrStale) || errors.Is(err, interrupt.Err) {
			return err // any other failure is the OPEN's to report, if the kernel allows one
		}
	}
	owner, err := n.presentOwner(r, sent, peek)
	if err != nil {
		return err
	}
	// The kernel ignores this reply's attributes if another's have crossed it, and an fstat would then show those.
	outdated := n.lock().MayHoldOther(coherence.Owner(owner.Owner))
	n.mu.Unlock()
	// That has it ignore this reply's too, and it applies a sticky directory's rule without asking again.
	if outdated && (!isSticky(dir) || r.fs.callOf(r.thread).kind == openCall) {
		n.invalidateAttr()
	}
	return nil
}

// finishOpen makes the handle of a file that is open on the server. It needs f.gate.
func (f *file) finishOpen(r request, flags uint32, out *fuse.OpenOut) error {
	n := f.node
	if err := f.guard.settle(r); err != nil {
		return err
	}
	if err := n.settleSize(r); err != nil {
		return err
	}
	if err := n.notify((*nodeCache).Opening); err != nil {
		return err
	}
	h, err := newHandle(r, f, flags, out)
	if err != nil {
		return err
	}
	n.with(func(c *nodeCache) {
		h.opener, h.openedAt = r.thread, r.fs.clock.Now()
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
func (fs *FS) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { fs.release(in.Fh) }

func (fs *FS) release(id uint64) {
	h := fs.handles.get(id)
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
