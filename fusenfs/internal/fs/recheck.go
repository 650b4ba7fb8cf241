package fs

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// The kernel finds a file and checks permission in its caches, and the server sees one identity. So
// before a file is opened or truncated, what the kernel went by is compared with the server's present
// state. If they differ, the request is sent back for a second try.

// sendBack returns the error on which the kernel tries again, and sees to it that it then asks for
// n's owner even if it looks up no name, as for /proc/self/fd or a file that is a mount point.
func (n *node) sendBack() error {
	n.with(func(c *nodeCache) { c.given.dropExpired(n.fs.clock) })
	n.invalidateAttr()
	return syscall.ESTALE
}

// inDoubt reports whether the kernel may have gone by a name or an owner of which c has no record.
func (n *node) inDoubt(c *nodeCache) bool {
	return c.ShownInDoubt() || n.hasUnknownNames(c)
}

func (n *node) hasUnknownNames(c *nodeCache) bool {
	return c.given.hasOthers(n.fs.clock) || n.fs.nodes.isInherited(n)
}

// recheck sends a request back unless the kernel went by n's present name and owner. ask must check the
// names on the server, and take in n's attributes. If lenient, only a difference counts, and no mere doubt.
func (n *node) recheck(r request, wanted uint32, lenient bool, ask func([]givenName, *nfs.Peek) error) error {
	start := r.fs.clock.Now()
	c := n.lock()
	names, doubt := slices.Clone(c.given.list), n.inDoubt(c)
	shown, _ := c.shownOwner()
	overtaken := c.ChangeMayOvertake(r.thread)
	n.mu.Unlock()
	if !lenient && (doubt || overtaken && !r.surelyMay(shown, wanted)) {
		return n.sendBack()
	}
	peek := n.peek()
	err := ask(names, peek)
	var owner ownership.Cached
	if err == nil {
		owner, err = n.presentOwner(r, start, peek)
	}
	if errors.Is(err, nfs.ErrUnexpected) || err == nil && owner.Owner != shown {
		return n.sendBack()
	}
	if err != nil {
		return err
	}
	return n.confirmAccess(r, wanted)
}

// fetchAttrAs is fetchAttr that fails with nfs.ErrUnexpected unless n has all of these names.
func (n *node) fetchAttrAs(r request, names []givenName) error {
	if len(names) == 0 {
		_, err := n.fetchAttr(r)
		return err
	}
	for _, name := range names {
		entry, trip, err := askForName(r, name.dir, name.name)
		if _, refused := errors.AsType[nfs.Status](err); refused || err == nil && !n.is(entry) {
			return nfs.ErrUnexpected
		}
		if err != nil {
			return err
		}
		n.learn(entry.Attr, trip, coherence.ByName)
	}
	return nil
}

// endsOpen reports whether a truncation to nothing is an open's O_TRUNC. That open has been checked, and
// may have used the kernel's second try. The kernel sends it just like a truncate(2), and keeps the flag
// from the OPEN. So where the system call cannot be seen, it is one that follows the thread's own open.
func endsOpen(r request, n *node) bool {
	var open, follows bool
	n.with(func(*nodeCache) {
		if n.file == nil {
			return
		}
		for _, h := range n.file.handles {
			open = true
			if !follows && h.opener == r.thread && h.openedAt != 0 && h.flushedAt == 0 && r.fs.clock.Within(h.openedAt, coherence.Transit) {
				follows, h.openedAt = true, 0
			}
		}
	})
	if !open {
		return false
	}
	call := r.fs.callOf(r.thread).kind
	return call == openCall || call != truncateCall && follows
}

// recheckTruncate is for truncate(2), which names no open. A replay may have truncated already.
func recheckTruncate(r request, n *node) error {
	pass, _ := r.fs.tries.use(r, n)
	defer pass.release()
	if r.Replayed {
		return nil
	}
	if pass.second && !pass.spent {
		return n.confirmAccess(r, mayWrite)
	}
	return n.recheck(r, mayWrite, pass.spent, func(names []givenName, _ *nfs.Peek) error { return n.fetchAttrAs(r, names) })
}

