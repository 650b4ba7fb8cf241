package fs

import (
	"errors"
	"maps"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// This file models the caches of Linux's FUSE driver, as fs/fuse/dir.c and inode.c keep them.
// It keeps everything for as long as the kernel may, so that a missing notice shows.

const simPage = 4096

// inode is guarded by machine.mu.
type inode struct {
	id         uint64
	attr       fuse.Attr
	validUntil time.Time
	version    int // moves with each local change, so that an older reply is ignored
	pages      map[uint64][]byte
	pageLock   chan struct{} // held while a page is read in; a drop waits for it
	writeLock  chan struct{}
}

type cachedName struct {
	node       uint64
	validUntil time.Time
}

func (m *machine) locked(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
}

func (m *machine) inode(id uint64) *inode {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.inodes[id] == nil {
		m.inodes[id] = &inode{id: id, pages: map[uint64][]byte{}, pageLock: make(chan struct{}, 1), writeLock: make(chan struct{}, 1)}
	}
	return m.inodes[id]
}

// versions is what takeAttr compares with, from before a request.
func (m *machine) versions() map[uint64]int {
	versions := map[uint64]int{}
	m.locked(func() {
		for id, i := range m.inodes {
			versions[id] = i.version
		}
	})
	return versions
}

func (m *machine) takeAttr(id uint64, attr fuse.Attr, lifetime time.Duration, before map[uint64]int) {
	i := m.inode(id)
	m.locked(func() {
		if before != nil && i.version != before[id] {
			return
		}
		if attr.Size != i.attr.Size {
			clear(i.pages)
		}
		i.attr, i.validUntil = attr, time.Now().Add(lifetime)
		i.version++
	})
}

func (m *machine) takeEntry(name string, out *fuse.EntryOut, before map[uint64]int) *inode {
	m.takeAttr(out.NodeId, out.Attr, out.AttrTimeout(), before)
	m.locked(func() { m.dentries[name] = cachedName{out.NodeId, time.Now().Add(out.EntryTimeout())} })
	return m.inode(out.NodeId)
}

func (m *machine) dropPages(i *inode, offset, length uint64) {
	i.pageLock <- struct{}{}
	defer func() { <-i.pageLock }()
	m.locked(func() {
		maps.DeleteFunc(i.pages, func(page uint64, _ []byte) bool {
			return page >= offset/simPage && (length == 0 || page*simPage < offset+length)
		})
	})
}

func (p *plugin) InvalidateAttr(node uint64) error {
	if i := p.inode(node); !p.dead.Load() {
		p.locked(func() { i.validUntil, i.version = time.Time{}, i.version+1 })
	}
	return nil
}

func (p *plugin) InvalidateData(node, offset, length uint64) error {
	if _ = p.InvalidateAttr(node); !p.dead.Load() {
		p.dropPages(p.inode(node), offset, length)
	}
	return nil
}

func (p *plugin) Extend(node, size uint64) error {
	if i := p.inode(node); !p.dead.Load() {
		p.locked(func() { i.attr.Size, i.version = max(i.attr.Size, size), i.version+1 })
	}
	return nil
}

// walk resolves a name, and then runs use. On ESTALE the kernel does both once more, with no cache.
func (m *machine) walk(name string, use func(*inode) error) (err error) {
	for _, cached := range []bool{true, false} {
		var i *inode
		if i, err = m.lookup(name, cached); err == nil || errors.Is(err, syscall.ENOENT) {
			err = use(i)
		}
		if !errors.Is(err, syscall.ESTALE) {
			break
		}
	}
	return err
}

// existing is walk for a name that must be there.
func (m *machine) existing(name string, use func(*inode) error) error {
	return m.walk(name, func(i *inode) error {
		if i == nil {
			return syscall.ENOENT
		}
		return use(i)
	})
}

func (m *machine) lookup(name string, cached bool) (*inode, error) {
	var d cachedName
	if m.locked(func() { d = m.dentries[name] }); cached && time.Now().Before(d.validUntil) {
		return m.inode(d.node), nil
	}
	m.locked(func() { delete(m.dentries, name) })
	before := m.versions()
	out, err := send(m, fuse.FUSE_ROOT_ID, func(fs *FS, header fuse.InHeader) (out fuse.EntryOut, _ fuse.Status) {
		status := fs.Lookup(nil, &header, name, &out)
		return out, status
	})
	if err != nil {
		return nil, err
	}
	return m.takeEntry(name, &out, before), nil
}

func (m *machine) getattr(i *inode, flags uint32) (attr fuse.Attr, err error) {
	var valid bool
	if m.locked(func() { attr, valid = i.attr, time.Now().Before(i.validUntil) }); valid {
		return attr, nil
	}
	before := m.versions()
	out, err := send(m, i.id, func(fs *FS, header fuse.InHeader) (out fuse.AttrOut, _ fuse.Status) {
		status := fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: header, Flags_: flags}, &out)
		return out, status
	})
	if err == nil {
		m.takeAttr(i.id, out.Attr, out.Timeout(), before)
	}
	return out.Attr, err
}

func (m *machine) setattr(i *inode, in fuse.SetAttrInCommon) error {
	out, err := send(m, i.id, func(fs *FS, header fuse.InHeader) (out fuse.AttrOut, _ fuse.Status) {
		in := fuse.SetAttrIn{SetAttrInCommon: in}
		in.InHeader = header
		status := fs.SetAttr(nil, &in, &out)
		return out, status
	})
	if err == nil {
		m.takeAttr(i.id, out.Attr, out.Timeout(), nil)
	}
	return err
}
