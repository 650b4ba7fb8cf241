//go:build e2e

package e2e

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

// chartSettings is for --set.
const chartSettings = `node.podLabels.team=storage,node.podAnnotations.prometheus\.io/port=29809,node.extraArgs={--keep-unsaved=1h}`

func testChartSettings(t *testing.T, c *cluster) {
	equal(t, "the plugin's label and annotation",
		c.get(t, driverNamespace, c.driverPod(t, "node", nodes[0]), `{.metadata.labels.team} {.metadata.annotations.prometheus\.io/port}`), "storage 29809")
	n := c.newTenant(t)
	n.createClass("late", c.nas.Host, lab.RootSquash, "volumeBindingMode: WaitForFirstConsumer")
	n.request(claim{class: "late"})
	eventually(t, "the claim to wait for a pod", func() bool {
		return n.kubectl("get", "events", "--field-selector=reason=WaitForFirstConsumer", "--output=name") != ""
	})
	n.start(podSpec{name: "first"}).expect("echo text >file; cat file", "text")
}
