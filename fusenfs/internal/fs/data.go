package fs

import (
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/readahead"
)

// How long a write waits for the kernel to drop pages that a read may have brought back from
// before it. Its last page may be locked by the write itself, and the others by reads alone,
// for as long as the kernel uses no larger folios.
const lastPagePatience, pagePatience = 100 * time.Millisecond, 5 * time.Second

// Read returns the server's data, with this mount's buffered writes laid over it.
func (fs *FS) Read(signal <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	r, h := fs.begin(signal, &in.InHeader), fs.handles.get(in.Fh)
	if h.lost.Load() {
		return nil, fuse.EIO
	}
	f, buf := h.file, buf[:in.Size]
	span := coherence.Span{Start: in.Offset, End: in.Offset + uint64(in.Size)}
	// Only a read that bypasses the page cache names an owner. O_DIRECT is set for a mapping's too.
	intoPages := in.ReadFlags&fuse.READ_LOCKOWNER == 0

	cache := f.node.lock()
	cache.Reading(span, r.thread, intoPages)
	buffered, view := f.queue.Overlay(span.Start, span.End), readahead.View{Version: cache.Version()}
	if f.queue.Empty() && intoPages {
		view.Size = cache.Size()
	}
	f.node.mu.Unlock()
	if intoPages {
		defer f.node.with(func(c *nodeCache) { c.Read(span) })
	}

	if length, served := h.ahead.ReadWhole(view, in.Offset, buf); served {
		return fuse.ReadResultData(buf[:length]), fuse.OK
	}
	lent, err := h.ahead.Read(view, in.Offset, len(buf), r.wait)
	if lent != nil { // so nothing was buffered
		r.AfterReply(lent.Return)
		return fuse.ReadResultVector(lent.Parts), fuse.OK
	}
	var length int
	if err == nil {
		length, err = h.read(r, in.Offset, buf)
	}
	if err != nil {
		return nil, r.status(err)
	}
	return fuse.ReadResultData(buf[:buffered.Apply(buf, length)]), fuse.OK
}

// Write buffers the data and returns. It reaches the server in the background.
func (fs *FS) Write(signal <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	r, h := fs.beginChange(signal, &in.InHeader), fs.handles.get(in.Fh)
	if err := write(r, h, in, data); err != nil {
		return 0, r.status(err)
	}
	return uint32(len(data)), fuse.OK
}

func write(r request, h *handle, in *fuse.WriteIn, data []byte) error {
	n := h.file.node
	fromMapping := in.WriteFlags&fuse.WRITE_CACHE != 0
	if fromMapping {
		r = r.uninterruptible() // nobody could write the page again
	}
	if _, err := n.anyAttr(r); err != nil {
		return err
	}
	if err := n.awaitRoom(r, in.Offset+uint64(len(data))); err != nil {
		return err
	}
	n.lock()
	unlocked, last, err := buffer(r, h, in, data, fromMapping)
	n.mu.Unlock()
	if err != nil {
		return err
	}
	if in.WriteFlags&fuse.WRITE_LOCKOWNER == 0 { // around a direct write the kernel drops the pages itself
		dropPages(n, unlocked, pagePatience)
		dropPages(n, last, lastPagePatience)
	}
	// For O_SYNC the kernel follows the write with an fsync by itself.
	if r.fs.options.Sync || in.Flags&syscall.O_DIRECT != 0 && !fromMapping {
		return h.sync(r.uninterruptible(), false)
	}
	return nil
}

// buffer puts a write in the queue, and returns what coherence.Inode.Wrote does. It needs n.lock.
func buffer(r request, h *handle, in *fuse.WriteIn, data []byte, fromMapping bool) (unlocked, last coherence.Span, err error) {
	f, cache, offset := h.file, h.file.node.cache, in.Offset
	if !fromMapping {
		if err = h.takeFailure(r, false); err == nil && in.Flags&syscall.O_APPEND != 0 {
			offset, err = placeAppend(r, f.node, offset)
		}
	}
	written, size := coherence.Span{Start: offset, End: offset + uint64(len(data))}, cache.Size()
	if err == nil && written.End > r.fs.info.MaxFileSize {
		err = syscall.EFBIG
	}
	if err == nil {
		_, err = f.node.charge(r, max(written.End, size)-size)
	}
	for err == nil && len(data) > 0 {
		var taken int
		taken, err = f.queue.Add(offset, data, h.writer, &h.lost, r.wait)
		cache.Buffered()
		data, offset, r = data[taken:], offset+uint64(taken), r.uninterruptible()
	}
	if err == nil && !fromMapping {
		extends := written.End > size || written.End == size && r.Replayed // then its first run did
		unlocked, last = cache.Wrote(&h.pages, written, extends, r.thread)
	}
	return unlocked, last, err
}

// placeAppend returns where an append belongs, if the kernel's offset is wrong. It needs n.lock.
func placeAppend(r request, n *node, offset uint64) (at uint64, err error) {
	at, decided := r.Decided()
	if !decided {
		var overwrites bool
		if at, overwrites = n.cache.Append(offset); at != offset {
			err = r.Decide(at)
		} else if overwrites && !r.Replayed {
			r.fs.log.Warn("an append overwrites another node's data: it raced with that node, or this kernel did not take the file's new size",
				"inode", n.fileID(), "offset", offset, "size", n.cache.Size())
		}
	}
	if at != offset {
		r.AfterReply(n.invalidate) // the kernel has put the data in its pages at its own offset
	}
	return at, err
}

// dropPages waits for the kernel for no longer than patience.
func dropPages(n *node, pages coherence.Span, patience time.Duration) {
	if pages.IsEmpty() {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := n.fs.kernel.InvalidateData(n.id, pages.Start, pages.End-pages.Start); err != nil {
			n.fs.log.Warn("could not drop pages that may be older than a write", "error", err)
		}
	}()
	select {
	case <-done:
	case <-time.After(patience):
	}
}
