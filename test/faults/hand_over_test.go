package faults_test

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestRemoveUnansweredAtAHandOverIsNotRepeated(t *testing.T) {
	t.Parallel()
	server, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	proxy := lab.StartProxy(t, server.Endpoint)
	m, other := ns.MountHeld(t, proxy.Source(lab.AllSquash), "vers=4.1"), ns.Mount(t, server.Source(lab.AllSquash), "vers=4.1")
	m.Sh(t, `echo old >file`)

	proxy.BlackHoleAtReply(func(c lab.Call) bool { return c.Name == "REMOVE" })
	remove := lab.Go(func() error {
		_, err := m.Try(`rm file`)
		return err
	})
	lab.Eventually(t, "the reply to be lost", func() bool { return proxy.DroppedReplies() == 1 })
	lab.Check(t, m.Plugin.Stop())
	other.Sh(t, `echo new >file`)
	proxy.Heal()
	m.Resume()

	lab.Check(t, remove.Wait(t))
	other.Expect(t, `cat file`, "new")
}
