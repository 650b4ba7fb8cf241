//go:build e2e

package e2e

import (
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// testSlowSnapshot has a copy outlast csi-snapshotter's call. An error would stay in the status until the snapshot is ready.
func testSlowSnapshot(t *testing.T, c *cluster) {
	proxy, n := c.nas.StartProxy(), c.newTenant(t)
	n.createClass("slow", proxy.Host, lab.RootSquash, "")
	n.bind(claim{class: "slow"})
	// Each level of directories costs the copy several round trips.
	n.start(podSpec{name: "source"}).sh("for i in $(seq 100); do mkdir d; cd d; done")
	n.deletePods()

	proxy.SetDelay(500 * time.Millisecond)
	const snapshot = "volumesnapshot/slow"
	n.create(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: slow},
  spec: {volumeSnapshotClassName: fusenfs, source: {persistentVolumeClaimName: data}}}`)
	eventually(t, "the driver's first answer", func() bool { return n.get(snapshot, "{.status.creationTime}{.status.error}") != "" })
	equal(t, "readyToUse and error", n.get(snapshot, "{.status.readyToUse}{.status.error}"), "false")

	proxy.SetDelay(0)
	n.await(snapshot, "jsonpath={.status.readyToUse}=true")
	equal(t, "restoreSize and error", n.get(snapshot, "{.status.restoreSize}{.status.error}"), "1Gi")
}
