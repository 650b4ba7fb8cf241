package restart

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func TestHolderRestartsDuringTheHandOver(t *testing.T) {
	t.Parallel()
	server := lab.StartBuiltin(t, lab.BuiltinConfig{})
	proxy := lab.StartProxy(t, server.Endpoint)
	m := lab.NewNamespace(t).MountHeld(t, proxy.Source("/"), "vers=4.2")
	f := writeHalf(t, m)
	lab.Check(t, f.Sync())
	proxy.BlackHoleAtCall(func(c lab.Call) bool { return c.Name == "WRITE" })
	lab.Check(t, f.Write([]byte("and ")))
	m.Plugin.Signal(unix.SIGTERM)
	lab.Eventually(t, "the plugin drains", proxy.IsBlackHole)

	m.Plugin.Signal(unix.SIGSTOP)
	if !strings.Contains(m.Plugin.Log(), "leaving uncommitted data") { // or else it is too late for any plugin
		m.Holder.Kill()
		m.StartHolder()
	}
	m.Plugin.Signal(unix.SIGCONT)
	lab.Check(t, m.Plugin.Wait())
	proxy.Heal()
	m.Resume()
	lab.Check(t, errors.Join(f.Write([]byte("after")), f.Sync()))
	expectOnServer(t, server.Dir+"/file", "before and after")
}

func TestHandOverWithTheHolderGoneSavesAndEnds(t *testing.T) {
	t.Parallel()
	server := lab.StartBuiltin(t, lab.BuiltinConfig{})
	m := lab.NewNamespace(t).MountHeld(t, server.Source("/"), "vers=4.2")
	f := writeHalf(t, m)
	m.Holder.Kill()
	m.Plugin.Signal(unix.SIGTERM)
	expectRefusal(t, m.Plugin, "the mounts end with this process")
	expectOnServer(t, server.Dir+"/file", "before ")
	lab.ExpectError(t, "a late write", f.Write([]byte("late")), unix.ENOTCONN)
}

func TestNodeWaitsForASlowHolder(t *testing.T) {
	t.Parallel()
	server, ns := lab.StartBuiltin(t, lab.BuiltinConfig{}), lab.NewNamespace(t)
	m := ns.MountHeld(t, server.Source("/"), "vers=4.2")
	f := writeHalf(t, m)
	m.Plugin.Kill()
	m.Holder.Signal(unix.SIGSTOP)
	node := startNode(t, ns, m.HolderSocket)
	node.Await(func() bool { return strings.Count(node.Log(), "i/o timeout") >= 2 }) // one is the watcher's
	m.Holder.Signal(unix.SIGCONT)
	node.AwaitLog("msg=resumed")
	finishWriting(t, f, server.Dir+"/file")
}

func TestNodeResumesWhatWasMountedWhileItWaited(t *testing.T) {
	t.Parallel()
	server, ns := lab.StartBuiltin(t, lab.BuiltinConfig{}), lab.NewNamespace(t)
	m := ns.MountHeld(t, server.Source("/"), "vers=4.2")
	node := startNode(t, ns, m.HolderSocket)
	awaitStateIn(t, node)
	dir, plugin := addMount(t, ns, m.HolderSocket, m.Source)
	lab.Check(t, errors.Join(plugin.Stop(), m.Plugin.Stop()))
	node.AwaitLog("msg=resumed volume=" + dir)
	ns.In(dir).Sh(t, `touch served`)
}

var (
	// keptAside are the descriptors of a mount, in the process that keepAside ran in.
	keptAside []int
	keepAside = lab.NewFunc(func(p patch) (_ lab.None, err error) {
		_, keptAside, err = askHolder(p.Socket, 'G', p.Dir)
		return lab.None{}, err
	})
	putBack = lab.NewFunc(func(p patch) (_ lab.None, err error) {
		defer closeAll(keptAside)
		_, _, err = askHolder(p.Socket, 'P', p.Dir, keptAside...)
		return lab.None{}, err
	})
)

// The holder is left as by a plugin that dies just before it withdraws the mount.
func TestKillAtTheEndOfAnUnmount(t *testing.T) {
	t.Parallel()
	ns := lab.NewNamespace(t)
	m := ns.MountHeld(t, lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/"), "vers=4.2")
	keeper, mount := ns.Process(t), patch{Socket: m.HolderSocket, Dir: m.Dir}
	_, err := keepAside.Call(keeper, mount)
	lab.Check(t, err)
	m.Unmount()
	_, err = putBack.Call(keeper, mount)
	lab.Check(t, err)

	m.Resume()
	m.Plugin.AwaitLog("msg=mounted")
	m.Sh(t, `touch served`)
}

func TestNewMountLeavesALazilyUnmountedOneItsLocksAndFiles(t *testing.T) {
	t.Parallel()
	ns := lab.NewNamespace(t)
	m := ns.Mount(t, lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/"), "vers=4.2")
	locked, unlinked := writeHalf(t, m), m.Process(t).Open(t, "unlinked", os.O_RDWR|os.O_CREATE)
	lab.Check(t, locked.Flock(unix.LOCK_EX))
	m.Sh(t, `rm unlinked`)
	ns.Sh(t, `umount --no-canonicalize --lazy "$1"`, m.Dir)

	m.Resume()
	m.Plugin.AwaitLog("msg=mounted")
	lab.ExpectError(t, "a second lock", m.Process(t).Open(t, "file", os.O_RDWR).Flock(unix.LOCK_EX|unix.LOCK_NB), unix.EAGAIN)
	for _, f := range []lab.File{locked, unlinked} {
		lab.Check(t, errors.Join(f.Write([]byte("more")), f.Sync()))
	}
}

func TestDataThatTheServerRefusesFailsTheUnmount(t *testing.T) {
	t.Parallel()
	server := lab.StartBuiltin(t, lab.BuiltinConfig{})
	m := lab.NewNamespace(t).Mount(t, server.Source("/"), "vers=4.2")
	f := writeHalf(t, m)
	lab.Check(t, f.Sync())
	server.Disk.Fail()
	lab.Check(t, f.Write([]byte("refused")))
	m.Plugin.Signal(unix.SIGTERM)
	expectRefusal(t, m.Plugin, "could not save")
}
