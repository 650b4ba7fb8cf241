package fs

import (
	"cmp"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/model"
)

// This file has the system calls of a machine that work on names.

func (m *machine) stat(p string) (attr fuse.Attr, err error) {
	defer m.enter(otherCall, 0)()
	err = m.existing(p, func(i *inode) (err error) {
		attr, err = m.getattr(i, 0)
		return err
	})
	return attr, err
}

func (k *kernel) hasType(i *inode, fileType uint32) (has bool) {
	k.locked(func() { has = i.is(fileType) })
	return has
}

// chmod takes every symlink to name nothing.
func (m *machine) chmod(p string, mode uint32) error {
	return m.existing(p, func(i *inode) error {
		if m.hasType(i, syscall.S_IFLNK) {
			return syscall.ENOENT
		}
		return m.setattr(i, fuse.SetAttrInCommon{Valid: fuse.FATTR_MODE, Mode: mode})
	})
}

func (m *machine) chown(p string, uid, gid uint32) error {
	defer m.enter(chownCall, 0)()
	var in fuse.SetAttrInCommon
	if uid != model.Keep {
		in.Valid, in.Uid = in.Valid|fuse.FATTR_UID, uid
	}
	if gid != model.Keep {
		in.Valid, in.Gid = in.Valid|fuse.FATTR_GID, gid
	}
	return m.existing(p, func(i *inode) error { return m.setattr(i, in) })
}

// newName looks a name up with LOOKUP_EXCL, and has request make it.
func (m *machine) newName(p string, again bool, request func(dir *inode, name string) (fuse.EntryOut, error)) error {
	dir, name, err := m.parent(p, again)
	if err != nil {
		return err
	}
	defer m.lockInodes(dir)()
	if d, err := m.lookupLocked(dir, name, true); d != nil || err != nil {
		return cmp.Or[error](err, syscall.EEXIST)
	}
	if err := m.mayCreate(dir); err != nil {
		return err
	}
	out, err := request(dir, name)
	if err == nil {
		m.takeEntry(dir, name, &out, overriding)
		m.locked(func() { expireAttr(dir) })
	}
	return err
}

