package openstate

import (
	"context"
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// doWithSpace runs a call once more if the server may have had no room only because of us. A removed file keeps
// its space until its CLOSE and the return of its delegation have arrived, and those wait for a COMPOUND to share.
func (t *Table) doWithSpace(ctx context.Context, c *call) error {
	if !slices.ContainsFunc(c.Ops, needsSpace) {
		return t.do(ctx, c)
	}
	t.mu.Lock()
	holdsBack := len(t.closing) > 0 || len(t.delegations.returning) > 0
	t.mu.Unlock()
	err := t.do(ctx, c)
	if !holdsBack || c.Recalled || !errors.Is(err, nfs.ErrNoSpc) && !errors.Is(err, nfs.ErrDQuot) {
		return err
	}
	if t.FlushCloses(ctx) != nil || t.flushReturns(ctx, func(*delegation) bool { return true }) != nil {
		return err
	}
	t.session.Reconsider(c.Request)
	return t.do(ctx, c)
}

// needsSpace leaves out COMMIT, since a second one could succeed although the data is gone.
func needsSpace(op wire.Op) bool {
	switch op := op.(type) {
	case *wire.Write, *wire.Allocate, *wire.Copy, *wire.SetAttr, *wire.SetXattr, *wire.Create, *wire.Link, *wire.Rename:
		return true
	case *wire.Open:
		return op.Create
	}
	return false
}
