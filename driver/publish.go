package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/driver/volume"
)

// NodePublishVolume binds the volume into a pod's directory. An inline volume is mounted there directly.
func (n *Node) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	start := time.Now()
	target, err := mountPoint("target path", r.GetTargetPath())
	if err != nil {
		return nil, err
	}
	w, err := parseWanted(r)
	if err != nil {
		return nil, err
	}
	groupText := strings.TrimSpace(r.GetVolumeCapability().GetMount().GetVolumeMountGroup())
	group, ok := parseOwnerID(groupText)
	if !ok {
		return nil, volume.ErrInvalid.Errorf("the volume mount group %.80q is not a group's number", groupText)
	}
	readOnly := r.GetReadonly() || w.Options.ReadOnly
	dir := target
	switch {
	case w.inline && !n.config.InlineVolumes:
		return nil, volume.ErrInvalid.Errorf("inline volumes are off, since they let a pod's author name any server: " +
			"use a PersistentVolume, or run the node plugin with --inline-volumes")
	case w.inline:
		w.Options.ReadOnly = readOnly
	default:
		if dir, err = mountPoint("staging path", r.GetStagingTargetPath()); err != nil {
			return nil, err
		}
	}
	var m fuseMount
	err = n.locked(ctx, w.id, func(ctx context.Context) (err error) {
		if m, err = n.mount(ctx, w, dir); err != nil || w.inline {
			return err
		}
		alone := r.GetVolumeCapability().GetAccessMode().GetMode() == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
		if err = n.publish(w.id, dir, target, readOnly, alone); err == nil {
			m.SetUnused(false)
		}
		return err
	})
	// Like the kubelet, leave a read-only volume alone. The walk of a native volume
	// can be long, so it holds no lock; the pod starts only once this call succeeds.
	if err == nil && group != nil && !readOnly {
		err = applyGroup(ctx, m, *group, start.Add(workTime))
	}
	return &csi.NodePublishVolumeResponse{}, err
}

func (n *Node) publish(id, staging, target string, readOnly, alone bool) error {
	table, err := n.mountTable()
	if err != nil {
		return err
	}
	if n.volumeAt(table, target) == id {
		if slices.Contains(table.at(target).Opts, "ro") != readOnly {
			return volume.ErrConflict.Errorf("the volume is published at %s, but not with readonly=%t", target, readOnly)
		}
		return nil
	}
	if err := n.refuseOther(table, target, id); err != nil {
		return err
	}
	if others := table.bindsOf(staging); alone && len(others) > 0 {
		return volume.ErrInTheWay.Errorf("the volume is ReadWriteOncePod, and is published at %s", others[0].Path)
	}
	return n.bind(staging, target, readOnly)
}

// applyGroup takes as long as ctx allows while the server answers, and until patience if it does not.
func applyGroup(ctx context.Context, m fuseMount, gid uint32, patience time.Time) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for wait := time.Until(patience); ; wait = time.Second {
			select {
			case <-ctx.Done():
				return
			case <-time.After(wait):
			}
			if outage := m.Outage(); outage != nil {
				cancel(fmt.Errorf("%w: %w", errOutage, outage))
			}
		}
	}()
	err := m.ApplyGroup(ctx, gid)
	if err == nil {
		return nil
	}
	return fmt.Errorf("giving fsGroup %d access to %s: %w", gid, m.Spec().Source, cmp.Or(context.Cause(ctx), err))
}

// NodeUnpublishVolume takes the volume out of a pod's directory, whether or not its server answers.
func (n *Node) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	target, err := mountPoint("target path", r.GetTargetPath())
	if err != nil {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, n.locked(ctx, r.GetVolumeId(), func(ctx context.Context) error {
		if err := n.unmount(ctx, r.GetVolumeId(), target); err != nil {
			return err
		}
		if err := n.releaseIfUnused(r.GetVolumeId()); err != nil {
			return err
		}
		if err := unix.Rmdir(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("removing %s: %w", target, err)
		}
		return nil
	})
}

// releaseIfUnused readies a staged volume that no pod has for the kubelet's unstage. It fails
// the calls that wait for a dead server, since nobody is left to want their result.
func (n *Node) releaseIfUnused(id string) error {
	m := n.serving(id)
	if m == nil {
		return nil
	}
	table, err := n.mountTable()
	if err != nil || len(table.bindsOf(m.Spec().Dir)) > 0 {
		return err
	}
	if m.SetUnused(true); m.Outage() != nil {
		m.ReleaseBlocked()
	}
	return nil
}
