package fs

import (
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/nfs"
)

// To move a directory into another, the caller must be able to write it. The kernel refuses that by
// whichever directory it has cached under the name, after a GETATTR. So that GETATTR checks the name.
//
// A rename also asks about the directories of its two paths, for which nothing is to be added. Those
// come before the LOOKUP of its target, and the one that it moves comes after. So can either parent,
// if its attributes have expired since the walk.

// lastLookups has, for a thread whose system call may have sent a LOOKUP, the directory of the last. Threads share its
// slots, and one that loses its slot only goes by the cache.
type lastLookups [251]atomic.Uint64

func (l *lastLookups) put(r request, dir *node) {
	l[r.thread%uint32(len(l))].Store(uint64(r.thread)<<32 | uint64(uint32(dir.id)))
}

func (l *lastLookups) get(r request) (dir uint32, found bool) {
	last := l[r.thread%uint32(len(l))].Load()
	return uint32(last), r.thread != 0 && uint32(last>>32) == r.thread
}

func (l *lastLookups) forget(r request) {
	if dir, found := l.get(r); found {
		l[r.thread%uint32(len(l))].CompareAndSwap(uint64(r.thread)<<32|uint64(dir), 0)
	}
}

// mayRefuseRename is for a directory's GETATTR.
func (n *node) mayRefuseRename(r request) bool {
	if dir, follows := r.fs.tries.lookups.get(r); !follows || dir == uint32(n.id) || n == r.fs.nodes.root {
		return false
	}
	if r.fs.callOf(r.thread).kind != renameCall {
		r.fs.tries.lookups.forget(r)
		return false
	}
	owner, known := n.lock().shownOwner()
	n.mu.Unlock()
	return !r.fs.tries.mayBeRenames(r) && (!known || !r.surelyMay(owner, mayWrite))
}

// attrForRename sends the rename back unless the directory still has the one name that the kernel keeps for it.
func (n *node) attrForRename(r request) (nfs.Attr, error) {
	at := n.lock().at
	n.mu.Unlock()
	if at.dir != nil {
		return n.presentAttr(r, []givenName{{place: at}})
	}
	if r.fs.nodes.isInherited(n) {
		return nfs.Attr{}, n.sendBack()
	}
	return n.attrForStat(r)
}
