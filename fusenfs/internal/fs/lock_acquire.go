package fs

import (
	"context"
	"errors"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/internal/broadcast"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
	"fusenfs.io/csi/fusenfs/state"
)

const (
	// closeLag bounds the wait for a close that has returned to drop its locks:
	// the kernel tells us of the last close of a description only afterwards.
	closeLag = 250 * time.Millisecond
	// releaseLimit bounds a non-blocking lock's wait for a close that is dropping locks.
	releaseLimit = 5 * time.Second
)

var errReleasing = errors.New("a close is dropping this owner's locks")

// fileLocks is the byte-range locks that this node has on one file. The server decides who gets
// one; this knows whom to unlock at a close, and whom to wake. It is guarded by node.mu.
type fileLocks struct {
	file     *file
	held     lockset.Set
	owners   map[uint64]*lockOwner
	released broadcast.Signal
}

// lockOwner is a process or description that holds, or may hold, locks on the file.
type lockOwner struct {
	record    state.Typed[lockOwnerRecord]
	pid       uint32
	inherited bool          // from an earlier process, so its ranges are not known
	releasing chan struct{} // closed once a close has dropped the locks
}

func (o *lockOwner) handle() uint64 { return o.record.Fields().handle.Load() }

func (l *fileLocks) hasOwner(id uint64) (has bool) {
	l.file.node.with(func(*nodeCache) { has = l.owners[id] != nil })
	return has
}

func (l *fileLocks) addOwner(r state.Typed[lockOwnerRecord]) *lockOwner {
	if l.owners == nil {
		l.owners = map[uint64]*lockOwner{}
	}
	l.owners[r.Fields().owner] = &lockOwner{record: r}
	return l.owners[r.Fields().owner]
}

// restore assumes that an inherited owner holds every byte, which errs towards unlocking.
// Only the client knows the ranges.
func (l *fileLocks) restore(r state.Typed[lockOwnerRecord]) {
	l.addOwner(r).inherited = true
	l.held.Lock(nfs.Lock{Owner: r.Fields().owner, End: nfs.ToEnd})
}

// test returns a lock that conflicts, and its process if that is on this node.
func (l *fileLocks) test(r request, h *handle, lock nfs.Lock) (conflict *nfs.Lock, pid uint32, err error) {
	err = l.onOpen(r, h, 0, func(ctx context.Context) (err error) {
		conflict, err = r.fs.client.TestLock(ctx, l.file.Target(), lock)
		return err
	}, func() error {
		l.file.node.with(func(*nodeCache) {
			if conflict != nil && l.owners[conflict.Owner] != nil {
				pid = l.owners[conflict.Owner].pid
			}
		})
		return nil
	})
	return conflict, pid, err
}

// onOpen makes a lock call and then runs after, both under the gate. NFS wants an open with
// the access that the lock needs, though flock takes either lock on any descriptor.
func (l *fileLocks) onOpen(r request, h *handle, access nfs.Access, call nfsCall, after func() error) error {
	f := l.file
	return f.gate.hold(r, func() error {
		err := h.call(r, func(ctx context.Context, _ nfs.File) error {
			if f.openID() == 0 || f.access()&access != access {
				err := f.openOnServer(r, max(access, nfs.ReadAccess), nil, nil)
				if errors.Is(err, nfs.ErrAccess) || errors.Is(err, nfs.ErrROFS) {
					return syscall.EBADF // as the kernel's client answers
				} else if err != nil {
					return err
				}
			}
			return call(ctx)
		})
		if err != nil {
			return err
		}
		return after()
	})
}

// lock tries once. The channel says when a lock of this node has gone since.
func (l *fileLocks) lock(r request, h *handle, lock nfs.Lock, pid uint32) (released <-chan struct{}, err error) {
	access := nfs.ReadAccess
	if lock.Exclusive {
		access = nfs.WriteAccess
	}
	for err = errReleasing; errors.Is(err, errReleasing); {
		var owner lockOwner
		l.file.node.with(func(*nodeCache) {
			if released = l.released.Next(); l.owners[lock.Owner] != nil {
				owner = *l.owners[lock.Owner]
			}
		})
		if err = nil; owner.releasing != nil {
			err = r.wait(owner.releasing)
		} else if !owner.record.IsZero() && !lock.Exclusive {
			err = l.publishWrites(r) // a downgrade lets readers in
		}
		if err == nil {
			var before heldBefore
			err = l.onOpen(r, h, access, func(ctx context.Context) error {
				l.file.node.with(func(*nodeCache) { before = l.heldIn(lock) })
				return l.request(ctx, r, h, lock, pid)
			}, func() error { return l.granted(r, h, lock, before) })
		}
	}
	return released, err
}

