package fs

import (
	"math"
	"os"
	"slices"
	"time"
)

// The kernel copies a write into its pages, unlocks them, and only then sends it. If the
// pages are dropped just then, another thread can read them in again from before the
// write, and they would stay so. Nothing tells us that this happened, but writes to a file
// come one at a time: such a read is served after the previous write. So each write has
// the kernel drop what other threads have read of its range since then, before it returns.
//
// The kernel may keep a write's last page locked, if the write fills it in part or extends
// the file. Dropping it would then wait for the write's own reply. So that page is dropped
// only if others are known to have been, and the reply waits for it only briefly. But a page
// whose read is still under way is locked by that read, and counts as any other.

const (
	rememberedReads  = 64
	lastPagePatience = 100 * time.Millisecond
	// Other pages are locked by reads alone, for as long as the kernel uses no larger folios.
	pagePatience = 5 * time.Second
)

var pageSize = uint64(os.Getpagesize())

// span is a range of bytes.
type span struct{ start, end uint64 }

func (s span) isEmpty() bool { return s.start >= s.end }

// within returns the part of s that lies in other, or else the zero span.
func (s span) within(other span) span {
	if part := (span{max(s.start, other.start), min(s.end, other.end)}); !part.isEmpty() {
		return part
	}
	return span{}
}

// join returns the least span that holds both.
func (s span) join(other span) span {
	switch {
	case s.isEmpty():
		return other
	case other.isEmpty():
		return s
	}
	return span{min(s.start, other.start), max(s.end, other.end)}
}

// recentReads is what the kernel has read into its cache since a file's last write. It is guarded by node.mu.
type recentReads struct {
	reads []servedRead
	older span // holds all that reads has no more room for

	underWay []span // reads that are not yet answered, however old

	dropping   int     // drops of all pages that are under way
	hasDropped bool    // one has been, since the last write
	goneBefore instant // pages that were read before this are gone, or about to go
}

type servedRead struct {
	span
	thread uint32 // zero outside our pid namespace
	at     instant
}

func (r *recentReads) add(read servedRead) {
	if len(r.reads) == rememberedReads {
		for _, old := range r.reads[:rememberedReads/2] {
			r.older = r.older.join(old.span)
		}
		r.reads = append(r.reads[:0], r.reads[rememberedReads/2:]...)
	}
	r.reads = append(r.reads, read)
}

func (r *recentReads) begin(read servedRead) {
	r.add(read)
	r.underWay = append(r.underWay, read.span)
}

func (r *recentReads) end(read span) {
	at := slices.Index(r.underWay, read)
	r.underWay = slices.Delete(r.underWay, at, at+1)
}

func (r *recentReads) isReading(offset uint64) bool {
	return slices.ContainsFunc(r.underWay, func(s span) bool { return s.start <= offset && offset < s.end })
}

// assumeAll stands in for the reads and drops of an earlier process.
func (r *recentReads) assumeAll() { r.older, r.hasDropped = span{0, math.MaxUint64}, true }

// overtaking returns the part of a range that other threads have read since a time.
func (r *recentReads) overtaking(written span, thread uint32, since instant) span {
	suspect := r.older.within(written)
	for _, read := range r.reads {
		if read.at > since && (read.thread != thread || thread == 0) {
			suspect = suspect.join(read.within(written))
		}
	}
	return suspect
}

// suspects returns what a read may have overtaken of a write's unlocked
// pages, and of a last one that may be locked. Then it starts afresh.
func (r *recentReads) suspects(written span, extends bool, thread uint32) (unlocked, last span) {
	lastStart := (written.end - 1) / pageSize * pageSize
	if !extends && written.start <= lastStart && written.end == lastStart+pageSize || r.isReading(lastStart) {
		lastStart = written.end
	}
	unlocked = r.overtaking(span{written.start, lastStart}, thread, 0)
	if r.hasDropped {
		last = r.overtaking(span{max(written.start, lastStart), written.end}, thread, r.goneBefore)
	}
	r.reads, r.older, r.hasDropped = r.reads[:0], span{}, r.dropping > 0
	return unlocked, last
}

func (f *file) withReads(use func(*recentReads)) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	use(&f.recentReads)
}

// dropAllPages lets the writes beside it know.
func (fs *FS) dropAllPages(f *file) error {
	begunAt := now()
	f.withReads(func(r *recentReads) { r.dropping, r.hasDropped = r.dropping+1, true })
	defer f.withReads(func(r *recentReads) { r.dropping, r.goneBefore = r.dropping-1, max(r.goneBefore, begunAt) })
	return fs.kernel.InvalidateData(f.node.id, 0, 0)
}

// buffered follows a write's last byte into the queue.
func (c call) buffered(h *handle, written span, extends, direct bool) {
	f := h.file
	f.node.mu.Lock()
	h.hasWritten = true
	unlocked, last := f.recentReads.suspects(written, extends, c.caller.Pid)
	f.node.mu.Unlock()
	if !direct { // or else the kernel drops the pages itself
		c.fs.dropPages(f, unlocked, pagePatience)
		c.fs.dropPages(f, last, lastPagePatience)
	}
}

// dropPages waits for the kernel for no longer than patience.
func (fs *FS) dropPages(f *file, pages span, patience time.Duration) {
	if pages.isEmpty() {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := fs.kernel.InvalidateData(f.node.id, pages.start, pages.end-pages.start); err != nil {
			fs.log.Warn("could not drop pages that may be older than a write", "error", err)
		}
	}()
	select {
	case <-done:
	case <-time.After(patience):
	}
}

// isBeingWritten reports whether a descriptor that has written is still open. It needs node.mu.
func (f *file) isBeingWritten() bool {
	for _, h := range f.handles {
		if h.hasWritten {
			return true
		}
	}
	return false
}
