package sanity

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"fusenfs.io/csi/test/lab"
)

func TestAnFSGroupLeavesExistingDataAlone(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	native := with(classOn(g.Endpoint, lab.NoSquash), pairs{"ownership": "native"})
	const untouched, regrouped = "1000 600", "2000 660"
	cases := map[string]string{"static": untouched, "emulated": untouched, "migrated": untouched, "adopted": untouched, "allowed": regrouped}
	for dir := range cases {
		onDisk(t, g.Path(lab.NoSquash), "mkdir "+dir+"; cd "+dir+"; install -m 600 /dev/null key; chown -R 1000:1000 .")
	}
	for dir, v := range map[string]*csi.Volume{
		"static":   {VolumeId: "static", VolumeContext: with(native, pairs{"subDir": "static"})},
		"emulated": {VolumeId: "emulated", VolumeContext: with(classOn(g.Endpoint, lab.NoSquash), pairs{"subDir": "emulated", "applyFSGroup": "true"})},
		"migrated": {VolumeId: g.Host + "#none#migrated##"},
		"adopted":  c.create(claim("pvc-1", with(native, pairs{"subDir": "adopted"}))),
		"allowed":  c.create(claim("pvc-2", with(native, pairs{"subDir": "allowed", "ApplyFsGroup ": " True"}))),
	} {
		n.newPod(v).withGroup("2000").start()
		if got := onDisk(t, g.Path(lab.NoSquash), "stat -c '%g %a' "+dir+"/key"); got != cases[dir] {
			t.Errorf("in the %s volume, the server has %q, want %q", dir, got, cases[dir])
		}
	}
	n.newPod(c.create(claim("pvc-3", native))).withGroup("2000").start().Expect(t, "stat -c %g .", "2000")
}

func TestAnotherNodesFSGroupIsNoticed(t *testing.T) {
	t.Parallel()
	g, c, first := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	for _, ownership := range []string{"emulated", "native"} {
		class, second := with(classOn(g.Endpoint, lab.NoSquash), pairs{"ownership": ownership}), startNode(t)
		v := c.create(claim(ownership, class))
		late := second.newPod(v).withGroup("3000")
		lab.Check(t, late.stage())
		first.newPod(v).withGroup("2000").start()
		late.start()
		second.AwaitLog("to fsGroup 3000, in place of 2000")

		off := c.create(claim(ownership+"-off", with(class, pairs{"applyFSGroup": "false"})))
		second.newPod(off).withGroup("3000").start().Expect(t, "stat -c %g .", "0")
	}
}

func TestAMountOptionOverridesTheClassOnApplyFSGroup(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	v := c.create(claim("pvc-1", with(classOn(g.Endpoint, lab.NoSquash), pairs{"applyFSGroup": "true"})))
	p := n.newPod(v, "applyFSGroup=false").withGroup("2000")
	lab.Check(t, p.stage())
	lab.Check(t, p.publish())
	p.Sh(t, `test "$(stat -c %g .)" != 2000`)
}

func TestAnFSGroupNeedsOnlyTheStageSecret(t *testing.T) {
	t.Parallel()
	secret, c, n := newSecret(t), startController(t), startNode(t)
	c.secrets, n.secrets = secret, secret
	config := trusting(t, secret)
	config.Flags = config.Flags[:4] // without the clients' CA
	class := with(classOn(lab.StartBuiltin(t, config).Endpoint, "/"), pairs{"xprtsec": "tls", "tlsServerName": "nfs", "ownership": "native"})
	p := n.newPod(c.create(claim("pvc-1", class))).withGroup("2000")
	lab.Check(t, p.stage())
	p.request.Secrets, n.secrets = nil, nil
	lab.Check(t, p.publish())
	if log := n.Log(); strings.Contains(log, "FSGroupNotApplied") {
		t.Errorf("the claim was not known as provisioned:\n%s", log)
	}
}
