package restart

import (
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// mkdirUnderSignals is interrupted as any Go program can be, and reports EINTR.
var mkdirUnderSignals = lab.NewFunc(func(name string) (lab.None, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, done := unix.Gettid(), make(chan struct{})
	defer close(done)
	go func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
				_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			}
		}
	}()
	return lab.None{}, unix.Mkdir(name, 0o755)
})

func TestSignalDoesNotDenyAChangeOfThePredecessor(t *testing.T) {
	t.Parallel()
	proxy := lab.StartProxy(t, lab.StartBuiltin(t, lab.BuiltinConfig{}).Endpoint)
	m := lab.NewNamespace(t).MountHeld(t, proxy.Source("/"), "vers=4.2")
	m.Sh(t, `mkdir first`) // the table of owners has a directory of its own to make
	proxy.BlackHoleAtReply(func(c lab.Call) bool { return c.Name == "CREATE" })
	caller := m.Process(t)
	mkdir := lab.Go(func() error {
		_, err := mkdirUnderSignals.Call(caller, "second")
		return err
	})
	lab.Eventually(t, "the server has made the directory", proxy.IsBlackHole)

	m.KillAndResume()
	m.Plugin.AwaitLog("the server is not answering")
	mkdir.ExpectBlocked(t, time.Second)
	proxy.Heal()
	lab.Check(t, mkdir.Wait(t))
}
