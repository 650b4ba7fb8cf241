//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestK3sValuesAskForKubeletDir(t *testing.T) {
	cmd := exec.Command(filepath.Join(*cache, "kubernetes/bin/helm"), "template", "charts/fusenfs", "--values=deploy/values/k3s-rootless.yaml")
	cmd.Dir = lab.Repository(t)
	_, err := run(cmd)
	contains(t, fmt.Sprint(err), "--root-dir", "--set kubeletDir=$HOME/.rancher/k3s/agent/kubelet")
}

// correctKubeletDir installs with each wrong directory in turn, and then does as the message says.
// It leaves the cluster as install would.
func (c *cluster) correctKubeletDir(t *testing.T, wrong []string, settings ...string) {
	verb := "install"
	for _, dir := range wrong {
		c.settings = append([]string{"kubeletDir=" + dir}, settings...)
		c.helm(t, verb)
		verb = "upgrade"
		want := fmt.Sprintf("uses %s, not %s: upgrade the chart with --set kubeletDir=%[1]s", c.kubeletDir, dir)
		eventually(t, "a plugin's pod to say: "+want, func() bool {
			return strings.Contains(c.kubectl(t, driverNamespace, "get", "pods", "--output=jsonpath={.items[*].status.initContainerStatuses[*]..message}"), want)
		})
	}
	c.settings = settings
	c.helm(t, "upgrade", "--wait")
}
