package owners

import (
	"context"
	"encoding/binary"
	"errors"
	"strings"

	"fusenfs.io/csi/fusenfs/nfs"
)

// mark tells a file from a later one with its id: their handles differ in the inode's
// generation. Handles also differ between NFS versions and fsids, so marks compare only
// within one era, which is a hash of the anchor's handle. Era zero is never compared.
type mark struct{ era, handle uint32 }

func shortHash(h nfs.Handle) uint32 {
	hash := hashHandle(h)
	return uint32(hash^hash>>24^hash>>48) & max24
}

func eraOf(anchor nfs.Handle) uint32 { return max(shortHash(anchor), 1) }

// builtOnFileID is false of handles that number the entries of a cache, as those of an
// exported FUSE filesystem do. Such a handle can change while its file stays.
func builtOnFileID(file nfs.Entry) bool {
	id, handle := uint32(file.Attr.FileID), string(file.Handle)
	return strings.Contains(handle, string(binary.LittleEndian.AppendUint32(nil, id))) ||
		strings.Contains(handle, string(binary.BigEndian.AppendUint32(nil, id)))
}

// encode drops a mark that may mix two eras. The root needs none, since the bindings name it.
func (f *directory) encode(fileID uint64, r record) []byte {
	if r.mark.era != f.era || fileID == f.rootID {
		r.mark = mark{}
	}
	return r.encode()
}

// isMarkOf reports whether the file's handle shows that r was written for it.
func (r record) isMarkOf(file nfs.Handle) bool {
	return r.mark.era != 0 && r.mark.handle == shortHash(file)
}

// outlived says whether a mark that is not the file's shows that r was written for an earlier one.
func (t *Table) outlived(ctx context.Context, r record, file nfs.Entry) (outlived bool, err error) {
	if f := t.directory.Load(); f != nil && f.era != r.mark.era {
		return false, nil
	}
	// An era can end under a mount. Two handles are of the same one if both still work.
	if err := t.exists(ctx, file); err != nil {
		return false, err
	}
	err = t.inDirectory(ctx, false, func(ctx context.Context, f *directory) error {
		_, err := f.client.GetAttr(ctx, f.header.Handle)
		outlived = err == nil && f.era == r.mark.era
		return err
	})
	if errors.Is(err, errAbsent) {
		return false, nil
	}
	return outlived, err
}

// exists fails with ErrStale for a file that is gone, and whose id may be another's.
func (t *Table) exists(ctx context.Context, file nfs.Entry) error {
	attr, err := t.config.Client.GetAttr(nfs.WithKey(ctx, 0), file.Handle)
	if errors.Is(err, nfs.ErrNoEnt) || err == nil && attr.FileID != file.Attr.FileID {
		return nfs.ErrStale
	}
	return err
}
