package nfs3

import (
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

func newList(t *testing.T, dir string) *lockList {
	mount := options.Defaults()
	mount.Version = options.V3
	l := &lockList{config: &nfs.Config{
		Source: options.Source{Server: "nas"}, Options: mount, ClientName: "name", LockList: dir, Boot: "boot", Log: slog.Default(),
	}}
	t.Cleanup(l.close)
	return l
}

func TestTheBytesOfALockList(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "list")
	newList(t, dir).add("\x00/\xff", auth.Cred{UID: 1, GID: 2, Groups: []uint32{3}})
	header, _ := os.ReadFile(filepath.Join(dir, "client.json"))
	entry, _ := os.Readlink(filepath.Join(dir, "002fff"))
	const want = `{"Version":1,"Boot":"boot","ClientName":"name","Server":"nas","Options":"vers=3"}` + "\n" + `{"UID":1,"GID":2,"Groups":[3]}`
	if got := string(header) + entry; got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestALockListForgetsOnlyIdleFiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		l := newList(t, dir)
		for _, h := range []nfs.Handle{"held", "idle", "busy"} {
			l.add(h, auth.Cred{})
		}
		time.Sleep(keepListed)
		l.add("busy", auth.Cred{})
		l.prune(func(h nfs.Handle) bool { return h == "held" })

		if files, err := newList(t, dir).inherit(); err == nil {
			t.Errorf("a live client's list was inherited: %v", files)
		}
		l.close()
		files, err := newList(t, dir).inherit()
		if got := slices.Sorted(maps.Keys(files)); err != nil || !slices.Equal(got, []nfs.Handle{"busy", "held"}) {
			t.Errorf("the next client inherits %q, %v", got, err)
		}
	})
}
