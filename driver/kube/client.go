// Package kube is the driver's access to the Kubernetes API, from inside a pod.
//
// It knows the core API group alone. client-go's generated clientsets would link every
// other group too, and the holder, which runs this same binary, would pay for their memory.
package kube

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
)

const requestTime = 10 * time.Second

// InCluster returns a client of the core API group that acts as the pod's service account.
// It sends nothing, and fails outside a pod or without the account's token.
func InCluster() (rest.Interface, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("finding the Kubernetes API: %w", err)
	}
	return NewClient(*config)
}

// NewClient returns a client of the core API group, whose requests time out. For example:
//
//	client.Get().Namespace(namespace).Resource("secrets").Name(name).Do(ctx).Into(&secret)
func NewClient(config rest.Config) (rest.Interface, error) {
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent, config.Timeout = "fusenfs", requestTime
	client, err := rest.RESTClientFor(&config)
	if err != nil {
		return nil, fmt.Errorf("making a client of the Kubernetes API at %s: %w", config.Host, err)
	}
	return client, nil
}
