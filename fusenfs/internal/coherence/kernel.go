package coherence

import (
	"cmp"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// PagesAsOf is the change attribute for which the kernel's pages are right, or zero.
type PagesAsOf uint64

// Buffer shows an open file's writes that the server does not yet have for good.
type Buffer interface {
	End() uint64    // no buffered write reaches further
	InFlight() bool // the server may be running one now
	Answered() bool // the server has run them all
}

// kernelView is what the kernel may hold of a file.
type kernelView struct {
	pagesAsOf PagesAsOf
	open      *openFile // nil unless the file is in use
	shown     shownOwner

	attrStale bool // the kernel may hold older attributes than ours
	// sizeTooLarge says that the kernel's size may be past the end. It takes an append's offset
	// from that size without asking, and can be told of a larger one but not of a smaller.
	sizeTooLarge bool
}

// openFile is the part of kernelView that only a file in use needs.
type openFile struct {
	buffer  Buffer
	version uint64 // moves whenever data that was read before may be outdated
	writers int    // descriptors that have written

	hasPages   bool // the kernel has read or written since its pages were last dropped
	pagesStale bool // another node changed the file since then
	extending  int  // notices of a size that are under way
	// formerEnd is where the file ended before another node extended it, until the next append here.
	formerEnd *uint64
	reads     recentReads
	// unreadAtime is the access time from before a read that no program has asked for yet.
	unreadAtime *nfs.Time
}

// Descriptor is one open file description's part in the state.
type Descriptor struct {
	pagesAsOf PagesAsOf // what its open left the pages right for, if that can be trusted
	wrote     bool
}

// Notice is what the kernel must be told, in this order. The pages go first, since the last of
// them holds zeros past the old end. Each Notice must be followed by Notified.
type Notice struct {
	DropPages bool // all of them, after writing out the mapped ones
	Extend    bool // to Size, and then drop the attributes
	Size      uint64

	file   *openFile // which may be detached before the kernel has answered
	madeAt Time
}

func (k *kernelView) isWriting() bool { return k.open != nil && k.open.buffer.InFlight() }

// learnt works out what new attributes mean for the kernel's view.
func (k *kernelView) learnt(old, attr nfs.Attr, source Source, foreign bool) {
	f, own := k.open, source >= OwnChange
	switch {
	case own:
	case old.Type == 0 && f != nil:
		// An earlier process told the kernel what it holds.
		k.attrStale, k.sizeTooLarge = true, true
	case old.Type == 0:
	case attr.Size < old.Size:
		k.attrStale, k.sizeTooLarge = true, true
	case attr.Size > old.Size:
		k.attrStale = true
		if f != nil && attr.Size > f.buffer.End() {
			f.formerEnd = new(max(old.Size, f.buffer.End()))
		}
	}
	if f != nil && (own || foreign) {
		f.unreadAtime = nil // the change may have set it
	}
	k.attrStale = k.attrStale || foreign
	k.shown.whole = k.shown.whole && !own
	if f != nil && (own || old.Type == 0 || attr.Change != old.Change) {
		f.version++
		f.pagesStale = f.pagesStale || foreign
	}
}

// written compares the size in a write's answer with the one that our own writes explain.
func (k *kernelView) written(known bool, expected, size uint64) {
	k.attrStale = k.attrStale || !known || size > max(expected, k.open.buffer.End())
	k.sizeTooLarge = k.sizeTooLarge || !known
}

// Attach notes that the file has come into use. The events below need that. If the file was
// inherited from an earlier process, the kernel may be in the middle of anything.
func (i *Inode) Attach(buffer Buffer, inherited bool) {
	i.kernel.open = &openFile{buffer: buffer, hasPages: true}
	if inherited {
		i.kernel.open.reads.assumeAll()
	}
}

// Detach undoes Attach.
func (i *Inode) Detach() { i.kernel.open = nil }

// Size is where the file ends for programs on this node.
func (i *Inode) Size() uint64 {
	if i.kernel.open == nil {
		return i.attr.Size
	}
	return max(i.attr.Size, i.kernel.open.buffer.End())
}

// Version changes whenever data that was read from the server before may be outdated.
func (i *Inode) Version() uint64 { return i.kernel.open.version }

// Describe returns the attributes to give the kernel with owner, and how long it may keep them, which
// is not at all if the owner is unsure. fallback serves if the Inode is newer than the caller's attributes.
// With dropPages, an Invalidate is due.
func (i *Inode) Describe(fallback nfs.Attr, owner Owner, unsure bool) (attr nfs.Attr, lifetime time.Duration, dropPages bool) {
	attr, known := i.Attr()
	if !known {
		attr = fallback
	}
	if i.validFrom != 0 && !unsure {
		lifetime = max(i.Lifetime()-i.mount.Since(i.validFrom), 0)
	}
	if f := i.kernel.open; f != nil {
		attr.Size, attr.Atime = max(attr.Size, f.buffer.End()), *cmp.Or(f.unreadAtime, &attr.Atime)
		if !f.buffer.Answered() {
			lifetime = 0 // only the server can give those writes their mtime
		}
		if shown, known := i.Shown(); f.pagesStale && known && shown != owner {
			lifetime = 0 // a drop could overtake the reply and void it, so that waits for the next
		} else {
			dropPages, f.pagesStale = f.pagesStale, false
		}
	}
	i.showed(owner, lifetime)
	return attr, lifetime, dropPages
}

// Opening follows the fresh attributes of an open, whose caller must see other nodes' changes.
func (i *Inode) Opening() Notice { return i.notice(i.kernel.attrStale, i.kernel.attrStale) }

// Opened follows Opening's Notice, and reports whether the kernel may keep its pages.
func (i *Inode) Opened(d *Descriptor) (keepPages bool) {
	k, f, now := &i.kernel, i.kernel.open, i.mount.Now()
	// A server stamps a write before it has copied the data, so the margin is a wide one.
	if f.writers == 0 && i.Quiet(i.validFrom) {
		d.pagesAsOf = PagesAsOf(i.attr.Change)
	}
	// While a descriptor here writes, pages go only on evidence, as Opening has just seen to.
	if i.LikelyKeepsPages() || i.mount.NoCloseToOpen || f.writers > 0 {
		return true
	}
	k.pagesAsOf = 0
	f.reads.hasDropped, f.reads.goneBefore = true, now
	f.version++
	return false
}

// LikelyKeepsPages reports whether the next open will leave the kernel its pages, unless it finds the file changed.
func (i *Inode) LikelyKeepsPages() bool {
	return i.kernel.pagesAsOf != 0 && i.kernel.pagesAsOf == PagesAsOf(i.attr.Change)
}

// Released notes a descriptor's last close. Only now is its open sure to have dropped the pages.
func (i *Inode) Released(d *Descriptor) {
	if d.pagesAsOf != 0 {
		i.kernel.pagesAsOf = d.pagesAsOf
	}
	if d.wrote {
		i.kernel.open.writers--
	}
}

// ReadUnasked notes a read that went with an open, before which the file had this access time. An open
// alone does not move that, so it is shown until a program reads or closes the file.
func (i *Inode) ReadUnasked(atime nfs.Time) {
	i.kernel.open.unreadAtime = cmp.Or(i.kernel.open.unreadAtime, &atime)
}

// Quiet reports whether the file's last change was over, data and all, at the given time.
func (i *Inode) Quiet(at Time) bool { return i.Settled(at, coarsestTick) }

// Locked follows the fresh attributes of a lock, whose caller must see the last holder's writes.
// No attribute can prove that there were none, so the pages always go, and the names of extended attributes.
func (i *Inode) Locked() Notice {
	i.ForgetXattrs()
	return i.notice(true, i.kernel.attrStale)
}

// Unlocking comes before a lock is given up: the next holder must find our mapped writes.
func (i *Inode) Unlocking() Notice { return i.notice(true, false) }

// Invalidate drops the pages for no request in particular. Unlike the other notices it may
// run beside one, so it leaves hasPages set, lest that one skip a drop that is not yet done.
func (i *Inode) Invalidate() Notice {
	f := cmp.Or(i.kernel.open, &openFile{}) // the file may have been closed meanwhile
	f.version++
	f.reads.beginDrop()
	i.kernel.shown.whole = false
	return Notice{DropPages: true, file: f, madeAt: i.mount.Now()}
}

func (i *Inode) notice(dropPages, extend bool) (n Notice) {
	f := i.kernel.open
	if dropPages && f.hasPages {
		n = i.Invalidate()
	}
	if dropPages {
		f.version++
		f.hasPages, f.pagesStale = false, false
	}
	if extend {
		n.Extend, n.Size, n.file = true, i.Size(), f
		i.kernel.attrStale, i.kernel.shown.whole = false, false
		f.extending++
	}
	return n
}

// Notified takes in the outcome of a Notice.
func (i *Inode) Notified(n Notice, err error) {
	k, f := &i.kernel, n.file
	if n.DropPages {
		f.reads.endDrop(n.madeAt)
		f.hasPages = f.hasPages || err != nil
	}
	if n.Extend {
		f.extending--
		k.attrStale = k.attrStale || err != nil
		k.sizeTooLarge = true // a truncate on this node may have overtaken the notice
	}
}

// Append returns where a write with O_APPEND belongs, given the kernel's offset. If that is
// elsewhere, an Invalidate is due. An offset that is short for no known reason is not moved,
// since a write with RWF_NOAPPEND looks the same; overwrites says that it is likely wrong.
func (i *Inode) Append(offset uint64) (at uint64, overwrites bool) {
	k, f, size := &i.kernel, i.kernel.open, i.Size()
	formerEnd := f.formerEnd
	f.formerEnd = nil
	if offset > size && (k.sizeTooLarge || f.extending > 0) {
		return size, false
	}
	k.sizeTooLarge = false
	return offset, formerEnd != nil && offset == *formerEnd && offset < size
}

// Buffered notes that this node has written, through the kernel's pages or past them.
func (i *Inode) Buffered() {
	i.kernel.open.hasPages, i.kernel.shown.whole = true, false
	i.kernel.open.version++
	i.kernel.open.unreadAtime = nil
}

// Discarded notes that buffered writes were given up. The kernel still has them, so an Invalidate is due.
func (i *Inode) Discarded() {
	i.validFrom, i.kernel.pagesAsOf = 0, 0
	i.kernel.sizeTooLarge = true
}

// Truncated notes that the kernel is about to drop all pages by itself, as it does after a truncate.
func (i *Inode) Truncated() {
	if f := i.kernel.open; f != nil {
		f.reads.goneBefore = i.mount.Now()
	}
}
