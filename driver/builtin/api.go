// Package builtin does for the built-in server what needs a look at the cluster, so that the chart
// needs none and renders the same bytes everywhere.
//
// Before each install and upgrade, a Job calls [Cluster.EnsureCertificates] and [Cluster.EnsureClaim].
// Both make only what is missing: what the cluster has wins over any default. The controller runs
// [Cluster.Retain], which lets the data outlive its claim, and the server calls [Cluster.AwaitDrain]
// when it is told to stop. The package has no locks.
package builtin

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

const (
	secrets = "secrets"
	pods    = "pods"
	claims  = "persistentvolumeclaims"
	volumes = "persistentvolumes"
	nodes   = "nodes"
)

// Cluster is the Kubernetes API, and the namespace of the chart's release.
type Cluster struct {
	Client    rest.Interface
	Namespace string
	Log       *slog.Logger
}

func (c Cluster) on(request *rest.Request, resource string) *rest.Request {
	return request.NamespaceIfScoped(c.Namespace, resource != volumes && resource != nodes).Resource(resource)
}

func (c Cluster) get(ctx context.Context, resource, name string, into runtime.Object) (found bool, err error) {
	err = c.on(c.Client.Get(), resource).Name(name).Do(ctx).Into(into)
	if err != nil && !apierrors.IsNotFound(err) {
		return false, fmt.Errorf("get %s/%s: %w", resource, name, err)
	}
	return err == nil, nil
}

func (c Cluster) list(ctx context.Context, resource string, into runtime.Object) error {
	if err := c.on(c.Client.Get(), resource).Do(ctx).Into(into); err != nil {
		return fmt.Errorf("list %s: %w", resource, err)
	}
	return nil
}

func (c Cluster) create(ctx context.Context, resource string, object metav1.Object) error {
	if err := c.on(c.Client.Post(), resource).Body(object).Do(ctx).Error(); err != nil {
		return fmt.Errorf("create %s/%s: %w", resource, object.GetName(), err)
	}
	c.Log.Info("created", "object", resource+"/"+object.GetName())
	return nil
}

// fields is a JSON merge patch (RFC 7396), or a part of one.
type fields map[string]any

func (c Cluster) patch(ctx context.Context, resource, name string, changes fields) error {
	body, err := json.Marshal(changes)
	if err == nil {
		err = c.on(c.Client.Patch(types.MergePatchType), resource).Name(name).Body(body).Do(ctx).Error()
	}
	if err != nil {
		return fmt.Errorf("patch %s/%s: %w", resource, name, err)
	}
	return nil
}

// keepAnnotations stop Helm, Argo CD and Flux from deleting an object that the manifest lacks.
// Each of them reads the live object's, so they also save one that an earlier manifest had.
func keepAnnotations() map[string]string {
	return map[string]string{
		"helm.sh/resource-policy":            "keep",
		"argocd.argoproj.io/sync-options":    "Prune=false,Delete=false",
		"argocd.argoproj.io/compare-options": "IgnoreExtraneous",
		"kustomize.toolkit.fluxcd.io/prune":  "disabled",
	}
}

func (c Cluster) keep(ctx context.Context, resource, name string) error {
	return c.patch(ctx, resource, name, fields{"metadata": fields{"annotations": keepAnnotations()}})
}

func keptMetadata(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Name:        name,
		Labels:      map[string]string{"app.kubernetes.io/name": "fusenfs", "app.kubernetes.io/component": "server"},
		Annotations: keepAnnotations(),
	}
}
