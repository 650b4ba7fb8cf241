package nfs3

import (
	"cmp"
	"context"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

func (c *client) Link(ctx context.Context, h, dir nfs.Handle, name string) (nfs.Attr, nfs.DirChange, error) {
	var (
		after  *nfs.Attr
		change nfs.DirChange
	)
	if err := c.checkName(name); err != nil {
		return nfs.Attr{}, change, err
	}
	args := argsIn(h, string(dir))
	args.String(name)
	r := &request{proc: procLink, args: args, results: func(d *xdr.Decoder) { after, change = decodeOptionalAttr(d), decodeChange(d) }}
	err := c.changeNames(ctx, r, nfs.ErrExist, func(ctx context.Context) (bool, error) {
		// One file can have several handles.
		entry, err := c.Lookup(ctx, dir, name)
		if err != nil {
			return false, err
		}
		attr, err := c.GetAttr(ctx, h)
		after = &attr
		return attr.FileID == entry.Attr.FileID && attr.FSID == entry.Attr.FSID, err
	})
	if err != nil {
		return nfs.Attr{}, change, err
	}
	attr, err := c.attrOr(uninterruptible(ctx), after, h)
	return attr, change, err
}

func (c *client) Remove(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	return c.remove(ctx, procRemove, dir, name)
}

func (c *client) RemoveDir(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	return c.remove(ctx, procRmdir, dir, name)
}

func (c *client) remove(ctx context.Context, proc procedure, dir nfs.Handle, name string) (change nfs.DirChange, err error) {
	if err := c.checkName(name); err != nil {
		return change, err
	}
	r := &request{proc: proc, args: argsIn(dir, name), results: func(d *xdr.Decoder) { change = decodeChange(d) }}
	// NOENT is itself the result to look at: the name is gone.
	err = c.changeNames(ctx, r, nfs.ErrNoEnt, func(context.Context) (bool, error) { return true, nil })
	return change, err
}

func (c *client) Rename(ctx context.Context, fromDir nfs.Handle, fromName string, toDir nfs.Handle, toName string) (from, to nfs.DirChange, err error) {
	if err := cmp.Or(c.checkName(fromName), c.checkName(toName)); err != nil {
		return from, to, err
	}
	args := argsIn(fromDir, fromName)
	args.String(string(toDir))
	args.String(toName)
	r := &request{proc: procRename, args: args, results: func(d *xdr.Decoder) { from, to = decodeChange(d), decodeChange(d) }}
	err = c.changeNames(ctx, r, nfs.ErrNoEnt, func(ctx context.Context) (bool, error) {
		_, err := c.Lookup(ctx, toDir, toName)
		return true, err
	})
	return from, to, err
}

func (c *client) changeNames(ctx context.Context, r *request, ambiguous nfs.Status, tookEffect func(context.Context) (bool, error)) error {
	m, err := c.keys.begin(ctx, r.proc, r.args)
	if err != nil {
		return err
	}
	return c.mutate(ctx, m, r, ambiguous, tookEffect)
}
