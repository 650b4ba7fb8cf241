package driver

import (
	"context"
	"errors"
	"os"

	"github.com/moby/sys/mountinfo"

	"fusenfs.io/csi/driver/volume"
	"fusenfs.io/csi/fusenfs"
)

// serving returns the volume's mount if this process serves it, or nil.
func (n *Node) serving(id string) *fusenfs.Mount {
	found, ok := n.served.Load(id)
	if !ok {
		return nil
	}
	m := found.(*fusenfs.Mount)
	select {
	case <-m.Done():
		n.served.CompareAndDelete(id, m)
		return nil
	default:
		return m
	}
}

// mount returns the volume's FUSE mount at dir, which it makes or repairs if need be.
func (n *Node) mount(ctx context.Context, w wanted, dir string) (*fusenfs.Mount, error) {
	table, err := readMountTable()
	if err != nil {
		return nil, err
	}
	if m := n.serving(w.id); m != nil {
		spec := m.Spec()
		if spec.Dir != dir || spec.Source != w.Directory() || spec.Options.ReadOnly != w.Options.ReadOnly {
			return nil, volume.ErrConflict.Errorf("this volume is mounted from %s at %s, with other settings: give each volume a handle of its own", spec.Source, spec.Dir)
		}
		if table.at(dir) == nil {
			return nil, volume.ErrInTheWay.Errorf("something else unmounted %s while pods use the volume: stop them on this node, so that it is staged again", dir)
		}
		return m, nil
	}
	if err := n.refuseTaken(table, dir); err != nil {
		return nil, err
	}
	spec := fusenfs.Spec{Source: w.Directory(), Options: w.Options, Dir: dir, Volume: w.id}
	dead := table.at(dir)
	if dead != nil {
		// It only looks dead if the holder failed to answer when this process started.
		if m, err := n.config.Host.ResumeOne(ctx, spec); err != nil {
			return nil, volume.ErrInTheWay.Errorf("%w", err)
		} else if m != nil {
			n.served.Store(w.id, m)
			return m, nil
		}
	} else if err := os.MkdirAll(dir, mountPointMode); err != nil {
		return nil, err
	}
	// This comes first so that a dead mount stays, as a sign of what to repair, while the server is down.
	if err := n.config.Volumes.Prepare(ctx, w.Volume, w.permissions()); err != nil {
		return nil, err
	}
	m, err := n.config.Host.Mount(ctx, spec)
	if err != nil {
		return nil, err
	}
	n.served.Store(w.id, m)
	if dead != nil {
		n.rebind(w.id, table.bindsOf(dead), dir)
	}
	return m, nil
}

// rebind points the publishes of a dead mount at its successor, for containers that start from now on.
func (n *Node) rebind(id string, publishes mountTable, dir string) {
	n.config.Log.Warn("replaced a dead mount; containers that use it must restart", "volume", id, "publishes", len(publishes))
	for _, publish := range publishes {
		if err := bind(dir, publish.Mountpoint, isReadOnly(publish)); err != nil {
			n.config.Log.Error("could not repair a publish", "volume", id, "error", err)
		}
	}
}

// refuseTaken fails if dir shows a volume that this process serves.
func (n *Node) refuseTaken(table mountTable, dir string) (err error) {
	if there := table.at(dir); there != nil {
		n.served.Range(func(id, _ any) bool {
			if n.shows(table, there, id.(string)) {
				err = volume.ErrConflict.Errorf("the volume %q is mounted at %s", id, dir)
			}
			return err == nil
		})
	}
	return err
}

// shows reports whether entry is the live mount of that volume, or a bind of it.
func (n *Node) shows(table mountTable, entry *mountinfo.Info, id string) bool {
	m := n.serving(id)
	return m != nil && sameFilesystem(entry, table.at(m.Spec().Dir))
}

// unmount clears dir of the volume's FUSE mount, of a bind of it, or of a dead mount.
func (n *Node) unmount(ctx context.Context, id, dir string) error {
	table, err := readMountTable()
	if err != nil {
		return err
	}
	m := n.serving(id)
	if m == nil || m.Spec().Dir != dir {
		if !n.shows(table, table.at(dir), id) {
			if err := n.refuseTaken(table, dir); err != nil {
				return err
			}
		}
		if m == nil {
			if err := n.config.Host.Discard(ctx, dir); err != nil {
				return err
			}
		}
		return detach(dir)
	}
	if own := table.at(dir); own != nil {
		if binds := table.bindsOf(own); len(binds) > 0 {
			return volume.ErrInTheWay.Errorf("the volume is still published at %s", binds[0].Mountpoint)
		}
	}
	if m.Outage() != nil {
		m.ReleaseBlocked()
	}
	unsaved := m.Unmount(ctx)
	if err := detach(dir); err != nil {
		return errors.Join(unsaved, err)
	}
	n.served.Delete(id)
	if unsaved != nil {
		// Failing the call would only keep the pod terminating: no retry can save more.
		n.config.Log.Error("unmounted a volume without the server's confirmation", "volume", id, "error", unsaved)
	}
	return nil
}
