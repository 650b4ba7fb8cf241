package nfs4

import (
	"context"
	"errors"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

func (c *client) Lookup(ctx context.Context, dir nfs.Handle, name string) (nfs.Entry, error) {
	if len(name) > wire.MaxName {
		return nfs.Entry{}, nfs.ErrNameTooLong
	}
	handle, attrs := &wire.GetFH{}, getAttrs()
	err := c.do(ctx, &request{ops: []wire.Op{&wire.PutFH{Handle: dir}, &wire.Lookup{Name: name}, handle, attrs}, name: wire.OpLookup})
	if err != nil {
		return nfs.Entry{}, err
	}
	attr, err := attrOf(&attrs.Res)
	return nfs.Entry{Handle: handle.Res, Attr: attr}, err
}

func (c *client) ReadLink(ctx context.Context, h nfs.Handle) (string, error) {
	op := &wire.ReadLink{}
	err := c.do(ctx, &request{ops: []wire.Op{&wire.PutFH{Handle: h}, op}, main: op})
	if errors.Is(err, nfs.ErrWrongType) {
		err = nfs.ErrInval
	}
	return op.Res, err
}

// mutation returns a request that takes effect once for ctx's key.
func (c *client) mutation(ctx context.Context, main wire.Op, ops ...wire.Op) *request {
	return &request{ops: ops, main: main, mutates: true, entry: c.entryFor(ctx)}
}

// inspecting returns the context for the calls that follow a mutation, when it is too late for an interrupt.
func inspecting(ctx context.Context) context.Context { return interrupt.With(ctx, nil) }

// dirChange vouches for the value before only if nothing came between the mutation
// and the attributes. Like NFSv3's, that value need not have been read atomically.
func (r *request) dirChange(info wire.ChangeInfo, attrs *wire.GetAttr) nfs.DirChange {
	after := r.optionalAttr(attrs)
	return nfs.DirChange{Before: info.Before, HasBefore: after != nil && after.Change == info.After && !r.uncertain, After: after}
}

func (c *client) Link(ctx context.Context, h, dir nfs.Handle, name string) (nfs.Attr, nfs.DirChange, error) {
	op, dirAttrs, attrs := &wire.Link{Name: name}, getAttrs(), getAttrs()
	r := c.mutation(ctx, op, &wire.PutFH{Handle: h}, &wire.SaveFH{}, &wire.PutFH{Handle: dir}, op, dirAttrs, &wire.RestoreFH{}, attrs)
	err := c.do(ctx, r)
	if r.uncertain && errors.Is(err, nfs.ErrExist) {
		return c.findLink(inspecting(ctx), h, dir, name)
	}
	if err != nil {
		return nfs.Attr{}, nfs.DirChange{}, err
	}
	attr, err := c.attrAfter(ctx, r, attrs, h)
	return attr, r.dirChange(op.Res, dirAttrs), err
}

func (c *client) findLink(ctx context.Context, h, dir nfs.Handle, name string) (attr nfs.Attr, _ nfs.DirChange, err error) {
	found, err := c.Lookup(ctx, dir, name)
	if err == nil {
		attr, err = c.GetAttr(ctx, h)
	}
	if isAnswer(err) || err == nil && attr.FileID != found.Attr.FileID {
		err = nfs.ErrExist
	}
	return attr, nfs.DirChange{}, err
}

func (c *client) Remove(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	op, attrs := &wire.Remove{Name: name}, getAttrs()
	r := c.mutation(ctx, op, &wire.PutFH{Handle: dir}, op, attrs)
	switch err := c.unlink(ctx, r); {
	case r.uncertain && errors.Is(err, nfs.ErrNoEnt):
		return nfs.DirChange{}, nil
	case errors.Is(err, nfs.ErrExist):
		return nfs.DirChange{}, nfs.ErrNotEmpty
	case err != nil:
		return nfs.DirChange{}, err
	}
	return r.dirChange(op.Res, attrs), nil
}

func (c *client) RemoveDir(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	return c.Remove(ctx, dir, name)
}

func (c *client) Rename(ctx context.Context, fromDir nfs.Handle, fromName string, toDir nfs.Handle, toName string) (from, to nfs.DirChange, err error) {
	op, toAttrs := &wire.Rename{From: fromName, To: toName}, getAttrs()
	r := c.mutation(ctx, op, &wire.PutFH{Handle: fromDir}, &wire.SaveFH{}, &wire.PutFH{Handle: toDir}, op, toAttrs)
	fromAttrs := toAttrs
	if fromDir != toDir {
		fromAttrs = getAttrs()
		r.ops = append(r.ops, &wire.RestoreFH{}, fromAttrs)
	}
	err = c.unlink(ctx, r)
	if r.uncertain && errors.Is(err, nfs.ErrNoEnt) {
		_, err = c.Lookup(inspecting(ctx), toDir, toName)
		return from, to, err
	}
	if err != nil {
		return from, to, err
	}
	return r.dirChange(op.Res.From, fromAttrs), r.dirChange(op.Res.To, toAttrs), nil
}

// unlink runs a mutation that some servers refuse while the file is open, as it may
// be only because its CLOSE has not been sent yet.
func (c *client) unlink(ctx context.Context, r *request) error {
	c.mu.Lock()
	closesFirst := c.closesFirst
	c.mu.Unlock()
	if !closesFirst {
		if err := c.do(ctx, r); !errors.Is(err, nfs.ErrFileOpen) {
			return err
		}
	}
	if err := c.flushCloses(ctx); err != nil {
		return err
	}
	return c.do(ctx, r)
}
