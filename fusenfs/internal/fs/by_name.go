package fs

import (
	"bytes"

	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/state"
)

// The kernel asks about an open file or a working directory without naming it. So where an owner was found
// by name, a successor could not find it again, and would show and then store the server's.

// setPlace notes where the kernel was last given n. c is its locked cache.
func (n *node) setPlace(c *nodeCache, at place) {
	c.at = at
	if c.owner.ByName {
		n.fs.nodes.saveByName(n, c)
	}
}

// setOwner caches n's owner. c is its locked cache.
func (n *node) setOwner(c *nodeCache, owner ownership.Cached) {
	wasByName := c.owner.ByName
	c.owner = owner
	if wasByName || owner.ByName {
		n.fs.nodes.saveByName(n, c)
	}
}

// saveByName brings n's byNameRecord up to its locked cache c.
func (t *nodeTable) saveByName(n *node, c *nodeCache) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !c.owner.ByName || n.record.IsZero() {
		t.freeByName(n.id)
		return
	}
	o := c.owner
	fields := byNameRecord{
		node: n.id, uid: uint64(o.UID), gid: uint64(o.GID), mode: uint64(o.Mode),
		keyFileID: o.Key.FileID, keyNonce: uint64(o.Key.Nonce), generation: o.Generation,
	}
	if c.at.dir != nil {
		fields.dir = c.at.dir.id
	}
	r, data := t.byName[n.id], state.Encode(&fields, c.at.name)
	var err error
	if r.IsZero() {
		r, err = t.fs.store.Put(byNameKind, data)
	} else if !bytes.Equal(r.Bytes(), data) {
		err = r.Replace(data)
	}
	if err != nil {
		// This process has the cache, and tries again when it next reads the owner.
		t.fs.log.Debug("could not save an owner that was found by name", "error", err)
		return
	}
	t.byName[n.id] = r
}

// freeByName needs t.mu.
func (t *nodeTable) freeByName(id uint64) {
	r := t.byName[id]
	r.Free()
	delete(t.byName, id)
}

// restoreByName follows the nodes. An owner gets no time of reading, so it is sought again before it is shown.
func (t *nodeTable) restoreByName() {
	for r := range state.All[byNameRecord](t.fs.store, byNameKind) {
		saved := r.Fields()
		n, dir := t.get(saved.node), t.get(saved.dir)
		if n == nil {
			r.Free() // a release that does not know it has forgotten the node
			continue
		}
		t.byName[n.id] = r.Record
		n.with(func(c *nodeCache) {
			c.owner = ownership.Cached{
				Owner:  ownership.Owner{UID: uint32(saved.uid), GID: uint32(saved.gid), Mode: uint32(saved.mode)},
				Key:    ownership.Key{FileID: saved.keyFileID, Nonce: uint32(saved.keyNonce)},
				ByName: true, Generation: saved.generation,
			}
			// The kernel may hold a file by one name and forget the directory of another. The saved owner then serves.
			if dir != nil {
				c.at = place{dir, string(r.Tail())}
			}
		})
	}
}
