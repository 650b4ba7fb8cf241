package server

import (
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/server/export"
)

func (c *compound) exchangeID(op *wire.ExchangeID) error {
	// A client reclaims only from a server whose owner and scope it knows (RFC 8881 section 8.4.2.1).
	op.Res.OwnerMajorID = fmt.Sprintf("fusenfs-%x", string(c.tree.RootHandle()))
	op.Res.Scope = op.Res.OwnerMajorID
	return c.clients.ExchangeID(op)
}

func (c *compound) reclaimComplete(op *wire.ReclaimComplete) error {
	if op.OneFS { // concerns migration only
		return nil
	}
	return c.clients.ReclaimComplete(c.request.Client)
}

func (c *compound) testStateID(op *wire.TestStateID) error {
	for _, id := range op.StateIDs {
		op.Res = append(op.Res, c.statusOf(op, c.clients.Test(c.request.Client, id)))
	}
	return nil
}

func (c *compound) downgrade(file *export.File, op *wire.OpenDowngrade) (err error) {
	if op.Deny != 0 {
		return nfs.ErrInval
	}
	op.Res, err = c.clients.Downgrade(c.request.Client, c.current.resolve(op.StateID), file, nfs.Access(op.Access&wire.ShareBoth))
	c.current.stateID = op.Res
	return err
}

func (c *compound) close(file *export.File, op *wire.Close) error {
	id := c.current.resolve(op.StateID)
	op.Res, c.current.stateID = wire.InvalidStateID, wire.InvalidStateID
	return c.clients.Close(c.request.Client, id, file)
}

func (c *compound) lock(file *export.File, op *wire.Lock) error {
	op.StateID = c.current.resolve(op.StateID)
	err := c.clients.Lock(c.request.Client, file, op)
	c.current.stateID = op.Res
	return err
}

func (c *compound) testLock(file *export.File, op *wire.LockT) error {
	if err := file.NeedRegular(); err != nil {
		return err
	}
	return c.clients.TestLock(c.request.Client, file, op)
}

func (c *compound) unlock(file *export.File, op *wire.LockU) error {
	op.StateID = c.current.resolve(op.StateID)
	err := c.clients.Unlock(c.request.Client, file, op)
	c.current.stateID = op.Res
	return err
}
