package fs

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

func (m *machine) onXattrs(p string, handle func(*FS, fuse.InHeader) fuse.Status) error {
	return m.existing(p, func(i *inode) error { return tell(m, i.id, handle) })
}

func (m *machine) setxattr(p, name string) error {
	return m.onXattrs(p, func(fs *FS, header fuse.InHeader) fuse.Status {
		return fs.SetXAttr(nil, &fuse.SetXAttrIn{InHeader: header}, name, nil)
	})
}

func (m *machine) getxattr(p, name string) error {
	return m.onXattrs(p, func(fs *FS, header fuse.InHeader) fuse.Status {
		_, status := fs.GetXAttr(nil, &header, name, nil)
		return status
	})
}

func expectXattrs(t *testing.T, m *machine, p, want string) {
	t.Helper()
	list, size := make([]byte, 4096), uint32(0)
	check(t, m.onXattrs(p, func(fs *FS, header fuse.InHeader) (status fuse.Status) {
		size, status = fs.ListXAttr(nil, &header, list)
		return status
	}))
	if got := string(list[:size]); got != want {
		t.Errorf("%s has the extended attributes %q, want %q", p, got, want)
	}
}

func TestNamesOfXattrsComeWithAnOpenAndFollowChanges(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Xattrs: true}})
		reopen := func() { check(t, mustOpen(t, b, "file", syscall.O_RDONLY).close()) }
		expectCalls := func(want int) {
			t.Helper()
			if counts := server.TakeCounts(); counts[nfstest.OpListXattrs]+counts[nfstest.OpGetXattr] != want {
				t.Errorf("the calls were %v, want %d about extended attributes", counts, want)
			}
		}
		check(t, errors.Join(a.writeFile("file", "text"), a.setxattr("file", "user.a"), b.writeFile("new", "text")))
		expectXattrs(t, b, "new", "")
		reopen()
		expectXattrs(t, b, "file", "user.a\x00")
		if err := b.getxattr("file", "user.b"); !errors.Is(err, syscall.ENODATA) {
			t.Errorf("a missing attribute gave %v", err)
		}
		expectCalls(0)

		check(t, errors.Join(b.setxattr("file", "user.b"), b.getxattr("file", "user.b")))
		expectXattrs(t, b, "file", "user.a\x00user.b\x00")
		expectXattrs(t, b, "file", "user.a\x00user.b\x00")
		expectCalls(2)

		check(t, a.setxattr("file", "user.c"))
		time.Sleep(3 * time.Second)
		check(t, b.getxattr("file", "user.c"))
		expectXattrs(t, b, "file", "user.a\x00user.b\x00user.c\x00")

		check(t, a.setxattr("file", "user.d"))
		reopen()
		expectXattrs(t, b, "file", "user.a\x00user.b\x00user.c\x00user.d\x00")
	})
}
