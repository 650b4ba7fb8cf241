package volume

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"strconv"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Delete removes or archives the directory that was made for a volume or a snapshot.
// It keeps any other directory, and logs why. It fails with ErrBusy while the work goes on.
func (m *Manager) Delete(ctx context.Context, v Volume) error {
	switch {
	case v.Key == "":
		logKept(m.log, v, "another driver or an administrator made it")
		return nil
	case v.OnDelete == Retain:
		logKept(m.log, v, "onDelete is retain")
		return nil
	}
	t := task{action: "deleting", request: v.ID(), writes: v.place()}
	_, err := m.jobs.run(ctx, t, func(ctx context.Context) (Marker, error) {
		return Marker{}, m.pool.use(ctx, v.Share, func(e export) error {
			if err := e.deletes.Acquire(ctx, 1); err != nil {
				return err
			}
			defer e.deletes.Release(1)
			return e.delete(ctx, v)
		})
	})
	return err
}

func logKept(log *slog.Logger, v Volume, reason string) {
	log.Info("kept the directory of a deleted volume", "directory", v.Directory().String(), "reason", reason)
}

func (e export) delete(ctx context.Context, v Volume) error {
	parentDir, name := parentOf(v.Dir)
	parent, err := e.directory(ctx, parentDir)
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := e.discardLeftovers(ctx, parent, v.Key); err != nil {
		return err
	}
	dir, err := e.lookup(ctx, parent, name)
	if errors.Is(err, nfs.ErrNoEnt) {
		return nil
	}
	if err != nil {
		return e.explain(err, parent, parentDir)
	}
	if err := e.requireDirectory(dir, v.Dir); err != nil {
		return err
	}
	switch reason, err := e.withdraw(ctx, v, dir); {
	case err != nil:
		return fmt.Errorf("checking who uses %s: %w", v.Directory(), err)
	case reason != "":
		logKept(e.log, v, reason)
		return nil
	case v.OnDelete == Archive:
		return e.archive(ctx, v, parent, dir)
	}
	if err := e.move(ctx, parent, name, dir, parent, deletingPrefix+v.Key); err != nil {
		return e.explain(err, parent, parentDir)
	}
	if err := e.discard(ctx, parent, deletingPrefix+v.Key); err != nil {
		return err
	}
	e.log.Info("deleted a directory", "directory", v.Directory().String())
	return nil
}

// withdraw returns the reason why dir must stay, if there is one. Then it also takes
// v's marker away, unless v asks for an archive, which the marker must go on protecting.
func (e export) withdraw(ctx context.Context, v Volume, dir nfs.Entry) (reason string, err error) {
	found, err := e.markersOf(ctx, dir)
	if err != nil {
		return "", err
	}
	if archived, err := e.archivedVolume(ctx, v, found); err != nil || archived != "" {
		return "it is an archive", err
	}
	_, file, err := e.markerFor(ctx, found, v.Key)
	switch {
	case err != nil:
		return "", err
	case file == "":
		return "it has no marker of this volume", nil
	case len(found.files) > 1:
		reason = "another volume uses it, or retains its data there"
	case file != MakerFile:
		reason = "it was there before this volume"
	default:
		inner, err := e.findInner(ctx, dir)
		if err != nil {
			return "", err
		}
		if inner == "" {
			// That search can be long, and another controller may have let a volume in meanwhile.
			if found, err = e.markersOf(ctx, dir); err == nil && len(found.files) > 1 {
				err = ErrBusy.Errorf("another volume has just joined it")
			}
			return "", err
		}
		reason = fmt.Sprintf("another volume lies inside it, at %q", inner)
	}
	if v.OnDelete == Archive {
		return reason, nil
	}
	return reason, e.unlink(ctx, found.private, file, found.files[file])
}

// archive renames the directory as csi-driver-nfs does, but never over an earlier archive.
// Where that would put it inside another volume, it stays in its parent.
func (e export) archive(ctx context.Context, v Volume, parent, dir nfs.Entry) error {
	parentDir, name := parentOf(v.Dir)
	targetDir, base := parentOf(archivePrefix + v.Dir)
	target, err := e.descend(targetDir, func(parent nfs.Entry, parentDir, name string) (nfs.Entry, error) {
		next, err := e.ensureDirectory(ctx, parent, parentDir, name)
		if err == nil && next.Attr.Type == nfs.Directory {
			err = e.refuseInside(ctx, v, next, path.Join(parentDir, name))
		}
		return next, err
	})
	if errors.Is(err, ErrInTheWay) {
		target, targetDir, base = parent, parentDir, archivePrefix+name
	} else if err != nil {
		return err
	}
	for n := 1; ; n++ {
		suffix := ""
		if n > 1 {
			suffix = "-" + strconv.Itoa(n)
		}
		free := base[:min(len(base), maxName-len(suffix))] + suffix
		if _, err = e.lookup(ctx, target, free); errors.Is(err, nfs.ErrNoEnt) {
			if err = e.move(ctx, parent, name, dir, target, free); err == nil {
				e.log.Info("archived a directory", "directory", v.Directory().String(), "in", "/"+targetDir, "as", free)
				return nil
			}
		}
		if err != nil && !occupied(err) {
			return e.explain(err, target, targetDir)
		}
	}
}

// occupied reports whether a rename failed because its target holds something.
func occupied(err error) bool { return errors.Is(err, nfs.ErrExist) || errors.Is(err, nfs.ErrNotEmpty) }
