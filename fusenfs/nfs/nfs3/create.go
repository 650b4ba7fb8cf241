package nfs3

import (
	"context"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/resent"
	"fusenfs.io/csi/fusenfs/nfs/steps"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

const createGuarded = 1

func (c *client) Create(ctx context.Context, dir nfs.Handle, name string, set nfs.SetAttr) (nfs.Created, error) {
	return c.create(ctx, procCreate, dir, name, nfs.Object{Type: nfs.Regular, Set: set})
}

func (c *client) Make(ctx context.Context, dir nfs.Handle, name string, what nfs.Object) (nfs.Created, error) {
	switch what.Type {
	case nfs.Directory:
		return c.create(ctx, procMkdir, dir, name, what)
	case nfs.Symlink:
		if len(what.Target) >= maxPath {
			return nfs.Created{}, nfs.ErrNameTooLong
		}
		return c.create(ctx, procSymlink, dir, name, what)
	case nfs.FIFO, nfs.Socket:
		return c.create(ctx, procMknod, dir, name, what)
	default:
		return nfs.Created{}, nfs.ErrBadType
	}
}

// create marks the new file with the call's own start, to the microsecond, which is in the key's record.
func (c *client) create(ctx context.Context, proc procedure, dir nfs.Handle, name string, what nfs.Object) (nfs.Created, error) {
	if err := c.checkName(name); err != nil {
		return nfs.Created{}, err
	}
	args := argsIn(dir, name)
	p, ctx := nfs.TakePiggyback(ctx)
	m := c.keys.begin(ctx, proc, args)
	resent.Mark(&what, nfs.TimeOf(m.began))
	encodeObject(args, what)

	var (
		file    found
		created nfs.Created
	)
	r := &request{proc: proc, args: args, results: func(d *xdr.Decoder) { file, created.Dir = decodeCreated(d) }}
	entry, err := c.mutate(ctx, p, m, r, resent.Create(c, dir, name, what, m.began))
	if err != nil {
		return nfs.Created{}, err
	}
	if entry.Handle != "" {
		file = found{entry.Handle, &entry.Attr}
	}
	if h, ok := c.opens.claim(nfs.OpenID(m.outcome())); ok {
		file.handle, created.Open = h, nfs.OpenID(m.outcome())
	}
	created.Entry, err = c.complete(uninterruptible(ctx), dir, name, file)
	if err == nil && what.Type == nfs.Regular && created.Open == 0 {
		if created.Open, err = c.opens.add(created.Handle); err == nil {
			m.finish(uint64(created.Open))
		}
	}
	return created, err
}

func encodeObject(e *xdr.Encoder, what nfs.Object) {
	switch what.Type {
	case nfs.Regular:
		e.Uint32(createGuarded)
	case nfs.FIFO, nfs.Socket:
		e.Uint32(uint32(what.Type))
	default:
	}
	encodeSetAttr(e, what.Set)
	if what.Type == nfs.Symlink {
		e.String(what.Target)
	}
}

// mutate makes a call that is not idempotent. If it may have run before, check decides the
// outcome, and the file that it found is returned. A call that a predecessor saw through
// is not sent at all, and r.results is then not called.
func (c *client) mutate(ctx context.Context, p nfs.Piggyback, m *mutation, r *request, check resent.Check) (entry nfs.Entry, err error) {
	if m.outcome() != 0 {
		return entry, nil
	}
	if m.repeated {
		ctx = uninterruptible(ctx)
	}
	if ctx, err = steps.Before(ctx, c, p, m.repeated); err == nil {
		err = c.keys.save(m)
	}
	if err == nil {
		err = c.do(ctx, r)
	}
	if r.resent || m.repeated {
		entry, err = steps.Outcome(ctx, c, p, check, err)
	}
	switch {
	case err == nil:
		m.finish(doneWithoutOpen)
	case isAnswer(err) || !r.sent && !m.repeated:
		// Nothing happened, so a successor may simply try again.
		c.keys.drop(m.key)
	}
	return entry, err
}
