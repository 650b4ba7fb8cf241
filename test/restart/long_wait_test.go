package restart

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestALongWaitIsLogged(t *testing.T) {
	lab.NeedLong(t)
	server := lab.StartGanesha(t, lab.GaneshaConfig{})
	for _, version := range []string{"3", "4.2"} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			proxy := lab.StartProxy(t, server.Endpoint)
			m := lab.NewNamespace(t).Mount(t, proxy.Source(lab.NoSquash), "vers="+version)
			m.Sh(t, "touch file"+version)
			proxy.Hold(func(c lab.Call) bool { return c.Name == "REMOVE" })
			removing := lab.Go(func() error { _, err := m.Try("rm file" + version); return err })
			m.Plugin.AwaitLog(`call=REMOVE for="the server" count=1`)
			m.Plugin.AwaitLog(`call=UNLINK for="its handler" count=1`)
			proxy.Release()
			lab.Check(t, removing.Wait(t))
			t.Log(m.Plugin.Log())
		})
	}
}
