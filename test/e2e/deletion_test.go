//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// testDeletion uses NFSv3, so that the portmapper and MOUNT are reached through slirp4netns too.
func testDeletion(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	doomed, neighbour := n.bind(claim{class: "version3"}), n.bind(claim{name: "neighbour", class: "version3"})
	n.start(podSpec{name: "writer"}).sh("mkdir -p a/b; echo data >a/b/file; chown -R 1234 a; chmod 0 a/b")
	_, err := os.Stat(c.nas.Path(lab.AllSquash, doomed, "a/b/file"))
	lab.Check(t, err)

	n.deletePods()
	n.kubectl("delete", "pvc/data")
	n.await("pv/"+doomed, "delete")
	equal(t, "what is left", strings.TrimPrefix(lab.Run(t, "find", c.nas.Path(lab.AllSquash), "-name", "*pvc-*"), c.nas.Path(lab.AllSquash)), "/"+neighbour)
}
