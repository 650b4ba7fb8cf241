package fs

import (
	"errors"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// This file has the system calls of a machine, on names in the volume's root.

func (m *machine) stat(name string) (attr fuse.Attr, err error) {
	err = m.existing(name, func(i *inode) (err error) {
		attr, err = m.getattr(i, 0)
		return err
	})
	return attr, err
}

func (m *machine) chmod(name string, mode uint32) error {
	return m.existing(name, func(i *inode) error { return m.setattr(i, fuse.SetAttrInCommon{Valid: fuse.FATTR_MODE, Mode: mode}) })
}

func (m *machine) unlink(name string) error {
	return m.existing(name, func(*inode) error {
		defer m.locked(func() { delete(m.dentries, name) })
		return tell(m, fuse.FUSE_ROOT_ID, func(fs *FS, header fuse.InHeader) fuse.Status { return fs.Unlink(nil, &header, name) })
	})
}

func (m *machine) rename(from, to string) error {
	return m.existing(from, func(*inode) error {
		return m.walk(to, func(*inode) error {
			err := tell(m, fuse.FUSE_ROOT_ID, func(fs *FS, header fuse.InHeader) fuse.Status {
				return fs.Rename(nil, &fuse.RenameIn{InHeader: header, Newdir: fuse.FUSE_ROOT_ID}, from, to)
			})
			m.locked(func() {
				m.dentries[to] = m.dentries[from]
				delete(m.dentries, from)
			})
			return err
		})
	})
}

// list returns the sorted names. Its buffer takes only a few at a time.
func (m *machine) list() (names []string, err error) {
	dir, _ := send(m, fuse.FUSE_ROOT_ID, func(fs *FS, header fuse.InHeader) (out fuse.OpenOut, _ fuse.Status) {
		status := fs.OpenDir(nil, &fuse.OpenIn{InHeader: header}, &out)
		return out, status
	})
	for offset := uint64(0); ; {
		before := m.versions()
		reply, err := send(m, fuse.FUSE_ROOT_ID, func(fs *FS, header fuse.InHeader) ([]byte, fuse.Status) {
			out := fuse.NewDirEntryList(make([]byte, 512), offset)
			status := fs.ReadDirPlus(nil, &fuse.ReadIn{InHeader: header, Fh: dir.Fh, Offset: offset}, out)
			return out.Bytes(), status
		})
		entries, outs, parseErr := fuse.ParseDirLookupEntries(reply)
		if err = errors.Join(err, parseErr); err != nil || len(entries) == 0 {
			slices.Sort(names)
			return names, err
		}
		for i, entry := range entries {
			if offset = entry.Off; entry.Name != "." && entry.Name != ".." {
				names = append(names, entry.Name)
			}
			if outs[i].NodeId != 0 {
				m.takeEntry(entry.Name, &outs[i], before)
			}
		}
	}
}

// descriptor is an open file. It is its own lock owner.
type descriptor struct {
	*machine
	*inode
	fh    uint64
	flags uint32
}

func (m *machine) open(name string, flags uint32) (d *descriptor, err error) {
	err = m.walk(name, func(i *inode) (err error) {
		var out fuse.OpenOut
		switch {
		case i != nil:
			out, err = send(m, i.id, func(fs *FS, header fuse.InHeader) (out fuse.OpenOut, _ fuse.Status) {
				status := fs.Open(nil, &fuse.OpenIn{InHeader: header, Flags: flags}, &out)
				return out, status
			})
		case flags&syscall.O_CREAT != 0:
			i, out, err = m.create(name, flags)
		default:
			err = syscall.ENOENT
		}
		if err == nil {
			if d = (&descriptor{m, i, out.Fh, flags}); out.OpenFlags&fuse.FOPEN_KEEP_CACHE == 0 {
				m.dropPages(i, 0, 0)
			}
		}
		return err
	})
	return d, err
}

func (m *machine) create(name string, flags uint32) (*inode, fuse.OpenOut, error) {
	out, err := send(m, fuse.FUSE_ROOT_ID, func(fs *FS, header fuse.InHeader) (out fuse.CreateOut, _ fuse.Status) {
		status := fs.Create(nil, &fuse.CreateIn{InHeader: header, Flags: flags, Mode: 0o644}, name, &out)
		return out, status
	})
	if err != nil {
		return nil, out.OpenOut, err
	}
	return m.takeEntry(name, &out.EntryOut, nil), out.OpenOut, nil
}

func (d *descriptor) truncate(size uint64) error {
	return d.setattr(d.inode, fuse.SetAttrInCommon{Valid: fuse.FATTR_SIZE | fuse.FATTR_FH, Size: size, Fh: d.fh})
}

// write takes an append's offset from the size that the kernel has, without asking.
func (d *descriptor) write(offset uint64, data []byte) error {
	d.writeLock <- struct{}{}
	defer func() { <-d.writeLock }()
	d.locked(func() {
		if d.flags&syscall.O_APPEND != 0 {
			offset = d.attr.Size
		}
		for n, b := range data {
			if page := d.pages[(offset+uint64(n))/simPage]; page != nil {
				page[(offset+uint64(n))%simPage] = b
			}
		}
	})
	err := tell(d.machine, d.id, func(fs *FS, header fuse.InHeader) fuse.Status {
		_, status := fs.Write(nil, &fuse.WriteIn{InHeader: header, Fh: d.fh, Offset: offset, Size: uint32(len(data)), Flags: d.flags}, data)
		return status
	})
	d.locked(func() {
		if d.validUntil, d.version = (time.Time{}), d.version+1; err == nil {
			d.attr.Size = max(d.attr.Size, offset+uint64(len(data)))
		}
	})
	return err
}

// readAll reads through the page cache. Only at the end does the kernel ask for the size again.
func (d *descriptor) readAll() (data []byte, err error) {
	for page := uint64(0); ; page++ {
		var size uint64
		if d.locked(func() { size = d.attr.Size }); (page+1)*simPage > size {
			if _, err := d.getattr(d.inode, fuse.FUSE_GETATTR_FH); err != nil {
				return nil, err
			}
		}
		part, err := d.readPage(page)
		if data = append(data, part...); err != nil || len(part) < simPage {
			return data, err
		}
	}
}

func (d *descriptor) readPage(number uint64) (data []byte, err error) {
	d.pageLock <- struct{}{}
	defer func() { <-d.pageLock }()
	var page []byte
	var size uint64
	offset := number * simPage
	if d.locked(func() { page, size = d.pages[number], d.attr.Size }); page == nil && offset < size {
		data, err = send(d.machine, d.id, func(fs *FS, header fuse.InHeader) ([]byte, fuse.Status) {
			result, status := fs.Read(nil, &fuse.ReadIn{InHeader: header, Fh: d.fh, Offset: offset, Size: simPage}, make([]byte, simPage))
			if !status.Ok() {
				return nil, status
			}
			return result.Bytes(nil)
		})
		if err != nil {
			return nil, err
		}
		page = append(data, make([]byte, simPage-len(data))...)
		d.locked(func() {
			if d.pages[number] = page; len(data) < simPage { // a short read marks the end
				d.attr.Size = min(d.attr.Size, offset+uint64(len(data)))
			}
		})
	}
	d.locked(func() { data = slices.Clone(page[:min(max(d.attr.Size, offset)-offset, uint64(len(page)))]) })
	return data, nil
}

func (d *descriptor) lock(lockType uint32, wait bool) error {
	return tell(d.machine, d.id, func(fs *FS, header fuse.InHeader) fuse.Status {
		in := &fuse.LkIn{InHeader: header, Fh: d.fh, Owner: d.fh, Lk: fuse.FileLock{Typ: lockType, End: math.MaxInt64}}
		if wait {
			return fs.SetLkw(nil, in)
		}
		return fs.SetLk(nil, in)
	})
}

func (d *descriptor) close() error {
	return errors.Join(
		tell(d.machine, d.id, func(fs *FS, header fuse.InHeader) fuse.Status {
			return fs.Flush(nil, &fuse.FlushIn{InHeader: header, Fh: d.fh, LockOwner: d.fh})
		}),
		tell(d.machine, d.id, func(fs *FS, header fuse.InHeader) fuse.Status {
			fs.Release(nil, &fuse.ReleaseIn{InHeader: header, Fh: d.fh})
			return fuse.OK
		}))
}

// with opens a file for use, and closes it.
func (m *machine) with(name string, flags uint32, use func(*descriptor) error) error {
	d, err := m.open(name, flags)
	if err != nil {
		return err
	}
	return errors.Join(use(d), d.close())
}

func (m *machine) readFile(name string) (data []byte, err error) {
	err = m.with(name, syscall.O_RDONLY, func(d *descriptor) (err error) {
		data, err = d.readAll()
		return err
	})
	return data, err
}

func (m *machine) writeFile(name, data string) error {
	return m.with(name, syscall.O_WRONLY|syscall.O_CREAT, func(d *descriptor) error { return d.write(0, []byte(data)) })
}

func (m *machine) expect(name, want string) {
	m.t.Helper()
	if got, err := m.readFile(name); string(got) != want || err != nil {
		m.t.Errorf("%s reads %q from %s, %v; want %q", m.config.ClientName, got, name, err, want)
	}
}
