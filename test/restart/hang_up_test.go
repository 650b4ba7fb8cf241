package restart

import (
	"os/signal"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// A terminal that closes sends SIGHUP, and its shell sends it once more.
func TestSIGHUPSavesAndUnmounts(t *testing.T) {
	t.Parallel()
	// If the tests run under nohup, the plugin would inherit that. It does not inherit a handler.
	_, stop := signal.NotifyContext(t.Context(), syscall.SIGHUP)
	defer stop()
	server, ns := lab.StartBuiltin(t, lab.BuiltinConfig{}), lab.NewNamespace(t)
	proxy := lab.StartProxy(t, server.Endpoint)
	m := ns.Mount(t, proxy.Source("/"), "")
	f := writeHalf(t, m)
	proxy.Hold(func(lab.Call) bool { return true })
	lab.Check(t, f.Write([]byte("the end")))
	for range 2 {
		if m.Plugin.Signal(syscall.SIGHUP); m.Plugin.ExitsWithin(200 * time.Millisecond) {
			t.Fatalf("the plugin has left before its data was saved: %v", m.Plugin.Wait())
		}
	}
	proxy.Release()
	lab.Check(t, m.Plugin.Wait())
	if ns.Mounted(m.Dir) {
		t.Error("a dead mount is left")
	}
	ns.Mount(t, server.Source("/"), "").Expect(t, "cat file", "before the end")
}

func TestAMountUnderNohupIgnoresSIGHUP(t *testing.T) {
	t.Parallel()
	server, ns, dir := lab.StartBuiltin(t, lab.BuiltinConfig{}), lab.NewNamespace(t), lab.TempDir(t)
	plugin := lab.Start(t, "fusenfs mount", ns.Command("nohup", lab.Binary(t), "mount", server.Source("/"), dir))
	plugin.AwaitLog("msg=mounted")
	if plugin.Signal(syscall.SIGHUP); plugin.ExitsWithin(500 * time.Millisecond) {
		t.Fatal("the plugin has left")
	}
	ns.In(dir).Expect(t, "echo text >file; cat file", "text")
}
