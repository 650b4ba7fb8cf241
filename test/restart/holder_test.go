package restart

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func mountHeld(t *testing.T) (*lab.Ganesha, *lab.Namespace, *lab.Mount) {
	server, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	m := ns.MountHeld(t, server.Source(lab.AllSquash), "vers=4.1")
	m.Plugin.AwaitLog("msg=mounted")
	return server, ns, m
}

var heldKeys = lab.NewFunc(func(socket string) ([]string, error) {
	keys, _, err := askHolder(socket, 'L', "")
	return keys, err
})

func awaitHeld(t *testing.T, ns *lab.Namespace, m *lab.Mount) {
	lab.Eventually(t, "the holder has the mount", func() bool {
		return slices.Contains(heldKeys.Run(t, ns.User, m.HolderSocket), m.Dir)
	})
}

// writeHalf leaves a file open, with "before " acknowledged but not committed.
func writeHalf(t *testing.T, m *lab.Mount) lab.File {
	f := m.Process(t).Open(t, "file", os.O_RDWR|os.O_CREATE)
	lab.Check(t, f.Write([]byte("before ")))
	return f
}

func finishWriting(t *testing.T, f lab.File, onServer string) {
	t.Helper()
	lab.Check(t, errors.Join(f.Write([]byte("after")), f.Sync()))
	expectOnServer(t, onServer, "before after")
}

func expectOnServer(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); string(got) != want {
		t.Errorf("the server has %q, %v; want %q", got, err, want)
	}
}

func expectRefusal(t *testing.T, d *lab.Daemon, want string) {
	t.Helper()
	if err := d.Wait(); err == nil || !d.Exited() || !strings.Contains(d.Log(), want) {
		t.Errorf("got %v and %q, want a refusal with %q", err, d.Log(), want)
	}
}

func TestHolderRestartsAlone(t *testing.T) {
	server, ns, m := mountHeld(t)
	f := writeHalf(t, m)
	for range 2 {
		m.Holder.Kill()
		m.Expect(t, `flock lock echo works without a holder`, "works without a holder")
		m.StartHolder()
		awaitHeld(t, ns, m)
		m.KillAndResume()
		m.Plugin.AwaitLog("msg=resumed")
	}
	finishWriting(t, f, server.Path(lab.AllSquash, "file"))
}

