package fs

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/native"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// This file has emulated ownership where the server identity has no rights, as in users' own
// directories on an export with root_squash. There a pod stands in for it: see stand_in.go.

// mixedModel is emulated ownership, but lets a pod make and change files that really are its own.
type mixedModel struct {
	ownership.Model
	fs    *FS
	table *owners.Table
}

func standsIn(ctx context.Context) bool { return auth.CredOf(ctx, auth.Cred{}).UID != 0 }

// Create gives a stand-in's file its intent and record like any other. With none, it could be taken
// for an earlier file of that name which was put back, or for one older than the fsGroup.
func (m *mixedModel) Create(ctx context.Context, file ownership.NewFile) (nfs.Created, ownership.Cached, error) {
	if standsIn(ctx) {
		file.Maker = ownership.Identity{Cred: new(auth.CredOf(ctx, auth.Cred{}))}
		ctx = auth.WithCred(ctx, auth.Cred{UID: m.fs.options.ServerUID, GID: m.fs.options.ServerGID})
		if mark := file.Set.Atime; mark != nil {
			// The server identity's attempt has withdrawn the intent with this birthmark.
			file.Set.Atime = &nfs.SetTime{Time: nfs.TimeOf(mark.Time.Std().Add(-time.Microsecond))}
		}
	}
	return m.Model.Create(ctx, file)
}

// Change also gives the server a chmod by the file's real owner, since the real mode limits what that
// owner can do. It adds only the bits that the chmod adds: an fsGroup may have shown more.
func (m *mixedModel) Change(ctx context.Context, caller *ownership.Caller, file ownership.File, change ownership.Change, set *nfs.SetAttr) (*ownership.Cached, error) {
	stored, err := m.Model.Change(ctx, caller, file, change, set)
	if err != nil || change.Mode == nil || m.table.Owns(file.Attr) || file.Attr.Type == nfs.Symlink {
		return stored, err
	}
	if cred := m.fs.credOf(*caller, file.Attr); cred != nil && cred.UID == file.Attr.UID {
		added := *change.Mode &^ file.Cached.Mode
		if file.Attr.Type != nfs.Directory {
			added &^= ownership.SetIDBits
		}
		set.Mode = new((file.Attr.Mode | added) & *change.Mode)
	}
	return stored, nil
}

// unstoredModel is emulated ownership in a volume where no owner is stored, and none can be, since the
// server identity may not write its top. Pods see the server's owners, as they do of any file with no record.
//
// It is no choice of another model, on which nodes could differ: once the top has been opened and any
// node has stored owners, this mount follows within the cache time.
type unstoredModel struct {
	*native.Model
	fs       *FS
	lookedAt atomic.Int64 // a coherence.Time
}

func (*unstoredModel) ActsAsCallers() bool { return false }

func (*unstoredModel) Identities(ownership.Caller, iter.Seq[nfs.Attr]) []ownership.Identity {
	return nil
}

// ApplyGroup changes nothing, since an fsGroup changes real owners only under native ownership.
func (*unstoredModel) ApplyGroup(context.Context, uint32) error { return nil }

func (m *unstoredModel) Owner(ctx context.Context, file ownership.File, notBefore time.Time) (ownership.Cached, error) {
	fs := m.fs
	if at := coherence.Time(m.lookedAt.Load()); at == 0 || fs.clock.Since(at) >= fs.options.DirAttrMax {
		asked := fs.clock.Now()
		stored, err := fs.hasStoredOwners(ctx)
		if stored {
			err = fs.chooseAgain(ctx, fs.readOnly(), func() bool { return fs.keeping.table.Load() == nil })
		}
		if err != nil {
			return ownership.Cached{}, err
		}
		if fs.keeping.table.Load() != nil {
			return fs.owners.Owner(ctx, file, notBefore)
		}
		m.lookedAt.Store(int64(asked))
	}
	return m.Model.Owner(ctx, file, notBefore)
}

// Create presents the pod from the start, since nothing else could say whose the file is.
func (m *unstoredModel) Create(ctx context.Context, file ownership.NewFile) (nfs.Created, ownership.Cached, error) {
	if !standsIn(ctx) {
		maker := ownership.Process{UID: file.Asked.UID, GID: file.Asked.GID}
		ctx = ownership.Identity{Cred: m.fs.credOf(ownership.Caller{UID: maker.UID, GID: maker.GID, Process: maker})}.In(ctx)
	}
	return m.Model.Create(ctx, file)
}

// hasStoredOwners passes over a top that is closed to its owner and its group. A mount may wait for such a
// one to be opened, since unstoredModel keeps looking.
func (fs *FS) hasStoredOwners(ctx context.Context) (bool, error) {
	stored, err := HasStoredOwners(ctx, fs.client, fs.nodes.root.handle(), ownership.Server)
	if errors.Is(err, errClosedTop) || errors.Is(err, nfs.ErrStale) {
		return false, nil
	}
	return stored, err
}

var errClosedTop = errors.New("the top directory is closed")

// HasStoredOwners looks as that identity, and if it must as the top's owner and as a member of its group.
// Where root is squashed, the group may be all that can enter a directory of root's.
func HasStoredOwners(ctx context.Context, client nfs.Client, top nfs.Handle, as ownership.Identity) (bool, error) {
	private, err := metadir.Find(as.In(ctx), client, top)
	if ownership.Denied(err) {
		var attr nfs.Attr
		if attr, err = client.GetAttr(ctx, top); err == nil {
			private, err = metadir.Directory(ownership.User(ownership.Nobody, attr.GID).In(ctx), client, top, metadir.Name)
		}
	}
	switch {
	case errors.Is(err, nfs.ErrNoEnt), errors.Is(err, nfs.ErrNotDir):
		return false, nil
	case ownership.Denied(err):
		return false, fmt.Errorf("%w: %w", errClosedTop, err)
	case err != nil:
		return false, err
	}
	entries, err := metadir.List(ctx, client, private.Handle)
	return slices.ContainsFunc(entries, func(entry nfs.DirEntry) bool { return owners.IsDirectory(entry.Name) }), err
}
