package builtin

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const claimName = "fusenfs-server"

// Storage is what the chart's values say about the server's data. Errors name those values.
type Storage struct {
	Class, HostPath, Node string // each may be empty
	Size                  resource.Quantity
	Release               string // Helm's name for the install
	Image                 string // this program's, for a pod that makes a directory
}

// inManifest reports whether the values say enough for the chart to render the claim itself.
func (s Storage) inManifest() bool { return s.Class != "" || s.HostPath != "" && s.Node != "" }

// EnsureClaim leads the server to its data: in the claim that exists, or else in the volume that an
// earlier claim left, or else in a new volume of the default class or of a node's directory.
func (c Cluster) EnsureClaim(ctx context.Context, want Storage) error {
	var claim corev1.PersistentVolumeClaim
	found, err := c.get(ctx, claims, claimName, &claim)
	if err != nil {
		return err
	}
	if claim.DeletionTimestamp != nil {
		return fmt.Errorf("the claim %s is being deleted: wait until it has gone, and try again", claimName)
	}
	volume, err := c.findVolume(ctx, &claim)
	if err == nil && volume != nil {
		err = want.checkPlace(volume)
	}
	// kubectl runs no hooks, so the manifest's new claim may be there before this Job.
	if err == nil && found && volume != nil && volume.Spec.ClaimRef != nil && leftByAnother(volume, &claim) {
		err = c.freeVolume(ctx, volume, want.Size)
	}
	switch {
	case err != nil:
		return err
	case found && want.inManifest():
		return nil
	case found:
		return c.keepClaim(ctx, &claim, want.Size)
	case volume != nil:
		err = c.freeVolume(ctx, volume, want.Size)
	}
	if err != nil || want.inManifest() {
		return err
	}
	return c.createClaim(ctx, want, volume)
}

// leftByAnother reports whether a volume that names a claim remembers an earlier one of that name.
func leftByAnother(volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	return volume.Spec.ClaimRef.UID != "" && claim.UID != "" && volume.Spec.ClaimRef.UID != claim.UID
}

// findVolume returns the claim's volume, or the one that an earlier claim left. There may be none.
// If there are both, the server would run with no data while its data lies unused, so that is an error.
func (c Cluster) findVolume(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, error) {
	var all corev1.PersistentVolumeList
	if err := c.list(ctx, volumes, &all); err != nil {
		return nil, err
	}
	found := slices.DeleteFunc(all.Items, func(v corev1.PersistentVolume) bool {
		if v.Name == claim.Spec.VolumeName {
			return false
		}
		if v.DeletionTimestamp != nil || v.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			return true
		}
		if owner := v.Spec.ClaimRef; owner != nil {
			return owner.Namespace != c.Namespace || owner.Name != claimName
		}
		return v.Name != c.localVolumeName() || claim.Spec.VolumeName != ""
	})
	switch len(found) {
	case 0:
		return nil, nil
	case 1:
		return &found[0], nil
	}
	return nil, fmt.Errorf("the PersistentVolumes %s and %s have both held the server's data: delete the one that is out of date, "+
		"and the claim %s too if it is bound to that one", found[0].Name, found[1].Name, claimName)
}

// checkPlace refuses values that point away from the data.
func (s Storage) checkPlace(volume *corev1.PersistentVolume) error {
	path, node := localPlace(volume)
	for _, value := range []struct{ name, given, actual string }{
		{"server.storageClassName", s.Class, volume.Spec.StorageClassName},
		{"server.hostPath", s.HostPath, path},
		{"server.node", s.Node, node},
	} {
		unused := value.name == "server.node" && path == ""
		if value.given != "" && value.given != value.actual && !unused {
			return fmt.Errorf("%s is %q, but the server's data is in the PersistentVolume %s, which has %q: "+
				"correct that value, or delete the volume and its claim to start with no data", value.name, value.given, volume.Name, value.actual)
		}
	}
	return nil
}

// keepClaim does for a claim that is not in the manifest what applying it would.
func (c Cluster) keepClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim, size resource.Quantity) error {
	if err := c.keep(ctx, claims, claimName); err != nil {
		return err
	}
	if claim.Spec.VolumeName == c.localVolumeName() {
		return c.keep(ctx, volumes, claim.Spec.VolumeName) // nothing enforces a directory's size
	}
	if has := claim.Spec.Resources.Requests.Storage(); has.Cmp(size) < 0 {
		if err := c.patch(ctx, claims, claimName, fields{"spec": fields{"resources": fields{"requests": fields{"storage": size}}}}); err != nil {
			return fmt.Errorf("%w; if the claim cannot grow, set server.size to %s", err, has)
		}
	}
	return nil
}

// freeVolume lets the next claim of the same name bind a volume, which remembers its last claim by UID.
func (c Cluster) freeVolume(ctx context.Context, volume *corev1.PersistentVolume, size resource.Quantity) error {
	if has := volume.Spec.Capacity.Storage(); has.Cmp(size) < 0 {
		return fmt.Errorf("the server's data is in the PersistentVolume %s, which is too small for a claim of %s: set server.size to %s", volume.Name, &size, has)
	}
	c.Log.Info("found the server's data", "volume", volume.Name)
	return c.patch(ctx, volumes, volume.Name, fields{"spec": fields{"claimRef": fields{"namespace": c.Namespace, "name": claimName, "uid": nil, "resourceVersion": nil}}})
}

func (c Cluster) createClaim(ctx context.Context, want Storage, volume *corev1.PersistentVolume) (err error) {
	var class string
	if volume == nil && want.HostPath == "" {
		class, err = c.defaultClass(ctx)
	}
	if err == nil && volume == nil && class == "" {
		volume, err = c.createLocalVolume(ctx, want)
	}
	if err != nil {
		return err
	}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: c.adoptable(claimName, want.Release), Spec: corev1.PersistentVolumeClaimSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: want.Size}},
		// The class is named, since the driver's own may be about to become the default.
		StorageClassName: &class,
	}}
	if volume != nil {
		claim.Spec.VolumeName, claim.Spec.StorageClassName = volume.Name, &volume.Spec.StorageClassName
	}
	return c.create(ctx, claims, claim)
}

// adoptable lets Helm take the object into the manifest, once the values say where the data is.
func (c Cluster) adoptable(name, release string) metav1.ObjectMeta {
	metadata := keptMetadata(name)
	metadata.Labels["app.kubernetes.io/managed-by"] = "Helm"
	metadata.Annotations["meta.helm.sh/release-name"], metadata.Annotations["meta.helm.sh/release-namespace"] = release, c.Namespace
	return metadata
}

// defaultClass returns the cluster's default class, if it has one that is not this driver's.
// Of several it takes the newest, as Kubernetes does.
func (c Cluster) defaultClass(ctx context.Context) (string, error) {
	var classes struct {
		Items []struct {
			Metadata    metav1.ObjectMeta
			Provisioner string
		}
	}
	body, err := c.Client.Get().AbsPath("/apis/storage.k8s.io/v1/storageclasses").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &classes)
	}
	if err != nil {
		return "", fmt.Errorf("list storageclasses: %w", err)
	}
	var newest metav1.ObjectMeta
	for _, class := range classes.Items {
		isDefault := class.Metadata.Annotations["storageclass.kubernetes.io/is-default-class"] == "true"
		if isDefault && class.Provisioner != "csi.fusenfs.io" && !class.Metadata.CreationTimestamp.Before(&newest.CreationTimestamp) {
			newest = class.Metadata
		}
	}
	return newest.Name, nil
}
