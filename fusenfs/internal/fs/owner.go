package fs

import (
	"context"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// place is a name in a directory. The zero place stands for the root's, and for one that is not known.
type place struct {
	dir  *node
	name string
}

// forModel is p as the ownership model sees it. below are the nodes whose owners wait for this one:
// after other nodes' renames, the places where directories were last seen can form a ring.
func (p place) forModel(below ...*node) ownership.Place {
	if p.name == "" || slices.Contains(below, p.dir) {
		return ownership.Place{}
	}
	return ownership.Place{Name: p.name, Handle: p.dir.handle(), Dir: func(ctx context.Context) (ownership.Cached, error) {
		r := p.dir.fs.background(ctx)
		attr, err := p.dir.anyAttr(r)
		if err != nil {
			return ownership.Cached{}, err
		}
		return p.dir.owner(r, attr, below...)
	}}
}

// forModel returns all that is known of the file. attr is the node's latest.
func (n *node) forModel(attr nfs.Attr, below ...*node) ownership.File {
	c := n.lock()
	defer n.mu.Unlock()
	file := ownership.File{Entry: nfs.Entry{Handle: n.handle(), Attr: attr}, At: c.at.forModel(append(slices.Clip(below), n)...)}
	if !c.owner.Unsure {
		file.Cached = c.owner
	}
	return file
}

// shownOwner returns the owner that the kernel was last given.
func (c *nodeCache) shownOwner() (_ ownership.Owner, known bool) {
	owner, known := c.Shown()
	return ownership.Owner(owner), known
}

// owner returns the file's owner and mode. attr is the node's latest.
func (n *node) owner(r request, attr nfs.Attr, below ...*node) (ownership.Cached, error) {
	notBefore := n.lock().OwnerValidFrom()
	n.mu.Unlock()
	owner, err := n.askForOwner(r, n.forModel(attr, below...), notBefore)
	if err != nil {
		return ownership.Cached{}, err
	}
	return n.keepOwner(owner), nil
}

// anyOwner returns the owner last learnt, and asks only if there is none.
func (n *node) anyOwner(r request) (ownership.Owner, error) {
	owner, known := n.lock().shownOwner()
	n.mu.Unlock()
	if known {
		return owner, nil
	}
	attr, err := n.anyAttr(r)
	if err != nil {
		return owner, err
	}
	cached, err := n.owner(r, attr)
	return cached.Owner, err
}

// peek returns the read that the ownership model would like to go with an open, or nil.
func (n *node) peek() *nfs.Peek {
	attr, err := n.lastAttr()
	if err != nil {
		return nil
	}
	return n.fs.owners.Peek(nfs.Entry{Handle: n.handle(), Attr: attr})
}

// presentOwner returns the owner as it was at since or later. Attributes as recent must have been learnt.
// An owner that another request has cached meanwhile proves nothing, since that may have gone by older ones.
func (n *node) presentOwner(r request, since coherence.Time, peek *nfs.Peek) (ownership.Cached, error) {
	for attempt := 1; ; attempt++ {
		attr, err := n.anyAttr(r)
		if err != nil {
			return ownership.Cached{}, err
		}
		file, notBefore := n.forModel(attr), n.fs.clock.Std(since)
		if file.Cached.ReadAt.After(notBefore) {
			file.Cached.ReadAt = notBefore
		}
		if peek != nil && peek.Done {
			file.Peek = peek
		}
		owner, err := n.askForOwner(r, file, notBefore)
		if err != nil || n.keepOwner(owner).Owner == owner.Owner || attempt == mostAttempts {
			return owner, err
		}
		since, peek = n.fs.clock.Now(), nil // only a later look can tell which is right
	}
}

func (n *node) askForOwner(r request, file ownership.File, notBefore time.Time) (ownership.Cached, error) {
	c := n.lock()
	owner, final := c.owner, c.Deleted()
	n.mu.Unlock()
	if final && !owner.ReadAt.IsZero() {
		return owner, nil // its record may be another file's by now
	}
	err := r.run(func(ctx context.Context) (err error) {
		owner, err = n.fs.owners.Owner(ctx, file, notBefore)
		return err
	})
	return owner, err
}

// keepOwner caches an owner unless a newer one is there, and returns the one that is.
func (n *node) keepOwner(owner ownership.Cached) ownership.Cached {
	c := n.lock()
	defer n.mu.Unlock()
	if c.owner.Unsure || !c.owner.ReadAt.After(owner.ReadAt) {
		n.setOwner(c, owner)
	}
	return c.owner
}

// firstRunStored is for a replayed chown or chmod whose file has gone. It reports whether the record
// that the first run chose has the change. Others may have seen that, so the call must not fail.
func (n *node) firstRunStored(r request, change ownership.Change) bool {
	nonce, _ := r.Decided()
	if nonce == 0 {
		return false
	}
	key := ownership.Key{FileID: n.fileID(), Nonce: uint32(nonce)}
	file := ownership.File{Entry: nfs.Entry{Handle: n.handle(), Attr: nfs.Attr{Type: n.fileType, FileID: key.FileID}}, Cached: ownership.Cached{Key: key}}
	owner, err := n.askForOwner(r, file, time.Now())
	if err != nil || owner.Key != key || change.ApplyTo(owner.Owner) != owner.Owner {
		return false
	}
	n.keepOwner(owner)
	return true
}

// namedFile is a file under one of its names.
type namedFile struct {
	at    place
	entry nfs.Entry // zero if there is no such name
	node  *node     // nil if the kernel does not know it

	askedAt coherence.Time // when this request looked it up, or zero if it is the file that the kernel was given
	doubted bool           // its directory has shown another node's change since
	// admittedAt is when the lookup was sent by which a sticky directory's rule let the caller have the name, or zero.
	admittedAt coherence.Time
	// recalled is set in a replay whose first run had found and admitted the file, which may be gone by now.
	recalled departure
}

func (f namedFile) forModel() ownership.File {
	if !f.recalled.IsZero() {
		return ownership.File{Entry: f.entry, At: f.at.forModel(), Cached: f.recalled.Fields().owner()}
	}
	if f.node == nil {
		return ownership.File{Entry: f.entry, At: f.at.forModel()}
	}
	file := f.node.forModel(f.entry.Attr)
	file.At = f.at.forModel(f.node)
	return file
}

// naming comes before the file gets another name, by a call that goes through name.
func (f namedFile) naming(r request, to ownership.Place) (name ownership.Namer, err error) {
	var owner ownership.Cached
	err = r.run(func(ctx context.Context) (err error) {
		owner, name, err = r.fs.owners.Naming(ctx, f.forModel(), to)
		return err
	})
	if err == nil && f.node != nil && owner != (ownership.Cached{}) {
		f.node.keepOwner(owner)
	}
	return name, err
}
