package nfs4

import (
	"context"
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/openstate"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// maxCopy keeps one COPY well within timeo and the lease.
const maxCopy = 64 << 20

// maxUnstableRounds bounds the repeats of a write that the server keeps losing before its COMMIT.
const maxUnstableRounds = 8

var errNeverStable = errors.New("the server's write verifier changes between every write and its COMMIT")

func (c *client) Open(ctx context.Context, f nfs.File, access nfs.Access) (_ nfs.File, attr nfs.Attr, err error) {
	p, ctx := c.takePiggyback(ctx, f.Handle)
	fresh, attrs := f.Open == 0, getAttrs()
	if fresh {
		if f.Open, err = c.opens.Add(ctx, f.Handle, access); err != nil {
			return nfs.File{}, nfs.Attr{}, err
		}
	}
	var r *session.Request
	var adopt func(nfs.Attr)
	err = p.around(ctx, func(ctx context.Context, steps session.Steps) (err error) {
		steps, adopt = p.withDelegate(steps)
		r, err = c.opens.Open(ctx, f, access, attrs, steps)
		return err
	})
	if err == nil {
		attr, err = c.attrAfter(ctx, r, attrs, f.Handle)
	}
	if err != nil {
		if fresh {
			c.Close(f)
		}
		return nfs.File{}, nfs.Attr{}, err
	}
	adopt(attr)
	return f, attr, nil
}

func (c *client) Close(f nfs.File) { c.opens.Close(f) }

func (c *client) Read(ctx context.Context, f nfs.File, offset uint64, buf []byte) (n int, eof bool, err error) {
	return nfs.Fill(ctx, c, f, offset, buf)
}

func (c *client) Borrow(ctx context.Context, f nfs.File, offset uint64, length int) (loan nfs.Loan, err error) {
	op := &wire.Read{Offset: offset}
	r := session.On(f.Handle, op)
	r.Bulky = true
	r.Fit = func(_, reply uint32) { op.Count = min(uint32(length), reply) }
	r.Keep = func(memory *rpc.Buffer) { loan.Memory = memory }
	use := openstate.Use{File: f, StateID: &op.StateID, Needs: nfs.ReadAccess, Range: wire.Range{Offset: offset, Length: uint64(length)}}
	use.Shorten = func(length uint64) { op.Count = min(op.Count, uint32(length)) }
	if err := c.opens.Do(ctx, r, use); err != nil {
		return nfs.Loan{}, err
	}
	loan.Data, loan.EOF = op.Res.Data, op.Res.EOF
	if got := len(loan.Data); got > int(op.Count) || got == 0 && !loan.EOF {
		return nfs.Loan{}, fmt.Errorf("%w: a READ of %d bytes brought %d", xdr.ErrMalformed, op.Count, got)
	}
	return loan, nil
}

func (c *client) Write(ctx context.Context, f nfs.File, w nfs.Write) (nfs.Written, error) {
	p, ctx := c.takePiggyback(ctx, f.Handle)
	w.Stable = w.Stable || w.Then != nil
	for range maxUnstableRounds {
		written, err := c.writeAll(ctx, p, f, w)
		if p = nil; err != nil || written.Stable || !w.Stable {
			return written, err
		}
		// The server did less than it must (RFC 8881, section 18.32.3).
		committed, err := c.Commit(uninterruptible(ctx), f)
		if err != nil || committed.Verifier == written.Verifier {
			written.Stable = true
			return written, err
		}
	}
	return nfs.Written{}, errNeverStable
}

// writeAll goes on after a short write. It reports the verifier of the first piece
// that is not stable, so a reboot between two pieces shows at COMMIT. p goes with the first piece.
func (c *client) writeAll(ctx context.Context, p *piggyback, f nfs.File, w nfs.Write) (nfs.Written, error) {
	written := nfs.Written{Stable: true}
	for {
		op, attr, err := c.writeOnce(ctx, p, f, w)
		if err != nil {
			return nfs.Written{}, err
		}
		count := int(op.Res.Count)
		if count > len(op.Data) || count == 0 && len(op.Data) > 0 {
			return nfs.Written{}, fmt.Errorf("%w: a WRITE of %d bytes wrote %d", xdr.ErrMalformed, len(op.Data), count)
		}
		if written.Attr = attr; written.Stable {
			written.Stable, written.Verifier = op.Res.Committed == wire.FileSync, op.Res.Verifier
		}
		if w.Offset, w.Data = w.Offset+uint64(count), w.Data[count:]; len(w.Data) == 0 {
			if written.Stable {
				p.finishFollowUp()
			}
			return written, nil
		}
		ctx, p = uninterruptible(ctx), nil
	}
}

func (c *client) writeOnce(ctx context.Context, p *piggyback, f nfs.File, w nfs.Write) (*wire.Write, *nfs.Attr, error) {
	op, attrs := &wire.Write{Offset: w.Offset}, getAttrs()
	if w.Stable {
		op.Stable = wire.FileSync
	}
	r, uses := session.On(f.Handle, op, attrs), []openstate.Use{{
		File: f, StateID: &op.StateID, Range: wire.Range{Offset: w.Offset, Length: uint64(len(w.Data))},
		Shorten: func(length uint64) { op.Data = op.Data[:min(len(op.Data), int(length))] },
	}}
	r.Mutates = true
	r.Fit = func(call, _ uint32) { op.Data = w.Data[:min(len(w.Data), int(call))] }
	if w.Then != nil {
		then, use := setAttrOp(f, *w.Then)
		r.Ops, uses = []wire.Op{r.Ops[0], op, then, attrs}, append(uses, use)
		r.Main, r.Name = nil, wire.OpWrite
	}
	err := p.around(ctx, func(ctx context.Context, steps session.Steps) error {
		r.Steps = steps
		return c.opens.Do(ctx, r, uses...)
	})
	if err != nil {
		return nil, nil, err
	}
	if w.Then == nil {
		return op, optionalAttr(r, attrs), nil
	}
	attr, err := attrOf(&attrs.Res)
	return op, &attr, err
}

func (c *client) Commit(ctx context.Context, f nfs.File) (nfs.Written, error) {
	op, attrs := &wire.Commit{}, getAttrs()
	r := session.On(f.Handle, op, attrs)
	if err := c.opens.Do(ctx, r, openstate.Use{File: f}); err != nil {
		return nfs.Written{}, err
	}
	return nfs.Written{Stable: true, Verifier: op.Res, Attr: optionalAttr(r, attrs)}, nil
}

func (c *client) Allocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	op := &wire.Allocate{Range: wire.Range{Offset: offset, Length: length}}
	return c.change(ctx, op, openstate.Use{File: f, StateID: &op.StateID, Range: op.Range})
}

