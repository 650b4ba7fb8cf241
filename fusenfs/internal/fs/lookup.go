package fs

import (
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
)

// reserved reports whether pods may not see or make this name. Some servers ignore letter case.
func reserved(name string) bool { return strings.EqualFold(name, metadir.Name) }

func (fs *FS) checkNewName(name string) error {
	switch {
	case reserved(name):
		return syscall.EPERM
	case len(name) > fs.info.MaxName:
		return syscall.ENAMETOOLONG
	}
	return nil
}

// Lookup finds a name in a directory.
func (fs *FS) Lookup(signal <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	r, dir := fs.begin(signal, header), fs.nodes.get(header.NodeId)
	if len(name) > fs.info.MaxName {
		return fuse.Status(syscall.ENAMETOOLONG)
	}
	if ignoredSendBack(r, dir, name) {
		return r.answer(syscall.ESTALE, dir, 0)
	}
	fs.tries.endIfPastMissing(r, place{dir, name})
	second, done := fs.tries.step(r)
	defer done()
	fs.tries.lookups.put(r, dir)
	absent, cached := false, !second && !isSticky(dir)
	if cached {
		dir.withNames(func(names *dircache.Names) { absent = names.IsAbsent(name, r.thread) })
	}
	if absent || dir.hides(name) {
		return fuse.ENOENT
	}
	gone, err := lookUp(r, dir, name, second, out)
	for attempt := 1; second && gone && attempt < mostAttempts; attempt++ {
		gone, err = lookUp(r, dir, name, second, out)
	}
	if cached && err == nil && out.IsDir() {
		fs.caches.FoundDirectory(r.thread)
	}
	if errors.Is(err, errOutdated) {
		err = sendLookupBack(r, dir, name)
	}
	if errors.Is(err, nfs.ErrTimeout) && fs.dentries.keep(dir, name, out) {
		return fuse.OK
	}
	return r.answer(err, dir, 0)
}

// lookUp asks the server. gone says that the file which it named was removed before it could be described.
func lookUp(r request, dir *node, name string, second bool, out *fuse.EntryOut) (gone bool, err error) {
	if !second {
		if lookUpShielded(r, dir, name, out) {
			return false, nil
		}
		if done, err := lookUpSwept(r, dir, name, out); done || err != nil {
			return false, err
		}
	}
	entry, trip, err := askForName(r, dir, name)
	if errors.Is(err, nfs.ErrNoEnt) {
		r.fs.tries.foundNothing(r, place{dir, name})
		r.fs.dentries.set(dir, name, 0)
		dir.withNames(func(names *dircache.Names) {
			names.Found(name, dircache.Name{Node: dircache.Absent, SeenAt: trip.Sent})
		})
	}
	if err == nil {
		dir.withNames(func(names *dircache.Names) { names.AskedAbout(trip.Sent) })
		err = recheckOtherNames(r, place{dir, name}, entry, trip.Sent)
	}
	if err != nil {
		return false, err
	}
	_, err = child{dir, name, entry, trip, coherence.ByName}.introduce(r, func(n *node) (err error) {
		if second {
			r.fs.tries.reached(r, place{dir, name}, n)
		}
		if second && n.fileType == nfs.Regular {
			return openForSecondTry(r, dir, n, trip.Sent)
		}
		if second && n.fileType != nfs.Directory {
			r.fs.tries.foundOther(r, n)
		}
		if second && n.fileType == nfs.Symlink {
			err = readForSecondTry(r, n)
		}
		if err == nil && isSticky(dir) && (second || n.fileType != nfs.Directory) {
			err = n.ownerForStickyRule(r, trip.Sent, second)
		}
		return err
	}, out)
	return errors.Is(err, nfs.ErrStale), err
}

// ownerForStickyRule is for a LOOKUP that was sent then. The kernel applies the rule to whatever owner it has after that.
func (n *node) ownerForStickyRule(r request, sent coherence.Time, second bool) error {
	owner, err := n.presentOwner(r, sent, nil)
	if err != nil || second {
		return err
	}
	missed := n.lock().WouldMiss(coherence.Owner(owner.Owner), sent)
	n.mu.Unlock()
	if missed && slices.Contains([]callKind{removeCall, renameCall}, r.fs.callOf(r.thread).kind) {
		return errOutdated
	}
	return nil
}

