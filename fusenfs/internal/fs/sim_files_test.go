package fs

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// This file has the system calls of a machine that open a file, or work on an open one.

// descriptor is an open file. It is its own lock owner.
type descriptor struct {
	*machine
	*inode
	fh    uint64
	flags uint32
}

func (m *machine) open(p string, flags uint32) (*descriptor, error) {
	return m.openFile(p, flags, 0o644)
}

// openFile always has O_NOFOLLOW.
func (m *machine) openFile(p string, flags, mode uint32) (d *descriptor, err error) {
	defer m.enter(openCall, flags)()
	err = m.call(func(again bool) (err error) {
		var i *inode
		var out *fuse.OpenOut
		if flags&syscall.O_CREAT != 0 {
			i, out, err = m.findOrCreate(p, flags, mode, again)
		} else {
			i, err = m.resolve(p, again)
		}
		if err == nil && out == nil {
			out, err = m.openExisting(i, flags)
		}
		if err != nil {
			return err
		}
		m.locked(func() { i.opens++ })
		if d = (&descriptor{m, i, out.Fh, flags}); out.OpenFlags&fuse.FOPEN_KEEP_CACHE == 0 {
			m.dropPages(i, 0, 0)
		}
		return nil
	})
	return d, err
}

func (m *machine) openExisting(i *inode, flags uint32) (*fuse.OpenOut, error) {
	if flags&syscall.O_EXCL != 0 {
		return nil, syscall.EEXIST
	}
	if m.hasType(i, syscall.S_IFLNK) {
		return nil, syscall.ELOOP
	}
	access := [...]uint32{syscall.O_RDONLY: unix.R_OK, syscall.O_WRONLY: unix.W_OK, syscall.O_RDWR: unix.R_OK | unix.W_OK}
	if err := m.permission(i, access[flags&syscall.O_ACCMODE]); err != nil {
		return nil, err
	}
	return send(m, i.id, func(fs *FS, header fuse.InHeader) (*fuse.OpenOut, fuse.Status) {
		var out fuse.OpenOut
		return &out, fs.Open(nil, &fuse.OpenIn{InHeader: header, Flags: flags &^ syscall.O_CREAT}, &out)
	})
}

// findOrCreate returns an open too, if it has made the file.
func (m *machine) findOrCreate(p string, flags, mode uint32, again bool) (*inode, *fuse.OpenOut, error) {
	dir, name, err := m.parent(p, again)
	if err != nil {
		return nil, nil, err
	}
	defer m.lockInodes(dir)()
	if d := m.cached(dir, name, again || flags&syscall.O_EXCL != 0); d != nil && d.inode != nil {
		return d.inode, nil, nil
	}
	refusal := m.mayCreate(dir)
	d, err := m.lookupLocked(dir, name, false)
	if d != nil {
		return d.inode, nil, nil
	}
	if err := cmp.Or(err, refusal); err != nil {
		return nil, nil, err
	}
	out, err := send(m.asMaker(), dir.id, func(fs *FS, header fuse.InHeader) (out fuse.CreateOut, _ fuse.Status) {
		status := fs.Create(nil, &fuse.CreateIn{InHeader: header, Flags: flags, Mode: mode}, name, &out)
		return out, status
	})
	if err != nil {
		return nil, nil, err
	}
	m.locked(func() { expireAttr(dir) })
	return m.takeEntry(dir, name, &out.EntryOut, overriding).inode, &out.OpenOut, nil
}

func (d *descriptor) truncate(size uint64) error {
	return d.setattr(d.inode, fuse.SetAttrInCommon{Valid: fuse.FATTR_SIZE | fuse.FATTR_FH, Size: size, Fh: d.fh})
}

// write takes an append's offset from the size that the kernel has, without asking.
func (d *descriptor) write(offset uint64, data []byte) error {
	defer d.lockInodes(d.inode)()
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
		d.touch(d.inode)
		if d.staleSize = true; err == nil {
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
	defer d.locked(func() {
		d.opens, d.mayEvict = d.opens-1, true
		d.evict()
	})
	return errors.Join(d.flush(), d.release())
}

// flush alone is a close whose RELEASE is still on its way, or the close of a duplicate.
func (d *descriptor) flush() error {
	return tell(d.machine, d.id, func(fs *FS, header fuse.InHeader) fuse.Status {
		return fs.Flush(nil, &fuse.FlushIn{InHeader: header, Fh: d.fh, LockOwner: d.fh})
	})
}

func (d *descriptor) release() error {
	return tell(d.machine, d.id, func(fs *FS, header fuse.InHeader) fuse.Status {
		fs.Release(nil, &fuse.ReleaseIn{InHeader: header, Fh: d.fh})
		return fuse.OK
	})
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
