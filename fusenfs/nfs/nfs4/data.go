package nfs4

import (
	"context"
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// maxCopy keeps one COPY well within timeo and the lease.
const maxCopy = 64 << 20

// maxUnstableRounds bounds the repeats of a write that the server keeps losing before its COMMIT.
const maxUnstableRounds = 8

var errNeverStable = errors.New("the server's write verifier changes between every write and its COMMIT")

func (c *client) Read(ctx context.Context, f nfs.File, offset uint64, buf []byte) (n int, eof bool, err error) {
	for n < len(buf) && !eof {
		op := &wire.Read{Offset: offset + uint64(n)}
		r := &request{ops: []wire.Op{&wire.PutFH{Handle: f.Handle}, op}, main: op, bulky: true}
		r.uses = []use{{file: f, stateID: &op.StateID, needs: nfs.ReadAccess}}
		r.prepare = func() error {
			op.Count = min(uint32(len(buf)-n), c.session.limits.MaxResponse-overhead)
			return nil
		}
		r.consume = func() { copy(buf[n:], op.Res.Data) }
		if err := c.do(ctx, r); err != nil {
			return 0, false, err
		}
		got := len(op.Res.Data)
		if eof = op.Res.EOF; got > int(op.Count) || got == 0 && !eof {
			return 0, false, fmt.Errorf("%w: a READ of %d bytes brought %d", xdr.ErrMalformed, op.Count, got)
		}
		n += got
	}
	return n, eof, nil
}

func (c *client) Write(ctx context.Context, f nfs.File, w nfs.Write) (nfs.Written, error) {
	w.Stable = w.Stable || w.Then != nil
	for range maxUnstableRounds {
		written, err := c.writeAll(ctx, f, w)
		if err != nil || written.Stable || !w.Stable {
			return written, err
		}
		// The server did less than it must (RFC 8881, section 18.32.3).
		committed, err := c.Commit(inspecting(ctx), f)
		if err != nil || committed.Verifier == written.Verifier {
			written.Stable = true
			return written, err
		}
	}
	return nfs.Written{}, errNeverStable
}

// writeAll goes on after a short write. It reports the verifier of the first piece
// that is not stable, so a reboot between two pieces shows at COMMIT.
func (c *client) writeAll(ctx context.Context, f nfs.File, w nfs.Write) (nfs.Written, error) {
	written := nfs.Written{Stable: true}
	for {
		op, attr, err := c.writeOnce(ctx, f, w)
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
			return written, nil
		}
		ctx = inspecting(ctx)
	}
}

func (c *client) writeOnce(ctx context.Context, f nfs.File, w nfs.Write) (*wire.Write, *nfs.Attr, error) {
	op, attrs := &wire.Write{Offset: w.Offset}, getAttrs()
	if w.Stable {
		op.Stable = wire.FileSync
	}
	r := &request{ops: []wire.Op{&wire.PutFH{Handle: f.Handle}, op, attrs}, main: op, mutates: true}
	r.uses = []use{{file: f, stateID: &op.StateID}}
	r.prepare = func() error {
		op.Data = w.Data[:min(len(w.Data), int(c.session.limits.MaxRequest-overhead))]
		return nil
	}
	if w.Then != nil {
		then, u := setAttrOp(f, *w.Then)
		r.ops, r.uses = []wire.Op{r.ops[0], op, then, attrs}, append(r.uses, u)
		r.main, r.name = nil, wire.OpWrite
	}
	if err := c.do(ctx, r); err != nil {
		return nil, nil, err
	}
	if w.Then == nil {
		return op, r.optionalAttr(attrs), nil
	}
	attr, err := attrOf(&attrs.Res)
	return op, &attr, err
}

func (c *client) Commit(ctx context.Context, f nfs.File) (nfs.Written, error) {
	op, attrs := &wire.Commit{}, getAttrs()
	r := &request{ops: []wire.Op{&wire.PutFH{Handle: f.Handle}, op, attrs}, main: op, uses: []use{{file: f}}}
	if err := c.do(ctx, r); err != nil {
		return nfs.Written{}, err
	}
	return nfs.Written{Stable: true, Verifier: op.Res, Attr: r.optionalAttr(attrs)}, nil
}

func (c *client) Seek(ctx context.Context, f nfs.File, offset uint64, hole bool) (uint64, error) {
	if c.minor < 2 {
		return 0, nfs.ErrNotSupp
	}
	op := &wire.Seek{Offset: offset, What: wire.ContentData}
	if hole {
		op.What = wire.ContentHole
	}
	uses := []use{{file: f, stateID: &op.StateID, needs: nfs.ReadAccess}}
	if err := c.do(ctx, &request{ops: []wire.Op{&wire.PutFH{Handle: f.Handle}, op}, main: op, uses: uses}); err != nil {
		return 0, err
	}
	if op.Res.EOF && !hole {
		return 0, nfs.ErrNXIO
	}
	return op.Res.Offset, nil
}

func (c *client) Allocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	if c.minor < 2 {
		return nfs.Attr{}, nfs.ErrNotSupp
	}
	op := &wire.Allocate{Range: wire.Range{Offset: offset, Length: length}}
	return c.change(ctx, op, use{file: f, stateID: &op.StateID})
}

func (c *client) Deallocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	if c.minor < 2 {
		return nfs.Attr{}, nfs.ErrNotSupp
	}
	op := &wire.Deallocate{Allocate: wire.Allocate{Range: wire.Range{Offset: offset, Length: length}}}
	return c.change(ctx, op, use{file: f, stateID: &op.StateID})
}

func (c *client) Copy(ctx context.Context, from nfs.File, fromOffset uint64, to nfs.File, toOffset, length uint64) (uint64, error) {
	if c.minor < 2 {
		return 0, nfs.ErrNotSupp
	}
	if length == 0 {
		return 0, nil // which to the server would mean all
	}
	op := &wire.Copy{FromOffset: fromOffset, ToOffset: toOffset, Count: min(length, maxCopy), Consecutive: true, Synchronous: true}
	commit := &wire.Commit{}
	r := &request{
		ops:  []wire.Op{&wire.PutFH{Handle: from.Handle}, &wire.SaveFH{}, &wire.PutFH{Handle: to.Handle}, op, commit},
		name: wire.OpCopy, mutates: true,
		uses: []use{{file: from, stateID: &op.From}, {file: to, stateID: &op.To}},
	}
	for range maxUnstableRounds {
		switch err := c.do(ctx, r); {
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
