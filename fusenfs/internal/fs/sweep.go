package fs

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// This file answers LOOKUP and GETATTR from one listing, for a program that goes through a directory's files.
// Each answer lasts from when the listing was asked for, so the kernel is left as if the program had listed
// the directory itself. Package dircache says when that pays.

// mostSweepPages bounds a sweep whose server gives few entries at a time.
const mostSweepPages = 32

// lookUpSwept answers a first try's LOOKUP without a call of its own, if it can.
func lookUpSwept(r request, dir *node, name string, out *fuse.EntryOut) (done bool, err error) {
	// Before mkdir, O_EXCL, rename and the like the kernel asks whatever it has cached, and must be told the present.
	entry, trip, err := swept(r, place{dir, name}, func() bool { return !isSticky(dir) && r.fs.callOf(r.thread).trustsCache })
	if entry.Handle == "" {
		return false, err
	}
	n, err := child{dir, name, entry, trip, coherence.ByName}.introduce(r, func(*node) error { return nil }, out)
	if err == nil && out.EntryTimeout() > 0 {
		return true, nil
	}
	// A name that the kernel may not keep is taken to be fresh, and is not checked again before a refusal.
	if *out = (fuse.EntryOut{}); err == nil {
		r.fs.nodes.forget(n.id, 1)
	}
	return false, unlessRefusal(err)
}

// refreshSwept renews a closed file's expired attributes without a call of their own, if they are the same.
// Others could be outdated in turn, and the kernel may refuse an open by them without asking again.
func (n *node) refreshSwept(r request) error {
	c := n.lock()
	last, known := c.Attr()
	at, wanted := c.at, known && !c.Fresh() && n.file == nil && n.fileType != nfs.Directory && c.at.name != ""
	n.mu.Unlock()
	if !wanted {
		return nil
	}
	entry, trip, err := swept(r, at, func() bool { return true })
	if n.is(entry) && entry.Attr.Change == last.Change {
		n.learn(entry.Attr, trip, coherence.ByName)
	} else {
		at.dir.withNames(func(names *dircache.Names) { names.AskedAbout(r.fs.clock.Now()) })
	}
	return err
}

// swept returns what a sweep has found at a place, or the zero entry. It makes one if that is due.
func swept(r request, at place, allowed func() bool) (entry nfs.Entry, trip coherence.RoundTrip, err error) {
	var listed, due bool
	at.dir.withNames(func(names *dircache.Names) { listed, due = names.WasSwept(at.name), names.SweepIsDue() })
	// Where the server checks permission, it has not checked this caller's for another's listing.
	if !listed && !due || r.fs.ServerChecks() || !allowed() || !at.dir.mayShareAnswers(r) {
		return entry, trip, nil
	}
	if !listed {
		err = sweep(r, at.dir)
	}
	at.dir.withNames(func(names *dircache.Names) { entry, trip, listed = names.TakeSwept(at.name) })
	if err != nil || !listed || r.fs.mayHaveChanged(entry, trip.Sent) {
		return nfs.Entry{}, trip, err
	}
	return entry, trip, nil
}

func sweep(r request, dir *node) error {
	var wanted int
	if dir.withNames(func(names *dircache.Names) { wanted = names.BeginSweep() }); wanted == 0 {
		return nil
	}
	var entries []nfs.DirEntry
	var page nfs.DirPage
	var before *nfs.Attr
	whole := coherence.RoundTrip{Sent: r.fs.clock.Now()}
	for pages := 0; !page.EOF && len(entries) < wanted && pages < mostSweepPages; pages++ {
		var err error
		if page, _, err = readPage(r, dir, page.Next); err != nil {
			return unlessRefusal(err)
		}
		if entries = append(entries, page.Entries...); pages == 0 {
			before = page.Dir
		}
	}
	whole.Received = r.fs.clock.Now()
	dir.withNames(func(names *dircache.Names) { names.Swept(entries, page.EOF, before, whole) })
	return nil
}

// unlessRefusal keeps only the errors of a server that is not answering. A call about the one file may yet succeed.
func unlessRefusal(err error) error {
	if errors.Is(err, nfs.ErrTimeout) || errors.Is(err, interrupt.Err) || errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

// mayHaveChanged reports whether this mount may have changed a file since a listing was asked for.
func (fs *FS) mayHaveChanged(entry nfs.Entry, sent coherence.Time) (may bool) {
	if n := fs.nodes.find(entry); n != nil {
		n.with(func(c *nodeCache) { may = n.file != nil || c.ChangedSince(sent) })
	}
	return may || fs.nodes.dropped.since(entry.Attr.FileID, sent)
}

// droppedNodes knows when a file last lost its node, and with that the memory of its changes.
// Files share slots, which can only cost a call.
type droppedNodes [256]atomic.Int64

func (d *droppedNodes) note(fileID uint64, now coherence.Time) {
	d[fileID%uint64(len(d))].Store(int64(now))
}

func (d *droppedNodes) since(fileID uint64, t coherence.Time) bool {
	return d[fileID%uint64(len(d))].Load() > int64(t)
}
