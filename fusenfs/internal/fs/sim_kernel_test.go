package fs

import (
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/model"
)

// This file models the inodes of Linux's FUSE driver under default_permissions, as fs/fuse/dir.c and
// inode.c keep them. It keeps everything for as long as the kernel may, so that a missing notice shows.

const simPage = 4096

// inode is guarded by kernel.mu.
type inode struct {
	id         uint64
	attr       fuse.Attr
	validUntil time.Time
	// A change of ours outdates these, and leaves the owner and mode valid.
	staleSize, staleTimes bool
	version               uint64 // of the last change, so that an older reply is ignored
	lookups               uint64
	opens                 int

	pages    map[uint64][]byte
	pageLock chan struct{} // held while a page is read in; a drop waits for it

	readers int // these two are i_rwsem
	writer  bool

	children map[string]*cachedName
	inLookup map[string]bool
	alias    *cachedName // a directory has at most one name
}

func (i *inode) is(fileType uint32) bool { return i.attr.Mode&syscall.S_IFMT == fileType }

func (k *kernel) locked(change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	change()
}

// once runs change as soon as ready.
func (k *kernel) once(ready func() bool, change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for !ready() {
		k.changed.Wait()
	}
	change()
	k.changed.Broadcast()
}

func always() bool { return true }

// lockInodes takes them all in one step, which stands in for the kernel's order. It skips nil.
func (k *kernel) lockInodes(inodes ...*inode) (unlock func()) {
	inodes = slices.DeleteFunc(inodes, func(i *inode) bool { return i == nil })
	set := func(held bool) func() {
		return func() {
			for _, i := range inodes {
				i.writer = held
			}
		}
	}
	k.once(func() bool {
		return !slices.ContainsFunc(inodes, func(i *inode) bool { return i.writer || i.readers > 0 })
	}, set(true))
	return func() { k.once(always, set(false)) }
}

func (k *kernel) shareInode(i *inode) (unlock func()) {
	k.once(func() bool { return !i.writer }, func() { i.readers++ })
	return func() { k.once(always, func() { i.readers-- }) }
}

func newInode(id uint64) *inode {
	return &inode{
		id: id, pages: map[uint64][]byte{}, pageLock: make(chan struct{}, 1),
		children: map[string]*cachedName{}, inLookup: map[string]bool{},
	}
}

// touch needs k.mu.
func (k *kernel) touch(i *inode) {
	k.version++
	i.version = k.version
}

// asOf is what takeAttr compares with, from before a request.
func (k *kernel) asOf() (version uint64) {
	k.locked(func() { version = k.version })
	return version
}

// overriding as a version has takeAttr accept a reply whatever came since.
const overriding = ^uint64(0)

// takeAttr needs k.mu.
func (k *kernel) takeAttr(i *inode, attr fuse.Attr, lifetime time.Duration, asOf uint64) {
	if i.version > asOf {
		return
	}
	if attr.Size != i.attr.Size {
		clear(i.pages)
	}
	i.attr, i.validUntil, i.staleSize, i.staleTimes = attr, time.Now().Add(lifetime), false, false
	k.touch(i)
}

func (k *kernel) dropPages(i *inode, offset, length uint64) {
	i.pageLock <- struct{}{}
	defer func() { <-i.pageLock }()
	k.locked(func() {
		maps.DeleteFunc(i.pages, func(page uint64, _ []byte) bool {
			return page >= offset/simPage && (length == 0 || page*simPage < offset+length)
		})
	})
}

// notice does nothing to a node whose first entry is still on its way.
func (p *plugin) notice(node uint64, change func(*inode)) (i *inode) {
	p.locked(func() {
		if !p.dead.Load() && p.inodes[node] != nil {
			i = p.inodes[node]
			change(i)
			p.touch(i)
		}
	})
	return i
}

func expireAttr(i *inode) { i.validUntil = time.Time{} }

func (p *plugin) InvalidateAttr(node uint64) error {
	p.notice(node, expireAttr)
	return nil
}

func (p *plugin) InvalidateData(node, offset, length uint64) error {
	if i := p.notice(node, expireAttr); i != nil {
		p.dropPages(i, offset, length)
	}
	return nil
}

