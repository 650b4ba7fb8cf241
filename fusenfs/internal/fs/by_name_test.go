package fs

import (
	"encoding/hex"
	"errors"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
)

var owner999 = fuse.Owner{Uid: 999, Gid: 999}

func handleOnServer(t *testing.T, server *nfstest.Server, p string) nfs.Handle {
	t.Helper()
	entry, err := server.Local().Root(t.Context())
	for name := range strings.SplitSeq(p, "/") {
		if err == nil && name != "." {
			entry, err = server.Local().Lookup(t.Context(), entry.Handle, name)
		}
	}
	check(t, err)
	return entry.Handle
}

// putBack makes dir/file for 999:999, and then replaces both on the server, so that neither has a record.
func putBack(t *testing.T) (server *nfstest.Server, a, b *machine) {
	t.Helper()
	server, a, b = twoMachines(t, nfstest.Config{})
	check(t, errors.Join(b.mkdir("dir", 0o755), b.writeFile("dir/file", "x"), b.chown("dir", 999, 999), b.chown("dir/file", 999, 999)))
	time.Sleep(2 * time.Minute) // a new volume's first walk would give them records
	c, root := server.Dial(nfs.Config{ClientName: "outside"}), handleOnServer(t, server, ".")
	defer c.Detach()
	_, err := c.Remove(t.Context(), handleOnServer(t, server, "dir"), "file")
	check(t, err)
	_, err = c.RemoveDir(t.Context(), root, "dir")
	check(t, err)
	_, err = c.Make(t.Context(), root, "dir", nfs.Object{Type: nfs.Directory, Set: nfs.SetAttr{Mode: new(uint32(0o755))}})
	check(t, err)
	f, err := c.Create(t.Context(), handleOnServer(t, server, "dir"), "file", nfs.SetAttr{Mode: new(uint32(0o644))})
	check(t, err)
	c.Close(f.File())
	time.Sleep(10 * time.Second)
	return server, a, b
}

// keepsOwnerThroughRestarts checks that i shows 999:999 on a, and on b under the path p after a has changed its mode.
func keepsOwnerThroughRestarts(t *testing.T, a, b *machine, i *inode, p string) {
	t.Helper()
	for range 2 {
		a.killAndResume()
		time.Sleep(2 * longestStay)
	}
	if attr, err := a.getattr(i, 0); err != nil || attr.Owner != owner999 {
		t.Errorf("fstat after the restarts shows %v, %v; want %v", attr.Owner, err, owner999)
	}
	check(t, a.setattr(i, fuse.SetAttrInCommon{Valid: fuse.FATTR_MODE, Mode: 0o700}))
	time.Sleep(2 * time.Minute)
	if attr, err := b.stat(p); err != nil || attr.Owner != owner999 || attr.Mode&0o7777 != 0o700 {
		t.Errorf("after fchmod another node sees %v, mode %o, %v; want %v, mode 700", attr.Owner, attr.Mode&0o7777, err, owner999)
	}
}

func TestOwnerByNameSurvivesRestart(t *testing.T) {
	for _, p := range []string{"dir/file", "dir"} {
		t.Run(path.Base(p), func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				_, a, b := putBack(t)
				mustOpen(t, a, "dir/file", syscall.O_RDONLY)
				i, err := a.resolve(p, false)
				check(t, err)
				keepsOwnerThroughRestarts(t, a, b, i, p)
			})
		})
	}
}

func TestOwnerByNameOfOutsideFileSurvivesRestart(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := putBack(t)
		c := server.Dial(nfs.Config{ClientName: "another outside"})
		defer c.Detach()
		f, err := c.Create(t.Context(), handleOnServer(t, server, "dir"), "new", nfs.SetAttr{Mode: new(uint32(0o644))})
		check(t, err)
		c.Close(f.File())
		time.Sleep(10 * time.Second)
		keepsOwnerThroughRestarts(t, a, b, mustOpen(t, a, "dir/new", syscall.O_RDONLY).inode, "dir/new")
	})
}

