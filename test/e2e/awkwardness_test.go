//go:build e2e

package e2e

import "testing"

const noTokens = `
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: no-tokens}
spec:
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [serviceaccounts]}]
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration: {expression: "Object{automountServiceAccountToken: false}"}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: no-tokens}
spec: {policyName: no-tokens}`

// turnOffTokenMounts overrules every service account, so that only a pod's own spec gets it a token.
func (c *cluster) turnOffTokenMounts(t *testing.T) {
	c.create(t, "default", noTokens)
	eventually(t, "the policy to apply", func() bool {
		out, _ := run(c.tool("kubectl", "create", "serviceaccount", "trial", "--dry-run=server", "--output=jsonpath={.automountServiceAccountToken}"))
		return out == "false"
	})
}

// testAwkwardness makes sure that the cluster is as hard as it is meant to be.
func testAwkwardness(t *testing.T, c *cluster) {
	equal(t, "automount", c.get(t, driverNamespace, "serviceaccount/fusenfs-controller", "{.automountServiceAccountToken}"), "false")
	n := c.newTenant(t)
	p := n.start(podSpec{name: "probe", volume: "emptyDir: {}"})
	p.expectFailure("nslookup -timeout=1 -retry=1 kubernetes.default.svc.cluster.local", "no servers could be reached")
	p.expect("grep -c kubepods /proc/self/cgroup || true", "0")
}
