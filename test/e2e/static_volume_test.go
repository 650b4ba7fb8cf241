//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// testStaticVolume runs the example, with only the export changed.
func testStaticVolume(t *testing.T, c *cluster) {
	lab.Run(t, "sh", "-ec", `mkdir "$1"; cd "$1"; echo film >file; chown 1234:5678 file`, "sh", c.nas.Path(lab.NoSquash, "media"))
	example, err := os.ReadFile(c.file("deploy/examples/static-volume.yaml"))
	lab.Check(t, err)
	n := c.newTenant(t)
	n.create("%s", strings.NewReplacer("nas.example", c.nas.Host, "/export", lab.NoSquash).Replace(string(example)))
	n.start(podSpec{name: "reader", volume: claimed("media")}).expect("cat file; stat -c %u:%g file", "film\n1234:5678")
}