// request notes the owner before the server can grant anything, so that its close unlocks.
func (l *fileLocks) request(ctx context.Context, r request, h *handle, lock nfs.Lock, pid uint32) error {
	f := l.file
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	owner := l.owners[lock.Owner]
	if owner == nil {
		fields := lockOwnerRecord{node: f.node.id, owner: lock.Owner}
		fields.handle.Store(h.id)
		record, err := state.Put(f.fs.store, lockOwnerKind, &fields, "")
		if err != nil {
			return err
		}
		owner = l.addOwner(record)
	}
	if owner.releasing != nil {
		return errReleasing
	}
	owner.record.Fields().handle.Store(h.id)
	h.record.Fields().lockOwner.Store(lock.Owner)
	owner.pid = pid

	target := f.Target()
	f.node.mu.Unlock()
	err := r.run(func(context.Context) error { return f.fs.client.Lock(ctx, target, lock) })
	f.node.mu.Lock()

	_, refused := errors.AsType[nfs.Status](err)
	switch {
	case f.openID() != target.Open:
	case err == nil:
		if l.hold(lock); f.node.lockQueue != nil {
			f.node.lockQueue.Granted(lock)
		}
	case refused || errors.Is(err, nfs.ErrNoLocks) || errors.Is(err, nfs.ErrLockLost):
		l.dropOwnerIfIdle(lock.Owner)
	}
	return err
}

// hold notes a lock that the server has granted. It needs node.mu.
func (l *fileLocks) hold(lock nfs.Lock) {
	if lock.Exclusive {
		l.held.Lock(lock)
	} else {
		l.weaken(lock, (*lockset.Set).Lock)
	}
}

// granted makes the last holder's writes show. If it cannot, the lock call fails, and so must
// leave its owner with what it held before. It needs the gate.
func (l *fileLocks) granted(r request, h *handle, lock nfs.Lock, before heldBefore) error {
	n, r := l.file.node, r.uninterruptible()
	_, err := n.fetchAttr(r)
	if err == nil {
		err = n.settleSize(r)
	}
	if err == nil {
		err = n.notify((*nodeCache).Locked)
	}
	if err != nil && (before.unknown || l.undo(r, h, lock, before.locks) != nil) {
		// Its program cannot be left to guess what it holds, so it loses all, and the descriptor says so.
		r.fs.log.Error("could not take back a lock whose call failed; its descriptor now fails with EIO", "inode", n.fileID(), "error", err)
		n.with(func(*nodeCache) { h.markLost() })
		l.release(func(owner, _ uint64) bool { return owner == lock.Owner })
		n.invalidate()
	}
	return err
}

// heldBefore is what an owner held in the range of a new lock.
type heldBefore struct {
	locks   []nfs.Lock
	unknown bool
}

// heldIn needs node.mu.
func (l *fileLocks) heldIn(lock nfs.Lock) (held heldBefore) {
	if owner := l.owners[lock.Owner]; owner != nil {
		held.unknown, held.locks = owner.inherited, l.held.Within(lock)
	}
	return held
}

// undo gives each part of a lock's range the state that it had before.
func (l *fileLocks) undo(r request, h *handle, lock nfs.Lock, before []nfs.Lock) error {
	var added lockset.Set
	added.Lock(lock)
	for _, old := range before {
		if added.Unlock(old); old.Exclusive == lock.Exclusive {
			continue
		}
		if err := h.call(r, func(ctx context.Context, target nfs.File) error { return r.fs.client.Lock(ctx, target, old) }); err != nil {
			return err
		}
		l.file.node.with(func(*nodeCache) { l.hold(old) })
	}
	for _, part := range added.All() {
		if err := l.unlockOnServer(r, h.writer, part); err != nil {
			return err
		}
	}
	return nil
}

// closingFor returns how long a conflicting lock of this node may still be on its way out.
func (l *fileLocks) closingFor(lock nfs.Lock) time.Duration {
	f := l.file
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	conflict, found := l.held.Conflict(lock)
	owner := l.owners[conflict.Owner]
	if !found || owner == nil {
		return 0
	}
	if owner.releasing != nil {
		return releaseLimit
	}
	if h := f.handles[owner.handle()]; h != nil && h.flushedAt != 0 {
		return closeLag - f.fs.clock.Since(h.flushedAt)
	}
	return 0
}
