// Package quota gives a volume a size of its own. The controller stores the size, and each
// mount tracks how much of it is used. docs/formats/claim.md has the files and the method.
package quota

import (
	"context"
	"errors"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
)

const sizeName = "size"

// Size is a claim's capacity. A volume with no Bytes has none, and shows the share's.
type Size struct {
	Bytes   int64 `json:"bytes"`
	Enforce bool  `json:"enforce"`
}

type sizeFile struct {
	metadir.Version1
	Size
}

// Write stores the size of the volume at root.
func Write(ctx context.Context, c nfs.Client, root nfs.Handle, size Size) error {
	return metadir.Store(ctx, c, root, sizeName, sizeFile{Size: size})
}

// Read returns the size of the volume at root, or the zero Size.
func Read(ctx context.Context, c nfs.Client, root nfs.Handle) (Size, error) {
	var file sizeFile
	err := metadir.Load(ctx, c, root, sizeName, &file)
	if errors.Is(err, nfs.ErrStale) { // it was replaced between the lookup and the read
		err = metadir.Load(ctx, c, root, sizeName, &file)
	}
	if errors.Is(err, nfs.ErrNoEnt) {
		return Size{}, nil
	}
	return file.Size, err
}
