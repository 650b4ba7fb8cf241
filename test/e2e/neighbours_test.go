//go:build e2e

package e2e

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

// TestTwoUsernetesClustersOnOneHost gives one volume to both. Usernetes names its node after the
// host, so the two mounts have the same node name, boot id and path. If the server took them
// for one client, each would end the other's locks.
func TestTwoUsernetesClustersOnOneHost(t *testing.T) {
	t.Parallel()
	oneNode := usernetes
	oneNode.nodes = nodes[:1]
	first, second := startCluster(t, oneNode, 6446), startCluster(t, oneNode, 6447)
	lab.Run(t, "install", "-d", "-m", "777", first.nas.Path(lab.RootSquash, "common"))
	start := func(c *cluster, spec podSpec) pod {
		c.install(t, "controller.replicas=0")
		n := c.newTenant(t)
		n.create(`
{apiVersion: v1, kind: PersistentVolume, metadata: {name: common}, spec: {storageClassName: static, accessModes: [ReadWriteMany],
  capacity: {storage: 1Gi}, csi: {driver: csi.fusenfs.io, volumeHandle: common, volumeAttributes: {server: %s, share: %s, subDir: common}}}}`,
			first.nas.Host, lab.RootSquash)
		n.bind(claim{class: "static"})
		return n.start(spec)
	}
	w := writer{pod: start(first, podSpec{name: "writer", args: "write, /data/records"})}
	w.witness = start(second, podSpec{name: "witness"})
	const where = "cat /proc/sys/kernel/random/boot_id; hostname; findmnt -nt fuse.fusenfs -o TARGET | grep globalmount"
	equal(t, "the second cluster's boot id, node and mount", second.onNode(t, nodes[0], where), first.onNode(t, nodes[0], where))
	w.carriesOn("the other cluster's mount")
	w.finish()
}
