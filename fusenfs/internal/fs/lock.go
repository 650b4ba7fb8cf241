package fs

import (
	"context"
	"errors"
	"math"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	// No callback reaches a rootless node, so a waiter asks again and again.
	firstLockPoll, lastLockPoll = 5 * time.Millisecond, 200 * time.Millisecond
	// closeLag bounds the wait for a close that has returned to drop its locks:
	// the kernel tells us of the last close of a description only afterwards.
	closeLag = 250 * time.Millisecond
)

var errReleasing = errors.New("a close is dropping this owner's locks")

// lockHolder is an owner that holds, or may hold, locks on a file. It is guarded by node.mu.
type lockHolder struct {
	record    record
	pid       uint32
	releasing chan struct{} // closed once a close has dropped the locks
}

func lockOf(in *fuse.LkIn) nfs.Lock {
	lock := nfs.Lock{Owner: in.Owner, Start: in.Lk.Start, End: in.Lk.End, Exclusive: in.Lk.Typ == syscall.F_WRLCK}
	if in.LkFlags&fuse.LK_FLOCK != 0 {
		// The kernel's owner is shared with the OFD locks, and reused before we hear of a close.
		lock.Owner = in.Fh
	}
	if lock.End >= math.MaxInt64 {
		lock.End = nfs.ToEnd
	}
	return lock
}

// GetLk finds a lock that would conflict.
func (fs *FS) GetLk(cancel <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	c, h := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.Fh)
	f := h.file
	if err := f.gate.enter(c); err != nil {
		return c.status(err)
	}
	defer f.gate.leave()
	var conflict *nfs.Lock
	err := c.ensureOpen(f, 0)
	if err == nil {
		err = c.onOpenFile(h, func(ctx context.Context, target nfs.File) (err error) {
			conflict, err = fs.client.TestLock(ctx, target, lockOf(in))
			return err
		})
	}
	if err != nil || conflict == nil {
		out.Lk.Typ = syscall.F_UNLCK
		return c.status(err)
	}
	out.Lk = fuse.FileLock{Start: min(conflict.Start, math.MaxInt64), End: min(conflict.End, math.MaxInt64), Typ: syscall.F_RDLCK}
	if conflict.Exclusive {
		out.Lk.Typ = syscall.F_WRLCK
	}
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	if holder := f.holders[conflict.Owner]; holder != nil {
		out.Lk.Pid = holder.pid
	}
	return fuse.OK
}

// SetLk takes or drops a lock, without waiting for a conflict to go.
func (fs *FS) SetLk(cancel <-chan struct{}, in *fuse.LkIn) fuse.Status {
	c, h := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.Fh)
	for {
		unlocked, err := c.setLock(h, in)
		if !errors.Is(err, nfs.ErrDenied) {
			return c.status(err)
		}
		select {
		case <-unlocked:
			continue
		default:
		}
		lag := h.file.closingFor(lockOf(in))
		if lag <= 0 {
			return fuse.EAGAIN
		}
		select {
		case <-unlocked:
		case <-time.After(lag):
			return fuse.EAGAIN
		}
	}
}

// SetLkw waits for a lock, until it has it or a signal comes.
func (fs *FS) SetLkw(cancel <-chan struct{}, in *fuse.LkIn) fuse.Status {
	c, h := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.Fh)
	for pause := firstLockPoll; ; pause = min(2*pause, lastLockPoll) {
		unlocked, err := c.setLock(h, in)
		if !errors.Is(err, nfs.ErrDenied) {
			return c.status(err)
		}
		if in.LkFlags&fuse.LK_FLOCK != 0 {
			// flock(2) drops the old lock before it waits, or two upgrades would deadlock.
			if err := c.unlock(h, lockOf(in)); err != nil {
				return c.status(err)
			}
		}
		select {
		case <-unlocked:
		case <-time.After(pause):
		case <-cancel:
			return fuse.EINTR
		case <-c.ctx.Done():
			return c.status(c.ctx.Err())
		}
	}
}

// closingFor returns how long a conflicting lock of this node may still be on its way out.
func (f *file) closingFor(lock nfs.Lock) time.Duration {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	conflict, found := f.locks.Conflict(lock)
	holder := f.holders[conflict.Owner]
	if !found || holder == nil {
		return 0
	}
	if holder.releasing != nil {
		return lockReleaseLimit
	}
	if h := f.handles[holder.record.get(holderHandle)]; h != nil && h.flushedAt != 0 {
		return closeLag - h.flushedAt.age()
	}
	return 0
}

