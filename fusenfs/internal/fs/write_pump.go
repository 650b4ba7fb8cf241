package fs

import (
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	writesInFlight = 16
	// A COMMIT starts in the background at either of these, so that the server's disk
	// works while more data arrives, and a stream reuses the same few buffers. One runs
	// at a time, so a slow disk gets larger batches.
	commitBytes   = 8 << 20
	commitExtents = mostExtents / 4
)

// pump starts whatever calls the queue is ready for. It follows every change to the
// queue, and needs node.mu.
func (f *file) pump() {
	q := &f.queue
	if q.mustResend {
		if len(q.inFlight) > 0 || q.committing {
			return
		}
		for _, e := range q.extents {
			if e.state != abandoned {
				e.state = queued
			}
		}
		q.sent, q.mustResend = 0, false
		q.sendBefore = q.nextNumber()
		q.commitBefore = q.sendBefore
	}
	f.startWrites()
	f.retire()
	f.startCommit()
}

func (f *file) startWrites() {
	q := &f.queue
	for ; q.sent < len(q.extents); q.sent++ {
		e, number := q.extents[q.sent], q.retired+uint64(q.sent)
		if e.state == abandoned {
			continue
		}
		mayGrow := q.sent == len(q.extents)-1 && len(e.data) < cap(e.data) && number >= q.sendBefore
		// The server may run concurrent writes in any order.
		clashes := slices.ContainsFunc(q.inFlight, func(other *extent) bool { return other.overlaps(e.offset, e.end()) })
		if mayGrow || clashes || len(q.inFlight) >= writesInFlight {
			return
		}
		write := nfs.Write{Offset: e.offset, Data: e.data, Stable: len(q.extents) == 1 && number < q.commitBefore}
		if e.then != nil && write.Stable {
			write.Then = e.then.set
		}
		e.state = sending
		q.inFlight = append(q.inFlight, e)
		go f.write(e, f.target(), write)
	}
}

func (f *file) write(e *extent, target nfs.File, write nfs.Write) {
	fs, n, q := f.fs, f.node, &f.queue
	askedAt := now()
	written, err := fs.client.Write(fs.as(fs.life, e.writer), target, write)
	fs.parkIfDetached()
	if errors.Is(err, nfs.ErrLockLost) {
		f.loseLocks(target.Open)
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	q.inFlight = slices.DeleteFunc(q.inFlight, func(other *extent) bool { return other == e })
	if err == nil {
		fs.learnWritten(n, e.end(), written.Attr, askedAt)
	}
	switch {
	case e.state == abandoned:
	case err != nil && write.Then != nil:
		q.mustResend = true // alone, to learn which of the two failed
	case err != nil:
		f.abandon([]*extent{e}, nfs.Errno(err), err)
	case written.Stable:
		e.state = stable
		if write.Then != nil {
			e.then.done = true
		}
	default:
		e.state, e.verifier = unstable, written.Verifier
	}
	e.then = nil
	q.progress.raise()
	f.pump()
}

// retire frees the extents at the front that need no more work.
func (f *file) retire() {
	q := &f.queue
	if q.committing {
		return
	}
	count := 0
	for _, e := range q.extents[:q.sent] {
		if e.state != stable && (e.state != abandoned || slices.Contains(q.inFlight, e)) {
			break
		}
		f.fs.uncommitted.Sub(float64(len(e.data)))
		f.fs.buffers.release(cap(e.data))
		e.record.Free()
		count++
	}
	if count == 0 {
		return
	}
	clear(q.extents[:count])
	q.extents, q.sent, q.retired = q.extents[count:], q.sent-count, q.retired+uint64(count)
	q.end = 0
	for _, e := range q.extents {
		if e.state != abandoned {
			q.end = max(q.end, e.end())
		}
	}
	q.progress.raise()
}

// answered returns the extents at the front whose writes the server has answered.
func (q *writeQueue) answered() []*extent {
	count := q.sent
	if len(q.inFlight) > 0 {
		// Writes start in order, so the first in flight is the oldest.
		for count--; q.extents[count] != q.inFlight[0]; count-- {
		}
	}
	return q.extents[:count]
}

func (f *file) startCommit() {
	q := &f.queue
	if q.committing {
		return
	}
	covered := q.answered()
	if len(covered) == 0 {
		return
	}
	awaited := q.commitBefore > q.retired && q.commitBefore <= q.retired+uint64(len(covered))
	if !awaited && len(covered) < commitExtents && len(covered)*cap(covered[len(covered)-1].data) < commitBytes {
		return
	}
	q.committing = true
	go f.commitExtents(slices.Clone(covered), f.target())
}

func (f *file) commitExtents(covered []*extent, target nfs.File) {
	fs, n, q := f.fs, f.node, &f.queue
	askedAt := now()
	committed, err := fs.client.Commit(fs.as(fs.life, covered[0].writer), target)
	fs.parkIfDetached()
	if errors.Is(err, nfs.ErrLockLost) {
		f.loseLocks(target.Open)
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	lost := func(e *extent) bool { return e.state == unstable && e.verifier != committed.Verifier }
	switch {
	case err != nil:
		f.abandon(covered, nfs.Errno(err), err)
	case slices.ContainsFunc(covered, lost):
		fs.log.Info("the server lost uncommitted data; sending it again", "inode", n.fileID.Load())
		q.mustResend = true
	default:
		for _, e := range covered {
			if e.state == unstable {
				e.state = stable
			}
		}
		if committed.Attr != nil {
			fs.learnWritten(n, 0, committed.Attr, askedAt)
		}
	}
	q.committing = false
	f.pump()
}
