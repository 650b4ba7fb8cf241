package list

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/tree"
)

// SavedName is the list in .fusenfs that mounts keep up to date.
const SavedName = "owners.list"

// EntryOf returns the line of a file that a walk met. It fails with owners.ErrOwnerLost
// for one that has lost its owner.
func EntryOf(ctx context.Context, audit *owners.Audit, f *tree.File) (Entry, error) {
	if f.Attr.Type < nfs.Regular || f.Attr.Type > nfs.FIFO {
		return Entry{}, nfs.ErrBadType
	}
	path := f.Path()
	o, err := audit.Owner(ctx, path, f.Entry, f.Listed)
	return Entry{f.Attr.Type, o, path}, err
}

// Export lists the volume's owners. It calls progress for each file.
func Export(ctx context.Context, v tree.Volume, progress func()) (*List, error) {
	table, err := v.OpenOwners(ctx, true)
	if err != nil {
		return nil, err
	}
	defer table.Close()
	audit, err := table.Audit(ctx)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	list := &List{Group: table.Group(), lines: map[string]line{}}
	err = tree.Walker{Client: v.Client}.Each(ctx, v.Root, func(ctx context.Context, f *tree.File) error {
		entry, err := EntryOf(ctx, audit, f)
		mu.Lock()
		defer mu.Unlock()
		list.lines[entry.Path] = line{Entry: entry}
		progress()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("reading %w", err)
	}
	return list, nil
}

// ExportSaved writes the list that the volume keeps, and returns that file's attributes.
func ExportSaved(ctx context.Context, v tree.Volume, out io.Writer) (nfs.Attr, error) {
	file, err := metadir.Directory(ctx, v.Client, v.Root.Handle, metadir.Name)
	if err == nil {
		file, err = v.Client.Lookup(ctx, file.Handle, SavedName)
	}
	if errors.Is(err, nfs.ErrNoEnt) {
		return nfs.Attr{}, fmt.Errorf("the volume has no %s/%s: a mount first writes it a minute or two after it starts", metadir.Name, SavedName)
	}
	for offset := uint64(0); err == nil && offset < file.Attr.Size; offset += 1 << 20 {
		var data []byte
		if data, err = metadir.ReadAt(ctx, v.Client, file.Handle, offset, 1<<20); err == nil {
			_, err = out.Write(data)
		}
	}
	return file.Attr, err
}
