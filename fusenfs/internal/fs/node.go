package fs

import (
	"maps"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// node is a file that the kernel knows by id. There may be millions, so all that
// is not needed of every one hangs from cache or file.
type node struct {
	id     uint64
	fileID atomic.Uint64              // changes only for the root
	server atomic.Pointer[nfs.Handle] // likewise
	record record                     // guarded by nodeTable.mu
	kind   nfs.FileType
	pinned bool // by file; guarded by nodeTable.mu

	mu    sync.Mutex
	cache *nodeCache // guarded by mu, as is all that it holds
	file  *file      // likewise
	// pagesAsOf is the Attr.Change for which the kernel's pages are right, or zero. Guarded by mu.
	pagesAsOf uint64
}

func nodeFrom(r record) *node {
	n := &node{id: r.get(nodeID), record: r, kind: nfs.FileType(r.get(nodeType))}
	n.fileID.Store(r.get(nodeFileID))
	n.server.Store(new(nfs.Handle(r.tail(nodeHandle))))
	return n
}

func (n *node) handle() nfs.Handle { return *n.server.Load() }

func (n *node) is(entry nfs.Entry) bool {
	return n.kind == entry.Attr.Type && n.handle() == entry.Handle
}

// nodeTable finds nodes. Ids are never reused, so a stale one finds nothing.
type nodeTable struct {
	mu       sync.Mutex
	byID     map[uint64]*node
	byFileID map[uint64]*node // the newest node of each, since servers reuse file ids
	peak     int
}

func (t *nodeTable) init() {
	t.byID, t.byFileID = map[uint64]*node{}, map[uint64]*node{}
}

func (t *nodeTable) get(id uint64) *node {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byID[id]
}

// find returns the node of an entry, if the kernel has one.
func (t *nodeTable) find(entry nfs.Entry) *node {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.byFileID[entry.Attr.FileID]; n != nil && n.is(entry) {
		return n
	}
	return nil
}

func (t *nodeTable) insert(n *node) {
	t.byID[n.id], t.byFileID[n.fileID.Load()] = n, n
	t.peak = max(t.peak, len(t.byID))
}

func (t *nodeTable) dropIfUnused(n *node) {
	if n.pinned || n.id == fuse.FUSE_ROOT_ID || n.record.IsZero() || n.record.get(nodeLookups) > 0 {
		return
	}
	delete(t.byID, n.id)
	if fileID := n.fileID.Load(); t.byFileID[fileID] == n {
		delete(t.byFileID, fileID)
	}
	n.record.Free()
}

// pin keeps a node through a FORGET. It fails if the node has already gone.
func (t *nodeTable) pin(n *node, pinned bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	n.pinned = pinned
	t.dropIfUnused(n)
	return !n.record.IsZero()
}

// shrink gives back the room of forgotten nodes, which Go's maps keep.
func (t *nodeTable) shrink() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.peak < 4096 || len(t.byID) > t.peak/4 {
		return false
	}
	t.byID, t.byFileID = maps.Collect(maps.All(t.byID)), maps.Collect(maps.All(t.byFileID))
	t.peak = len(t.byID)
	return true
}

func nodeLayout(id uint64, entry nfs.Entry) []byte {
	return layOut([]byte(entry.Handle), id, 1, entry.Attr.FileID, uint64(entry.Attr.Type))
}

func (fs *FS) addNode(id uint64, entry nfs.Entry) (*node, error) {
	r, err := fs.store.Put(nodeRecord, nodeLayout(id, entry))
	if err != nil {
		return nil, err
	}
	n := nodeFrom(record{r})
	fs.nodes.insert(n)
	return n, nil
}

// lend returns the node of an entry and counts one lookup, before the kernel hears
// of it: after a crash the count may be too high, but never too low.
func (fs *FS) lend(entry nfs.Entry) (*node, error) {
	t := &fs.nodes
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.byFileID[entry.Attr.FileID]; n != nil && n.is(entry) {
		n.record.set(nodeLookups, n.record.get(nodeLookups)+1)
		return n, nil
	}
	id := fs.mount.get(mountLastNode) + 1
	fs.mount.set(mountLastNode, id)
	return fs.addNode(id, entry)
}

// Forget takes back lookups that the kernel no longer holds.
func (fs *FS) Forget(id, lookups uint64) {
	t := &fs.nodes
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.byID[id]; n != nil {
		held := n.record.get(nodeLookups)
		n.record.set(nodeLookups, held-min(held, lookups))
		t.dropIfUnused(n)
	}
}
