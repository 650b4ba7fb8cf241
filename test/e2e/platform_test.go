//go:build e2e

package e2e

import (
	"fmt"
	"testing"
)

// home is the home directory of the user who runs a cluster, as its nodes see it.
const home = "/mnt"

// A platform is a distribution of Kubernetes that a cluster imitates, by what its source says.
// The nodes' mounts and container runtime are in test/lab/k8s/node.sh.
type platform struct {
	name       string // that of its file in deploy/values
	nodes      []string
	kubeletDir string
	class      string // its own default storage class, if it has one
	classDir   string // where that class keeps its volumes
}

var (
	kind      = platform{name: "kind", nodes: nodes, kubeletDir: "/var/lib/kubelet", class: "standard", classDir: "/var/local-path-provisioner"}
	usernetes = platform{name: "usernetes", nodes: nodes, kubeletDir: "/var/lib/kubelet"}
	k3s       = platform{name: "k3s-rootless", nodes: nodes[:1], kubeletDir: home + "/.rancher/k3s/agent/kubelet", class: "local-path", classDir: home + "/.rancher/k3s/storage"}
)

const localClass = `
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: %s, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer`

const localVolume = `
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s}
spec:
  storageClassName: %[2]s
  accessModes: [ReadWriteOnce]
  capacity: {storage: 100Gi}
  local: {path: %[3]s/%[1]s}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [%[4]s]}]}]}}`

// addDefaultClass stands in for local-path-provisioner, which kind and k3s come with.
// The class has a few volumes, made in advance on the last node.
func (c *cluster) addDefaultClass(t *testing.T) {
	node := c.nodes[len(c.nodes)-1]
	manifest := fmt.Sprintf(localClass, c.class)
	for _, name := range []string{"local1", "local2", "local3"} {
		c.onNode(t, node, `mkdir -p -m 777 "$1/$2"`, c.classDir, name)
		manifest += fmt.Sprintf(localVolume, name, c.class, c.classDir, node)
	}
	c.create(t, "default", manifest)
}
