// Package native is the ownership.Model that leaves owners to the server. Each call presents
// its caller, through uidMap and gidMap, so that kernel NFS clients see the same owners as pods.
package native

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/tree"
)

// Model keeps nothing of its own.
type Model struct {
	Client    nfs.Client
	Root      func(context.Context) (nfs.Entry, error)
	Options   *options.Mount
	Namespace ownership.Namespace
}

// ActsAsCallers is true.
func (*Model) ActsAsCallers() bool { return true }

// Identities presents the caller. Their supplementary groups cannot be looked up, but the
// kernel has checked them already, so the groups of the files at hand stand in. The server
// knows nothing of the CAP_DAC_OVERRIDE of the namespace's root, who therefore tries again
// as the file's owner. Both keep to ids that the namespace's root could switch to anyway.
func (m *Model) Identities(caller ownership.Caller, files iter.Seq[nfs.Attr]) []ownership.Identity {
	o := m.Options
	cred := auth.Cred{UID: callerID(o.UIDMap, caller.UID, o.ServerUID), GID: callerID(o.GIDMap, caller.GID, o.ServerGID)}
	attrs := slices.Collect(files)
	for _, attr := range attrs {
		if attr.UID != cred.UID && shutsOutGroup(attr.Mode) {
			continue
		}
		if gid := toCluster(o.GIDMap, attr.GID); m.Namespace.ShowGID(gid) == gid && !slices.Contains(cred.Groups, attr.GID) {
			cred.Groups = append(cred.Groups, attr.GID)
		}
	}
	if caller.NewGroup != nil {
		cred.Groups = append(cred.Groups, *caller.NewGroup)
	}
	identities := []ownership.Identity{{Cred: &cred}}
	if caller.UID == 0 && len(attrs) > 0 && attrs[0].UID != cred.UID {
		if uid := toCluster(o.UIDMap, attrs[0].UID); m.Namespace.ShowUID(uid) == uid {
			identities = append(identities, ownership.Identity{Cred: &auth.Cred{UID: attrs[0].UID, GID: cred.GID, Groups: cred.Groups}})
		}
	}
	return identities
}

// shutsOutGroup reports whether a mode such as 0705 gives its group less than others. The server
// would then refuse someone whom the kernel has let in, if they were presented as a member.
func shutsOutGroup(mode uint32) bool {
	group, others := mode>>3&0o7, mode&0o7
	return group != others && group&^others == 0
}

// callerID maps a caller's id. If the map leaves it out, root is the server identity and others are nobody.
func callerID(ids options.IDMap, id, serverIdentity uint32) uint32 {
	mapped, ok := ids.ToServer(id)
	switch {
	case ok:
		return mapped
	case id == 0:
		return serverIdentity
	}
	return ownership.Nobody
}

func toCluster(ids options.IDMap, id uint32) uint32 {
	if mapped, ok := ids.ToCluster(id); ok {
		return mapped
	}
	return nfs.UnknownID
}

// Owner translates the file's attributes.
func (m *Model) Owner(_ context.Context, file ownership.File, _ time.Time) (ownership.Cached, error) {
	uid, gid := toCluster(m.Options.UIDMap, file.Attr.UID), toCluster(m.Options.GIDMap, file.Attr.GID)
	return ownership.Cached{Owner: ownership.Owner{UID: uid, GID: gid, Mode: file.Attr.Mode}}, nil
}

// Create withholds the setuid and setgid bits, as Change does. The server chooses the owner.
func (m *Model) Create(ctx context.Context, file ownership.NewFile) (nfs.Created, ownership.Cached, error) {
	mode := file.Asked.Mode
	if file.Type == nfs.Regular && !m.Options.NativeSetID {
		mode &^= ownership.SetIDBits
	}
	created, err := file.Make(ctx, m.Client, mode)
	return created, ownership.Cached{}, err
}

// Change translates a chown or chmod for the server.
func (m *Model) Change(_ context.Context, caller *ownership.Caller, file ownership.File, change ownership.Change, set *nfs.SetAttr) (_ *ownership.Cached, err error) {
	if mode, old := change.Mode, file.Attr.Mode; mode != nil {
		// On an export that does not squash, this could be a program that runs as real root.
		if file.Attr.Type == nfs.Regular && *mode&^old&ownership.SetIDBits != 0 && !m.Options.NativeSetID {
			return nil, syscall.EPERM
		}
		// The kernel clears these bits for any writer, but the server only for the owner.
		if change.UID == nil && change.GID == nil && *mode != old && *mode|old&ownership.SetIDBits == old {
			caller.UID = 0
		}
		set.Mode = mode
	}
	if set.UID, err = changedID(m.Options.UIDMap, change.UID); err == nil {
		set.GID, err = changedID(m.Options.GIDMap, change.GID)
	}
	caller.NewGroup = set.GID
	return nil, err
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

// TookEffect looks, because under all_squash a server may agree and change nothing.
func (*Model) TookEffect(set nfs.SetAttr, answer nfs.Attr) bool {
	is := func(wanted *uint32, got uint32) bool { return wanted == nil || *wanted == got }
	return is(set.UID, answer.UID) && is(set.GID, answer.GID) && is(set.Mode, answer.Mode)
}

// LastGroup reads the mark that the last walk left. A group outside gidMap counts as none.
func (m *Model) LastGroup(ctx context.Context) (*uint32, error) {
	root, err := m.Root(ctx)
	if err != nil {
		return nil, err
	}
	marked, err := tree.MarkedGroup(ctx, m.Client, root.Handle)
	if err != nil || marked == nil {
		return nil, err
	}
	if gid, ok := m.Options.GIDMap.ToCluster(*marked); ok {
		return &gid, nil
	}
	return nil, nil
}

// ApplyGroup walks the volume.
func (m *Model) ApplyGroup(ctx context.Context, gid uint32) error {
	serverGID, ok := m.Options.GIDMap.ToServer(gid)
	if !ok {
		return fmt.Errorf("fsGroup %d is outside gidMap: widen the map, or choose another group: %w", gid, nfs.ErrInval)
	}
	root, err := m.Root(ctx)
	if err != nil {
		return err
	}
	return tree.ApplyGroup(ctx, m.Client, root, serverGID)
}

// An owner is made, made stable and removed with its file, so the rest have nothing to do.

func (*Model) Peek(nfs.Entry) *nfs.Peek                                   { return nil }
func (*Model) Sync(context.Context, uint64) error                         { return nil }
func (*Model) Missed(context.Context, ownership.Cached, ownership.Change) {}
func (*Model) Flush(context.Context) error                                { return nil }
func (*Model) Close()                                                     {}

func (*Model) Naming(_ context.Context, file ownership.File, _ ownership.Place) (ownership.Cached, ownership.Namer, error) {
	return file.Cached, ownership.JustName, nil
}

func (*Model) Unnaming(_ context.Context, file ownership.File) (ownership.Cached, func(nfs.DirChange), error) {
	return file.Cached, func(nfs.DirChange) {}, nil
}

func (*Model) Removing(context.Context, ownership.File) (func(), error) { return func() {}, nil }

// Carry has nothing to add.
func (*Model) Carry(ctx context.Context, _ uint64, write func(context.Context) error) error {
	return write(ctx)
}
