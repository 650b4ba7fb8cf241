package fs

import (
	"context"
	"fmt"
	"slices"
	"syscall"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/tree"
)

const (
	nobody   = 65534
	setIDBit = syscall.S_ISUID | syscall.S_ISGID
)

func toCluster(ids options.IDMap, id uint32) uint32 {
	if mapped, ok := ids.ToCluster(id); ok {
		return mapped
	}
	return nfs.UnknownID
}

func (fs *FS) nativeOwner(attr nfs.Attr) owners.Owner {
	return owners.Owner{UID: toCluster(fs.options.UIDMap, attr.UID), GID: toCluster(fs.options.GIDMap, attr.GID), Mode: attr.Mode}
}

// toServer maps a caller's id. If the map leaves it out, root is the server identity and others are nobody.
func toServer(ids options.IDMap, id, serverIdentity uint32) uint32 {
	mapped, ok := ids.ToServer(id)
	switch {
	case ok:
		return mapped
	case id == 0:
		return serverIdentity
	}
	return nobody
}

// callerCred is the caller as the server knows them. Their supplementary groups
// cannot be looked up, but the kernel has checked them already, so the groups of
// the files at hand stand in.
func (c call) callerCred(about []*node) auth.Cred {
	o := &c.fs.options
	cred := auth.Cred{UID: toServer(o.UIDMap, c.caller.Uid, o.ServerUID), GID: toServer(o.GIDMap, c.caller.Gid, o.ServerGID)}
	for _, n := range about {
		if attr, known := n.lastAttr(); known && c.fs.mayClaimGroup(attr.GID) && !slices.Contains(cred.Groups, attr.GID) {
			cred.Groups = append(cred.Groups, attr.GID)
		}
	}
	return cred
}

// mayClaimGroup and mayClaimUser keep to the ids that the namespace's root could switch to anyway.
func (fs *FS) mayClaimGroup(serverGID uint32) bool {
	gid := toCluster(fs.options.GIDMap, serverGID)
	return fs.namespace.ShowGID(gid) == gid
}

func (fs *FS) mayClaimUser(serverUID uint32) bool {
	uid := toCluster(fs.options.UIDMap, serverUID)
	return fs.namespace.ShowUID(uid) == uid
}

// present returns the context of an NFS call by this caller.
func (c call) present(about []*node) context.Context {
	if c.fs.owners != nil {
		return c.context()
	}
	for _, n := range about {
		if !c.anyone {
			_, _ = c.anyAttr(n) // after a restart the kernel has them and we do not; the call itself reports a failure
		}
	}
	return auth.WithCred(c.context(), c.callerCred(about))
}

// standIn returns the first node's owner, as whom the namespace's root tries again:
// the server knows nothing of its CAP_DAC_OVERRIDE.
func (c call) standIn(about []*node) (auth.Cred, bool) {
	if c.fs.owners != nil || c.caller.Uid != 0 || len(about) == 0 {
		return auth.Cred{}, false
	}
	cred := c.callerCred(about)
	attr, known := about[0].lastAttr()
	if !known || attr.UID == cred.UID || !c.fs.mayClaimUser(attr.UID) {
		return auth.Cred{}, false
	}
	cred.UID = attr.UID
	return cred, true
}

// writerFor picks the identity for an open file's data. No refusal can be retried
// from the background, and servers let an owner do any I/O, so root acts as the owner.
func (c call) writerFor(n *node) writer {
	if c.fs.owners != nil {
		return writer{}
	}
	about := []*node{n}
	cred, ok := c.standIn(about)
	if !ok {
		cred = c.callerCred(about)
	}
	return writer{uid: cred.UID, gid: cred.GID, group: append(cred.Groups, cred.GID)[0]}
}

func (fs *FS) as(ctx context.Context, w writer) context.Context {
	if fs.owners != nil {
		return ctx
	}
	return auth.WithCred(ctx, w.cred())
}

// nativeChange translates a chown or chmod for the server.
func (fs *FS) nativeChange(attr nfs.Attr, change owners.Change, set *nfs.SetAttr) error {
	if change.Mode != nil {
		// On an export that does not squash, this could be a program that runs as real root.
		if attr.Type == nfs.Regular && *change.Mode&^attr.Mode&setIDBit != 0 && !fs.options.NativeSetID {
			return syscall.EPERM
		}
		set.Mode = change.Mode
	}
	var err error
	if set.UID, err = changedID(fs.options.UIDMap, change.UID); err != nil {
		return err
	}
	set.GID, err = changedID(fs.options.GIDMap, change.GID)
	return err
}

func changedID(ids options.IDMap, id *uint32) (*uint32, error) {
	if id == nil {
		return nil, nil
	}
	mapped, ok := ids.ToServer(*id)
	if !ok {
		return nil, syscall.EINVAL
	}
	return &mapped, nil
}

// stored reports whether the server did as asked: under all_squash it may agree and change nothing.
func stored(set nfs.SetAttr, attr nfs.Attr) bool {
	is := func(wanted *uint32, got uint32) bool { return wanted == nil || *wanted == got }
	return is(set.UID, attr.UID) && is(set.GID, attr.GID) && is(set.Mode, attr.Mode)
}

func (fs *FS) applyNativeGroup(ctx context.Context, gid uint32) error {
	serverGID, ok := fs.options.GIDMap.ToServer(gid)
	if !ok {
		return fmt.Errorf("fsGroup %d is outside gidMap: widen the map, or choose another group: %w", gid, nfs.ErrInval)
	}
	root, err := fs.findRoot(ctx)
	if err != nil {
		return err
	}
	return tree.ApplyGroup(ctx, fs.client, root, serverGID)
}