func (m *machine) make(p string, handle func(fs *FS, header fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status) error {
	return m.call(func(again bool) error {
		return m.newName(p, again, func(dir *inode, name string) (fuse.EntryOut, error) {
			return send(m.asMaker(), dir.id, func(fs *FS, header fuse.InHeader) (out fuse.EntryOut, _ fuse.Status) {
				status := handle(fs, header, name, &out)
				return out, status
			})
		})
	})
}

func (m *machine) mkdir(p string, mode uint32) error {
	return m.make(p, func(fs *FS, header fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
		return fs.Mkdir(nil, &fuse.MkdirIn{InHeader: header, Mode: mode}, name, out)
	})
}

func (m *machine) symlink(target, p string) error {
	return m.make(p, func(fs *FS, header fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
		return fs.Symlink(nil, &header, target, name, out)
	})
}

func (m *machine) link(from, to string) error {
	return m.call(func(again bool) error {
		i, err := m.resolve(from, again)
		if err != nil {
			return err
		}
		return m.newName(to, again, func(dir *inode, name string) (fuse.EntryOut, error) {
			defer m.lockInodes(i)()
			var links uint32
			if m.locked(func() { links = i.attr.Nlink }); links == 0 {
				return fuse.EntryOut{}, syscall.ENOENT
			}
			return send(m, dir.id, func(fs *FS, header fuse.InHeader) (out fuse.EntryOut, _ fuse.Status) {
				status := fs.Link(nil, &fuse.LinkIn{InHeader: header, Oldnodeid: i.id}, name, &out)
				return out, status
			})
		})
	})
}

// unlinked needs k.mu.
func (k *kernel) unlinked(d *cachedName) {
	i := d.inode
	i.attr.Nlink, i.staleTimes = max(i.attr.Nlink, 1)-1, true
	k.touch(i)
	k.drop(d)
}

func (m *machine) unlink(p string) error { return m.remove(p, (*FS).Unlink) }

func (m *machine) rmdir(p string) error { return m.remove(p, (*FS).Rmdir) }

func (m *machine) remove(p string, handle func(*FS, <-chan struct{}, *fuse.InHeader, string) fuse.Status) error {
	defer m.enter(removeCall, 0)()
	return m.call(func(again bool) error {
		dir, name, err := m.parent(p, again)
		if err != nil {
			return err
		}
		defer m.lockInodes(dir)()
		d, err := found(m.lookupLocked(dir, name, again))
		if err == nil {
			err = m.mayDelete(dir, d.inode)
		}
		if err != nil {
			return err
		}
		defer m.lockInodes(d.inode)()
		err = tell(m, dir.id, func(fs *FS, header fuse.InHeader) fuse.Status { return m.held(fs, handle(fs, nil, &header, name)) })
		m.locked(func() {
			if err == nil {
				expireAttr(dir)
				m.unlinked(d)
			} else if errors.Is(err, syscall.ENOENT) {
				m.drop(d)
			}
		})
		return err
	})
}

func (m *machine) rename(from, to string) error {
	defer m.enter(renameCall, 0)()
	return m.call(func(again bool) error {
		fromDir, fromName, err := m.parent(from, again)
		if err != nil {
			return err
		}
		toDir, toName, err := m.parent(to, again)
		if err != nil {
			return err
		}
		defer m.lockInodes(fromDir, toDir)()
		source, err := found(m.lookupLocked(fromDir, fromName, again))
		if err != nil {
			return err
		}
		target, err := m.lookupLocked(toDir, toName, true) // LOOKUP_RENAME_TARGET
		if err != nil || target != nil && target.inode == source.inode {
			return err
		}
		var replaced *inode
		if target != nil {
			replaced = target.inode
		}
		if err := m.mayRename(fromDir, source.inode, toDir, replaced); err != nil {
			return err
		}
		defer m.lockInodes(source.inode, replaced)()
		err = tell(m, fromDir.id, func(fs *FS, header fuse.InHeader) fuse.Status {
			return m.held(fs, fs.Rename(nil, &fuse.RenameIn{InHeader: header, Newdir: toDir.id}, fromName, toName))
		})
		m.locked(func() {
			if errors.Is(err, syscall.ENOENT) {
				m.drop(source)
				m.drop(target)
			}
			if err != nil {
				return
			}
			expireAttr(fromDir)
			expireAttr(toDir)
			if source.inode.staleTimes = true; target != nil {
				m.unlinked(target)
			}
			m.move(source, toDir, toName)
		})
		return err
	})
}

func (m *machine) mayRename(fromDir, moved, toDir, replaced *inode) error {
	err := m.mayDelete(fromDir, moved)
	if err == nil && replaced == nil {
		err = m.mayCreate(toDir)
	} else if err == nil {
		err = m.mayDelete(toDir, replaced)
	}
	if err == nil && fromDir != toDir && m.hasType(moved, syscall.S_IFDIR) {
		err = m.permission(moved, unix.W_OK)
	}
	return err
}

// list returns the sorted names. Its buffer takes only a few at a time.
func (m *machine) list(p string) (names []string, err error) {
	err = m.existing(p, func(dir *inode) error {
		if err := m.permission(dir, unix.R_OK); err != nil {
			return err
		}
		opened, err := send(m, dir.id, func(fs *FS, header fuse.InHeader) (out fuse.OpenOut, _ fuse.Status) {
			status := fs.OpenDir(nil, &fuse.OpenIn{InHeader: header}, &out)
			return out, status
		})
		if err != nil {
			return err
		}
		names, err = m.readDir(dir, opened.Fh)
		return cmp.Or(err, tell(m, dir.id, func(fs *FS, header fuse.InHeader) fuse.Status {
			fs.ReleaseDir(&fuse.ReleaseIn{InHeader: header, Fh: opened.Fh})
			return fuse.OK
		}))
	})
	slices.Sort(names)
	return names, err
}

func (m *machine) readDir(dir *inode, fh uint64) (names []string, err error) {
	for offset := uint64(0); ; time.Sleep(replyDelay) {
		unlock, asOf := m.shareInode(dir), m.asOf()
		reply, err := send(m, dir.id, func(fs *FS, header fuse.InHeader) ([]byte, fuse.Status) {
			out := fuse.NewDirEntryList(make([]byte, 512), offset)
			status := fs.ReadDirPlus(nil, &fuse.ReadIn{InHeader: header, Fh: fh, Offset: offset}, out)
			return out.Bytes(), status
		})
		entries, outs, parseErr := fuse.ParseDirLookupEntries(reply)
		for i, entry := range entries {
			if offset = entry.Off; entry.Name != "." && entry.Name != ".." {
				names = append(names, entry.Name)
			}
			if outs[i].NodeId != 0 {
				m.takeEntry(dir, entry.Name, &outs[i], asOf)
			}
		}
		unlock()
		if err = cmp.Or(err, parseErr); err != nil || len(entries) == 0 {
			return names, err
		}
	}
}
