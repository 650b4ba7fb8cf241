package restart

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func TestOutageLongerThanTheLease(t *testing.T) {
	t.Parallel()
	server, ns := lab.StartGanesha(t, lab.GaneshaConfig{Lease: 3 * time.Second}), lab.NewNamespace(t)
	m := ns.MountHeld(t, server.Source(lab.AllSquash), "vers=4.1")
	unlocked, locked := writeHalf(t, m), m.Process(t).Open(t, "locked", os.O_RDWR|os.O_CREATE)
	lab.Check(t, errors.Join(locked.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0), locked.Write([]byte("stale"))))
	m.Plugin.Kill()

	rival := ns.Mount(t, m.Source, m.Options).Process(t).Open(t, "locked", os.O_RDWR)
	lab.Check(t, rival.Lock(unix.F_SETLKW, unix.F_WRLCK, 0, 0)) // granted when the lease runs out
	lab.Check(t, errors.Join(rival.WriteAt([]byte("rival"), 0), rival.Close()))

	m.Resume()
	if err := errors.Join(locked.Write([]byte("more")), locked.Sync()); !errors.Is(err, unix.EIO) {
		t.Errorf("writing under a lost lock: %v", err)
	}
	finishWriting(t, unlocked, server.Path(lab.AllSquash, "file"))
	_ = locked.Close()
	expectOnServer(t, server.Path(lab.AllSquash, "locked"), "rival")
	m.Expect(t, `flock locked cat locked`, "rival")
}

// addMount adds a mount to a holder that has others.
func addMount(t *testing.T, ns *lab.Namespace, socket, source string) (dir string, plugin *lab.Daemon) {
	dir = lab.TempDir(t)
	plugin = ns.StartFusenfs(t, "mount", "--holder", socket, "-o", "vers=4.1", source, dir)
	plugin.AwaitLog("msg=mounted")
	return dir, plugin
}

func startNode(t *testing.T, ns *lab.Namespace, socket string) *lab.Daemon {
	endpoint := "unix://" + filepath.Join(lab.TempDir(t), "csi.sock")
	return ns.StartFusenfs(t, "node", "--endpoint", endpoint, "--node-id", "node", "--holder", socket)
}

func TestUnreachableServerDelaysNoOtherVolume(t *testing.T) {
	t.Parallel()
	server, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	proxy := lab.StartProxy(t, server.Endpoint)
	cutOff := ns.MountHeld(t, proxy.Source(lab.AllSquash), "vers=4.1")
	dir, plugin := addMount(t, ns, cutOff.HolderSocket, server.Source(lab.NoSquash))
	f := writeHalf(t, cutOff)
	proxy.BlackHole()
	synced := make(chan error, 1)
	go func() { synced <- f.Sync() }()
	cutOff.Plugin.Kill()
	plugin.Kill()

	node := startNode(t, ns, cutOff.HolderSocket)
	ns.In(dir).Sh(t, `echo resumed >one`)
	lab.Check(t, node.Stop())
	startNode(t, ns, cutOff.HolderSocket)
	ns.In(dir).Expect(t, `cat one`, "resumed")
	if len(synced) > 0 {
		t.Fatalf("fsync returned %v with no server", <-synced)
	}
	proxy.Heal()
	lab.Check(t, <-synced)
	finishWriting(t, f, server.Path(lab.AllSquash, "file"))
}

func TestUnmountWithADeadServerReleasesCallers(t *testing.T) {
	t.Parallel()
	server, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	proxy := lab.StartProxy(t, server.Endpoint)
	m := ns.Mount(t, proxy.Source(lab.AllSquash), "vers=4.1")
	f := writeHalf(t, m)
	proxy.BlackHole()
	lab.Check(t, f.Write([]byte("unsaved")))
	synced := make(chan error, 1)
	go func() { synced <- f.Sync() }()

	m.Plugin.Signal(unix.SIGTERM)
	if !m.Plugin.ExitsWithin(30 * time.Second) {
		t.Fatal("the unmount takes over 30 seconds")
	}
	if err := <-synced; err == nil || errors.Is(err, unix.EINTR) {
		t.Errorf("fsync returned %v", err)
	}
	if ns.Mounted(m.Dir) || m.Plugin.Wait() == nil || !strings.Contains(m.Plugin.Log(), "could not save") {
		t.Error("the mount is left, or the loss is not reported")
	}
}
