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

func withXattrs(t *testing.T, test func(t *testing.T, server *nfstest.Server, a, b *machine)) {
	simulate(t, func(t *testing.T) {
		server, a, node := twoMachines(t, nfstest.Config{Info: nfs.Info{Xattrs: true}})
		b, done := node.as(node.user)
		defer done()
		check(t, errors.Join(a.writeFile("file", "text"), a.setxattr("file", "user.a"), b.writeFile("new", "text")))
		test(t, server, a, b)
	})
}

func TestAnotherNodesXattrShowsAtOnce(t *testing.T) {
	withXattrs(t, func(t *testing.T, _ *nfstest.Server, a, b *machine) {
		expectXattrs(t, b, "file", "user.a\x00")
		check(t, mustOpen(t, b, "file", syscall.O_RDONLY).close())
		check(t, errors.Join(a.setxattr("file", "user.b"), a.setxattr("new", "user.b")))
		expectXattrs(t, b, "file", "user.a\x00user.b\x00")
		expectXattrs(t, b, "new", "user.b\x00")

		d := mustOpen(t, b, "file", syscall.O_RDONLY)
		check(t, errors.Join(a.setxattr("file", "user.c"), b.getxattr("file", "user.c")))
		other, done := b.as(b.user)
		defer done()
		expectXattrs(t, other, "file", "user.a\x00user.b\x00user.c\x00")
		check(t, d.close())
	})
}

func TestAnOpenBringsItsThreadTheNamesOfXattrs(t *testing.T) {
	withXattrs(t, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		expectXattrs(t, b, "new", "")
		server.TakeCounts()
		reading := mustOpen(t, b, "file", syscall.O_RDONLY)
		expectXattrs(t, b, "file", "user.a\x00")
		expectXattrs(t, b, "file", "user.a\x00")
		if counts := server.TakeCounts(); counts[nfstest.OpListXattrs] != 0 {
			t.Errorf("the calls were %v", counts)
		}

		check(t, b.setxattr("file", "user.b"))
		expectXattrs(t, b, "file", "user.a\x00user.b\x00")

		// After a write of this node's, the change attribute hides the other's change.
		check(t, errors.Join(b.writeFile("file", "more"), a.setxattr("file", "user.c")))
		writing := mustOpen(t, b, "file", syscall.O_WRONLY)
		expectXattrs(t, b, "file", "user.a\x00user.b\x00user.c\x00")

		check(t, a.setxattr("file", "user.d"))
		time.Sleep(firstReadStay)
		expectXattrs(t, b, "file", "user.a\x00user.b\x00user.c\x00user.d\x00")
		check(t, errors.Join(reading.close(), writing.close()))
	})
}
