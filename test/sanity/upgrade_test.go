package sanity

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"fusenfs.io/csi/test/lab"
)

func TestAClaimAndASnapshotOfTheLastReleaseOpenWhole(t *testing.T) {
	t.Parallel()
	g, old := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true}), lab.NewNamespace(t).Released(t)
	class := classOn(g.Endpoint, lab.AllSquash)
	plugin := startPlugin(t, old.As(65532, 65532), "controller")
	oldController, oldNode := &controller{plugin: plugin, ControllerClient: csi.NewControllerClient(plugin.conn)}, startNodeIn(t, old)
	v := oldController.create(claim("source", class))
	p := oldNode.newPod(v).withGroup("3001").start()
	p.Sh(t, "touch before; chown 5:6 before; chmod 600 before")
	p.stop()
	p = oldNode.newPod(v).withGroup("3002").start()
	p.Sh(t, makeTree)
	want := p.Sh(t, describeTree)
	p.stop()
	snapshot := oldController.snapshot("snap", v, nil)

	c, n := startController(t), startNode(t)
	// The group was the last one applied, so it must change nothing.
	expectTree := func(n *node, v *csi.Volume) {
		t.Helper()
		p := n.newPod(v).withGroup("3002").start()
		p.Expect(t, describeTree, want)
		p.stop()
	}
	copies := []*csi.Volume{c.create(restored(claim("restored", class), snapshot)), c.create(cloned(claim("clone", class), v))}
	for _, v := range append(copies, v) {
		expectTree(n, v)
		expectTree(oldNode, v)
	}
	copyInPlace(t, g, "restored clone")
	for _, v := range copies {
		expectTree(n, v)
	}
}
