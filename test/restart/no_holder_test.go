package restart

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// waitsUnkillably reports whether one of a process's threads is in an uninterruptible
// writev(2), as for a notification.
func waitsUnkillably(pid int) bool {
	threads, _ := filepath.Glob("/proc/" + strconv.Itoa(pid) + "/task/*")
	return slices.ContainsFunc(threads, func(thread string) bool {
		stat, _ := os.ReadFile(thread + "/stat")
		call, _ := os.ReadFile(thread + "/syscall")
		return bytes.Contains(stat, []byte(") D ")) && bytes.HasPrefix(call, []byte(strconv.Itoa(unix.SYS_WRITEV)+" "))
	})
}

func TestKillWhileDroppingPagesEndsAPluginWithNoHolder(t *testing.T) {
	t.Parallel()
	proxy, ns := lab.StartProxy(t, lab.StartBuiltin(t, lab.BuiltinConfig{}).Endpoint), lab.NewNamespace(t)
	m := ns.Mount(t, proxy.Source("/"), "vers=4.2")
	m.Sh(t, `echo data >file`)
	locked, read := m.Process(t).Open(t, "file", os.O_RDWR), m.Process(t).Open(t, "file", os.O_RDONLY)
	lab.Check(t, locked.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))

	// The read keeps its page locked, and the unlock must drop that page.
	proxy.BlackHoleAtCall(func(c lab.Call) bool { return c.Name == "READ" })
	reading := lab.Go(func() error {
		_, err := read.ReadAt(1, 0)
		return err
	})
	lab.Eventually(t, "the read is sent", proxy.IsBlackHole)
	unlocking := lab.Go(func() error { return locked.Lock(unix.F_SETLK, unix.F_UNLCK, 0, 0) })
	lab.Eventually(t, "the plugin waits for the page", func() bool { return waitsUnkillably(m.Plugin.Pid()) })

	m.Plugin.Signal(unix.SIGKILL)
	if !m.Plugin.ExitsWithin(lab.Patience) {
		_, _ = ns.Try(`umount --no-canonicalize --force "$1"`, m.Dir) // aborts the connection
		t.Fatal("the plugin hangs")
	}
	lab.ExpectError(t, "the read", reading.Wait(t), unix.ENOTCONN, unix.ECONNABORTED, unix.EIO)
	lab.ExpectError(t, "the unlock", unlocking.Wait(t), unix.ENOTCONN, unix.ECONNABORTED)
	proxy.Heal()
	m.Resume()
	m.Plugin.AwaitLog("msg=mounted")
	m.Expect(t, `cat file`, "data")
}
