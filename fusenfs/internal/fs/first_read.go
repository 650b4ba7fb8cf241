package fs

import (
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/readahead"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
)

const (
	// smallFile is the most that the kernel reads ahead by itself. Less than that costs little more than the round trip.
	smallFile = 128 << 10
	// firstReadStay is how long a program has to ask for what came with its open.
	firstReadStay = time.Second
	// justChanged is how long after a change only a read of the file's record can tell its owner.
	justChanged = 250 * time.Millisecond
)

// firstRead is the read of a small file that goes with its open, since the program is about to ask for it.
type firstRead struct {
	contents nfs.Contents // with no Limit unless it is planned
	attr     nfs.Attr     // that the open returned
	sent     coherence.Time
	before   nfs.Attr // as last seen before it
	yields   bool     // to the owner's record, since an open has room for one read
}

// step returns the read for one call of Open, or nil. peek may be nil.
func (first *firstRead) step(peek *nfs.Peek) *nfs.Contents {
	if first.contents.Limit == 0 || first.yields && peek != nil {
		return nil
	}
	first.contents = nfs.Contents{Limit: first.contents.Limit}
	return &first.contents
}

// planFirstRead comes before an open with these flags, and endFirstRead after it. Both need f.gate.
func (f *file) planFirstRead(flags uint32) {
	f.firstRead = firstRead{}
	c := f.node.lock()
	defer f.node.mu.Unlock()
	attr, _ := c.Attr()
	// It asks for more than the file had, so that a short answer is known to be all of it.
	page := f.fs.caches.PageSize
	limit := (attr.Size/page + 1) * page
	switch {
	case accessOf(flags) != nfs.ReadAccess, flags&syscall.O_DIRECT != 0:
	case attr.Size == 0, attr.Size >= smallFile, limit > uint64(f.fs.info.MaxRead):
	case c.LikelyKeepsPages(), c.Lifetime() == 0, f.hasWritableHandle(), !f.queue.Empty():
	case f.fs.info.Version == options.V3 && !c.Quiet(f.fs.clock.Now()):
	default:
		f.firstRead.contents.Limit, f.firstRead.before = int(limit), attr
		// The record is sure to be needed then, and the data is not: rsync opens what it has written only to chmod it.
		f.firstRead.yields = c.ChangedSince(f.fs.clock.Now() - coherence.Time(justChanged))
	}
}

// endFirstRead gives the data to the handle that the request has opened, if it is what a read would bring now.
// From here on, whatever could change that moves the file's version.
func (f *file) endFirstRead(r request) {
	first, h := f.firstRead, r.fs.handles.get(r.Unique)
	if f.firstRead = (firstRead{}); h == nil || !first.contents.Done || first.sent == 0 {
		return
	}
	c := f.node.lock()
	attr, _ := c.Attr()
	view := readahead.View{Version: c.Version(), Size: uint64(len(first.contents.Data))}
	whole := view.Size == attr.Size && view.Size < uint64(first.contents.Limit)
	current := attr.Change == first.attr.Change && !c.ChangedSince(first.sent)
	// Older data under newer attributes would stay in the kernel's pages, with no change left to notice.
	ordered := !first.contents.Unordered || c.Quiet(first.sent)
	until := r.fs.clock.Std(first.sent).Add(min(c.Lifetime(), firstReadStay))
	if !first.contents.Unordered {
		first.before = first.attr
	}
	if current && first.before.Change == attr.Change {
		c.ReadUnasked(first.before.Atime)
	}
	f.node.mu.Unlock()
	if whole && current && ordered {
		h.ahead.KeepWhole(view, first.contents.Data, until)
	}
}
