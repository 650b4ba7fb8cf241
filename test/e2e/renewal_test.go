//go:build e2e

package e2e

import (
	"encoding/json"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// testRenewedCertificates changes the built-in server's CA under a running pod, in the worse order.
func testRenewedCertificates(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	n.bind(claim{class: "fusenfs"})
	p := n.start(podSpec{name: "user"})
	p.sh("echo before >file")

	patch, err := json.Marshal(map[string]any{"stringData": lab.NewSecret(t, "fusenfs-server."+driverNamespace+".svc")})
	lab.Check(t, err)
	c.kubectl(t, driverNamespace, "patch", "secret/fusenfs-server-tls", "--patch", string(patch))
	c.replace(t, "server", c.get(t, driverNamespace, serverPod, "{.spec.nodeName}"))
	n.awaitEvent("user", "the TLS handshake is refused")

	c.kubectl(t, driverNamespace, "patch", "secret/fusenfs-client-tls", "--patch", string(patch))
	// This only saves the wait for the kubelet's next sync of the pod.
	n.kubectl("annotate", p.object, "renewed=true")
	p.expect("echo after >>file; sync file; cat file", "before\nafter")
	n.bind(claim{name: "later", class: "fusenfs"})
}
