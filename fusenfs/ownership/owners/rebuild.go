package owners

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// The directory is built as draftName. The old one is retiredName until the new one is in its place.
const (
	draftName   = directoryName + ".new"
	retiredName = directoryName + ".old"
)

// IsDirectory says whether a name in MetaDir shows that the volume has emulated owners.
func IsDirectory(name string) bool { return name == directoryName || name == retiredName }

// Rebuild collects owners that are to replace all of a volume's. The zero Rebuild has none.
// It is not safe for concurrent use.
type Rebuild struct {
	// Group counts as the fsGroup applied last, before any of the added owners was set.
	Group  *uint32
	byPage map[uint64]map[int]record
	seen   seen // lets the next walk find what was restored after this
}

// Skip notes a file that is to have no stored owner.
func (b *Rebuild) Skip(file nfs.Entry) { b.seen.addUnrecorded(file) }

// Add sets a file's owner.
func (b *Rebuild) Add(path string, file nfs.Entry, o ownership.Owner) {
	b.seen.addPath(path)
	s := slotOf(file.Attr.FileID)
	if b.byPage == nil {
		b.byPage = map[uint64]map[int]record{}
	}
	if b.byPage[s.page] == nil {
		b.byPage[s.page] = map[int]record{}
	}
	b.byPage[s.page][s.index] = newRecord(file, o, 0, 0)
}

// Commit puts the owners in place, all or none, whatever state the old ones are in.
func (b *Rebuild) Commit(ctx context.Context, c nfs.Client, root nfs.Entry) error {
	meta, err := metadir.Ensure(ctx, c, root.Handle)
	if err != nil {
		return err
	}
	if err := b.writeDraft(ctx, c, root, meta.Handle); err != nil {
		_ = removeDirectory(ctx, c, meta.Handle, draftName)
		return err
	}
	if _, err = c.Lookup(ctx, meta.Handle, directoryName); err == nil {
		if err = removeDirectory(ctx, c, meta.Handle, retiredName); err == nil {
			_, _, err = c.Rename(ctx, meta.Handle, directoryName, meta.Handle, retiredName)
		}
	}
	if err != nil && !errors.Is(err, nfs.ErrNoEnt) {
		return err
	}
	if _, _, err := c.Rename(ctx, meta.Handle, draftName, meta.Handle, directoryName); err != nil {
		return err
	}
	if err := removeDirectory(ctx, c, meta.Handle, retiredName); err != nil {
		return fmt.Errorf("the new owners are in place, but remove %s/%s on the server: %w", MetaDir, retiredName, err)
	}
	return nil
}

// RollBack puts the old owners back in place if a Commit was stopped between its two renames.
func RollBack(ctx context.Context, c nfs.Client, root nfs.Handle) error {
	meta, err := metadir.Directory(ctx, c, root, MetaDir)
	if err == nil {
		if _, err = c.Lookup(ctx, meta.Handle, directoryName); errors.Is(err, nfs.ErrNoEnt) {
			_, _, err = c.Rename(ctx, meta.Handle, retiredName, meta.Handle, directoryName)
		}
	}
	if errors.Is(err, nfs.ErrNoEnt) {
		return nil
	}
	return err
}

func (b *Rebuild) writeDraft(ctx context.Context, c nfs.Client, root nfs.Entry, meta nfs.Handle) error {
	if err := removeDirectory(ctx, c, meta, draftName); err != nil {
		return err
	}
	dir, err := metadir.EnsureDirectory(ctx, c, meta, draftName)
	if err != nil {
		return err
	}
	f, err := openDirectory(ctx, c, root.Attr.FileID, dir.Handle, true)
	if err != nil {
		return err
	}
	_, era, err := f.probe(ctx, root.Handle)
	if err != nil {
		return err
	}
	if len(b.seen.keys) > 0 {
		b.seen.era, b.seen.began = era, f.newest
		if err := f.writeSeen(ctx, &b.seen); err != nil {
			return err
		}
	}
	var e epoch
	if b.Group != nil {
		e = epoch{1, *b.Group}
		if err := f.writeEpoch(ctx, e); err != nil {
			return err
		}
	}
	writes, ctx := errgroup.WithContext(ctx)
	writes.SetLimit(16)
	for page, records := range b.byPage {
		writes.Go(func() error {
			indexes := slices.Sorted(maps.Keys(records))
			first := indexes[0]
			data := make([]byte, (indexes[len(indexes)-1]-first+1)*recordSize)
			for index, r := range records {
				r.gidEpoch, r.modeEpoch, r.mark.era = e.number, e.number, era
				copy(data[(index-first)*recordSize:], f.encode(page*slotsPerPage+uint64(index), r))
			}
			return f.write(ctx, page, slot{page, first}.recordOffset(), data)
		})
	}
	return writes.Wait()
}

// removeDirectory removes a directory of files, if it is there.
func removeDirectory(ctx context.Context, c nfs.Client, parent nfs.Handle, name string) error {
	dir, err := c.Lookup(ctx, parent, name)
	if errors.Is(err, nfs.ErrNoEnt) {
		return nil
	} else if err != nil {
		return err
	}
	entries, err := metadir.List(ctx, c, dir.Handle)
	if err != nil {
		return err
	}
	var removals errgroup.Group
	removals.SetLimit(16)
	for _, entry := range entries {
		removals.Go(func() error {
			_, err := c.Remove(ctx, dir.Handle, entry.Name)
			return err
		})
	}
	if err := removals.Wait(); err != nil {
		return err
	}
	_, err = c.RemoveDir(ctx, parent, name)
	return err
}
