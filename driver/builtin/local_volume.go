package builtin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	localClass = "fusenfs-server-disk"
	// defaultPath is not below /var/lib, which RootlessKit often replaces with a tmpfs.
	defaultPath = "/var/fusenfs"

	directoryPod  = "fusenfs-setup-directory"
	directoryTime = 3 * time.Minute
)

func (c Cluster) localVolumeName() string { return "fusenfs-server-" + c.Namespace }

// localPlace returns the directory and the node of a volume that the chart or createLocalVolume made.
func localPlace(volume *corev1.PersistentVolume) (path, node string) {
	if volume.Spec.StorageClassName != localClass || volume.Spec.Local == nil {
		return "", ""
	}
	// Kubernetes refuses a local volume with no node affinity.
	for _, rule := range volume.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions {
		if rule.Key == corev1.LabelHostname && len(rule.Values) == 1 {
			node = rule.Values[0]
		}
	}
	return volume.Spec.Local.Path, node
}

// createLocalVolume makes a local volume which, unlike a hostPath, ties the server to its node and takes its fsGroup.
func (c Cluster) createLocalVolume(ctx context.Context, want Storage) (volume *corev1.PersistentVolume, err error) {
	path, node := cmp.Or(want.HostPath, defaultPath), want.Node
	if node == "" {
		if node, err = c.untaintedNode(ctx); err != nil {
			return nil, err
		}
	}
	if want.HostPath == "" { // the server's own pod makes a directory that the values name
		if err := c.makeDirectory(ctx, path, node, want.Image); err != nil {
			return nil, fmt.Errorf("the cluster has no default class, and making %s on the node %s failed: %w; "+
				"set server.storageClassName, or server.hostPath and server.node", path, node, err)
		}
	}
	volume = &corev1.PersistentVolume{ObjectMeta: c.adoptable(c.localVolumeName(), want.Release), Spec: corev1.PersistentVolumeSpec{
		AccessModes:                   []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Capacity:                      corev1.ResourceList{corev1.ResourceStorage: want.Size},
		PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
		StorageClassName:              localClass,
		PersistentVolumeSource:        corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: path}},
		NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}},
		}}}},
	}}
	return volume, c.create(ctx, volumes, volume)
}

func (c Cluster) untaintedNode(ctx context.Context) (string, error) {
	var all corev1.NodeList
	if err := c.list(ctx, nodes, &all); err != nil {
		return "", err
	}
	for _, node := range all.Items {
		if name := node.Labels[corev1.LabelHostname]; name != "" && len(node.Spec.Taints) == 0 {
			return name, nil
		}
	}
	return "", errors.New("every node has a taint: set server.node to the one that is to keep the server's data")
}

// makeDirectory runs a pod that does nothing. The kubelet makes the directory of its hostPath
// volume, so that no container needs root.
func (c Cluster) makeDirectory(ctx context.Context, path, node, image string) error {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: directoryPod}, Spec: corev1.PodSpec{
		ServiceAccountName:           "fusenfs-setup", // it has the image's pull secrets
		AutomountServiceAccountToken: new(false),
		RestartPolicy:                corev1.RestartPolicyNever,
		NodeSelector:                 map[string]string{corev1.LabelHostname: node},
		Tolerations:                  []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		Containers: []corev1.Container{{
			Name: "fusenfs", Image: image, ImagePullPolicy: corev1.PullIfNotPresent, Args: []string{"--version"},
			VolumeMounts: []corev1.VolumeMount{{Name: "directory", MountPath: "/directory", ReadOnly: true}},
			SecurityContext: &corev1.SecurityContext{
				RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			},
		}},
		Volumes: []corev1.Volume{{Name: "directory", VolumeSource: corev1.VolumeSource{
			HostPath: &corev1.HostPathVolumeSource{Path: path, Type: new(corev1.HostPathDirectoryOrCreate)},
		}}},
	}}
	if err := c.deleteDirectoryPod(ctx); err != nil { // a run that was cut short may have left one
		return err
	}
	if err := c.create(ctx, pods, pod); err != nil {
		return err
	}
	err := wait.PollUntilContextTimeout(ctx, time.Second/2, directoryTime, true, func(ctx context.Context) (bool, error) {
		_, err := c.get(ctx, pods, directoryPod, pod)
		return pod.Status.Phase == corev1.PodRunning || pod.Status.Phase == corev1.PodSucceeded, err
	})
	if err != nil {
		err = fmt.Errorf("the pod %s did not run, and its events say why: %w", directoryPod, err)
	}
	return errors.Join(err, c.deleteDirectoryPod(ctx))
}

func (c Cluster) deleteDirectoryPod(ctx context.Context) error {
	err := c.on(c.Client.Delete(), pods).Name(directoryPod).Param("gracePeriodSeconds", "0").Do(ctx).Error()
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("delete %s/%s: %w", pods, directoryPod, err)
	}
	return nil
}
