package server

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/server/export"
)

// executeOn runs an operation on the current file.
func (c *compound) executeOn(file *export.File, op wire.Op) (err error) {
	switch op := op.(type) {
	case *wire.GetFH:
		op.Res = file.Handle()
		return nil
	case *wire.SaveFH:
		return c.saved.copyFrom(c.current)
	case *wire.Lookup:
		return c.setCurrent(file.Lookup(op.Name))
	case *wire.LookupP:
		return c.setCurrent(file.Parent())
	case *wire.SecInfo:
		op.Res = flavors
		return c.secInfo(file.Lookup(op.Name))
	case *wire.SecInfoNoName:
		if op.Res = flavors; op.Parent {
			return c.secInfo(file.Parent())
		}
		return c.secInfo(nil, nil)
	case *wire.Access:
		return c.access(file, op)
	case *wire.GetAttr:
		return c.getAttrs(file, op.Request, &op.Res)
	case *wire.SetAttr:
		return c.setAttr(file, op)
	case *wire.Verify:
		return c.verify(file, op.Attrs, nil, wire.ErrNotSame)
	case *wire.NVerify:
		return c.verify(file, op.Attrs, wire.ErrSame, nil)
	case *wire.ReadLink:
		op.Res, err = file.Target()
		return err
	case *wire.ReadDir:
		return c.readDir(file, op)
	case *wire.Create:
		return c.create(file, op)
	case *wire.Link:
		return c.link(file, op)
	case *wire.Remove:
		return c.remove(file, op)
	case *wire.Rename:
		return c.rename(file, op)
	case *wire.Open:
		return c.open(file, op)
	case *wire.OpenDowngrade:
		return c.downgrade(file, op)
	case *wire.Close:
		return c.close(file, op)
	case *wire.Lock:
		op.StateID = c.current.resolve(op.StateID)
		err = c.clients.Lock(c.request.Client, file, op)
		c.current.stateID = op.Res
		return err
	case *wire.LockT:
		return c.clients.TestLock(c.request.Client, file, op)
	case *wire.LockU:
		op.StateID = c.current.resolve(op.StateID)
		err = c.clients.Unlock(c.request.Client, file, op)
		c.current.stateID = op.Res
		return err
	case *wire.Read:
		return c.read(file, op)
	case *wire.Write:
		return c.write(file, op)
	case *wire.Commit:
		return c.commit(file, op)
	case *wire.Seek:
		return c.seek(file, op)
	case *wire.Allocate:
		return c.changeSpace(op, file.Allocate)
	case *wire.Deallocate:
		return c.changeSpace(&op.Allocate, file.Deallocate)
	case *wire.Copy:
		return c.copy(file, op)
	}
	return nfs.ErrNotSupp
}
