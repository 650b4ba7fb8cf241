//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

// signal sends a signal to a container on the first node, behind the kubelet's back.
func (c *cluster) signal(t *testing.T, signal, namespace, pod, container string) {
	t.Helper()
	id := c.get(t, namespace, pod, `{.status.containerStatuses[?(@.name=="`+container+`")].containerID}`)
	must(t, c.ctr(nodes[0], "tasks", "kill", "--signal", signal, strings.TrimPrefix(id, "containerd://")))
}

// testDeadMount kills the plugin and the holder together.
func testDeadMount(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	n.bind(claim{})
	whole := n.schedule(podSpec{name: "whole", restart: "Always"})
	below := n.schedule(podSpec{name: "below", restart: "Always", mount: "subPath: below"})
	n.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout="+patience.String())
	below.sh("echo kept >file; sync file")

	// A plugin that ran on would give its mounts to the holder's successor.
	plugin := c.driverPod(t, "node", nodes[0])
	c.signal(t, "SIGSTOP", driverNamespace, plugin, "fusenfs")
	c.signal(t, "SIGKILL", driverNamespace, c.driverPod(t, "holder", nodes[0]), "fusenfs")
	c.signal(t, "SIGKILL", driverNamespace, plugin, "fusenfs")

	for _, name := range []string{"whole", "below"} {
		n.awaitEvent(name, "has died")
		c.signal(t, "SIGKILL", n.namespace, "pod/"+name, "main")
	}
	for p, file := range map[pod]string{whole: "below/file", below: "file"} {
		eventually(t, "the restarted container of "+p.object+" to read its file", func() bool {
			text, _ := run(p.command("cat " + file))
			return text == "kept"
		})
	}
	address := c.get(t, driverNamespace, plugin, "{.status.podIP}")
	whole.expect("wget -qO- http://"+address+":29809/metrics | grep ^fusenfs_dead_mounts_total | sed 's/.* //'", "1")
}