func (c *client) Deallocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	op := &wire.Deallocate{Allocate: wire.Allocate{Range: wire.Range{Offset: offset, Length: length}}}
	return c.change(ctx, op, openstate.Use{File: f, StateID: &op.StateID, Range: op.Range})
}

func (c *client) Copy(ctx context.Context, from nfs.File, fromOffset uint64, to nfs.File, toOffset, length uint64) (uint64, error) {
	if length == 0 {
		return 0, nil // which to the server would mean all
	}
	op := &wire.Copy{FromOffset: fromOffset, ToOffset: toOffset, Count: min(length, maxCopy), Consecutive: true, Synchronous: true}
	commit := &wire.Commit{}
	r := session.On(from.Handle, &wire.SaveFH{}, &wire.PutFH{Handle: to.Handle}, op, commit)
	r.Main, r.Name, r.Mutates = nil, wire.OpCopy, true
	uses := []openstate.Use{
		{File: from, StateID: &op.From, Range: wire.Range{Offset: fromOffset, Length: op.Count}},
		{File: to, StateID: &op.To, Range: wire.Range{Offset: toOffset, Length: op.Count}},
	}
	for range maxUnstableRounds {
		switch err := c.opens.Do(ctx, r, uses...); {
		case err != nil:
			return 0, err
		case len(op.Res.Callback) > 0 || op.Res.Count > op.Count:
			return 0, fmt.Errorf("%w: the result is not that of a synchronous COPY of %d bytes", xdr.ErrMalformed, op.Count)
		case op.Res.Committed == wire.FileSync || op.Res.Verifier == commit.Res:
			return op.Res.Count, nil
		}
	}
	return 0, errNeverStable
}
