package fs

import (
	"context"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
)

// cachedOwner is a file's emulated owner, as last read.
type cachedOwner struct {
	owners.Owner
	readAt     instant
	changedAt  instant // when somebody else's change to the file was first seen
	generation uint64
}

func (o *cachedOwner) outdate() { o.changedAt = now() }

// ownerOf returns a file's owner and mode in the cluster's ids, which the namespace
// may not map. attr is the node's latest.
func (c call) ownerOf(n *node, attr nfs.Attr) (owners.Owner, error) {
	fs := c.fs
	if fs.owners == nil {
		return fs.nativeOwner(attr), nil
	}
	generation, lifetime := fs.owners.Generation(), fs.lifetime(&attr)
	n.mu.Lock()
	cached, removed := fs.cacheOf(n).owner, n.cache.removed
	n.mu.Unlock()
	if removed && cached.readAt != 0 || cached.readAt > cached.changedAt && cached.generation == generation && cached.readAt.within(lifetime) {
		return cached.Owner, nil
	}

	readAt := now()
	notBefore := max(cached.changedAt, readAt-instant(lifetime))
	owner, _, err := fs.owners.Get(c.context(), nfs.Entry{Handle: n.handle(), Attr: attr}, notBefore.time())
	if err != nil {
		return owner, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	cache := fs.cacheOf(n)
	if cache.owner.readAt > readAt {
		return cache.owner.Owner, nil
	}
	cache.owner.Owner, cache.owner.readAt, cache.owner.generation = owner, readAt, generation
	return owner, nil
}

// rememberOwner stores an emulated owner that this mount has just set.
func (fs *FS) rememberOwner(n *node, owner owners.Owner, generation uint64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	fs.cacheOf(n).owner = cachedOwner{Owner: owner, readAt: now(), generation: generation}
}

// ApplyGroup gives gid the access to every file that the kubelet gives an fsGroup.
func (fs *FS) ApplyGroup(ctx context.Context, gid uint32) error {
	if fs.options.ReadOnly {
		return nil
	}
	var err error
	if fs.owners != nil {
		err = fs.owners.ApplyGroup(ctx, gid)
	} else {
		err = fs.applyNativeGroup(ctx, gid)
	}
	fs.mu.Lock()
	cached := slices.Clone(fs.cached)
	fs.mu.Unlock()
	for _, n := range cached {
		if fs.owners == nil {
			n.expire()
		}
		fs.invalidateAttr(n)
	}
	return err
}
