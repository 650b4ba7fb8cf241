//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// home is the home directory of the user who runs a cluster, as its nodes see it.
const home = "/mnt"

// A platform is a distribution of Kubernetes that a cluster imitates, by what its source says.
// The nodes' mounts and container runtime are in test/lab/k8s/node.sh.
type platform struct {
	name        string // that of its file in deploy/values
	nodes       []string
	kubeletDir  string
	class       string   // its own default storage class, if it has one
	classDir    string   // where that class keeps its volumes
	inMemory    []string // the directories that are a tmpfs
	propagation string   // of the root mount
}

var (
	kind = platform{
		name: "kind", nodes: nodes, kubeletDir: "/var/lib/kubelet", class: "standard", classDir: "/var/local-path-provisioner",
		inMemory: []string{"/run", "/tmp"}, propagation: "shared",
	}
	usernetes = platform{
		name: "usernetes", nodes: nodes, kubeletDir: "/var/lib/kubelet",
		inMemory: []string{"/run", "/tmp"}, propagation: "shared",
	}
	k3s = platform{
		name: "k3s-rootless", nodes: nodes[:1], kubeletDir: home + "/.rancher/k3s/agent/kubelet", class: "local-path", classDir: home + "/.rancher/k3s/storage",
		inMemory: []string{"/etc", "/run", "/var/lib"}, propagation: "private",
	}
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

// testShape makes sure that the cluster is no kinder than its platform.
func testShape(t *testing.T, c *cluster) {
	node := c.nodes[0]
	for _, dir := range c.inMemory {
		equal(t, "the filesystem of "+dir, c.onNode(t, node, `stat -f -c %T "$1"`, dir), "tmpfs")
	}
	equal(t, "the propagation of /", c.onNode(t, node, "findmnt -no PROPAGATION /"), c.propagation)
	equal(t, "where pods are kept", c.onNode(t, node, `test -d /var/lib/kubelet; ls -d /var/lib/kubelet/pods "$1/pods" 2>/dev/null | uniq`, c.kubeletDir), c.kubeletDir+"/pods")
	contains(t, c.onNode(t, node, "cat /proc/1/cmdline"), "node.sh")

	// slirp4netns would offer the host's loopback at its gateway's address.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	defer listener.Close()
	equal(t, "the host's loopback", c.onNode(t, node, `timeout 3 bash -c ": </dev/tcp/10.41.0.2/$1" 2>/dev/null && echo open || echo blocked`,
		fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)), "blocked")
}
