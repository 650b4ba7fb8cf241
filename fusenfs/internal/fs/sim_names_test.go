package fs

import (
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// This file models Linux's cache of names, and how fs/namei.c walks a path. It follows no symlink.

// cachedName is a dentry, and is guarded by kernel.mu.
type cachedName struct {
	dir        *inode
	name       string
	inode      *inode // nil if the name is known to be missing
	validUntil time.Time
}

// drop needs k.mu. The names below a directory go with its own.
func (k *kernel) drop(d *cachedName) {
	if d == nil || d.dir.children[d.name] != d {
		return
	}
	delete(d.dir.children, d.name)
	if k.mayEvict = true; d.inode != nil && d.inode.alias == d {
		d.inode.alias = nil
		for _, child := range d.inode.children {
			k.drop(child)
		}
	}
}

// move needs k.mu. The name keeps its lifetime.
func (k *kernel) move(d *cachedName, dir *inode, name string) {
	if d.dir != nil && d.dir.children[d.name] == d {
		delete(d.dir.children, d.name)
	}
	k.drop(dir.children[name])
	d.dir, d.name, dir.children[name] = dir, name, d
}

// takeEntry counts a lookup, and gives the name to that node.
func (k *kernel) takeEntry(dir *inode, name string, out *fuse.EntryOut, asOf uint64) *cachedName {
	k.mu.Lock()
	defer k.mu.Unlock()
	i, d := k.count(out, asOf), dir.children[name]
	if i != nil && i.alias != nil {
		d = i.alias
	} else if d == nil || d.inode != i {
		d = &cachedName{inode: i}
	}
	if k.move(d, dir, name); i != nil && i.is(syscall.S_IFDIR) {
		i.alias = d
	}
	d.validUntil = time.Now().Add(out.EntryTimeout())
	return d
}

// count needs k.mu.
func (k *kernel) count(out *fuse.EntryOut, asOf uint64) *inode {
	if out.NodeId == 0 {
		return nil
	}
	if k.inodes[out.NodeId] == nil {
		k.inodes[out.NodeId] = newInode(out.NodeId)
	}
	i := k.inodes[out.NodeId]
	i.lookups++
	k.takeAttr(i, out.Attr, out.AttrTimeout(), asOf)
	return i
}

// forget lets later requests overtake it. One that finds the plugin dead is lost.
func (k *kernel) forget(node, lookups uint64) {
	time.AfterFunc(replyDelay, func() {
		var p *plugin
		if k.locked(func() { p = k.plugin }); !p.dead.Load() {
			p.fs.Forget(node, lookups)
		}
	})
}

// evict needs k.mu. It forgets the inodes with no name and no descriptor, at a time when no call can hold one.
func (k *kernel) evict() {
	if !k.mayEvict || k.calls > 0 {
		return
	}
	k.mayEvict = false
	named := map[*inode]bool{k.root: true}
	for rest := []*inode{k.root}; len(rest) > 0; rest = rest[1:] {
		for _, d := range rest[0].children {
			if d.inode != nil && !named[d.inode] {
				named[d.inode], rest = true, append(rest, d.inode)
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(k.inodes)) {
		if i := k.inodes[id]; !named[i] && i.opens == 0 {
			delete(k.inodes, id)
			k.forget(id, i.lookups)
		}
	}
}

// dropCaches is what the kernel does when memory is short.
func (k *kernel) dropCaches() {
	k.locked(func() {
		for _, d := range k.root.children {
			k.drop(d)
		}
		k.evict()
	})
}

func (m *machine) askFor(dir *inode, name string) (fuse.EntryOut, error) {
	return send(m, dir.id, func(fs *FS, header fuse.InHeader) (out fuse.EntryOut, _ fuse.Status) {
		status := fs.Lookup(nil, &header, name, &out)
		return out, status
	})
}

// cached returns a name that is valid, or that a LOOKUP confirms. Any other answer, an error too,
// only drops it, and the caller then asks a second time.
func (m *machine) cached(dir *inode, name string, force bool) (d *cachedName) {
	var valid bool
	if m.locked(func() { d = dir.children[name]; valid = d != nil && time.Now().Before(d.validUntil) }); d == nil || valid && !force {
		return d
	}
	if d.inode != nil {
		asOf := m.asOf()
		out, err := m.askFor(dir, name)
		if err == nil && out.NodeId == d.inode.id {
			m.locked(func() {
				m.count(&out, asOf)
				d.validUntil = time.Now().Add(out.EntryTimeout())
			})
			return d
		}
		if err == nil && out.NodeId != 0 {
			m.forget(out.NodeId, 1)
		}
	}
	m.locked(func() { m.drop(d) })
	return nil
}

// lookupLocked needs the directory's lock, shared or not. It returns nil for a missing name.
func (m *machine) lookupLocked(dir *inode, name string, force bool) (*cachedName, error) {
	for mine := false; !mine; {
		if d := m.cached(dir, name, force); d != nil {
			return positive(d), nil
		}
		m.once(func() bool { return !dir.inLookup[name] }, func() {
			mine = dir.children[name] == nil
			dir.inLookup[name] = mine
		})
	}
	defer m.once(always, func() { delete(dir.inLookup, name) })
	asOf := m.asOf()
	out, err := m.askFor(dir, name)
	if errors.Is(err, syscall.ENOENT) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return positive(m.takeEntry(dir, name, &out, asOf)), nil
}

func positive(d *cachedName) *cachedName {
	if d.inode == nil {
		return nil
	}
	return d
}

func found(d *cachedName, err error) (*cachedName, error) {
	if d == nil && err == nil {
		return nil, syscall.ENOENT
	}
	return d, err
}

// lookup takes no lock for a name that is cached.
func (m *machine) lookup(dir *inode, name string, again bool) (*cachedName, error) {
	if d := m.cached(dir, name, again); d != nil {
		return found(positive(d), nil)
	}
	defer m.shareInode(dir)()
	return found(m.lookupLocked(dir, name, again))
}

// parent returns the directory that holds a path's last name, once the caller may search it.
func (m *machine) parent(p string, again bool) (dir *inode, name string, err error) {
	for dir = m.root; ; {
		if err := m.permission(dir, unix.X_OK); err != nil {
			return nil, "", err
		}
		first, rest, deeper := strings.Cut(p, "/")
		if !deeper {
			return dir, first, nil
		}
		d, err := m.lookup(dir, first, again)
		if err != nil {
			return nil, "", err
		}
		dir, p = d.inode, rest
	}
}

func (m *machine) resolve(p string, again bool) (*inode, error) {
	dir, name, err := m.parent(path.Clean(p), again)
	if err != nil || name == "." {
		return dir, err
	}
	d, err := m.lookup(dir, name, again)
	if err != nil {
		return nil, err
	}
	return d.inode, nil
}

// call runs a system call that takes a path. On ESTALE the kernel runs it once more, and then
// believes no cached name. It still believes cached attributes.
func (m *machine) call(try func(again bool) error) error {
	m.locked(func() { m.calls++ })
	defer m.locked(func() { m.calls--; m.evict() })
	if err := try(false); !errors.Is(err, syscall.ESTALE) {
		return err
	}
	return try(true)
}

// existing is call for one that needs only the file.
func (m *machine) existing(p string, use func(*inode) error) error {
	return m.call(func(again bool) error {
		i, err := m.resolve(p, again)
		if err != nil {
			return err
		}
		return use(i)
	})
}