func TestSIGTERMDrainsAndHandsOver(t *testing.T) {
	server, _, m := mountHeld(t)
	f := writeHalf(t, m)
	lab.Check(t, f.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
	waiter, granted := m.Process(t).Open(t, "file", os.O_RDWR), make(chan error, 1)
	go func() { granted <- waiter.Lock(unix.F_SETLKW, unix.F_WRLCK, 0, 0) }()
	lab.Check(t, f.Write([]byte("and ")))
	lab.Check(t, m.Plugin.Stop())
	expectOnServer(t, server.Path(lab.AllSquash, "file"), "before and ")

	m.Resume()
	lab.Check(t, errors.Join(f.Write([]byte("after")), f.Sync()))
	if len(granted) > 0 {
		t.Fatalf("the wait for a held lock ended with %v", <-granted)
	}
	if strings.Contains(m.Plugin.Log(), "level=WARN") {
		t.Error("a clean resume gave a warning")
	}
	lab.Check(t, f.Close())
	lab.Check(t, <-granted)
	expectOnServer(t, server.Path(lab.AllSquash, "file"), "before and after")
}

func TestDeadMountIsRepairedAfterBothDie(t *testing.T) {
	_, ns, m := mountHeld(t)
	f := writeHalf(t, m)
	lab.Check(t, errors.Join(f.Sync(), f.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0)))
	m.Plugin.Kill()
	m.Holder.Kill()
	if err := f.Write([]byte("lost")); !errors.Is(err, unix.ENOTCONN) {
		t.Errorf("a write on the dead mount: %v", err)
	}

	m.StartHolder()
	m.Resume()
	m.Plugin.AwaitLog("msg=mounted")
	m.Expect(t, `cat file; echo .`, "before .")
	lab.Check(t, m.Process(t).Open(t, "file", os.O_RDWR).Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
	ns.Expect(t, `grep -c fuse.fusenfs /proc/self/mountinfo`, "1")
}

func TestUnmountWhileNoPluginRuns(t *testing.T) {
	_, ns, m := mountHeld(t)
	m.Plugin.Kill()
	ns.Sh(t, `umount --no-canonicalize --lazy "$1"`, m.Dir)
	m.Resume()
	m.Plugin.AwaitLog("msg=mounted")
	m.Unmount()
	if keys := heldKeys.Run(t, ns.User, m.HolderSocket); len(keys) > 0 {
		t.Errorf("the holder still has %q", keys)
	}
}

// awaitStateIn waits until a plugin has been given a mount's state.
func awaitStateIn(t *testing.T, plugin *lab.Daemon) {
	lab.Eventually(t, "the second plugin has the state", func() bool {
		files, _ := filepath.Glob("/proc/" + strconv.Itoa(plugin.Pid()) + "/fd/*")
		return slices.ContainsFunc(files, func(file string) bool {
			target, _ := os.Readlink(file)
			return strings.Contains(target, "fusenfs state")
		})
	})
}

func TestTwoPluginsNeverServeOneMount(t *testing.T) {
	server, ns, m := mountHeld(t)
	f := writeHalf(t, m)
	expectRefusal(t, ns.StartFusenfs(t, "mount", m.Source, m.Dir), "being served")

	first := m.Plugin
	m.Resume()
	awaitStateIn(t, m.Plugin)
	time.Sleep(300 * time.Millisecond)
	if strings.Contains(m.Plugin.Log(), "msg=resumed") {
		t.Fatal("a second plugin resumed a mount that is being served")
	}
	lab.Check(t, first.Stop())
	finishWriting(t, f, server.Path(lab.AllSquash, "file"))
}

type patch struct {
	Socket, Dir string
	Version     byte
}

var setLayoutVersion = lab.NewFunc(func(p patch) (int, error) {
	_, held, err := askHolder(p.Socket, 'G', p.Dir)
	if err != nil {
		return 0, err
	}
	defer closeAll(held)
	return unix.Pwrite(held[1], []byte{p.Version}, 8)
})

func TestRefusedResumeLeavesTheMountToAnother(t *testing.T) {
	server, ns, m := mountHeld(t)
	f := writeHalf(t, m)
	m.Plugin.Kill()

	setLayoutVersion.Run(t, ns.User, patch{m.HolderSocket, m.Dir, 2})
	m.Resume()
	expectRefusal(t, m.Plugin, "its layout is version 2 and this release reads version 1")
	setLayoutVersion.Run(t, ns.User, patch{m.HolderSocket, m.Dir, 1})

	wrongSource := ns.StartFusenfs(t, "mount", "--holder", m.HolderSocket, server.Source(lab.NoSquash), m.Dir)
	expectRefusal(t, wrongSource, "it is a mount of "+m.Source)

	m.Resume()
	finishWriting(t, f, server.Path(lab.AllSquash, "file"))
}

func TestOnlyThePluginsUserReachesTheHolder(t *testing.T) {
	_, ns, m := mountHeld(t)
	stranger := ns.As(1000, 1000).Process(t)
	if _, err := heldKeys.Call(stranger, m.HolderSocket); !errors.Is(err, unix.EACCES) {
		t.Errorf("with the socket's own mode: %v", err)
	}
	lab.Check(t, os.Chmod(m.HolderSocket, 0o666))
	if _, err := heldKeys.Call(stranger, m.HolderSocket); err == nil || !strings.Contains(err.Error(), "as the same user") {
		t.Errorf("with an open socket: %v", err)
	}
	if reply, _ := askForKeys.Call(stranger, m.HolderSocket); !strings.Contains(reply, "the peer is user 1000") {
		t.Errorf("a client that does not check its peer got %q", reply)
	}
}

var askForKeys = lab.NewFunc(func(socket string) (string, error) {
	conn, err := net.Dial("unix", socket)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_, _ = conn.Write([]byte("fnfh\x01L\x00\x00")) // the holder may have hung up already
	reply := make([]byte, 1000)
	n, err := conn.Read(reply)
	return string(reply[:n]), err
})
