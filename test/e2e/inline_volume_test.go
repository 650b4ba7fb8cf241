//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func (c *cluster) inlineVolume(t *testing.T) string {
	lab.Run(t, "install", "-d", "-m", "777", c.nas.Path(lab.RootSquash, "inline"))
	return fmt.Sprintf("csi: {driver: csi.fusenfs.io, volumeAttributes: {server: %s, share: %s, subDir: inline}}", c.nas.Host, lab.RootSquash)
}

func testInlineVolume(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	n.start(podSpec{name: "writer", volume: c.inlineVolume(t)}).sh("echo inline >file")
	n.deletePods()
	data, err := os.ReadFile(c.nas.Path(lab.RootSquash, "inline/file"))
	lab.Check(t, err)
	equal(t, "the file on the server", string(data), "inline\n")
}

func testInlineVolumeRefused(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	n.schedule(podSpec{name: "writer", volume: c.inlineVolume(t)})
	n.awaitEvent("writer", "inline")
	equal(t, "the pod's phase", n.get("pod/writer", "{.status.phase}"), "Pending")
}
