//go:build e2e

package e2e

import (
	"cmp"
	"fmt"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
)

const workloadImage = "localhost/workload:e2e"

// tenant is a namespace for one test. Its pods end with the test.
type tenant struct {
	t         *testing.T
	cluster   *cluster
	namespace string
}

var tenants atomic.Int32

func (c *cluster) newTenant(t *testing.T) tenant {
	t.Helper()
	n := tenant{t, c, fmt.Sprint("test", tenants.Add(1))}
	n.create("{apiVersion: v1, kind: Namespace, metadata: {name: %s}}", n.namespace)
	n.await("serviceaccount/default", "create")
	t.Cleanup(func() {
		if !t.Failed() || *pause == 0 {
			n.deletePods()
		}
	})
	return n
}

func (n tenant) kubectl(args ...string) string {
	n.t.Helper()
	return n.cluster.kubectl(n.t, n.namespace, args...)
}

func (n tenant) get(object, jsonPath string) string {
	n.t.Helper()
	return n.cluster.get(n.t, n.namespace, object, jsonPath)
}

func (n tenant) create(manifest string, args ...any) {
	n.t.Helper()
	n.cluster.create(n.t, n.namespace, fmt.Sprintf(manifest, args...))
}

func (n tenant) await(object string, conditions ...string) {
	n.t.Helper()
	n.cluster.await(n.t, n.namespace, object, conditions...)
}

// awaitEvent waits for a warning about an object that has text in it.
func (n tenant) awaitEvent(name, text string) {
	n.t.Helper()
	eventually(n.t, fmt.Sprintf("an event of %s with %q", name, text), func() bool {
		return strings.Contains(n.kubectl("get", "events", "--field-selector=type=Warning,involvedObject.name="+name,
			"--output=jsonpath={.items[*].message}"), text)
	})
}

func (n tenant) deletePods() {
	n.t.Helper()
	n.kubectl("delete", "pods", "--all", "--timeout="+patience.String())
}

// createClass makes a StorageClass that ends with the test. more holds YAML fields.
func (n tenant) createClass(name, server, share, more string) {
	n.t.Helper()
	n.create(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s}, provisioner: csi.fusenfs.io,
  parameters: {server: %q, share: %q}, %s}`, name, server, share, more)
	n.t.Cleanup(func() { n.kubectl("delete", "storageclass", name) })
}

// claim is a PersistentVolumeClaim. Fields hold YAML, and most may be empty.
type claim struct{ name, class, size, mode, source string }

func (n tenant) request(c claim) {
	n.t.Helper()
	n.create(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s},
  spec: {storageClassName: %s, accessModes: [%s], resources: {requests: {storage: %s}}, dataSource: %s}}`,
		cmp.Or(c.name, "data"), cmp.Or(c.class, "squashed"), cmp.Or(c.mode, "ReadWriteMany"), cmp.Or(c.size, "1Gi"), cmp.Or(c.source, "null"))
}

// bind makes a claim, and returns its volume's name once it is bound.
func (n tenant) bind(c claim) string {
	n.t.Helper()
	n.request(c)
	object := "pvc/" + cmp.Or(c.name, "data")
	n.await(object, "jsonpath={.status.phase}=Bound")
	return n.get(object, "{.spec.volumeName}")
}

// podSpec is a pod with one volume at /data, by default the claim "data". Fields hold YAML.
type podSpec struct{ name, node, volume, mount, security, restart, args string }

func (n tenant) schedule(spec podSpec) pod {
	n.t.Helper()
	if len(n.cluster.nodes) == 1 {
		spec.node = nodes[0]
	}
	n.create(`
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  nodeSelector: {kubernetes.io/hostname: %s}
  restartPolicy: %s
  securityContext: {%s}
  containers: [{name: main, image: %q, args: [%s], volumeMounts: [{name: data, mountPath: /data, %s}]}]
  volumes: [{name: data, %s}]`,
		spec.name, cmp.Or(spec.node, nodes[0]), cmp.Or(spec.restart, "Never"), spec.security, workloadImage, spec.args, spec.mount, cmp.Or(spec.volume, claimed("data")))
	return pod{n, "pod/" + spec.name}
}

func claimed(name string) string { return "persistentVolumeClaim: {claimName: " + name + "}" }

// start returns once the pod runs.
func (n tenant) start(spec podSpec) pod {
	n.t.Helper()
	p := n.schedule(spec)
	n.await(p.object, "condition=Ready")
	return p
}

type pod struct {
	tenant
	object string
}

func (p pod) command(script string) *exec.Cmd {
	return p.cluster.tool("kubectl", "--namespace", p.namespace, "exec", p.object, "--", "/busybox", "sh", "-ec", "cd /data; "+script)
}

// sh runs a script in the pod's volume.
func (p pod) sh(script string) string {
	p.t.Helper()
	return must(p.t, p.command(script))
}

func (p pod) expect(script, want string) {
	p.t.Helper()
	equal(p.t, script, p.sh(script), want)
}

func (p pod) expectFailure(script, want string) {
	p.t.Helper()
	contains(p.t, p.sh("if ("+script+") 2>&1; then exit 1; fi"), want)
}
