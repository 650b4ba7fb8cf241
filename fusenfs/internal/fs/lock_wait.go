package fs

import (
	"errors"
	"syscall"

	"fusenfs.io/csi/fusenfs/internal/lockqueue"
	"fusenfs.io/csi/fusenfs/nfs"
)

// wait asks for a lock whenever the file's queue says so, until it has it or a signal comes.
func (l *fileLocks) wait(r request, h *handle, lock nfs.Lock, pid uint32) (err error) {
	n, w := l.file.node, l.join(r, lock)
	defer n.with(func(*nodeCache) { n.lockQueue.Leave(w, err == nil) })
	for r.ctx = nfs.WithLockNotice(r.ctx); ; {
		select {
		case <-w.Turn():
		case <-r.signal:
			return l.interrupt(r, h, w, pid)
		case <-r.ctx.Done():
			return r.wait(nil)
		}
		if _, err := l.lock(r, h, lock, pid); !errors.Is(err, nfs.ErrDenied) {
			return err
		}
		obstacle := l.obstacleOf(r, h, w)
		n.with(func(*nodeCache) { n.lockQueue.Refused(w, obstacle) })
	}
}

func (l *fileLocks) join(r request, lock nfs.Lock) *lockqueue.Waiter {
	n := l.file.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.lockQueue == nil {
		n.lockQueue = lockqueue.New(&n.mu, func(lock nfs.Lock) bool { return n.file != nil && n.file.locks.isHeld(lock) })
	}
	owner := l.owners[lock.Owner]
	return n.lockQueue.Join(lockqueue.Request{Lock: lock, Order: r.Unique, Alone: owner != nil && owner.inherited})
}

// lockMayBeFree hears from the server that a lock which it refused under an open has been freed.
func (fs *FS) lockMayBeFree(open nfs.OpenID) {
	if f := fs.opens.get(open); f != nil {
		f.node.with(func(*nodeCache) {
			if f.node.lockQueue != nil {
				f.node.lockQueue.Notified()
			}
		})
	}
}

// isHeld reports whether a lock is sure to conflict with one of this node. It needs node.mu.
func (l *fileLocks) isHeld(lock nfs.Lock) bool {
	for held := range l.held.Conflicts(lock) {
		if owner := l.owners[held.Owner]; owner != nil && !owner.inherited {
			return true
		}
	}
	return false
}

// interrupt ends a wait. As on a local filesystem, only a call that has met a conflict fails with EINTR.
func (l *fileLocks) interrupt(r request, h *handle, w *lockqueue.Waiter, pid uint32) error {
	var obstructed bool
	if l.file.node.with(func(*nodeCache) { obstructed = w.Obstructed() }); !obstructed {
		if _, err := l.lock(r, h, w.Lock, pid); !errors.Is(err, nfs.ErrDenied) {
			return err
		}
	}
	return syscall.EINTR
}

// obstacleOf returns the lock that a waiter was refused for, if that may spare others their polls.
func (l *fileLocks) obstacleOf(r request, h *handle, w *lockqueue.Waiter) (obstacle *nfs.Lock) {
	var wanted bool
	if l.file.node.with(func(*nodeCache) { wanted = l.file.node.lockQueue.WantsObstacle(w) }); wanted {
		obstacle, _, _ = l.test(r, h, w.Lock) // the next poll reports any failure that lasts
	}
	return obstacle
}
