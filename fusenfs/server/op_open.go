package server

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/server/export"
)

func (c *compound) open(current *export.File, op *wire.Open) (err error) {
	access, reclaim := nfs.Access(op.Access&wire.ShareBoth), op.Claim == wire.ClaimPrevious
	underDelegation := op.Claim == wire.ClaimDelegateCurrent || op.Claim == wire.ClaimDelegateCurrentFH
	switch {
	case access == 0 || op.Deny > wire.ShareBoth || op.Create && op.Claim != wire.ClaimNull:
		return nfs.ErrInval
	case op.Deny != 0 || op.Claim == wire.ClaimDelegatePrevious || op.Claim == wire.ClaimDelegatePreviousFH:
		return nfs.ErrNotSupp
	}
	if err := c.clients.MayOpen(c.request.Client, reclaim); err != nil {
		return err
	}
	created := false
	if op.Claim == wire.ClaimNull || op.Claim == wire.ClaimDelegateCurrent {
		var file *export.File
		file, created, err = c.openByName(current, op)
		if err := c.setCurrent(file, err); err != nil {
			return err
		}
	}
	file := c.current.file
	if err := file.Type().NeedRegular(); err != nil {
		return err
	}
	if !created && !reclaim && !mayOpen(file, access) {
		return nfs.ErrAccess
	}
	if underDelegation {
		if err := c.clients.CheckDelegation(c.request.Client, op.Delegation, file.Handle()); err != nil {
			return err
		}
	}
	if access&nfs.WriteAccess != 0 {
		if err := c.mayOpenToWrite(file, created, reclaim); err != nil {
			return err
		}
	}
	// Of the attributes of an unchecked create, only a size of zero applies to a file that exists.
	if op.Create && !created && op.Attrs.Mask.Has(wire.AttrSize) && op.Attrs.Size == 0 {
		if access&nfs.WriteAccess == 0 {
			return nfs.ErrInval
		}
		if err := file.SetAttr(&c.changes, nfs.SetAttr{Size: &op.Attrs.Size}); err != nil {
			return err
		}
		op.Res.AttrSet = wire.BitmapOf(wire.AttrSize)
	}
	op.Res.StateID, err = c.clients.Open(c.request.Client, op.Owner.Name, file, access)
	op.Res.Flags, c.current.stateID = wire.OpenLocktypePOSIX|wire.OpenMayNotifyLock, op.Res.StateID
	if err == nil {
		c.delegate(file, op, access == nfs.ReadAccess && !op.Create && !reclaim && !underDelegation)
	}
	return err
}

// delegate gives a reason for a refusal only to a client that has said what it wants (RFC 8881 section 18.16.3).
func (c *compound) delegate(file *export.File, op *wire.Open, plainRead bool) {
	switch want := op.Access & wire.WantMask; {
	case plainRead && (want == 0 || want == wire.WantRead || want == wire.WantAny):
		if c.clients.Delegate(c.request.Client, file, op); want == 0 && op.Res.DelegateType == wire.DelegateNoneExt {
			op.Res.DelegateType = wire.DelegateNone
		}
	case want == wire.WantNoDelegation:
		op.Res.DelegateType, op.Res.Why = wire.DelegateNoneExt, wire.WhyNotWanted
	case want != 0:
		op.Res.DelegateType, op.Res.Why = wire.DelegateNoneExt, wire.WhyNotSupported
	}
}

func mayOpen(file *export.File, access nfs.Access) bool {
	readable := access&nfs.ReadAccess == 0 || file.Allows(unix.R_OK) || file.Allows(unix.X_OK) // to run it, a client reads it
	return readable && (access&nfs.WriteAccess == 0 || file.Allows(unix.W_OK))
}

func (c *compound) openByName(dir *export.File, op *wire.Open) (file *export.File, created bool, err error) {
	if op.Create {
		if file, err = c.createFile(dir, op); !errors.Is(err, unix.EEXIST) || op.Mode == wire.Guarded {
			return file, err == nil, err
		}
	}
	change := dir.ChangeAttr()
	op.Res.Change = changeInfo(export.Change{Before: change, After: change})
	file, err = dir.Lookup(op.Name)
	if op.Create && errors.Is(err, unix.ENOENT) {
		return nil, false, wire.ErrDelay // removed just now, so the next attempt can create it
	} else if err != nil || !op.Create || op.Mode == wire.Unchecked {
		return file, false, err
	}
	atime, mtime := verifierTimes(op.Verifier)
	if attr, err := file.Attr(); err != nil || attr.Atime != atime.Time || attr.Mtime != mtime.Time {
		file.Release()
		return nil, false, nfs.ErrExist
	}
	return file, true, nil // by an earlier attempt of this request
}

func (c *compound) createFile(dir *export.File, op *wire.Open) (*export.File, error) {
	set, err := parseSet(&op.Attrs)
	if err != nil {
		return nil, err
	}
	attrSet := op.Attrs.Mask
	if op.Mode == wire.Exclusive || op.Mode == wire.Exclusive41 {
		if !attrSet.Without(exclusiveAttrs).Empty() {
			return nil, nfs.ErrInval
		}
		// Naming the attributes that hold the verifier makes the client set them (RFC 8881 section 18.16.4).
		set.Atime, set.Mtime = verifierTimes(op.Verifier)
		attrSet = attrSet.Or(wire.BitmapOf(wire.AttrTimeAccess, wire.AttrTimeModify))
	}
	file, change, err := dir.Create(&c.changes, op.Name, nfs.Object{Type: nfs.Regular, Set: set})
	if op.Res.Change = changeInfo(change); err == nil || op.Mode != wire.Unchecked {
		op.Res.AttrSet = attrSet
	}
	return file, err
}

// verifierTimes drops the top bits, for filesystems whose times end in 2038.
func verifierTimes(v nfs.Verifier) (atime, mtime *nfs.SetTime) {
	timeOf := func(b []byte) *nfs.SetTime {
		return &nfs.SetTime{Time: nfs.Time{Sec: int64(binary.BigEndian.Uint32(b) &^ (1 << 31))}}
	}
	return timeOf(v[:4]), timeOf(v[4:])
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
