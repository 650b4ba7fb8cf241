//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

// testUserNamespacePod needs containerd 2.
func testUserNamespacePod(t *testing.T, c *cluster) {
	contains(t, c.get(t, "default", "node/"+nodes[0], "{.status.nodeInfo.containerRuntimeVersion}"), "containerd://2.")
	n := c.newTenant(t)
	n.bind(claim{})
	outside := n.start(podSpec{name: "outside"})
	outside.sh("echo outside >old; chown 1234:5678 old; chmod 600 old")

	n.create(`{apiVersion: v1, kind: Pod, metadata: {name: inside}, spec: {hostUsers: false, restartPolicy: Never,
  containers: [{name: main, image: %q, volumeMounts: [{name: data, mountPath: /data}]}], volumes: [{name: data, %s}]}}`, workloadImage, claimed("data"))
	inside := pod{n, "pod/inside"}
	n.await(inside.object, "condition=Ready")
	if ids := strings.Fields(inside.sh("cat /proc/self/uid_map")); len(ids) != 3 || ids[1] == "0" || ids[2] != "65536" {
		t.Fatalf("the pod's uid_map is %v, so it has no user namespace of its own", ids)
	}
	inside.expect("cat old; stat -c %u:%g old; mkdir dir; echo inside >dir/new; chown 42:43 dir/new", "outside\n1234:5678")
	outside.expect("cat dir/new; stat -c %u:%g dir dir/new", "inside\n0:0\n42:43")
}
