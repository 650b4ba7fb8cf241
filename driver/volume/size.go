package volume

import (
	"context"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/quota"
)

// inPrivate runs calls on the .fusenfs of dir. In a native volume that the
// server identity cannot write in, that directory belongs to the volume's owner.
func (e export) inPrivate(ctx context.Context, dir nfs.Entry, call func(context.Context) error) error {
	return ownership.Try(ctx, call, ownership.Server, ownership.OwnerOf(dir.Attr).If(e.native()))
}

func (e export) sizeOf(ctx context.Context, dir nfs.Entry) (size quota.Size, err error) {
	err = e.inPrivate(ctx, dir, func(ctx context.Context) (err error) {
		size, err = quota.Read(ctx, e, dir.Handle)
		return err
	})
	return size, err
}

func (e export) setSize(ctx context.Context, dir nfs.Entry, size quota.Size) error {
	return e.inPrivate(ctx, dir, func(ctx context.Context) error {
		return quota.Write(ctx, e, dir.Handle, size)
	})
}
