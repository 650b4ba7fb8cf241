package nfs4

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/nfs/resent"
	"fusenfs.io/csi/fusenfs/nfs/steps"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// uninterruptible is for the calls that follow a mutation: EINTR would say that nothing has happened.
func uninterruptible(ctx context.Context) context.Context { return interrupt.With(ctx, nil) }

// mutate runs a request that takes effect once for ctx's key. If a reply was lost with
// its session, check decides the outcome, and the file that it found is returned.
func (c *client) mutate(ctx context.Context, p *piggyback, r *session.Request, check resent.Check) (nfs.Entry, error) {
	r.Mutates, r.Keyed = true, true
	err := p.around(ctx, func(ctx context.Context, s session.Steps) error {
		r.Steps = s
		return c.opens.Do(ctx, r)
	})
	switch {
	case !r.Uncertain:
		return nfs.Entry{}, err
	case !steps.Stopped(err):
		return check.Outcome(ctx, err)
	}
	found, err := steps.Outcome(ctx, c, p.Piggyback, check, err)
	if err == nil {
		err = c.session.Conclude(r, check.Refusal)
	}
	return found, err
}

// dirChange vouches for the value before only if nothing came between the mutation
// and the attributes. Like NFSv3's, that value need not have been read atomically.
func dirChange(r *session.Request, info wire.ChangeInfo, attrs *wire.GetAttr) nfs.DirChange {
	after := optionalAttr(r, attrs)
	return nfs.DirChange{Before: info.Before, HasBefore: after != nil && after.Change == info.After && !r.Uncertain, After: after}
}

func (c *client) Create(ctx context.Context, dir nfs.Handle, name string, set nfs.SetAttr) (nfs.Created, error) {
	return c.create(ctx, dir, name, nfs.Object{Type: nfs.Regular, Set: set}, true)
}

func (c *client) Make(ctx context.Context, dir nfs.Handle, name string, what nfs.Object) (nfs.Created, error) {
	if len(what.Target) > wire.MaxName {
		return nfs.Created{}, nfs.ErrNameTooLong
	}
	return c.create(ctx, dir, name, what, false)
}

// create makes a name with OPEN, or else with CREATE. A repeat has the first request's birthmark and open.
func (c *client) create(ctx context.Context, dir nfs.Handle, name string, what nfs.Object, open bool) (made nfs.Created, err error) {
	p, ctx := c.takePiggyback(ctx, "")
	memo, err := c.session.Recall(ctx)
	if err != nil {
		return made, err
	}
	memo.Birthmark = resent.Mark(&what, cmp.Or(memo.Birthmark, nfs.TimeOf(time.Now().Add(-rand.N(time.Millisecond)))))
	var (
		main   wire.Op
		change *wire.ChangeInfo
	)
	if open {
		op := c.opens.BeginCreate(ctx, &memo)
		op.Create, op.Mode, op.Name, op.Attrs = true, wire.Guarded, name, attrsToSet(what.Set)
		main, change, made.Open = op, &op.Res.Change, nfs.OpenID(memo.Tag)
	} else {
		op := &wire.Create{Type: what.Type, Target: what.Target, Name: name, Attrs: attrsToSet(what.Set)}
		main, change = op, &op.Res.Change
	}
	handle, attrs, dirAttrs := &wire.GetFH{}, getAttrs(), getAttrs()
	r := session.On(dir, main, handle, attrs, &wire.PutFH{Handle: dir}, dirAttrs)
	r.Memo = memo
	made.Entry, err = c.mutate(ctx, p, r, resent.Create(c, dir, name, what, time.Time{}))
	switch {
	case err != nil || made.Handle != "":
	case r.Succeeded(handle):
		made.Handle, made.Dir = handle.Res, dirChange(r, *change, dirAttrs)
		made.Attr, err = c.attrAfter(ctx, r, attrs, made.Handle)
	default:
		made.Entry, err = c.Lookup(uninterruptible(ctx), dir, name)
	}
	if err != nil {
		c.Close(made.File())
		return nfs.Created{}, err
	}
	c.opens.EndCreate(uninterruptible(ctx), made.File())
	return made, nil
}

func (c *client) Link(ctx context.Context, h, dir nfs.Handle, name string) (nfs.Attr, nfs.DirChange, error) {
	p, ctx := c.takePiggyback(ctx, "")
	op, dirAttrs, attrs := &wire.Link{Name: name}, getAttrs(), getAttrs()
	r := session.On(h, &wire.SaveFH{}, &wire.PutFH{Handle: dir}, op, dirAttrs, &wire.RestoreFH{}, attrs)
	r.Main = op
	found, err := c.mutate(ctx, p, r, resent.Link(c, h, dir, name))
	if err != nil || found.Handle != "" {
		return found.Attr, nfs.DirChange{}, err
	}
	attr, err := c.attrAfter(ctx, r, attrs, h)
	return attr, dirChange(r, op.Res, dirAttrs), err
}

func (c *client) Remove(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	p, ctx := c.takePiggyback(ctx, "")
	op, attrs := &wire.Remove{Name: name}, getAttrs()
	r := session.On(dir, op, attrs)
	if _, err := c.mutate(ctx, p, r, resent.Remove(dir, name)); errors.Is(err, nfs.ErrExist) {
		return nfs.DirChange{}, nfs.ErrNotEmpty
	} else if err != nil {
		return nfs.DirChange{}, err
	}
	return dirChange(r, op.Res, attrs), nil
}

func (c *client) RemoveDir(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	return c.Remove(ctx, dir, name)
}

func (c *client) Rename(ctx context.Context, fromDir nfs.Handle, fromName string, toDir nfs.Handle, toName string) (from, to nfs.DirChange, err error) {
	p, ctx := c.takePiggyback(ctx, "")
	op, toAttrs := &wire.Rename{From: fromName, To: toName}, getAttrs()
	r := session.On(fromDir, &wire.SaveFH{}, &wire.PutFH{Handle: toDir}, op, toAttrs)
	r.Main = op
	fromAttrs := toAttrs
	if fromDir != toDir {
		fromAttrs = getAttrs()
		r.Ops = append(r.Ops, &wire.RestoreFH{}, fromAttrs)
	}
	if _, err := c.mutate(ctx, p, r, resent.Rename(c, fromDir, fromName, toDir, toName)); err != nil {
		return from, to, err
	}
	return dirChange(r, op.Res.From, fromAttrs), dirChange(r, op.Res.To, toAttrs), nil
}
