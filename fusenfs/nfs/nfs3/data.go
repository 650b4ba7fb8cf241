package nfs3

import (
	"cmp"
	"context"
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/steps"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// The values of stable_how.
const (
	unstable = 0
	fileSync = 2
)

// maxRewrites bounds the fresh starts of one Write on a server whose verifier keeps changing.
const maxRewrites = 8

var errNoProgress = fmt.Errorf("%w: a READ or WRITE makes no progress", xdr.ErrMalformed)

// Open leaves nothing on the server, which checks access on every call.
func (c *client) Open(ctx context.Context, f nfs.File, _ nfs.Access) (nfs.File, nfs.Attr, error) {
	attr, err := c.attrAtOpen(ctx, f)
	if err = cmp.Or(err, attr.Type.NeedRegular()); err == nil && f.Open == 0 {
		f.Open, err = c.opens.add(f.Handle)
	}
	return f, attr, err
}

// attrAtOpen runs an Open's steps. The check of an expectation about f brings its attributes too.
func (c *client) attrAtOpen(ctx context.Context, f nfs.File) (attr nfs.Attr, err error) {
	p, ctx := nfs.TakePiggyback(ctx)
	defer steps.ReadBeside(ctx, c, f.Handle, p.Contents)()
	about, p := steps.About(p, f.Handle)
	if ctx, err = steps.Before(ctx, c, p, false); err != nil {
		return attr, err
	}
	if about == nil {
		err = c.do(ctx, &request{proc: procGetAttr, args: argsOn(f.Handle), open: f, results: func(d *xdr.Decoder) { attr = decodeAttr(d) }})
	} else if attr, err = steps.Check(ctx, c, *about); err == nil && f.Open != 0 {
		err = c.locks.confirm(ctx, f)
	}
	return attr, err
}

func (c *client) Close(f nfs.File) {
	c.opens.remove(f.Open)
	c.locks.close(f)
}

func (c *client) Read(ctx context.Context, f nfs.File, offset uint64, buf []byte) (n int, eof bool, err error) {
	return nfs.Fill(ctx, c, f, offset, buf)
}

func (c *client) Borrow(ctx context.Context, f nfs.File, offset uint64, length int) (loan nfs.Loan, err error) {
	args := argsOn(f.Handle)
	args.Uint64(offset)
	args.Uint32(uint32(length))
	err = c.do(ctx, &request{
		proc: procRead, args: args, open: f,
		results: func(d *xdr.Decoder) { loan.Data, loan.EOF = decodeRead(d, length) },
		keep:    func(memory *rpc.Buffer) { loan.Memory = memory },
	})
	if err == nil && len(loan.Data) == 0 && !loan.EOF {
		err = errNoProgress
	}
	if err != nil {
		return nfs.Loan{}, err
	}
	return loan, nil
}

func decodeRead(d *xdr.Decoder, limit int) (data []byte, eof bool) {
	decodeOptionalAttr(d)
	count, eof, data := d.Uint32(), d.Bool(), d.Opaque(limit)
	if int(count) != len(data) {
		d.Failf("a READ of %d bytes carries %d", count, len(data))
	}
	return data, eof
}

func (c *client) Write(ctx context.Context, f nfs.File, w nfs.Write) (nfs.Written, error) {
	p, ctx := nfs.TakePiggyback(ctx)
	ctx, err := steps.Before(ctx, c, p, false)
	if err != nil {
		return nfs.Written{}, err
	}
	for range maxRewrites {
		written, intact, err := c.writeOnce(ctx, f, w)
		if err != nil {
			return nfs.Written{}, err
		}
		ctx = uninterruptible(ctx)
		if !intact {
			c.rpc.CountRetry("verifier")
			continue
		}
		if w.Then != nil {
			attr, err := c.SetAttr(ctx, f, *w.Then)
			written.Attr = &attr
			return written, err
		}
		return written, nil
	}
	return nfs.Written{}, errNoProgress
}

// writeOnce finishes short writes, and commits what the server should have made stable
// and did not. The result is not intact if the server may have lost an early part meanwhile.
func (c *client) writeOnce(ctx context.Context, f nfs.File, w nfs.Write) (all nfs.Written, intact bool, err error) {
	how := uint32(unstable)
	if w.Stable {
		how = fileSync
	}
	all.Stable = true
	for done, first := 0, true; first || done < len(w.Data); first = false {
		var (
			data = w.Data[done:]
			args = argsOn(f.Handle)
			part nfs.Written
			n    int
		)
		args.Uint64(w.Offset + uint64(done))
		args.Words(uint32(len(data)), how, uint32(len(data)))
		r := &request{proc: procWrite, args: args, payload: data, open: f, results: func(d *xdr.Decoder) { part, n = decodeWrite(d, len(data)) }}
		if err := c.do(ctx, r); err != nil {
			return all, false, err
		}
		if n == 0 && len(data) > 0 {
			return all, false, errNoProgress
		}
		if !all.Stable && part.Verifier != all.Verifier {
			return all, false, nil
		}
		part.Stable = part.Stable && all.Stable
		all, done, ctx = part, done+n, uninterruptible(ctx)
	}
	if all.Stable || !w.Stable {
		return all, true, nil
	}
	committed, err := c.Commit(ctx, f)
	return committed, committed.Verifier == all.Verifier, err
}

func decodeWrite(d *xdr.Decoder, sent int) (written nfs.Written, n int) {
	written.Attr = decodeChange(d).After
	if n = int(d.Uint32()); n > sent {
		d.Failf("%d of %d bytes written", n, sent)
	}
	written.Stable, written.Verifier = d.Uint32() == fileSync, decodeVerifier(d)
	return written, n
}

func (c *client) Commit(ctx context.Context, f nfs.File) (written nfs.Written, err error) {
	args := argsOn(f.Handle)
	args.Uint64(0)
	args.Uint32(0)
	err = c.do(ctx, &request{proc: procCommit, args: args, open: f, results: func(d *xdr.Decoder) {
		written = nfs.Written{Stable: true, Attr: decodeChange(d).After, Verifier: decodeVerifier(d)}
	}})
	return written, err
}
