package fs

import (
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// SetAttr answers chmod, chown, truncate and utimens. The kernel has checked permission.
func (fs *FS) SetAttr(cancel <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	c, n := fs.begin(cancel, &in.InHeader), fs.nodes.get(in.NodeId)
	if err := c.setAttr(n, in); err != nil {
		return c.status(err)
	}
	c = c.uninterruptible()
	attr, err := c.anyAttr(n)
	if err != nil {
		return c.status(err)
	}
	lifetime, err := c.describe(n, attr, &out.Attr)
	out.SetTimeout(lifetime)
	return c.status(err)
}

func (c call) setAttr(n *node, in *fuse.SetAttrIn) error {
	if c.fs.options.ReadOnly {
		return syscall.EROFS
	}
	set := nfs.SetAttr{
		Size:  given(in.GetSize()),
		Atime: timeToSet(in.Valid, fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
		Mtime: timeToSet(in.Valid, fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
	}
	change := owners.Change{UID: given(in.GetUID()), GID: given(in.GetGID()), Mode: given(in.GetMode())}

	// Data sent afterwards would undo a new size or mtime, or be refused to a former owner.
	if f := n.openFile(); f != nil && (set != nfs.SetAttr{} || c.fs.owners == nil) {
		var then *nfs.SetAttr
		if set.Size == nil && change == (owners.Change{}) {
			then = &set
		}
		if done, err := f.commitThen(c, then); done || err != nil {
			return err
		}
	}
	attr, err := c.anyAttr(n)
	if err != nil {
		return err
	}
	if change != (owners.Change{}) {
		if c, err = c.changeOwner(n, attr, change, &set); err != nil {
			return err
		}
	}
	if set == (nfs.SetAttr{}) {
		return nil
	}
	if set.Size == nil {
		return c.sendAttr(n, set, in)
	}
	if f := n.openFile(); f != nil {
		defer f.withReads(func(r *recentReads) { r.goneBefore = now() }) // the kernel drops them all
	}
	return c.growing(n, *set.Size, func() error { return c.sendAttr(n, set, in) })
}

func given[T any](value T, ok bool) *T {
	if !ok {
		return nil
	}
	return &value
}

func timeToSet(valid, setBit, nowBit uint32, sec uint64, nsec uint32) *nfs.SetTime {
	return given(nfs.SetTime{Now: valid&nowBit != 0, Time: nfs.Time{Sec: int64(sec), Nsec: nsec}}, valid&setBit != 0)
}

// changeOwner stores an emulated chown or chmod, and adds to set what the server
// must do. It returns the call to go on with.
func (c call) changeOwner(n *node, attr nfs.Attr, change owners.Change, set *nfs.SetAttr) (call, error) {
	fs := c.fs
	owner, err := c.ownerOf(n, attr)
	if err != nil {
		return c, err
	}
	change.UID = unlessSubstitute(change.UID, owner.UID, fs.namespace.ShowUID)
	change.GID = unlessSubstitute(change.GID, owner.GID, fs.namespace.ShowGID)
	if fs.owners == nil {
		if change.Mode != nil && change.UID == nil && change.GID == nil && *change.Mode != attr.Mode && *change.Mode|attr.Mode&setIDBit == attr.Mode {
			c.caller.Uid = 0 // the kernel clears these bits for any writer, the server only for the owner
		}
		return c, fs.nativeChange(attr, change, set)
	}

	c = c.uninterruptible()
	generation := fs.owners.Generation()
	if err := fs.owners.Set(c.context(), nfs.Entry{Handle: n.handle(), Attr: attr}, owner, change); err != nil {
		return c, err
	}
	owner.UID, owner.GID, owner.Mode = valueOr(change.UID, owner.UID), valueOr(change.GID, owner.GID), valueOr(change.Mode, owner.Mode)
	fs.rememberOwner(n, owner, generation)

	// Other nodes read the record again when they see ctime move.
	switch {
	case !fs.owners.Owns(attr):
	case attr.Type != nfs.Symlink:
		set.Mode = new(fs.owners.RealMode(attr.Type, owner.Mode))
	case attr.UID != nfs.UnknownID:
		set.UID = &attr.UID // a symlink has no mode, and Ganesha ignores its times
	case set.Atime == nil:
		set.Atime = &nfs.SetTime{Time: attr.Atime}
	}
	return c, nil
}

// unlessSubstitute drops an id that only repeats the substitute shown for an unmapped one.
func unlessSubstitute(id *uint32, current uint32, show func(uint32) uint32) *uint32 {
	if id != nil && *id != current && *id == show(current) {
		return nil
	}
	return id
}

func valueOr(value *uint32, fallback uint32) uint32 {
	if value == nil {
		return fallback
	}
	return *value
}

func (c call) sendAttr(n *node, set nfs.SetAttr, in *fuse.SetAttrIn) error {
	fs := c.fs
	fh, _ := in.GetFh()
	h := fs.opens.handle(fh)
	var attr nfs.Attr
	askedAt := now()
	err := c.ask(func(ctx context.Context) (err error) {
		if set.GID != nil {
			cred := auth.CredOf(ctx, auth.Cred{})
			cred.Groups = append(cred.Groups, *set.GID)
			ctx = auth.WithCred(ctx, cred)
		}
		target := nfs.File{Handle: n.handle()}
		if h != nil && h.writable && set.Size != nil {
			target = h.file.target() // ftruncate needs no permission but its open
		}
		if h.lost() {
			return syscall.EIO
		}
		attr, err = fs.client.SetAttr(ctx, target, set)
		return err
	}, n)
	if err != nil {
		fs.touched(n) // a part of it may have been done
		if (set.UID != nil || set.GID != nil) && nfs.Errno(err) == syscall.EACCES {
			return syscall.EPERM
		}
		return err
	}
	if set.Size == nil {
		fs.learn(n, attr, askedAt, byOurChange)
	} else {
		fs.learn(n, attr, askedAt, byOurResize)
	}
	if fs.owners == nil && !stored(set, attr) {
		fs.invalidateAttr(n)
		return syscall.EPERM
	}
	return nil
}
