package restart

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs"
	"fusenfs.io/csi/test/lab"
)

func TestMountPointIsCheckedFirst(t *testing.T) {
	ns, dir := lab.NewNamespace(t), lab.TempDir(t)
	lab.Check(t, os.WriteFile(dir+"/file", nil, 0o644))
	source := lab.NewLoopback(t).Source("/")
	for want, args := range map[string][]string{
		"must be an existing directory": {source, dir + "/missing"},
		"not a directory":               {source, dir + "/file"},
		"must have 1 to 107 bytes":      {"--holder", dir + "/" + strings.Repeat("s", 108), source, dir},
	} {
		if out, err := ns.Fusenfs(t, append([]string{"mount"}, args...)...); err == nil || !strings.Contains(out, want) {
			t.Errorf("%q: got %v and %q, want %q", args, err, out, want)
		}
	}
}

func TestSIGTERMWithoutAHolderSavesAndUnmounts(t *testing.T) {
	server, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	m, bound := ns.Mount(t, server.Source(lab.AllSquash), "vers=4.1"), lab.TempDir(t)
	ns.Sh(t, `mount --bind "$1" "$2"`, m.Dir, bound)
	f := writeHalf(t, m)
	lab.Check(t, f.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
	lab.Check(t, f.Write([]byte("the end")))
	lab.Check(t, m.Plugin.Stop())

	expectOnServer(t, server.Path(lab.AllSquash, "file"), "before the end")
	if err := f.Write([]byte("late")); ns.Mounted(m.Dir) || !errors.Is(err, unix.ENOTCONN) {
		t.Errorf("the mount is left, or a late write got %v", err)
	}
	ns.ExpectFailure(t, "ls "+bound, "not connected")
	ns.Mount(t, m.Source, m.Options).Sh(t, `flock --nonblock file true`)
}

var discard = lab.NewFunc(func(p patch) (lab.None, error) {
	host, err := fusenfs.NewHost(fusenfs.HostConfig{Holder: p.Socket})
	if err != nil {
		return lab.None{}, err
	}
	return lab.None{}, host.Discard(context.Background(), p.Dir)
})

func TestUnreadableMountStopsNoOtherAndCanBeGivenUp(t *testing.T) {
	_, ns, m := mountHeld(t)
	dir, plugin := addMount(t, ns, m.HolderSocket, m.Source)
	f := writeHalf(t, m)
	m.Plugin.Kill()
	plugin.Kill()
	unreadable := patch{m.HolderSocket, m.Dir, 2}
	setLayoutVersion.Run(t, ns.User, unreadable)
	synced := make(chan error, 1)
	go func() { synced <- f.Sync() }()

	startNode(t, ns, m.HolderSocket).AwaitLog("unreadable state")
	ns.In(dir).Sh(t, `touch served`)
	discard.Run(t, ns.User, unreadable)
	if err := <-synced; err == nil || ns.Mounted(m.Dir) {
		t.Errorf("the mount is left, or its fsync returned %v", err)
	}
}
