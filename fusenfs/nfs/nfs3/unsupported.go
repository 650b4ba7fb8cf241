package nfs3

import (
	"context"

	"fusenfs.io/csi/fusenfs/nfs"
)

// unsupported answers the calls that NFSv3 has no procedure for.
type unsupported struct{}

func (unsupported) Seek(context.Context, nfs.File, uint64, bool) (uint64, error) {
	return 0, nfs.ErrNotSupp
}

func (unsupported) Allocate(context.Context, nfs.File, uint64, uint64) (nfs.Attr, error) {
	return nfs.Attr{}, nfs.ErrNotSupp
}

func (unsupported) Deallocate(context.Context, nfs.File, uint64, uint64) (nfs.Attr, error) {
	return nfs.Attr{}, nfs.ErrNotSupp
}

func (unsupported) Copy(context.Context, nfs.File, uint64, nfs.File, uint64, uint64) (uint64, error) {
	return 0, nfs.ErrNotSupp
}

func (unsupported) GetXattr(context.Context, nfs.Handle, string) ([]byte, error) {
	return nil, nfs.ErrNotSupp
}

func (unsupported) SetXattr(context.Context, nfs.Handle, string, []byte, nfs.XattrMode) error {
	return nfs.ErrNotSupp
}

func (unsupported) ListXattrs(context.Context, nfs.Handle) ([]string, error) {
	return nil, nfs.ErrNotSupp
}

func (unsupported) RemoveXattr(context.Context, nfs.Handle, string) error { return nfs.ErrNotSupp }
