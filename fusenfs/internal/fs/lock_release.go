package fs

import (
	"context"
	"errors"

	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
)

// publishWrites gets this node's writes, mapped ones too, to where the next holder of a lock finds them.
func (l *fileLocks) publishWrites(r request) error {
	f, mayBeMapped := l.file, false
	f.node.with(func(*nodeCache) { mayBeMapped = f.hasWritableHandle() })
	if mayBeMapped {
		if err := f.gate.hold(r, func() error { return f.node.notify((*nodeCache).Unlocking) }); err != nil {
			return err
		}
	}
	return f.commit(r)
}

func (l *fileLocks) unlock(r request, as writeback.Writer, lock nfs.Lock) error {
	f, r := l.file, r.uninterruptible()
	if !l.hasOwner(lock.Owner) {
		return nil
	}
	if err := l.publishWrites(r); err != nil {
		return err
	}
	return f.gate.hold(r, func() error { return l.unlockOnServer(r, as, lock) })
}

// unlockOnServer needs the gate.
func (l *fileLocks) unlockOnServer(r request, as writeback.Writer, lock nfs.Lock) error {
	f := l.file
	if target := f.Target(); target.Open != 0 {
		err := f.call(r, target, as, func(ctx context.Context) error { return f.fs.client.Unlock(ctx, target, lock) })
		if err != nil && !errors.Is(err, nfs.ErrLockLost) && !errors.Is(err, nfs.ErrStale) {
			return err
		}
	}
	f.node.with(func(*nodeCache) { l.forget(lock) })
	return nil
}

// forget, weaken and dropOwnerIfIdle need node.mu.
func (l *fileLocks) forget(lock nfs.Lock) {
	l.weaken(lock, (*lockset.Set).Unlock)
	l.dropOwnerIfIdle(lock.Owner)
}

// weaken unlocks or shares a range, and wakes those whom its owner may have kept out.
func (l *fileLocks) weaken(lock nfs.Lock, change func(*lockset.Set, nfs.Lock)) {
	freed, owner := l.held.Within(lock), l.owners[lock.Owner]
	change(&l.held, lock)
	l.released.Raise()
	waiting := l.file.node.lockQueue
	if waiting == nil || owner == nil {
		return
	}
	if owner.inherited {
		lock.Exclusive = true
		freed = []nfs.Lock{lock}
	}
	waiting.Freed(freed)
}

func (l *fileLocks) dropOwnerIfIdle(id uint64) {
	if owner := l.owners[id]; owner != nil && !l.held.Holds(id) {
		owner.record.Free()
		delete(l.owners, id)
	}
}

// release starts to drop all locks of the chosen owners, for a close. chosen runs under node.mu.
func (l *fileLocks) release(chosen func(owner, handle uint64) bool) (done []chan struct{}) {
	f := l.file
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	for id, owner := range l.owners {
		if !chosen(id, owner.handle()) {
			continue
		}
		if owner.releasing == nil {
			var as writeback.Writer
			if h := f.handles[owner.handle()]; h != nil {
				as = h.writer
			}
			owner.releasing = make(chan struct{})
			f.users++
			go l.releaseOwner(id, owner, as)
		}
		done = append(done, owner.releasing)
	}
	return done
}

func (l *fileLocks) releaseOwner(id uint64, owner *lockOwner, as writeback.Writer) {
	f, all := l.file, nfs.Lock{Owner: id, End: nfs.ToEnd}
	if err := l.unlock(f.fs.background(f.fs.life), as, all); err != nil {
		f.fs.log.Warn("could not drop a closed file's locks; they go with its last close", "error", err)
	}
	f.node.with(func(*nodeCache) {
		if l.owners[id] == owner {
			l.forget(all)
		}
		close(owner.releasing)
	})
	f.unuse()
}

// lose fails the descriptors that held locks under an open, for good. Another node may have
// written since, so buffered data must not be sent. Other descriptors carry on.
func (l *fileLocks) lose(open nfs.OpenID) {
	f, n := l.file, l.file.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if open == 0 || n.file != f || f.openID() != open {
		return
	}
	f.fs.log.Error("the server dropped the locks on a file; the descriptors that held them now fail with EIO", "inode", n.fileID())
	f.fs.meter.CountLosses(metrics.Losses{Locks: 1})
	for _, h := range f.handles {
		for id, owner := range l.owners {
			if l.held.Holds(id) && (owner.handle() == h.id || h.record.Fields().lockOwner.Load() == id) {
				h.markLost()
			}
		}
	}
	f.queue.Discard(nfs.ErrLockLost)
	for id := range l.owners {
		l.forget(nfs.Lock{Owner: id, End: nfs.ToEnd})
	}
	f.closeOnServer()
	n.invalidate() // or reads from the kernel's pages would succeed
}
