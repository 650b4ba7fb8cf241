//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// deleteServersNamespace starts from an install whose server has a volume of a class that deletes.
// It installs again as GitOps does, twice, and expects the claim "data" of n to have its file.
func deleteServersNamespace(t *testing.T, c *cluster, n tenant) {
	volume := "pv/" + c.get(t, driverNamespace, "pvc/fusenfs-server", "{.spec.volumeName}")
	c.await(t, driverNamespace, volume, "jsonpath={.spec.persistentVolumeReclaimPolicy}=Retain")
	n.deletePods()
	eventually(t, "the volume to be unmounted", func() bool { return c.onNode(t, nodes[0], "grep fuse.fusenfs /proc/self/mountinfo || true") == "" })
	c.kubectl(t, driverNamespace, "delete", "namespace", driverNamespace, "--wait=false")
	eventually(t, "the namespace to go", func() bool {
		// Without a change, Kubernetes looks again only after half of the server's grace period.
		_, err := run(c.tool("kubectl", "annotate", "--overwrite", "namespace", driverNamespace, "looked="+time.Now().Format(time.TimeOnly)))
		return strings.Contains(fmt.Sprint(err), "NotFound")
	})
	c.kubectl(t, driverNamespace, "create", "namespace", driverNamespace)

	apply := func() {
		cmd := c.tool("kubectl", "apply", "--filename=-")
		cmd.Stdin = strings.NewReader(must(t, c.helmCommand(t, "template")))
		must(t, cmd)
		c.kubectl(t, driverNamespace, "wait", "jobs", "--all", "--for=condition=Complete", "--timeout="+patience.String())
	}
	state := func() string {
		return c.serverState(t) + c.get(t, driverNamespace, "daemonsets,deployments,statefulsets", "{.items[*].metadata.generation}")
	}
	apply()
	c.awaitRollouts(t)
	reader := n.start(podSpec{name: "reader"})
	reader.expect("cat file", "stored")

	before := state()
	c.kubectl(t, driverNamespace, "delete", "jobs", "--all") // as happens by itself after ten minutes
	apply()
	if state() != before {
		t.Error("applying the chart again changed the server's Secrets, its claim or a workload")
	}
	c.replace(t, "server", nodes[1])
	reader.expect("echo again >>file; sync file; cat file", "stored\nagain")
}
