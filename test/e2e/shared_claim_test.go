//go:build e2e

package e2e

import (
	"os"
	"syscall"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func testSharedClaim(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	volume := n.bind(claim{class: "retained", size: "90Gi"})
	equal(t, "the volume", n.get("pv/"+volume, "{.spec.capacity.storage} {.spec.mountOptions} {.spec.persistentVolumeReclaimPolicy}"),
		`90Gi ["vers=4.1","noatime"] Retain`)

	first := n.start(podSpec{name: "first", node: nodes[0]})
	first.expect("echo hello >file; chown 1234:1234 file; stat -c %u:%g file; chown 5678:5678 file; stat -c %u:%g file", "1234:1234\n5678:5678")
	second := n.start(podSpec{name: "second", node: nodes[1]})
	second.expect("cat file; stat -c %u:%g file; ls -A", "hello\n5678:5678\nfile")

	n.deletePods()
	n.kubectl("delete", "pvc/data")
	n.await("pv/"+volume, "jsonpath={.status.phase}=Released")
	info, err := os.Stat(c.nas.Path(lab.RootSquash, volume, "file"))
	lab.Check(t, err)
	if owner := info.Sys().(*syscall.Stat_t).Uid; owner != 65534 {
		t.Errorf("on the server the file belongs to %d, so the export did not squash root", owner)
	}
}
