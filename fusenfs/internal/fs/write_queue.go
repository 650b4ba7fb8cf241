package fs

import (
	"math/bits"
	"syscall"

	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	smallestExtent = 4 << 10
	// firstExtent takes a small file in one piece, however it is written.
	firstExtent = 32 << 10
	// mostExtents bounds the search that each read makes through the queue.
	mostExtents = 4096
)

// writeQueue holds a file's written data until the server has it on stable storage.
// Extents leave only from the front: sending an older one again must be followed by
// every newer one. It is guarded by node.mu.
type writeQueue struct {
	extents  []*extent
	retired  uint64 // how many have left; the first of extents has this number
	sent     int    // extents[:sent] need no sending
	inFlight []*extent
	end      uint64 // no extent reaches further

	sendBefore, commitBefore uint64 // numbers that somebody waits for
	committing               bool
	mustResend               bool // the server lost its unstable data
	progress                 signal
}

type extentState int

const (
	queued extentState = iota
	sending
	unstable
	stable
	abandoned
)

// extent is one WRITE's worth of data, in a record so that it outlives the process.
type extent struct {
	record   record
	offset   uint64
	data     []byte // its capacity is the record's
	writer   writer
	state    extentState
	verifier nfs.Verifier
	queuedAt instant
	then     *afterWrite
}

// afterWrite is a change of attributes that rides with a write.
type afterWrite struct {
	set  *nfs.SetAttr
	done bool
}

func (e *extent) end() uint64 { return e.offset + uint64(len(e.data)) }

func (e *extent) overlaps(start, end uint64) bool { return e.offset < end && start < e.end() }

func (q *writeQueue) nextNumber() uint64 { return q.retired + uint64(len(q.extents)) }

// isWriting reports whether the server may be changing the file for us. It needs node.mu.
func (f *file) isWriting() bool { return f != nil && len(f.queue.inFlight) > 0 }

// enqueue buffers a first part of data, waiting for room, and returns its length.
func (f *file) enqueue(c call, h *handle, offset uint64, data []byte) (int, error) {
	n, q := f.node, &f.queue
	n.mu.Lock()
	defer n.mu.Unlock()
	if taken := f.extendLast(h, offset, data); taken > 0 {
		return taken, nil
	}
	for len(q.extents) >= mostExtents {
		if err := f.awaitProgress(c); err != nil {
			return 0, err
		}
	}
	capacity := f.capacityFor(offset, len(data))
	n.mu.Unlock()
	err := f.fs.reserve(c, capacity)
	n.mu.Lock()
	if err != nil {
		return 0, err
	}
	r, err := f.fs.store.Alloc(extentRecord, extentData*wordSize+capacity)
	if err == nil && h.lost() {
		r.Free()
		err = syscall.EIO
	}
	if err != nil {
		f.fs.buffers.release(capacity)
		return 0, err
	}
	e := &extent{record: record{r}, offset: offset, writer: h.writer, queuedAt: now()}
	e.data = e.record.tail(extentData)[:0:capacity]
	copy(e.record.Bytes(), layOut(nil, n.id, offset, 0, h.writer.identity(), uint64(h.writer.group)))
	e.record.Publish()
	q.extents = append(q.extents, e)
	return f.fill(e, data), nil
}

// extendLast adds to the last extent if the write follows on from it.
func (f *file) extendLast(h *handle, offset uint64, data []byte) int {
	q := &f.queue
	if q.sent == len(q.extents) || h.lost() {
		return 0
	}
	last := q.extents[len(q.extents)-1]
	if last.state != queued || last.end() != offset || last.writer != h.writer || last.then != nil {
		return 0
	}
	return f.fill(last, data)
}

func (f *file) fill(e *extent, data []byte) int {
	taken := min(len(data), cap(e.data)-len(e.data))
	e.data = append(e.data, data[:taken]...)
	e.record.set(extentLength, uint64(len(e.data)))
	f.queue.end = max(f.queue.end, e.end())
	f.mayHavePages = true
	f.version.Add(1)
	f.fs.uncommitted.Add(float64(taken))
	f.pump()
	return taken
}

// capacityFor leaves room for more of the same when writes follow one another.
func (f *file) capacityFor(offset uint64, length int) int {
	wanted := max(length, smallestExtent)
	if extents := f.queue.extents; len(extents) == 0 {
		wanted = max(wanted, firstExtent)
	} else if last := extents[len(extents)-1]; last.end() == offset && len(last.data) == cap(last.data) {
		wanted = max(wanted, 4*cap(last.data))
	}
	return min(1<<bits.Len(uint(wanted-1)), f.fs.info.MaxWrite)
}

func (f *file) restoreExtent(r record) {
	room := r.tail(extentData)
	e := &extent{
		record: r, offset: r.get(extentOffset), queuedAt: now(),
		data:   room[:r.get(extentLength):len(room)],
		writer: writerOf(r.get(extentIdentity), r.get(extentGroup)),
	}
	if len(e.data) == 0 {
		r.Free()
		return
	}
	f.queue.extents = append(f.queue.extents, e)
	f.queue.end = max(f.queue.end, e.end())
	f.fs.buffers.force(cap(e.data))
	f.fs.uncommitted.Add(float64(len(e.data)))
}

// patch is a copy of some buffered data.
type patch struct {
	offset uint64
	data   []byte
}

// patchesFor returns what is buffered for a range, oldest first. That includes what
// the server has but may lose. It needs node.mu.
func (q *writeQueue) patchesFor(start, end uint64) []patch {
	var patches []patch
	for _, e := range q.extents {
		if e.state != abandoned && e.overlaps(start, end) {
			from, to := max(start, e.offset), min(end, e.end())
			patches = append(patches, patch{offset: from, data: append([]byte(nil), e.data[from-e.offset:to-e.offset]...)})
		}
	}
	return patches
}

// abandon gives up extents and returns their bytes that were not safe. It needs node.mu.
func (f *file) abandon(extents []*extent, errno syscall.Errno, why any) (unsaved int) {
	for _, e := range extents {
		if e.state != abandoned && e.state != stable {
			unsaved += len(e.data)
		}
	}
	if unsaved == 0 {
		return 0
	}
	f.fail(errno) // first, so that no crash can hide the loss
	for _, e := range extents {
		if e.state != stable {
			e.record.set(extentLength, 0)
			e.state = abandoned
		}
	}
	fs := f.fs
	fs.log.Error("written data was not saved", "bytes", unsaved, "inode", f.node.fileID.Load(), "cause", why)
	metrics.UnsavedBytes.WithLabelValues(fs.volume).Add(float64(unsaved))
	fs.cacheOf(f.node).askedAt = 0
	f.node.cache.shrunk, f.node.pagesAsOf = true, 0
	go fs.invalidateData(f)
	return unsaved
}

// discardAll abandons the whole queue. It needs node.mu.
func (f *file) discardAll(errno syscall.Errno, why any) int {
	unsaved := f.abandon(f.queue.extents, errno, why)
	for _, e := range f.queue.extents {
		e.record.set(extentLength, 0)
		e.state = abandoned
	}
	f.pump()
	return unsaved
}
