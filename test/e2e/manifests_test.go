//go:build e2e

package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// testManifests has the API server validate what no other test runs.
func testManifests(t *testing.T, c *cluster) {
	validate := func(what, manifest string) {
		// The real objects exist already, under the same names.
		cmd := c.tool("kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-")
		cmd.Stdin = strings.NewReader(strings.NewReplacer("name: fusenfs", "name: trial", "name: csi.", "name: trial.", "name: media", "name: trial").Replace(manifest))
		if _, err := run(cmd); err != nil {
			t.Errorf("%s: %v", what, err)
		}
	}
	examples, err := filepath.Glob(c.file("deploy/examples/*.yaml"))
	lab.Check(t, err)
	for _, file := range append(examples, c.file("deploy/fusenfs.yaml")) {
		validate(file, lab.Run(t, "cat", file))
	}
	platforms, err := filepath.Glob(c.file("deploy/values/*.yaml"))
	lab.Check(t, err)
	for _, file := range platforms {
		validate(file, must(t, c.tool("helm", "template", c.file("charts/fusenfs"), "--values", file, "--set=server.enabled=true,storageClass.name=trial,kubeletDir="+c.kubeletDir)))
	}
}
