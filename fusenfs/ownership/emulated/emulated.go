// Package emulated is the ownership.Model that makes chown work on any export. Every call
// presents the server identity, and the owners that pods see are records in an owners.Table.
package emulated

import (
	"context"
	"iter"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Model takes Sync, ApplyGroup, LastGroup, Removing, Flush and Close from its table.
type Model struct{ *owners.Table }

// ActsAsCallers is false: the server sees one identity.
func (Model) ActsAsCallers() bool { return false }

// Identities names none but the server identity.
func (Model) Identities(ownership.Caller, iter.Seq[nfs.Attr]) []ownership.Identity { return nil }

// Owner reads the file's record, unless cached is recent enough and no fsGroup has come since.
func (m Model) Owner(ctx context.Context, file ownership.File, notBefore time.Time) (ownership.Cached, error) {
	cached := file.Cached
	read := ownership.Cached{ReadAt: time.Now(), Generation: m.Generation()}
	if cached.ReadAt.After(notBefore) && cached.Generation == read.Generation {
		return cached, nil
	}
	var err error
	read.Owner, _, err = m.Get(ctx, file.Entry, notBefore)
	return read, err
}

// Create passes a setgid directory's group on, as the server would if it knew of it.
func (m Model) Create(ctx context.Context, file ownership.NewFile) (nfs.Created, ownership.Cached, error) {
	owner, generation := file.Asked, m.Generation()
	if file.Parent.Mode&syscall.S_ISGID != 0 {
		owner.GID = file.Parent.GID
		if file.Type == nfs.Directory {
			owner.Mode |= syscall.S_ISGID
		}
	}
	created, err := file.Make(ctx, m.Client(), owners.RealMode(file.Type, owner.Mode))
	if err == nil {
		err = m.Table.Create(created.Entry, owner)
	}
	return created, ownership.Cached{Owner: owner, ReadAt: time.Now(), Generation: generation}, err
}

// Peek has no read to offer.
func (Model) Peek(nfs.Entry) *nfs.Peek { return nil }

// Naming has nothing to do: records are found by file id.
func (Model) Naming(_ context.Context, file ownership.File, _ ownership.Place) (ownership.Cached, func(nfs.DirChange), error) {
	return file.Cached, func(nfs.DirChange) {}, nil
}

// Unnaming has nothing to do either.
func (Model) Unnaming(context.Context, ownership.File) func(nfs.DirChange) {
	return func(nfs.DirChange) {}
}

// Change stores the record, and has set move the file's ctime: other nodes read the record
// again when they see that. Only a file's real owner can move it.
func (m Model) Change(ctx context.Context, _ *ownership.Caller, file ownership.File, change ownership.Change, set *nfs.SetAttr) (*ownership.Cached, error) {
	current, generation := file.Cached.Owner, m.Generation()
	if err := m.Set(interrupt.With(ctx, nil), file.Entry, current, change); err != nil {
		return nil, err
	}
	stored := &ownership.Cached{Owner: change.ApplyTo(current), ReadAt: time.Now(), Generation: generation}
	switch attr := file.Attr; {
	case !m.Owns(attr):
	case attr.Type != nfs.Symlink:
		set.Mode = new(owners.RealMode(attr.Type, stored.Mode) &^ owners.Withheld(attr, current.Mode))
	case attr.UID != nfs.UnknownID:
		set.UID = &attr.UID // a symlink has no mode, and Ganesha ignores its times
	case set.Atime == nil:
		set.Atime = &nfs.SetTime{Time: attr.Atime}
	}
	return stored, nil
}

// TookEffect is true: the record counts, whatever the server made of the real mode.
func (Model) TookEffect(nfs.SetAttr, nfs.Attr) bool { return true }