// attrForCheck is freshAttr for a GETATTR that names no descriptor. Before the kernel refuses somebody
// by what it has cached it sends one such, so one that may be that is answered from the server.
func (n *node) attrForCheck(r request) (nfs.Attr, error) {
	if n.fileType == nfs.Directory && n.mayRefuseRename(r) {
		return n.attrForRename(r)
	}
	if pass := r.fs.tries.peek(r, n); pass.found {
		attr, err := n.freshAttr(r)
		if err != nil {
			return attr, err
		}
		owner, err := n.owner(r, attr)
		r.fs.tries.judge(r, n, owner.Owner)
		return attr, err
	} else if pass.second {
		return n.presentAttr(r, nil)
	}

	c := n.lock()
	closed := n.isClosed()
	owner, known := c.shownOwner()
	whole, final := c.HeldWhole(), c.Deleted()
	var names, lately []givenName
	// The kernel does not repeat an fstat, so only a file that is closed can be sent back.
	if now := r.fs.clock.Now(); closed {
		names = slices.DeleteFunc(slices.Clone(c.given.list), func(name givenName) bool { return name.validUntil <= now })
		lately = slices.DeleteFunc(slices.Clone(c.given.list), func(name givenName) bool { return !name.inUse(r.fs.clock) })
	}
	// These names cannot be checked: we never saw them, or their file has gone.
	unchecked := closed && (n.hasUnknownNames(c) || final)
	n.mu.Unlock()
	if unchecked && r.fs.callOf(r.thread).kind == openCall {
		return nfs.Attr{}, n.sendBack() // as its OPEN would be
	}
	wanted := uint32(mayRead | mayWrite)
	if whole && !r.fs.lastChown.Load().isBy(r) {
		wanted |= mayExecute
	}
	if !known || final || !whole && !closed {
		return n.attrForStat(r)
	}
	if r.surelyMay(owner, wanted) {
		attr, err := n.attrForStat(r)
		if err != nil || len(lately) == 0 {
			return attr, err
		}
		// The kernel will go by this answer, which may bring another node's chmod or chown.
		if now, err := n.owner(r, attr); err != nil || now.Owner == owner || r.surelyMay(now.Owner, wanted) {
			return attr, err
		}
	}
	if len(lately) > len(names) && r.fs.callOf(r.thread).kind == openCall {
		names = lately // the kernel keeps a name a little longer than we reckon
	}
	return n.presentAttr(r, names)
}

// recheckRefusal ends a GETATTR. The kernel ignores the answer if another reply, a notice or a removal
// overtakes it, and would then refuse an open by the former owner. One that it allowed would be sent back too.
func (n *node) recheckRefusal(r request) error {
	changed := n.lock().ShownInDoubt() && n.isClosed()
	n.mu.Unlock()
	if changed && !r.fs.tries.mayEndAt(r, n) && r.fs.callOf(r.thread).kind == openCall {
		return n.sendBack()
	}
	return nil
}

// isClosed reports whether n is a regular file with no descriptor. It needs n.mu.
func (n *node) isClosed() bool {
	return n.fileType == nfs.Regular && (n.file == nil || len(n.file.handles) == 0)
}

// describeAsFound answers a second try's GETATTR of a file that has gone since its LOOKUP. It was there when
// this system call looked, so it shows what it had then. Its record may be another file's by now.
func (n *node) describeAsFound(r request, out *fuse.AttrOut) error {
	attr, err := n.anyAttr(r)
	if err != nil {
		return err
	}
	r.fs.tries.judge(r, n, n.show(r, attr, &out.Attr, out.SetTimeout))
	return nil
}

// attrForStat is freshAttr, but asks the server about a file with set-id bits. To clear those, the kernel
// sends a GETATTR and then the whole mode, which would undo another node's chmod.
func (n *node) attrForStat(r request) (nfs.Attr, error) {
	c := n.lock()
	owner, _ := c.shownOwner()
	final := c.Deleted()
	n.mu.Unlock()
	if owner.Mode&ownership.SetIDBits == 0 || n.fileType == nfs.Directory || final {
		if err := n.refreshSwept(r); err != nil {
			return nfs.Attr{}, err
		}
		return n.freshAttr(r)
	}
	return n.presentAttr(r, nil)
}

// chown is a thread's latest. The kernel sends a GETATTR before each, which looks like that before
// a refusal to execute. From a thread that is chowning file after file, it is taken for the former.
type chown struct {
	thread uint32
	at     coherence.Time
}

func (c *chown) isBy(r request) bool {
	return c != nil && c.thread == r.thread && r.fs.clock.Within(c.at, time.Second)
}

// presentAttr asks the server for n's attributes and owner, under these names if there are any.
func (n *node) presentAttr(r request, names []givenName) (nfs.Attr, error) {
	start := r.fs.clock.Now()
	err := n.fetchAttrAs(r, names)
	if errors.Is(err, nfs.ErrUnexpected) {
		err = n.sendBack()
	}
	var owner ownership.Cached
	if err == nil {
		owner, err = n.presentOwner(r, start, nil)
	}
	if err == nil && len(names) > 0 && !owner.ReadAt.IsZero() && owner.ReadAt.Before(r.fs.clock.Std(start)) {
		err = n.sendBack() // it has been removed since, so its owner could not be read
	}
	if err != nil {
		return nfs.Attr{}, err
	}
	return n.anyAttr(r)
}
