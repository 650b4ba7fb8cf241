//go:build e2e

package e2e

import (
	"encoding/base64"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

const serverPod = "pod/fusenfs-server-0"

func testServerRestart(t *testing.T, c *cluster) {
	w := c.newTenant(t).startWriter("fusenfs")
	w.pod.sh("touch owned; chown 1234:5678 owned")
	node := c.get(t, driverNamespace, serverPod, "{.spec.nodeName}")
	c.replace(t, "server", node)
	w.carriesOn("the server's deletion")
	w.finish()
	w.witness.expect("stat -c %u:%g owned", "1234:5678")
	equal(t, "the owner on the server's disk", c.onNode(t, node, "stat -c %u /var/fusenfs/*/owned"), "65532")
}

func testServerRefusesStrangers(t *testing.T, c *cluster) {
	stranger := lab.NewSecret(t, "stranger")
	foreign := func(key string) string { return base64.StdEncoding.EncodeToString([]byte(stranger[key])) }
	own := strings.Fields(c.get(t, driverNamespace, "secret/fusenfs-client-tls", `{.data.tls\.crt} {.data.tls\.key} {.data.ca\.crt}`))

	// The plugin's pod sees the kubelet directory.
	const dir = "/var/lib/kubelet/certificates/"
	for name, encoded := range map[string]string{"own.crt": own[0], "own.key": own[1], "ca.crt": own[2], "foreign.crt": foreign("tls.crt"), "foreign.key": foreign("tls.key")} {
		for _, node := range nodes {
			c.onNode(t, node, `mkdir -p "$1"; echo "$3" | base64 -d >"$1$2"`, dir, name, encoded)
		}
	}
	source := c.get(t, driverNamespace, "service/fusenfs-server", "{.spec.clusterIP}") + ":/"
	const trust = ",tlsServerName=fusenfs-server." + driverNamespace + ".svc,tlsCA=" + dir + "ca.crt"
	as := func(name string) string {
		return "xprtsec=mtls,tlsCert=" + dir + name + ".crt,tlsKey=" + dir + name + ".key" + trust
	}
	_, err := c.inPlugin("doctor", "-o", as("own"), source)
	lab.Check(t, err)
	for options, cause := range map[string]string{
		"xprtsec=none":        "xprtsec",
		"xprtsec=tls" + trust: "certificate required",
		as("foreign"):         "unknown certificate authority",
	} {
		out, err := c.inPlugin("doctor", "-o", options, source)
		if err == nil {
			t.Errorf("the server let in a client with %s", options)
		}
		contains(t, out, cause)
	}
}

// testServerOnClaim installs on a cluster with a default class, which the server must then use.
func testServerOnClaim(t *testing.T, c *cluster) {
	c.kubectl(t, "default", "patch", "pv/local1", "pv/local2", "pv/local3", `--patch={"spec": {"persistentVolumeReclaimPolicy": "Delete"}}`)
	c.install(t, "server.enabled=true,storageClass.default=true,holder.enabled=false,node.shareKubeletDir=false,node.hostNetwork=true")
	n := c.newTenant(t)
	volume := n.bind(claim{class: "fusenfs"})
	n.start(podSpec{name: "writer"}).sh("echo stored >file")
	equal(t, "the file on the server's disk", c.onNode(t, nodes[1], `cat "$1"/*/"$2/file"`, c.classDir, volume), "stored")
	deleteServersNamespace(t, c, n)
}
