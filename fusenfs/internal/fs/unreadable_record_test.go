package fs

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

// failReads fails a node's reads from now on, after letting some through.
func failReads(server *nfstest.Server, node string, after int32) (mend func()) {
	var reads atomic.Int32
	isRead := nfstest.Calls(node, nfstest.OpRead)
	return server.Intercept(nfstest.OnRequest(func(c nfstest.Call) bool { return isRead(c) && reads.Add(1) > after }, nfstest.Fail(nfs.ErrIO)))
}

// ownedFile makes dir/name, which belongs to 7.
func ownedFile(t *testing.T, m *machine) (fileID uint64) {
	check(t, errors.Join(m.writeFile("dir/name", ""), m.chown("dir/name", 7, 7)))
	attr, err := m.stat("dir/name")
	check(t, err)
	return attr.Ino
}

// replaceFromOutside makes a file from outside with the removed one's id, and one at its path.
func replaceFromOutside(t *testing.T, server *nfstest.Server, fileID uint64) {
	t.Helper()
	local := server.Local()
	root, err := local.Root(t.Context())
	check(t, err)
	dir, err := local.Lookup(t.Context(), root.Handle, "dir")
	check(t, err)
	made, err := local.Create(t.Context(), root.Handle, "outside", nfs.SetAttr{})
	if check(t, err); made.Attr.FileID != fileID {
		t.Fatalf("the new file has the id %d, not %d", made.Attr.FileID, fileID)
	}
	_, err = local.Create(t.Context(), dir.Handle, "name", nfs.SetAttr{})
	check(t, err)
}

// expectPutBack checks that only the second of those has the removed file's owner.
func expectPutBack(t *testing.T, m *machine) {
	t.Helper()
	time.Sleep(time.Minute)
	for p, want := range map[string]uint32{"outside": 0, "dir/name": 7} {
		if attr, err := m.stat(p); err != nil || attr.Uid != want {
			t.Errorf("the owner of %s is %d, %v; want %d", p, attr.Uid, err, want)
		}
	}
}

func TestRemovalFailsIfItCannotReadTheRecords(t *testing.T) {
	for after := range int32(3) {
		t.Run(fmt.Sprint(after), func(t *testing.T) {
			onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
				fileID := ownedFile(t, a)
				err := a.remove("dir/name", func(fs *FS, signal <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
					time.Sleep(4 * time.Second) // so that the records have expired
					defer failReads(server, "a", after)()
					return fs.Unlink(signal, header, name)
				})
				if errors.Is(err, syscall.EIO) {
					err = a.unlink("dir/name")
				}
				check(t, err)
				time.Sleep(10 * time.Second)
				replaceFromOutside(t, server, fileID)
				expectPutBack(t, b)
			})
		})
	}
}

func TestLastCloseEndsARecordThatItCannotRead(t *testing.T) {
	onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		fileID := ownedFile(t, a)
		d := mustOpen(t, a, "dir/name", syscall.O_RDONLY)
		check(t, a.unlink("dir/name"))
		time.Sleep(10 * time.Second)
		time.AfterFunc(1500*time.Millisecond, failReads(server, "a", 0))
		check(t, d.close())
		time.Sleep(10 * time.Second)
		replaceFromOutside(t, server, fileID)
		expectPutBack(t, b)
	})
}

func TestReplayEndsARecordThatItCannotRead(t *testing.T) {
	onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		fileID := ownedFile(t, a)
		outcome := holdReply(server, nfstest.OpRemove, func() error { return a.unlink("dir/name") })
		replaceFromOutside(t, server, fileID)
		time.AfterFunc(1500*time.Millisecond, failReads(server, "a", 0))
		a.killAndResume()
		check(t, <-outcome)
		expectPutBack(t, b)
	})
}
