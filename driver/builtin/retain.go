package builtin

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Retain sets the reclaim policy of a claim's volume to Retain, until ctx ends. Deleting the claim or
// its namespace then deletes no data. No hook of the chart can do this, since many classes bind a
// claim only once its pod exists. It goes on looking because the claim may be made anew.
func (c Cluster) Retain(ctx context.Context, claim string) {
	for {
		pause := time.Minute
		if retained, err := c.retain(ctx, claim); err != nil && ctx.Err() == nil {
			c.Log.Warn("cannot check that the built-in server's data would outlive its claim", "error", err)
			pause = 10 * time.Second
		} else if !retained {
			pause = time.Second
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (c Cluster) retain(ctx context.Context, name string) (retained bool, err error) {
	var claim corev1.PersistentVolumeClaim
	if _, err := c.get(ctx, claims, name, &claim); err != nil || claim.Spec.VolumeName == "" {
		return false, err
	}
	var volume corev1.PersistentVolume
	if found, err := c.get(ctx, volumes, claim.Spec.VolumeName, &volume); !found {
		return false, err
	}
	if volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return true, nil
	}
	c.Log.Info("setting the reclaim policy of the built-in server's volume to Retain", "volume", volume.Name)
	err = c.patch(ctx, volumes, volume.Name, fields{"spec": fields{"persistentVolumeReclaimPolicy": corev1.PersistentVolumeReclaimRetain}})
	return err == nil, err
}
