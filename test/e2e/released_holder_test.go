//go:build e2e

package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// TestReleasedHolderServesThisRelease needs no cluster. Such a holder runs on for as long as holder.image names it.
func TestReleasedHolderServesThisRelease(t *testing.T) {
	server, ns := lab.StartBuiltin(t, lab.BuiltinConfig{}), lab.NewNamespace(t)
	m := ns.MountHeld(t, server.Source("/"), "")
	f := m.Process(t).Open(t, "file", os.O_RDWR|os.O_CREATE)
	lab.Check(t, f.Write([]byte("one ")))

	m.Holder.Kill()
	released := lab.Start(t, "the released holder", ns.Command(filepath.Join(*cache, "released/bin/fusenfs"), "hold", "--socket", m.HolderSocket))
	released.AwaitLog("msg=holding")
	lab.Check(t, m.Plugin.Stop())
	m.Resume()
	lab.Check(t, f.Write([]byte("two ")))

	m.Plugin.Kill()
	ns.StartFusenfs(t, "hold", "--socket", m.HolderSocket, "--take-over").AwaitLog("msg=holding")
	lab.Check(t, released.Stop())
	m.Resume()
	lab.Check(t, errors.Join(f.Write([]byte("three")), f.Close()))
	equal(t, "the file on the server", lab.Run(t, "cat", filepath.Join(server.Dir, "file")), "one two three")
}
