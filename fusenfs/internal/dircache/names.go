// Package dircache keeps what is known of directories' contents.
//
// The kernel caches the names that exist. Names answers for those that do not, tells an unlink
// which file it is about to remove, and lets a listing be repeated for the price of a GETATTR.
// It also holds the listing that answers a program which asks for file after file (sweep.go).
// A Listing follows one open directory through the server's pages. Whether the directory has
// changed is for its coherence.Inode to say, and the lock of that Inode guards its Names too.
package dircache

import (
	"maps"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
)

// PageLifetime is how long a page of a listing may be used after it was asked for.
const PageLifetime = 5 * time.Second

// Two values of Name.Node that no node has.
const (
	Absent  = 0          // there is no such name
	Unknown = ^uint64(0) // there is, and the kernel may have no node for it
)

// Name is what a name led to.
type Name struct {
	Node   uint64
	SeenAt coherence.Time
}

// Mount is what all of a mount's directories share.
type Mount struct {
	*coherence.Mount
	LookupCache options.LookupCache
	bulk        bulkCreation
}

// Names is what is known of one directory's contents.
type Names struct {
	// Parent is the file id of "..", or zero.
	Parent uint64
	// StoodIn says that a call about the directory was made with a caller's own ids.
	StoodIn bool

	mount      *Mount
	dir        *coherence.Inode
	known      map[string]knownName
	epoch      uint64         // moves with each Forget
	completeAt coherence.Time // when known was last sure to hold every name
	last       *lastListing
	sweep      sweep
}

type knownName struct {
	Name
	epoch uint64
}

// lastListing is the whole directory as the kernel was last given it.
type lastListing struct {
	page   nfs.DirPage
	sent   coherence.Time
	change uint64 // the directory's at that time
}

// NewNames returns a directory of whose contents nothing is known.
func (m *Mount) NewNames(dir *coherence.Inode) *Names { return &Names{mount: m, dir: dir} }

// Lifetime is how long an answer about a name is trusted.
func (n *Names) Lifetime() time.Duration {
	if n.mount.LookupCache == options.CacheNone {
		return 0
	}
	if _, known := n.dir.Attr(); !known {
		return n.mount.Directories.Min
	}
	return n.dir.Lifetime()
}

// Get returns what a name last led to, however long ago. SeenAt is zero if nothing is known.
func (n *Names) Get(name string) Name { return n.known[name].Name }

// Doubts reports whether another node may have changed the directory since the answer that Get returns.
func (n *Names) Doubts(name string) bool { return n.known[name].epoch != n.epoch }

// IsAbsent reports whether a thread's lookup may answer ENOENT without asking.
func (n *Names) IsAbsent(name string, thread uint32) bool {
	if n.mount.LookupCache != options.CacheAll {
		return false
	}
	inBulk := n.mount.bulk.lookup(n.mount, thread)
	known, ok := n.known[name]
	if ok && (known.Node != Absent || known.epoch != n.epoch) {
		return false
	}
	return n.mount.Within(known.SeenAt, n.Lifetime()) || inBulk && n.mount.Within(n.completeAt, n.mount.Directories.Max)
}

// Found takes in the answer to a lookup or a listing. If a rename or unlink of ours has
// overtaken it and they disagree, there is no telling which the server ran first.
func (n *Names) Found(name string, found Name) {
	if !n.dir.ChangedSince(found.SeenAt) {
		n.Set(name, found)
	} else if n.known[name].Node != found.Node { // a name that is not known counts as Absent
		delete(n.known, name)
		n.completeAt = 0
	}
}

// Set takes in a name that we have made.
func (n *Names) Set(name string, to Name) {
	if n.known == nil {
		n.known = map[string]knownName{}
	}
	n.known[name] = knownName{to, n.epoch}
}

// Delete takes in a name that we have removed. It is not kept as Absent, since another node
// may well be about to make it again.
func (n *Names) Delete(name string) { delete(n.known, name) }

// Made notes that we made this directory with a call sent then, so that it began empty.
func (n *Names) Made(sent coherence.Time) { n.completeAt = sent }

// Changed takes in what a call of ours did to the directory, before the Set or Delete for it.
// It reports whether another node's change is known to have come first.
func (n *Names) Changed(change nfs.DirChange, trip coherence.RoundTrip) (raced bool) {
	if raced = n.dir.NamesChanged(change, trip); raced {
		n.Forget()
	} else if change.HasBefore && n.completeAt != 0 {
		n.completeAt = trip.Sent
	}
	return raced
}

// Forget stops vouching for any name. What they led to is kept, since the kernel still has that.
// It may be called on nil.
func (n *Names) Forget() {
	if n != nil {
		n.epoch, n.completeAt, n.last, n.sweep.entries = n.epoch+1, 0, nil, nil
	}
}

// DropOlderThan saves memory, and returns how many names are left. It may be called on nil.
func (n *Names) DropOlderThan(age time.Duration) (left int) {
	if n == nil {
		return 0
	}
	if !n.CanRepeat() {
		n.last = nil
	}
	if !n.withinSweep(n.sweep.trip.Sent) {
		n.sweep.entries = nil
	}
	if oldest := n.mount.Now() - coherence.Time(age); n.completeAt < oldest {
		maps.DeleteFunc(n.known, func(_ string, name knownName) bool {
			if name.SeenAt < oldest && name.Node != Absent {
				n.completeAt = 0
			}
			return name.SeenAt < oldest
		})
	}
	if left = len(n.known); left == 0 {
		n.known = nil // a map keeps its room
	}
	if n.last != nil {
		left += len(n.last.page.Entries)
	}
	return left + len(n.sweep.entries)
}

// IsCurrent reports whether a page that was asked for then may still be listed.
// An outdated one would bring back names that have been removed since.
func (n *Names) IsCurrent(sent coherence.Time) bool {
	return !n.dir.ChangedSince(sent) && n.mount.Within(sent, PageLifetime)
}

// Listed follows the end of a listing. It keeps one that was a single page, if the directory's
// change attribute is sure to show any change made since.
func (n *Names) Listed(l *Listing) {
	if sent := l.Trip.Sent; l.from == 0 && l.page.EOF && !l.Repeated && n.IsCurrent(sent) && n.dir.Settled(sent, n.dir.Tick()) {
		attr, _ := n.dir.Attr()
		n.last = &lastListing{page: l.page, sent: sent, change: attr.Change}
	}
}

// CanRepeat reports whether the kernel still holds the attributes from the last listing, for
// long enough that the caller can stat what it lists. Then the names alone will do.
func (n *Names) CanRepeat() bool {
	window := min(n.Lifetime(), n.mount.Files.Min, n.mount.Directories.Min) / 2
	return n.last != nil && n.IsCurrent(n.last.sent) && n.mount.Within(n.last.sent, window)
}

// Repeat follows CanRepeat and a GETATTR of the directory. It gives l, which has read nothing,
// the last listing if the directory has not changed.
func (n *Names) Repeat(l *Listing) {
	if attr, _ := n.dir.Attr(); n.last != nil && attr.Change == n.last.change {
		l.page, l.Trip, l.Repeated = n.last.page, coherence.RoundTrip{Sent: n.last.sent}, true
	}
}
