//go:build e2e

package e2e

import "testing"

// changeVolume sets fields of a PersistentVolume's spec, given in JSON.
func (n tenant) changeVolume(volume, fields string) {
	n.t.Helper()
	n.kubectl("patch", "pv", volume, "--type=merge", `--patch={"spec": {`+fields+`}}`)
}

// testChangedVolume starts pods beside an earlier one, as a rolling restart does, so the node's mount stays.
func testChangedVolume(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	volume := n.bind(claim{})
	old := n.start(podSpec{name: "old"})
	old.sh("cp /busybox true; ./true")

	n.changeVolume(volume, `"mountOptions": ["noexec", "soft"]`)
	n.start(podSpec{name: "new"}).expectFailure("./true", "Permission denied")
	n.awaitEvent("new", "the earlier values of soft")

	n.changeVolume(volume, `"accessModes": ["ReadOnlyMany"], "mountOptions": []`)
	reader := n.start(podSpec{name: "reader", security: "fsGroup: 3003"})
	reader.expectFailure("touch file", "Read-only file system")
	old.expect("./true; touch file; stat -c %g true", "0")
}

func testTwoFSGroups(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	volume := n.bind(claim{})
	first := n.start(podSpec{name: "first", security: "runAsUser: 3001, fsGroup: 3001"})
	first.sh("touch file")
	n.start(podSpec{name: "second", security: "runAsUser: 3002, fsGroup: 3002"})
	for _, name := range []string{"first", "second"} {
		n.awaitEvent(name, "to fsGroup 3002, in place of 3001")
	}

	first.sh("chmod 600 file")
	n.changeVolume(volume, `"mountOptions": ["applyFSGroup=false"]`)
	n.start(podSpec{name: "third", security: "runAsUser: 3003, fsGroup: 3003"}).expect("stat -c '%g %a' file", "3002 600")
}
