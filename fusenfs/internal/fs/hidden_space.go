package fs

import (
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs/crossing"
)

// The kernel sends RELEASE after close has returned. So a program that closes a file, removes it and writes the
// next can get ahead of that: the first file then has a hidden name, and still counts towards the claim.

// awaitRoom comes before the file grows to end. If the claim has no room for that, it waits for the
// hidden files that are about to go. It is called with no lock held.
func (n *node) awaitRoom(r request, end uint64) error {
	var size uint64
	n.with(func(c *nodeCache) { size = c.Size() })
	fits := func() bool { return n.fs.quota.Fits(int64(max(end, size) - size)) }
	if r.Replayed || crossing.InChild(n.handle()) || fits() {
		return nil
	}
	began := n.fs.clock.Now()
	for _, f := range n.fs.files.all() {
		if f.node == n {
			continue
		}
		if waited, err := f.awaitRemoval(r, began); err != nil || waited && fits() {
			return err
		}
	}
	return nil
}

// awaitRemoval returns once the file is not hidden, or is not one that was closed before the given time.
func (f *file) awaitRemoval(r request, before coherence.Time) (waited bool, err error) {
	for ; err == nil; waited = true {
		f.node.mu.Lock()
		patience := f.releaseDue(before)
		if f.hidden.IsZero() || patience <= 0 {
			f.node.mu.Unlock()
			break
		}
		woken := f.unhidden.Next()
		f.node.mu.Unlock()
		timer := time.AfterFunc(patience, func() { f.node.with(func(*nodeCache) { f.unhidden.Raise() }) })
		err = r.wait(woken)
		timer.Stop()
	}
	return waited, err
}

// releaseDue returns for how long all the file's handles may yet prove closed. A FLUSH comes with
// every close, also that of a duplicate, so only the RELEASE or its absence can tell. It needs node.mu.
func (f *file) releaseDue(before coherence.Time) time.Duration {
	due := coherence.Transit
	for _, h := range f.handles {
		if h.flushedAt == 0 || h.flushedAt > before {
			return 0
		}
		due = min(due, coherence.Transit-f.fs.clock.Since(h.flushedAt))
	}
	return due
}