// isSticky goes by what the kernel was shown. If that is not known, as in a request that has outlasted a restart, it may be.
func isSticky(dir *node) bool {
	owner, known := dir.lock().shownOwner()
	dir.mu.Unlock()
	return owner.Mode&syscall.S_ISVTX != 0 || !known && !dir.fs.ServerChecks()
}

func askForName(r request, dir *node, name string) (entry nfs.Entry, trip coherence.RoundTrip, err error) {
	trip, err = r.ask(func(ctx context.Context) (err error) {
		entry, err = r.fs.client.Lookup(ctx, dir.handle(), name)
		return err
	}, dir)
	return entry, trip, err
}

// child is a file that a call has found or made in a directory.
type child struct {
	dir    *node
	name   string // empty for an O_TMPFILE
	entry  nfs.Entry
	trip   coherence.RoundTrip
	source coherence.Source
}

// introduce takes in the child's name and attributes, and fills in the kernel's entry for it,
// which counts as one lookup. prepare, if set, runs on the node before it is described.
func (c child) introduce(r request, prepare func(*node) error, out *fuse.EntryOut) (*node, error) {
	if err := c.refuseClaim(r, prepare == nil); err != nil {
		return nil, err
	}
	n, err := r.fs.nodes.countLookup(c.entry)
	if err != nil {
		return nil, err
	}
	var former uint64
	c.dir.withNames(func(names *dircache.Names) { former = names.Get(c.name).Node })
	// A listing holds the directory's lock, and gives the kernel the new file at once.
	if c.source == coherence.ByName && prepare != nil && former != n.id && r.fs.nodes.get(former) != nil {
		c.dir.with(func(cache *nodeCache) { cache.given.displace(c.name, unanswered) })
		defer c.dir.with(func(cache *nodeCache) { cache.given.displace(c.name, r.fs.clock.Now()) })
	} else {
		c.dir.with(func(cache *nodeCache) { cache.given.lookedUp(c.name, c.trip.Sent) })
	}
	n.with(func(cache *nodeCache) {
		cache.learn(c.entry.Attr, c.trip, c.source)
		n.setPlace(cache, place{c.dir, c.name})
	})
	var lifetime time.Duration
	c.dir.withNames(func(names *dircache.Names) {
		lifetime = names.Lifetime()
		if to := (dircache.Name{Node: n.id, SeenAt: c.trip.Sent}); c.source == coherence.ByName {
			names.Found(c.name, to)
		} else if c.name != "" {
			names.Set(c.name, to)
		}
	})
	if n.fileType == nfs.Directory {
		n.withNames(func(names *dircache.Names) { names.Parent = c.dir.fileID() })
	}
	if prepare != nil {
		err = prepare(n)
	}
	if err == nil {
		err = describe(r, n, (*node).anyAttr, &out.Attr, out.SetAttrTimeout)
	}
	if err != nil {
		r.fs.nodes.forget(n.id, 1)
		return nil, err
	}
	r.fs.dentries.set(c.dir, c.name, n.id)
	// In a sticky directory the kernel refuses an unlink by the owner that it has, without asking.
	// Directories are cached there all the same, since paths lead through them.
	lifetime = max(lifetime-r.fs.clock.Since(c.trip.Sent), 0)
	if n.fileType != nfs.Directory && isSticky(c.dir) || r.fs.tries.reaches(n) || c.dir.shields(c.entry.Attr) {
		lifetime = 0
	}
	n.with(func(cache *nodeCache) {
		if cache.owner.Unsure {
			lifetime = 0
		}
		if c.name != "" {
			cache.given.give(r.fs.clock, place{c.dir, c.name}, expiry(r.fs.clock, lifetime))
		}
	})
	out.NodeId = n.id
	out.SetEntryTimeout(lifetime)
	return n, nil
}

// Forget takes back lookups that the kernel no longer holds.
func (fs *FS) Forget(id, lookups uint64) { fs.nodes.forget(id, lookups) }
