// Package coherence decides what is still valid of a file: in this process, and in the kernel.
//
// Three parties hold a view of each file. The server has the truth. This process has the
// attributes of the server's last answer. The kernel has attributes, a size and pages that we
// once gave it, and cannot be asked what they are. An Inode is a state machine over those
// views. The filesystem feeds it events (an answer arrived, the kernel read or wrote, a file
// was opened or locked), and carries out the actions that it returns (ask the server again,
// forget a directory's names, send the kernel a Notice). It does no I/O and takes no lock.
//
// This file follows the server's answers, kernel.go the kernel's size and pages, shown.go the owner
// that it checks against, overtaking.go the pages that a read can bring back from before a write, and
// xattrs.go the names of extended attributes.
package coherence

import (
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// coarsestTick is the longest that any server goes on stamping changes with one ctime.
const coarsestTick = 2 * time.Second

// Lifetime bounds how long attributes are trusted, as acregmin and acregmax do.
type Lifetime struct{ Min, Max time.Duration }

// Mount is what all of a mount's inodes share.
type Mount struct {
	*Clock
	Files, Directories Lifetime
	NoCloseToOpen      bool
	PageSize           uint64

	xattrsListedAt atomic.Int64 // a Time
}

// Source is how attributes were learnt.
type Source int

// The last two are answers to changes of our own.
const (
	ByName    Source = iota // from a lookup or a listing
	ByHandle                // from a GETATTR or an open
	OwnChange               // from a create, link, setattr or the like
	OwnResize               // from a truncate, beside which no write can be under way
)

// Inode is what is known of one file. Its owner's lock guards it.
type Inode struct {
	mount *Mount
	attr  nfs.Attr // Type is zero while there are none

	validFrom       Time // when attr was asked for, or zero once it is known to be outdated
	storedAt        Time // when anything was last learnt
	changeSeenAt    Time // a time by which the file had attr.Change
	ownChangeAt     Time // when a change of ours was last answered
	foreignChangeAt Time // when a change that may be another node's was last noticed

	ownChangeUnseen bool // we changed the file, and have not seen its attributes since
	disputed        bool // an answer that may be the later one had another size
	deleted         bool // we removed its last name, so attr is final

	xattrs xattrList
	kernel kernelView
}

// NewInode returns a file of which nothing is known but what Retire left, if anything.
func (m *Mount) NewInode(pages PagesAsOf) Inode {
	return Inode{mount: m, storedAt: m.Now(), kernel: kernelView{pagesAsOf: pages}}
}

// Retire returns the little that is worth keeping of an Inode that is dropped to save memory.
func (i *Inode) Retire() PagesAsOf { return i.kernel.pagesAsOf }

// UsedWithin reports whether anything was learnt in the last d.
func (i *Inode) UsedWithin(d time.Duration) bool { return i.mount.Within(i.storedAt, d) }

// Attr returns the attributes last learnt, however old.
func (i *Inode) Attr() (attr nfs.Attr, known bool) { return i.attr, i.attr.Type != 0 }

// Fresh reports whether the attributes may be used without asking the server.
func (i *Inode) Fresh() bool { return i.deleted || i.mount.Within(i.validFrom, i.Lifetime()) }

// Deleted reports whether we removed the file's last name.
func (i *Inode) Deleted() bool { return i.deleted }

// Lifetime is how long attributes are trusted: longer for a file that has been quiet.
func (i *Inode) Lifetime() time.Duration {
	bounds := i.mount.Files
	if i.attr.Type == nfs.Directory {
		bounds = i.mount.Directories
	}
	return min(max(i.mount.age(i.attr.Ctime, i.mount.Now())/10, bounds.Min), bounds.Max)
}

// OwnerValidFrom returns the earliest time at which a file's owner may have been read.
func (i *Inode) OwnerValidFrom() time.Time {
	return i.mount.Std(max(i.foreignChangeAt, i.mount.Now()-Time(i.Lifetime())))
}

// ChangedSince reports whether a change of ours may have overtaken a call that was sent then.
func (i *Inode) ChangedSince(sent Time) bool { return sent < i.ownChangeAt }

// Settled reports whether every change made after the given time must move the change attribute.
// A server stamps all changes within one tick of its clock alike, so that tick must have been over:
// either we saw the stamp a tick earlier, or other stamps show that the server's clock was well past.
func (i *Inode) Settled(at Time, tick time.Duration) bool {
	return i.attr.Type != 0 && (at-i.changeSeenAt >= Time(tick) || i.mount.age(i.attr.Ctime, at) > coarsestTick)
}

// Tick returns the longest that this file's server is likely to go on stamping changes alike.
func (i *Inode) Tick() time.Duration {
	if i.attr.Ctime.Nsec == 0 {
		return coarsestTick
	}
	return 25 * time.Millisecond
}

// Learn takes in attributes, unless newer ones are known. It reports whether they show
// another node's change, which voids what is cached of a directory's names.
func (i *Inode) Learn(attr nfs.Attr, trip RoundTrip, source Source) (foreign bool) {
	old, known := i.Attr()
	own, validFrom := source >= OwnChange, trip.Sent
	if !own && known && trip.Sent < i.storedAt && !attr.Ctime.Std().After(old.Ctime.Std()) {
		if attr.Ctime == old.Ctime && trip.Sent > i.validFrom && i.isUnexplained(attr.Size, trip.Sent) {
			i.validFrom, i.disputed = 0, true
		}
		return false // a later call's answer came first
	}
	if source != OwnResize && i.ChangedSince(trip.Sent) {
		// They may be from before a write that has been answered since, and so be short of it.
		attr.Size, validFrom = max(attr.Size, old.Size), 0
		i.ownChangeUnseen = i.ownChangeUnseen || own
	}
	changed := !known || attr.Change != old.Change
	foreign = known && changed && !own && !i.ownChangeUnseen && !i.kernel.isWriting()
	// Another node's change was stamped between our last look and this one. It corrects a reckoning that is off.
	off := i.mount.age(attr.Ctime, trip.Received) < 0 || i.mount.age(attr.Ctime, i.storedAt) > coarsestTick
	if i.mount.Saw(attr.Ctime, trip.Received); own && trip.Sent != LongAgo || foreign && off {
		i.mount.SawFresh(attr.Ctime, trip)
	}
	if changed {
		i.changeSeenAt = trip.Received
	}
	// A change of ours can hide another node's, but not a new mode, which must not be shown with an earlier record or none.
	if foreign || !own && (!known || attr.Mode != old.Mode) {
		i.foreignChangeAt = max(i.foreignChangeAt, trip.Received)
		i.xattrs.known = false
	}
	i.kernel.learnt(old, attr, source, foreign)

	i.attr, i.validFrom, i.storedAt, i.disputed = attr, validFrom, i.mount.Now(), false
	if validFrom != 0 {
		i.ownChangeUnseen, i.deleted = false, false
	}
	if own {
		i.ownChangeAt = i.storedAt
	}
	return foreign
}

// isUnexplained reports whether no write of ours accounts for another size than the cached one, in a call sent then.
func (i *Inode) isUnexplained(size uint64, sent Time) bool {
	if size < i.attr.Size {
		return !i.ChangedSince(sent)
	}
	return size > i.attr.Size && (i.kernel.open == nil || size > i.kernel.open.buffer.End())
}

// Disputed reports whether two calls that overlapped gave one ctime and different sizes. A server stamps an append
// before it moves the size, and a whole tick's changes alike, so only a further call can tell which is the later.
func (i *Inode) Disputed() bool { return i.disputed }

// Written takes in the answer to a write of ours that ends at end, or to a commit. attr may be
// nil. Answers to concurrent writes come in any order, so the size only grows.
func (i *Inode) Written(end uint64, attr *nfs.Attr, trip RoundTrip) {
	size := max(i.attr.Size, end)
	switch {
	case attr == nil:
		i.validFrom, i.ownChangeUnseen = 0, true
	case !attr.Ctime.Std().Before(i.attr.Ctime.Std()):
		if i.mount.Saw(attr.Ctime, trip.Received); end != 0 {
			i.mount.SawFresh(attr.Ctime, trip)
		}
		i.kernel.written(i.attr.Type != 0, size, attr.Size)
		i.attr, i.changeSeenAt = *attr, trip.Received
		if attr.Size >= size {
			i.validFrom = trip.Sent
		}
	}
	i.attr.Size = max(i.attr.Size, size)
	i.changedByUs()
}

// Changed notes a change of ours whose new attributes we were not told.
func (i *Inode) Changed() {
	i.validFrom, i.ownChangeUnseen = 0, true
	i.changedByUs()
}

func (i *Inode) changedByUs() {
	i.storedAt = i.mount.Now()
	i.ownChangeAt, i.kernel.shown.whole = i.storedAt, false
}

// NamesChanged takes in what a call of ours did to this directory. It reports whether another
// node's change is known to have come first.
func (i *Inode) NamesChanged(change nfs.DirChange, trip RoundTrip) (raced bool) {
	if raced = i.attr.Type != 0 && change.HasBefore && change.Before != i.attr.Change; raced {
		i.foreignChangeAt = i.mount.Now()
	}
	if change.After != nil {
		i.Learn(*change.After, trip, OwnChange)
	} else {
		i.Changed()
	}
	return raced
}

// Unlinked notes that we removed one of the file's names. After the last, the attributes
// stay for good: fstat must go on working, though the server no longer knows the file.
func (i *Inode) Unlinked(last bool) {
	i.Changed()
	if last && i.attr.Type != 0 {
		i.attr.Nlink, i.deleted = 0, true
	} else if i.attr.Nlink > 1 {
		i.attr.Nlink--
	}
}

// Expire makes the next use of the attributes ask the server.
func (i *Inode) Expire() { i.validFrom = 0 }