// setLock tries once. The channel says when a lock of this node has gone since.
func (c call) setLock(h *handle, in *fuse.LkIn) (unlocked <-chan struct{}, err error) {
	f, lock := h.file, lockOf(in)
	if in.Lk.Typ == syscall.F_UNLCK {
		return nil, c.unlock(h, lock)
	}
	for {
		f.node.mu.Lock()
		holder := f.holders[lock.Owner]
		var releasing chan struct{}
		if holder != nil {
			releasing = holder.releasing
		}
		unlocked = f.unlocked.wait()
		f.node.mu.Unlock()
		if releasing != nil {
			err = c.wait(releasing)
		} else if holder != nil && !lock.Exclusive {
			err = c.publishWrites(f) // a downgrade lets readers in
		}
		if err == nil {
			err = f.gate.enter(c)
		}
		if err != nil {
			return nil, err
		}
		err = c.lock(h, lock, in.Lk.Pid)
		f.gate.leave()
		if !errors.Is(err, errReleasing) {
			return unlocked, err
		}
	}
}

// lock needs f.gate.
func (c call) lock(h *handle, lock nfs.Lock, pid uint32) error {
	fs, f := c.fs, h.file
	// NFS wants an open to match, though flock takes either lock on any descriptor.
	access := nfs.ReadAccess
	if lock.Exclusive {
		access = nfs.WriteAccess
	}
	err := c.onOpenFile(h, func(ctx context.Context, _ nfs.File) error {
		if err := c.ensureOpen(f, access); err != nil {
			return err
		}
		target, err := f.expectLock(h, lock.Owner, pid)
		if err != nil {
			return err
		}
		err = fs.client.Lock(ctx, target, lock)
		fs.parkIfDetached()
		f.noteLock(target.Open, lock, err)
		return err
	})
	if err != nil {
		return err
	}
	// The last holder's writes must show. No attribute can prove that there were none.
	formerEnd := f.knownEnd()
	if _, err := c.uninterruptible().fetchAttr(f.node); err != nil {
		return err
	}
	return fs.tellKernel(f, formerEnd, true)
}

// ensureOpen needs f.gate.
func (c call) ensureOpen(f *file, access nfs.Access) error {
	if has := nfs.Access(f.record.get(fileAccess)); f.openID() != 0 && has&access == access {
		return nil
	}
	err := c.openOnServer(f, max(access, nfs.ReadAccess))
	if errors.Is(err, nfs.ErrAccess) || errors.Is(err, nfs.ErrROFS) {
		return syscall.EBADF // as the kernel's client answers
	}
	return err
}

// expectLock notes the owner before the server can grant anything, so that its close unlocks.
func (f *file) expectLock(h *handle, owner uint64, pid uint32) (nfs.File, error) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	holder := f.holders[owner]
	if holder == nil {
		r, err := f.fs.put(holderRecord, nil, f.node.id, owner, h.id)
		if err != nil {
			return nfs.File{}, err
		}
		holder = &lockHolder{record: r}
		f.holders[owner] = holder
	}
	if holder.releasing != nil {
		return nfs.File{}, errReleasing
	}
	holder.record.set(holderHandle, h.id)
	h.record.set(handleLockOwner, owner)
	holder.pid = pid
	return f.target(), nil
}

func (f *file) noteLock(open nfs.OpenID, lock nfs.Lock, err error) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	refused := nfs.Status(0)
	switch {
	case f.openID() != open:
	case err == nil:
		f.locks.Lock(lock)
		if !lock.Exclusive {
			f.unlocked.raise()
		}
	case errors.As(err, &refused) || errors.Is(err, nfs.ErrNoLocks) || errors.Is(err, nfs.ErrLockLost):
		f.dropHolderIfIdle(lock.Owner)
	}
}

// dropHolderIfIdle needs node.mu.
func (f *file) dropHolderIfIdle(owner uint64) {
	if holder := f.holders[owner]; holder != nil && !f.locks.Holds(owner) {
		holder.record.Free()
		delete(f.holders, owner)
	}
}
