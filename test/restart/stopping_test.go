package restart

import (
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// outstay is longer than a holder waits before it leaves its mounts to a plugin.
const outstay = 3 * time.Second

func TestHolderOutstaysThePluginsAbsence(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"stopped together": syscall.SIGTERM, "the plugin is killed": syscall.SIGKILL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, _, m := mountHeld(t)
			f := writeHalf(t, m)
			m.Holder.Signal(syscall.SIGTERM)
			m.Plugin.Signal(signal)
			if !m.Plugin.ExitsWithin(lab.Patience) || m.Holder.ExitsWithin(outstay) {
				t.Fatal("the plugin stayed, or the holder left")
			}
			m.Resume()
			lab.Check(t, m.Holder.Wait())
			finishWriting(t, f, server.Path(lab.AllSquash, "file"))
		})
	}
}

func TestHolderTakesOverWhileNoPluginRuns(t *testing.T) {
	server, ns, m := mountHeld(t)
	f := writeHalf(t, m)
	m.Plugin.Kill()
	takeOver := func() *lab.Daemon {
		d := ns.StartFusenfs(t, "hold", "--socket", m.HolderSocket, "--take-over")
		d.AwaitLog("msg=holding")
		return d
	}
	second := takeOver()
	lab.Check(t, m.Holder.Stop())

	asker := ns.Process(t)
	takeOver().Kill()
	lab.Eventually(t, "the second has taken its socket back", func() bool {
		keys, _ := heldKeys.Call(asker, m.HolderSocket) // until then, nothing listens
		return len(keys) == 1
	})
	second.Signal(syscall.SIGTERM)
	takeOver()
	lab.Check(t, second.Wait())

	m.Resume()
	finishWriting(t, f, server.Path(lab.AllSquash, "file"))
}
