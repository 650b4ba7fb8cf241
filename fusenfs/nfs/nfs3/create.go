package nfs3

import (
	"context"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

const (
	createGuarded = 1
	// clockTick is how far a kernel's file times may lag behind its clock.
	clockTick = 10 * time.Millisecond
)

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

// create gives the new file the call's own start as its atime, to the microsecond.
// That tells it from another client's file when a second attempt meets EXIST, as the
// verifier of an EXCLUSIVE create does, but needs no SETATTR afterwards.
func (c *client) create(ctx context.Context, proc procedure, dir nfs.Handle, name string, what nfs.Object) (nfs.Created, error) {
	if err := c.checkName(name); err != nil {
		return nfs.Created{}, err
	}
	args := argsIn(dir, name)
	m, err := c.keys.begin(ctx, proc, args)
	if err != nil {
		return nfs.Created{}, err
	}
	if what.Type != nfs.Symlink && (what.Set.Atime == nil || what.Set.Atime.Now) {
		what.Set.Atime = &nfs.SetTime{Time: nfs.TimeOf(m.began)}
	}
	encodeObject(args, what)

	var (
		file    found
		created nfs.Created
	)
	r := &request{proc: proc, args: args, results: func(d *xdr.Decoder) { file, created.Dir = decodeCreated(d) }}
	err = c.mutate(ctx, m, r, nfs.ErrExist, func(ctx context.Context) (bool, error) {
		entry, err := c.Lookup(ctx, dir, name)
		if err != nil || entry.Attr.Type != what.Type {
			return false, err
		}
		file = found{entry.Handle, &entry.Attr}
		if what.Type == nfs.Symlink {
			target, err := c.ReadLink(ctx, entry.Handle)
			return target == what.Target, err
		}
		return entry.Attr.Atime == what.Set.Atime.Time || isHalfMade(entry.Attr, m.began), nil
	})
	if err != nil {
		return nfs.Created{}, err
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

// isHalfMade recognises a file whose server died before it set the atime, or does
// not keep one exactly: empty, untouched since its birth, and born as the call went out.
func isHalfMade(attr nfs.Attr, began time.Time) bool {
	age := attr.Ctime.Std().Sub(began)
	coarse := attr.Atime == nfs.Time{Sec: began.Unix()} && attr.Ctime.Nsec == 0
	untouched := attr.Atime == attr.Mtime && age >= -clockTick && age < time.Second
	return (attr.Size == 0 || attr.Type == nfs.Directory) && (untouched || coarse)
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

// mutate makes a call that is not idempotent. If it ends with ambiguous and may have
// run before, tookEffect looks at the result and decides. A call that a predecessor
// saw through is not sent at all, and r.results is then not called.
func (c *client) mutate(ctx context.Context, m *mutation, r *request, ambiguous nfs.Status, tookEffect func(context.Context) (bool, error)) error {
	if m.outcome() != 0 {
		return nil
	}
	if m.repeated {
		ctx = uninterruptible(ctx)
	}
	err := c.do(ctx, r)
	if errors.Is(err, ambiguous) && (r.resent || m.repeated) {
		ours, lookErr := tookEffect(uninterruptible(ctx))
		if lookErr != nil && !isAnswer(lookErr) {
			return lookErr
		}
		if ours && lookErr == nil {
			err = nil
		}
	}
	switch {
	case err == nil:
		m.finish(doneWithoutOpen)
	case isAnswer(err) || !r.sent && !m.repeated:
		// Nothing happened, so a successor may simply try again.
		c.keys.drop(m.key)
	}
	return err
}
