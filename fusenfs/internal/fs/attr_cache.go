package fs

import (
	"context"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// nodeCache is what was learnt of a node lately. The janitor drops it when it is old.
type nodeCache struct {
	attr      nfs.Attr // Type is zero until there are any
	askedAt   instant  // when attr was asked for; zero once it is outdated
	storedAt  instant
	mutatedAt instant // when a change of ours was last answered
	// changeSeenAt is a time by which the file had attr.Change. Writes do not keep it up.
	changeSeenAt instant
	owner        cachedOwner
	names        *names // of a directory

	expectsChange bool    // we changed the file and were not told its new attributes
	removed       bool    // we removed its last name, so attr is final
	untold        bool    // the kernel may hold older attributes
	shrunk        bool    // the kernel may hold a larger size
	nameInDoubt   bool    // another node may have renamed or unlinked it
	bouncedAt     instant // when an open was last sent back to look the name up
	bounced       bool    // and that open has not returned yet
}

// origin is how attributes were learnt.
type origin int

const (
	byName origin = iota
	byHandle
	byOurChange
	byOurResize // no write can be under way beside it
)

// cacheOf needs n.mu.
func (fs *FS) cacheOf(n *node) *nodeCache {
	if n.cache == nil {
		n.cache = &nodeCache{storedAt: now()}
		fs.mu.Lock()
		fs.cached = append(fs.cached, n)
		fs.mu.Unlock()
	}
	return n.cache
}

// lifetime is how long attributes are trusted: longer for a file that has been quiet.
func (fs *FS) lifetime(attr *nfs.Attr) time.Duration {
	least, most := fs.options.FileAttrMin, fs.options.FileAttrMax
	if attr.Type == nfs.Directory {
		least, most = fs.options.DirAttrMin, fs.options.DirAttrMax
	}
	return min(max(time.Since(attr.Ctime.Std())/10, least), most)
}

// settled reports that no later change can have the same ctime, however coarse the server's clock.
func settled(attr *nfs.Attr) bool { return time.Since(attr.Ctime.Std()) > 2*time.Second }

// learn stores attributes that were asked for at askedAt, unless newer ones are known.
func (fs *FS) learn(n *node, attr nfs.Attr, askedAt instant, how origin) {
	n.mu.Lock()
	defer n.mu.Unlock()
	fs.learnLocked(n, attr, answeredNow(askedAt), how)
}

func (fs *FS) learnLocked(n *node, attr nfs.Attr, when exchange, how origin) {
	c, askedAt := fs.cacheOf(n), when.askedAt
	known := c.attr.Type != 0
	mutation := how >= byOurChange
	if !mutation && known && askedAt < c.storedAt && !attr.Ctime.Std().After(c.attr.Ctime.Std()) {
		return // overtaken by another reply
	}
	if how != byOurResize && askedAt < c.mutatedAt {
		// They may be from before a write that has been answered since.
		attr.Size, askedAt = max(attr.Size, c.attr.Size), 0
		c.expectsChange = c.expectsChange || mutation
	}
	ours := mutation || c.expectsChange || n.file.isWriting()
	changed := !known || attr.Change != c.attr.Change
	switch {
	case !known:
		c.untold = n.file != nil && !mutation
		c.shrunk = c.untold
	case changed && !ours:
		c.untold = true
		// A write moves both times; a rename, link or chown only ctime.
		c.nameInDoubt = attr.Ctime != attr.Mtime || attr.Nlink != c.attr.Nlink
		c.names.forgetAll()
	}
	if changed {
		c.changeSeenAt = when.answeredAt
	}
	if !known || changed && !ours {
		c.owner.changedAt = max(c.owner.changedAt, when.answeredAt)
	}
	if known && !mutation && attr.Size != c.attr.Size {
		c.untold = true
		c.shrunk = c.shrunk || attr.Size < c.attr.Size
	}
	if (changed || mutation) && n.file != nil {
		n.file.version.Add(1)
		n.file.pagesOutdated = n.file.pagesOutdated || (known && !ours)
	}
	c.attr, c.askedAt, c.storedAt = attr, askedAt, now()
	c.expectsChange = c.expectsChange && askedAt == 0
	c.removed = c.removed && askedAt == 0
	c.nameInDoubt = c.nameInDoubt && how != byName
	if mutation {
		c.mutatedAt = c.storedAt
	}
}

// learnWritten notes that the server has a write of ours that ends at end. Replies
// to concurrent writes come in any order, so the size only grows. It needs n.mu.
func (fs *FS) learnWritten(n *node, end uint64, attr *nfs.Attr, askedAt instant) {
	c := fs.cacheOf(n)
	size := max(c.attr.Size, end)
	switch {
	case attr == nil:
		c.askedAt, c.expectsChange = 0, true
	case !attr.Ctime.Std().Before(c.attr.Ctime.Std()):
		c.untold = c.untold || c.attr.Type == 0 || attr.Size > max(size, n.file.queue.end)
		c.shrunk = c.shrunk || c.attr.Type == 0
		c.attr = *attr
		if attr.Size >= size {
			c.askedAt = askedAt
		}
	}
	c.attr.Size = max(c.attr.Size, size)
	c.storedAt = now()
	c.mutatedAt = c.storedAt
}

// touched notes a change of ours whose new attributes we were not told.
func (fs *FS) touched(n *node) {
	n.mu.Lock()
	defer n.mu.Unlock()
	c := fs.cacheOf(n)
	c.askedAt, c.expectsChange = 0, true
	c.storedAt = now()
	c.mutatedAt = c.storedAt
}

func (n *node) expire() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.cache != nil {
		n.cache.askedAt = 0
		n.cache.names.forgetAll()
	}
}

// lastAttr returns the attributes last learnt, however old.
func (n *node) lastAttr() (attr nfs.Attr, known bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.cache == nil {
		return attr, false
	}
	return n.cache.attr, n.cache.attr.Type != 0
}

// anyAttr returns the attributes last learnt, and asks only if there are none.
func (c call) anyAttr(n *node) (nfs.Attr, error) {
	if attr, known := n.lastAttr(); known {
		return attr, nil
	}
	return c.fetchAttr(n)
}

// freshAttr returns attributes that are within their lifetime.
func (c call) freshAttr(n *node) (nfs.Attr, error) {
	n.mu.Lock()
	if cache := n.cache; cache != nil && (cache.removed || cache.askedAt.within(c.fs.lifetime(&cache.attr))) {
		defer n.mu.Unlock()
		return cache.attr, nil
	}
	n.mu.Unlock()
	return c.fetchAttr(n)
}

func (c call) fetchAttr(n *node) (attr nfs.Attr, err error) {
	askedAt := now()
	c.anyone = true
	err = c.ask(func(ctx context.Context) (err error) {
		attr, err = c.fs.client.GetAttr(ctx, n.handle())
		return err
	}, n)
	if err == nil {
		err = n.confirm(attr)
	}
	if err != nil {
		return attr, err
	}
	c.fs.learn(n, attr, askedAt, byHandle)
	attr, _ = n.lastAttr()
	return attr, nil
}

// confirm refuses the attributes of a different file, which a rebuilt server may
// give for an old handle.
func (n *node) confirm(attr nfs.Attr) error {
	if attr.Type != n.kind || attr.FileID != n.fileID.Load() {
		return syscall.ESTALE
	}
	return nil
}
