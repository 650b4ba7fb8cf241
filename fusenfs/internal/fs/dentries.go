package fs

import (
	"hash/maphash"
	"maps"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// dentries is which node the kernel has under each name, on a soft mount. When it checks a name
// again and the lookup fails, Linux 6.1 takes the name for gone and detaches whatever is mounted on
// it, such as another volume or a ConfigMap. So a lookup that times out gives the same node again,
// good for no time, and it is the call on that node which fails. A nil *dentries keeps nothing.
type dentries struct {
	seed maphash.Seed

	mu    sync.Mutex
	nodes map[uint64]uint64 // by the hash of a dentry
	kept  int               // by the last prune
}

type dentry struct {
	dir  uint64
	name string
}

// set notes a name's node, or with zero that it has none. It returns the one before.
func (d *dentries) set(dir *node, name string, id uint64) (before uint64) {
	if d == nil {
		return 0
	}
	key := maphash.Comparable(d.seed, dentry{dir.id, name})
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.nodes == nil {
		d.nodes = map[uint64]uint64{}
	}
	before = d.nodes[key]
	if d.nodes[key] = id; id == 0 {
		delete(d.nodes, key)
	}
	return before
}

// keep answers a lookup with the name's last node, if the kernel still has that.
func (d *dentries) keep(dir *node, name string, out *fuse.EntryOut) bool {
	if d == nil {
		return false
	}
	d.mu.Lock()
	id := d.nodes[maphash.Comparable(d.seed, dentry{dir.id, name})]
	d.mu.Unlock()
	n := dir.fs.nodes.countLookupOf(id)
	if n != nil {
		*out = fuse.EntryOut{NodeId: id, Attr: lastDescription(n)}
	}
	return n != nil
}

// prune drops the names of forgotten nodes, each time that the table has doubled.
func (d *dentries) prune(nodes *nodeTable) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.nodes) > 2*d.kept+1024 {
		maps.DeleteFunc(d.nodes, func(_, id uint64) bool { return nodes.get(id) == nil })
		d.kept = len(d.nodes)
	}
}
