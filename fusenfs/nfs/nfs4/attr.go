package nfs4

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/openstate"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

var (
	// essentialAttrs are those that nothing can stand in for.
	essentialAttrs = wire.BitmapOf(wire.AttrType, wire.AttrChange, wire.AttrSize, wire.AttrFSID, wire.AttrFileID)
	fileAttrs      = essentialAttrs.Or(wire.BitmapOf(
		wire.AttrMode, wire.AttrNumLinks, wire.AttrOwner, wire.AttrOwnerGroup, wire.AttrRawDev, wire.AttrSpaceUsed,
		wire.AttrTimeAccess, wire.AttrTimeCreate, wire.AttrTimeMetadata, wire.AttrTimeModify))
	limitAttrs = wire.BitmapOf(wire.AttrLeaseTime, wire.AttrMaxFileSize, wire.AttrMaxName, wire.AttrMaxRead, wire.AttrMaxWrite)
	spaceAttrs = wire.BitmapOf(wire.AttrFilesAvail, wire.AttrFilesFree, wire.AttrFilesTotal,
		wire.AttrSpaceAvail, wire.AttrSpaceFree, wire.AttrSpaceTotal)
)

func getAttrs() *wire.GetAttr { return &wire.GetAttr{Request: fileAttrs} }

func attrOf(a *wire.Attrs) (nfs.Attr, error) {
	if a.Undecoded || a.Mask.And(essentialAttrs) != essentialAttrs {
		return nfs.Attr{}, fmt.Errorf("%w: the server sent attributes %x when asked for %x", xdr.ErrMalformed, a.Mask, fileAttrs)
	}
	if a.Type < nfs.Regular || a.Type > nfs.FIFO {
		return nfs.Attr{}, fmt.Errorf("%w: %d is not a type of file", xdr.ErrMalformed, a.Type)
	}
	attr := nfs.Attr{
		Type: a.Type, Mode: a.Mode & 0o7777, Nlink: a.NumLinks, UID: parseID(a.Owner), GID: parseID(a.OwnerGroup),
		UserName: hashName(a.Owner), GroupName: hashName(a.OwnerGroup),
		RdevMajor: a.RawDev.Major, RdevMinor: a.RawDev.Minor, Size: a.Size, Used: a.SpaceUsed,
		FSID: a.FSID, FileID: a.FileID, Change: a.Change,
		Atime: a.TimeAccess, Mtime: a.TimeModify, Ctime: a.TimeMetadata, Birth: a.TimeCreate,
	}
	if !a.Mask.Has(wire.AttrNumLinks) {
		attr.Nlink = 1
	}
	return attr, nil
}

func attrsToSet(set nfs.SetAttr) (a wire.Attrs) {
	if set.Size != nil {
		a.Mask.Set(wire.AttrSize)
		a.Size = *set.Size
	}
	if set.Mode != nil {
		a.Mask.Set(wire.AttrMode)
		a.Mode = *set.Mode & 0o7777
	}
	if set.UID != nil {
		a.Mask.Set(wire.AttrOwner)
		a.Owner = strconv.FormatUint(uint64(*set.UID), 10)
	}
	if set.GID != nil {
		a.Mask.Set(wire.AttrOwnerGroup)
		a.OwnerGroup = strconv.FormatUint(uint64(*set.GID), 10)
	}
	if set.Atime != nil {
		a.Mask.Set(wire.AttrTimeAccessSet)
		a.TimeAccessSet = *set.Atime
	}
	if set.Mtime != nil {
		a.Mask.Set(wire.AttrTimeModifySet)
		a.TimeModifySet = *set.Mtime
	}
	return a
}

// optionalAttr returns the attributes that came with r, or nil.
func optionalAttr(r *session.Request, op *wire.GetAttr) *nfs.Attr {
	if r.Succeeded(op) {
		if attr, err := attrOf(&op.Res); err == nil {
			return &attr
		}
	}
	return nil
}

// attrAfter returns the attributes that came with r, or else asks for them.
func (c *client) attrAfter(ctx context.Context, r *session.Request, op *wire.GetAttr, h nfs.Handle) (nfs.Attr, error) {
	if r.Succeeded(op) {
		return attrOf(&op.Res)
	}
	return c.GetAttr(uninterruptible(ctx), h)
}

func (c *client) GetAttr(ctx context.Context, h nfs.Handle) (nfs.Attr, error) {
	op := getAttrs()
	if err := c.opens.Do(ctx, session.On(h, op)); err != nil {
		return nfs.Attr{}, err
	}
	return attrOf(&op.Res)
}

// setAttrOp returns a SETATTR and its use of f. Only a change of size takes a stateid.
func setAttrOp(f nfs.File, set nfs.SetAttr) (*wire.SetAttr, openstate.Use) {
	op := &wire.SetAttr{Attrs: attrsToSet(set)}
	if set.Size == nil {
		return op, openstate.Use{File: f}
	}
	return op, openstate.Use{File: f, StateID: &op.StateID, Needs: nfs.WriteAccess, Range: wire.Range{Offset: *set.Size, Length: nfs.ToEnd}}
}

func (c *client) SetAttr(ctx context.Context, f nfs.File, set nfs.SetAttr) (nfs.Attr, error) {
	op, use := setAttrOp(f, set)
	if set.UID == nil || *set.UID != nfs.UnknownID {
		if attr, err := c.change(ctx, op, use); !errors.Is(err, nfs.ErrBadOwner) {
			return attr, err
		}
	}
	return c.setAttrKeepingOwner(ctx, f, set)
}

// change runs one operation on a file and returns its new attributes.
func (c *client) change(ctx context.Context, op wire.Op, use openstate.Use) (nfs.Attr, error) {
	attrs := getAttrs()
	r := session.On(use.File.Handle, op, attrs)
	r.Mutates = true
	if err := c.opens.Do(ctx, r, use); err != nil {
		return nfs.Attr{}, err
	}
	return c.attrAfter(ctx, r, attrs, use.File.Handle)
}

func (c *client) StatFS(ctx context.Context, h nfs.Handle) (nfs.FSStat, error) {
	op := &wire.GetAttr{Request: spaceAttrs}
	if err := c.opens.Do(ctx, session.On(h, op)); err != nil {
		return nfs.FSStat{}, err
	}
	a := &op.Res
	return nfs.FSStat{
		TotalBytes: a.SpaceTotal, FreeBytes: a.SpaceFree, AvailBytes: a.SpaceAvail,
		TotalFiles: a.FilesTotal, FreeFiles: a.FilesFree, AvailFiles: a.FilesAvail,
	}, nil
}