func (p *plugin) Extend(node, size uint64) error {
	p.notice(node, func(i *inode) { i.attr.Size = max(i.attr.Size, size) })
	return nil
}

// getattr with FUSE_GETATTR_FH is a read's, which wants only the size.
func (m *machine) getattr(i *inode, flags uint32) (attr fuse.Attr, err error) {
	var valid bool
	m.locked(func() {
		attr, valid = i.attr, time.Now().Before(i.validUntil) && !i.staleSize && (!i.staleTimes || flags&fuse.FUSE_GETATTR_FH != 0)
	})
	if valid {
		return attr, nil
	}
	return m.refresh(i, flags)
}

func (m *machine) refresh(i *inode, flags uint32) (fuse.Attr, error) {
	asOf := m.asOf()
	out, err := send(m, i.id, func(fs *FS, header fuse.InHeader) (out fuse.AttrOut, _ fuse.Status) {
		status := fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: header, Flags_: flags}, &out)
		return out, status
	})
	if err == nil {
		m.locked(func() { m.takeAttr(i, out.Attr, out.Timeout(), asOf) })
	}
	return out.Attr, err
}

// cachedOwner never asks, however old the attributes are.
func (k *kernel) cachedOwner(i *inode) (owner model.Owner) {
	k.locked(func() { owner = model.Owner{UID: i.attr.Uid, GID: i.attr.Gid, Mode: i.attr.Mode & 0o7777} })
	return owner
}

// permission believes valid attributes that allow, and asks once before it refuses.
func (m *machine) permission(i *inode, access uint32) error {
	var valid bool
	if m.locked(func() { valid = time.Now().Before(i.validUntil) }); valid && m.user.May(m.cachedOwner(i), access) {
		return nil
	}
	if _, err := m.refresh(i, 0); err != nil || m.user.May(m.cachedOwner(i), access) {
		return err
	}
	return syscall.EACCES
}

func (m *machine) mayCreate(dir *inode) error { return m.permission(dir, unix.W_OK|unix.X_OK) }

// mayDelete does not refresh the victim's owner for the sticky bit.
func (m *machine) mayDelete(dir, victim *inode) error {
	if err := m.mayCreate(dir); err != nil {
		return err
	}
	uid, parent := m.user.UID, m.cachedOwner(dir)
	if parent.Mode&syscall.S_ISVTX != 0 && uid != 0 && uid != parent.UID && uid != m.cachedOwner(victim).UID {
		return syscall.EPERM
	}
	return nil
}

// setattr checks, as setattr_prepare does, against the cached owner.
func (m *machine) setattr(i *inode, in fuse.SetAttrInCommon) error {
	defer m.lockInodes(i)()
	var isDir bool
	if m.locked(func() { isDir = i.is(syscall.S_IFDIR) }); !isDir && in.Valid&(fuse.FATTR_UID|fuse.FATTR_GID) != 0 {
		// It looks for a setuid bit to clear. No file here has a setgid bit.
		attr, err := m.refresh(i, 0)
		if err != nil {
			return err
		}
		if attr.Mode&syscall.S_ISUID != 0 {
			in.Valid, in.Mode = in.Valid|fuse.FATTR_MODE, attr.Mode&^syscall.S_ISUID
		}
	}
	u, owner := m.user, m.cachedOwner(i)
	if u.UID != 0 && (u.UID != owner.UID && in.Valid&(fuse.FATTR_UID|fuse.FATTR_GID|fuse.FATTR_MODE) != 0 ||
		in.Valid&fuse.FATTR_UID != 0 && in.Uid != owner.UID ||
		in.Valid&fuse.FATTR_GID != 0 && in.Gid != owner.GID && !u.In(in.Gid)) {
		return syscall.EPERM
	}
	out, err := send(m, i.id, func(fs *FS, header fuse.InHeader) (out fuse.AttrOut, _ fuse.Status) {
		in := fuse.SetAttrIn{SetAttrInCommon: in}
		in.InHeader = header
		status := fs.SetAttr(nil, &in, &out)
		return out, status
	})
	if err == nil {
		m.locked(func() {
			if m.takeAttr(i, out.Attr, out.Timeout(), overriding); i.alias != nil && in.Valid&fuse.FATTR_MODE != 0 {
				i.alias.validUntil = time.Time{}
			}
		})
	}
	return err
}
