package fs

import (
	"errors"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// A closed directory is one that the server lets only stand-ins search. The kernel lets root and an fsGroup in
// too, and shares its cached names among all users. By a name that the directory's owner had looked up, they could
// reach an open subdirectory and all that is below it. So the kernel may not keep such a name, and asks for each caller.
// A file's name needs no such care, since its open or link has the server check that.

// noteStandIn comes before a call about these nodes.
func noteStandIn(identities []ownership.Identity, about []*node) {
	if len(identities) == 0 || identities[0].Cred == nil {
		return
	}
	for _, n := range about {
		if n.fileType == nfs.Directory && !n.fs.owners.ActsAsCallers() {
			n.withNames(func(names *dircache.Names) { names.StoodIn = true })
		}
	}
}

// asClosed does not go by the mode alone, since an ACL or a group may let the server identity in.
// Nor by a stand-in's call alone, which may have been a rename that another directory refused.
func (n *node) asClosed() (attr nfs.Attr, closed bool) {
	n.with(func(c *nodeCache) {
		attr, _ = c.Attr()
		closed = c.names != nil && c.names.StoodIn && attr.Mode&mayExecute == 0
	})
	return attr, closed && n.fs.isForeign(attr)
}

// mayShareAnswers reports whether the caller may be told what another has learnt of the directory.
func (n *node) mayShareAnswers(r request) bool {
	attr, closed := n.asClosed()
	return !closed || realAccess(r.fs.credOf(r.caller, attr), attr)&mayExecute != 0
}

// shields reports whether a subdirectory lets in somebody whom this directory keeps out.
func (n *node) shields(child nfs.Attr) bool {
	if child.Type != nfs.Directory {
		return false
	}
	attr, closed := n.asClosed()
	return closed && (child.UID != attr.UID || child.Mode&0o077 != 0)
}

// recheckLink sends a link back if the kernel may have found its file in a directory that is closed to the caller.
// The server links by handle, and the new name would open the file for good.
func recheckLink(r request, n *node) error {
	var names []givenName
	n.with(func(c *nodeCache) { names = slices.Clone(c.given.list) })
	names = slices.DeleteFunc(names, func(name givenName) bool { return !name.inUse(r.fs.clock) || name.dir.mayShareAnswers(r) })
	if len(names) == 0 || r.Replayed {
		return nil
	}
	pass, _ := r.fs.tries.use(r, n)
	defer pass.release()
	if pass.second {
		return nil
	}
	err := n.fetchAttrAs(r, names)
	if errors.Is(err, nfs.ErrUnexpected) {
		return n.sendBack()
	}
	return err
}

// lookUpShielded answers a caller who may search the directory as the kernel's cache would have, with no call.
func lookUpShielded(r request, dir *node, name string, out *fuse.EntryOut) (done bool) {
	if _, closed := dir.asClosed(); !closed {
		return false
	}
	id := dircache.Unknown
	dir.withNames(func(names *dircache.Names) {
		if known := names.Get(name); !names.Doubts(name) && r.fs.clock.Within(known.SeenAt, names.Lifetime()) {
			id = known.Node
		}
	})
	n := r.fs.nodes.countLookupOf(id)
	if n == nil {
		return false
	}
	if n.fileType != nfs.Directory || !r.fs.callOf(r.thread).trustsDirectories || !dir.mayShareAnswers(r) ||
		describe(r, n, (*node).freshAttr, &out.Attr, out.SetAttrTimeout) != nil {
		r.fs.nodes.forget(id, 1)
		return false
	}
	out.NodeId = id
	return true
}
