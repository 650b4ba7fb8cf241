package fs

import (
	"errors"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/nfs"
)

// lockReleaseLimit bounds a non-blocking lock's wait for a close that is dropping locks.
const lockReleaseLimit = 5 * time.Second

// publishWrites gets this node's writes, mapped ones too, to where the next holder of a lock finds them.
func (c call) publishWrites(f *file) error {
	f.node.mu.Lock()
	mayBeMapped := false
	for _, h := range f.handles {
		mayBeMapped = mayBeMapped || h.writable
	}
	f.node.mu.Unlock()
	if mayBeMapped {
		if err := f.gate.enter(c); err != nil {
			return err
		}
		err := c.fs.emptyPageCache(f)
		f.gate.leave()
		if err != nil {
			return err
		}
	}
	return f.commit(c)
}

func (c call) unlock(h *handle, lock nfs.Lock) error {
	f := h.file
	f.node.mu.Lock()
	holds := f.holders[lock.Owner] != nil
	f.node.mu.Unlock()
	if !holds {
		return nil
	}
	return c.uninterruptible().unlockOnServer(f, h.writer, lock)
}

func (c call) unlockOnServer(f *file, w writer, lock nfs.Lock) error {
	if err := c.publishWrites(f); err != nil {
		return err
	}
	if err := f.gate.enter(c); err != nil {
		return err
	}
	defer f.gate.leave()
	if target := f.target(); target.Open != 0 {
		err := c.fs.client.Unlock(c.fs.as(c.context(), w), target, lock)
		c.fs.parkIfDetached()
		if errors.Is(err, nfs.ErrLockLost) {
			f.loseLocks(target.Open)
		} else if err != nil && !errors.Is(err, nfs.ErrStale) {
			return err
		}
	}
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	f.locks.Unlock(lock)
	f.dropHolderIfIdle(lock.Owner)
	f.unlocked.raise()
	return nil
}

// releaseLocks starts to drop all locks of the chosen owners, for a close.
func (f *file) releaseLocks(chosen func(owner, handle uint64) bool) (releases []chan struct{}) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	for owner, holder := range f.holders {
		handle := holder.record.get(holderHandle)
		if !chosen(owner, handle) {
			continue
		}
		if holder.releasing == nil {
			var w writer
			if h := f.handles[handle]; h != nil {
				w = h.writer
			}
			holder.releasing = make(chan struct{})
			f.users++
			go f.releaseHolder(owner, holder, w)
		}
		releases = append(releases, holder.releasing)
	}
	return releases
}

// awaitReleases gives up in an outage, so that a killed process can exit.
func (c call) awaitReleases(releases []chan struct{}) {
	if len(releases) == 0 {
		return
	}
	always := make(chan struct{})
	close(always)
	c.interrupt = always
	for _, released := range releases {
		_ = c.wait(released)
	}
}

func (f *file) releaseHolder(owner uint64, holder *lockHolder, w writer) {
	c := f.fs.background(f.fs.life)
	all := nfs.Lock{Owner: owner, End: nfs.ToEnd}
	if err := c.unlockOnServer(f, w, all); err != nil {
		f.fs.log.Warn("could not drop a closed file's locks; they go with its last close", "error", err)
	}
	f.node.mu.Lock()
	if f.holders[owner] == holder {
		f.locks.Unlock(all)
		f.dropHolderIfIdle(owner)
	}
	close(holder.releasing)
	f.node.mu.Unlock()
	f.unuse()
}

// locksLost hears from the client that the server dropped the locks of an open.
func (fs *FS) locksLost(open nfs.OpenID) {
	select {
	case <-fs.life.Done():
	case <-fs.started:
		if f := fs.opens.fileOf(open); f != nil {
			f.loseLocks(open)
		}
	}
}

// loseLocks fails the descriptors that held locks, for good. Another node may have
// written since, so buffered data must not be sent. Other descriptors carry on.
func (f *file) loseLocks(open nfs.OpenID) {
	fs, n := f.fs, f.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if open == 0 || n.file != f || f.openID() != open {
		return
	}
	fs.log.Error("the server dropped the locks on a file; the descriptors that held them now fail with EIO", "inode", n.fileID.Load())
	metrics.LostLocks.WithLabelValues(fs.volume).Inc()
	for _, h := range f.handles {
		if f.holdsLockThrough(h) {
			h.record.set(handleLost, 1)
			h.isLost.Store(true)
		}
	}
	f.discardAll(syscall.EIO, nfs.ErrLockLost)
	for owner := range f.holders {
		f.locks.Unlock(nfs.Lock{Owner: owner, End: nfs.ToEnd})
		f.dropHolderIfIdle(owner)
	}
	f.closeOnServer()
	f.unlocked.raise()
	go fs.invalidateData(f) // or reads from its cache would succeed
}

// holdsLockThrough needs node.mu.
func (f *file) holdsLockThrough(h *handle) bool {
	for owner, holder := range f.holders {
		if f.locks.Holds(owner) && (holder.record.get(holderHandle) == h.id || h.record.get(handleLockOwner) == owner) {
			return true
		}
	}
	return false
}
