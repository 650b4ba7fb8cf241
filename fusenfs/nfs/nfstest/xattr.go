package nfstest

import (
	"context"
	"maps"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
)

const maxXattr = 64 << 10

func (c *client) GetXattr(ctx context.Context, h nfs.Handle, name string) ([]byte, error) {
	return do(ctx, c, Call{Op: OpGetXattr, Handle: h, Name: name}, func(r *request) ([]byte, error) {
		value, ok := r.inode.xattrs[name]
		switch {
		case !r.user.may(r.inode, mayRead):
			return nil, nfs.ErrAccess
		case !ok:
			return nil, nfs.ErrNoXattr
		}
		return slices.Clone(value), nil
	})
}

func (c *client) ListXattrs(ctx context.Context, h nfs.Handle) ([]string, error) {
	return do(ctx, c, Call{Op: OpListXattrs, Handle: h}, func(r *request) ([]string, error) {
		return slices.Sorted(maps.Keys(r.inode.xattrs)), nil
	})
}

func (c *client) SetXattr(ctx context.Context, h nfs.Handle, name string, value []byte, mode nfs.XattrMode) error {
	value = slices.Clone(value)
	return c.changeXattr(ctx, Call{Op: OpSetXattr, Handle: h, Name: name}, mode, func(xattrs map[string][]byte) error {
		if len(value) > maxXattr {
			return nfs.ErrXattrTooBig
		}
		xattrs[name] = value
		return nil
	})
}

func (c *client) RemoveXattr(ctx context.Context, h nfs.Handle, name string) error {
	return c.changeXattr(ctx, Call{Op: OpRemoveXattr, Handle: h, Name: name}, nfs.XattrReplace, func(xattrs map[string][]byte) error {
		delete(xattrs, name)
		return nil
	})
}

func (c *client) changeXattr(ctx context.Context, call Call, mode nfs.XattrMode, change func(map[string][]byte) error) error {
	return c.run(ctx, call, func(r *request) error {
		n := r.inode
		switch _, exists := n.xattrs[call.Name]; {
		case n.Attr.Type != nfs.Regular && !n.isDir(), n.isDir() && n.Attr.Mode&sticky != 0 && !r.user.owns(n):
			return nfs.ErrPerm
		case !r.user.may(n, mayWrite):
			return nfs.ErrAccess
		case exists && mode == nfs.XattrCreate:
			return nfs.ErrExist
		case !exists && mode == nfs.XattrReplace:
			return nfs.ErrNoXattr
		case n.xattrs == nil:
			n.xattrs = map[string][]byte{}
		}
		err := change(n.xattrs)
		if err == nil {
			c.server.changed(n, c.server.now())
		}
		return err
	})
}
