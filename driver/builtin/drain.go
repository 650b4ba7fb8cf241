package builtin

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
)

// cordonCheckTime is short because every restart of the server would wait for it while the API is away.
const cordonCheckTime = 5 * time.Second

// AwaitDrain returns at once unless the node is cordoned, and otherwise when the node has no client left.
//
// A drain evicts the server together with the pods that use it, and the server cannot come back
// while the node is cordoned. If it went first, those pods could neither save their data nor end.
func (c Cluster) AwaitDrain(ctx context.Context, node string, hasClients func() bool) {
	checkCtx, cancel := context.WithTimeout(ctx, cordonCheckTime)
	defer cancel()
	var state corev1.Node
	if _, err := c.get(checkCtx, nodes, node, &state); err != nil {
		c.Log.Warn("stopping without knowing whether the node is being drained", "error", err)
	}
	if state.Spec.Unschedulable && hasClients() {
		c.Log.Info("the node is cordoned: serving until it has unmounted its volumes", "node", node)
		_ = wait.PollUntilContextCancel(ctx, time.Second/4, false, func(context.Context) (bool, error) { return !hasClients(), nil })
	}
}
