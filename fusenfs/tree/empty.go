package tree

import (
	"context"
	"errors"
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// Empty removes everything in the volume but its root's .fusenfs.
func Empty(ctx context.Context, v Volume) error {
	if err := v.refresh(ctx); err != nil {
		return err
	}
	// Some servers skip names when a directory shrinks during its listing, so only a pass that meets nothing is proof.
	for {
		r := remover{Volume: v}
		if err := (Walker{Client: v.Client, AsOwners: v.native(), Hidden: true}).Walk(ctx, v.Root, r.visit); err != nil {
			return err
		}
		switch {
		case r.removed.Load():
		case r.stuck.Load() != nil:
			return r.stuck.Load()
		default:
			return nil
		}
	}
}

type remover struct {
	Volume
	removed atomic.Bool
	stuck   atomic.Pointer[FileError]
}

func (r *remover) visit(ctx context.Context, f *File, descend func(Visit) error) error {
	remove := r.Client.Remove
	if f.Attr.Type == nfs.Directory {
		remove = r.Client.RemoveDir
		if f.Attr.Mode&0o700 != 0o700 {
			// If this is refused, so is what follows, unless the server identity has other rights.
			_, _ = r.Client.SetAttr(r.asOwner(ctx, f.Attr), nfs.File{Handle: f.Handle}, nfs.SetAttr{Mode: new(f.Attr.Mode | 0o700)})
		}
		if err := descend(r.visit); err != nil || f.Parent == nil {
			return err
		}
	}
	// A squashed root's directory may still let each owner remove their own.
	err := ownership.Try(ctx, func(ctx context.Context) error {
		_, err := remove(ctx, f.Parent.Handle, f.Name)
		return err
	}, ownership.OwnerOf(f.Parent.Attr).If(r.native()), ownership.OwnerOf(f.Attr).If(r.native()))
	switch {
	case err == nil:
		r.removed.Store(true)
	case errors.Is(err, nfs.ErrNotEmpty), errors.Is(err, nfs.ErrExist):
		r.stuck.CompareAndSwap(nil, &FileError{f.Path(), err})
	case !errors.Is(err, nfs.ErrNoEnt):
		return err
	}
	return nil
}