func TestOwnerByNameSurvivesRenameAndRestart(t *testing.T) {
	for _, c := range []struct{ from, to, file string }{{"dir/file", "moved", "moved"}, {"dir", "moved", "moved/file"}} {
		t.Run(path.Base(c.from), func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				_, a, b := putBack(t)
				d := mustOpen(t, a, "dir/file", syscall.O_RDONLY)
				check(t, a.rename(c.from, c.to))
				keepsOwnerThroughRestarts(t, a, b, d.inode, c.file)
			})
		})
	}
}

func TestOwnerByNameSurvivesRestartWithoutItsDirectory(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := putBack(t)
		d := mustOpen(t, a, "dir/file", syscall.O_RDONLY)
		dir, err := a.resolve("dir", false)
		check(t, err)
		a.dropCaches()
		time.Sleep(time.Second)
		if a.plugin.fs.nodes.get(dir.id) != nil {
			t.Fatal("the directory was not forgotten")
		}
		keepsOwnerThroughRestarts(t, a, b, d.inode, "dir/file")
	})
}

func TestOwnerByNameIsSavedUnderItsLatestName(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, _ := putBack(t)
		d := mustOpen(t, a, "dir/file", syscall.O_RDONLY)
		dir := handleOnServer(t, server, "dir")
		_, _, err := server.Local().Rename(t.Context(), dir, "file", dir, "other")
		check(t, err)
		_, err = a.stat("dir/other")
		check(t, err)
		a.killAndResume()
		a.plugin.fs.nodes.get(d.inode.id).with(func(c *nodeCache) {
			if c.at.name != "other" {
				t.Errorf("the node was restored under the name %q; want other", c.at.name)
			}
		})
	})
}

func TestOwnerByNameIsSavedOnlyWhileNeeded(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, _ := putBack(t)
		expect := func(when string, want int) {
			t.Helper()
			time.Sleep(time.Second)
			if got := len(slices.Collect(a.config.State.Records(byNameKind))); got != want {
				t.Errorf("%s there are %d records; want %d", when, got, want)
			}
		}
		_, err := a.stat("dir/file")
		check(t, errors.Join(err, a.writeFile("ordinary", "x")))
		expect("after the lookups", 2)
		a.killAndResume()
		check(t, a.chmod("dir/file", 0o600))
		expect("once the file's owner is stored", 1)
		a.dropCaches()
		expect("once the directory is forgotten", 0)
	})
}

// Every later release must read these bytes. The second record's node was forgotten by one that ignores them.
func TestRestoresOwnerByNameVersion1(t *testing.T) {
	const rest = "0100000000000000 e703000000000000 e603000000000000 a001000000000000 0c00000000000000 0500000000000000 b90b000002000000 6e616d65"
	simulate(t, func(t *testing.T) {
		_, a, _ := twoMachines(t, nfstest.Config{})
		check(t, a.writeFile("file", "x"))
		for _, node := range []string{"0200000000000000", "6300000000000000"} {
			data, err := hex.DecodeString(strings.ReplaceAll(node+rest, " ", ""))
			check(t, err)
			_, err = a.config.State.Put(0x10b, data)
			check(t, err)
		}
		a.killAndResume()
		fs, want := a.plugin.fs, ownership.Cached{
			Owner: ownership.Owner{UID: 999, GID: 998, Mode: 0o640}, ByName: true,
			Key: ownership.Key{FileID: 12, Nonce: 5}, Generation: 2<<32 | 3001,
		}
		fs.nodes.get(2).with(func(c *nodeCache) {
			if c.owner != want || c.at != (place{fs.nodes.root, "name"}) {
				t.Errorf("restored %+v at %v; want %+v at name in the root", c.owner, c.at, want)
			}
		})
		if got := len(slices.Collect(fs.store.Records(byNameKind))); got != 1 {
			t.Errorf("%d records are left; want only that of the known node", got)
		}
	})
}
