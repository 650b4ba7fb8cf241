//go:build e2e

package e2e

import "testing"

// testPodSettings covers fsGroup, a non-root user, subPath and readOnly.
func testPodSettings(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	n.bind(claim{})
	root := n.start(podSpec{name: "root"})
	root.sh("chmod 700 .; echo old >old; chmod 600 old")

	const user = "runAsNonRoot: true, runAsUser: 3001, runAsGroup: 3002, fsGroup: 3003"
	member := n.start(podSpec{name: "member", node: nodes[1], security: user})
	member.expect("echo more >>old; umask 077; mkdir private; echo mine >private/file; stat -c '%n %u:%g' old private/file",
		"old 0:3003\nprivate/file 3001:3003")

	below := n.schedule(podSpec{name: "below", security: user, mount: "subPath: private"})
	fresh := n.schedule(podSpec{name: "fresh", security: user, mount: "subPath: new/directory"})
	reader := n.schedule(podSpec{name: "reader", volume: "persistentVolumeClaim: {claimName: data, readOnly: true}"})
	stranger := n.schedule(podSpec{name: "stranger", security: "runAsUser: 4000, runAsGroup: 4000", mount: "subPath: private"})
	n.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout="+patience.String())

	below.expect("cat file; stat -c %a .", "mine\n2700")
	fresh.sh("echo new >file")
	reader.expect("cat old new/directory/file", "old\nmore\nnew")
	reader.expectFailure("touch other", "Read-only file system")
	if _, err := run(stranger.command("cat file")); err == nil {
		t.Error("another user read a file in a directory of mode 700")
	}
	root.sh("touch still-writable")
}
