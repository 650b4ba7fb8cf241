// Package emulated is the ownership.Model that makes chown work on any export. Every call
// presents the server identity, and the owners that pods see are kept in an owners.Table.
package emulated

import (
	"context"
	"errors"
	"iter"
	"syscall"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/owners"
)

// Model takes the methods that it lacks from its table.
type Model struct{ *owners.Table }

// ActsAsCallers is false: the server sees one identity.
func (Model) ActsAsCallers() bool { return false }

// Identities names none but the server identity.
func (Model) Identities(ownership.Caller, iter.Seq[nfs.Attr]) []ownership.Identity { return nil }

// Create passes a setgid directory's group on, as the server would if it knew of it.
func (m Model) Create(ctx context.Context, file ownership.NewFile) (nfs.Created, ownership.Cached, error) {
	owner := file.Asked
	if file.Parent.Mode&syscall.S_ISGID != 0 {
		owner.GID = file.Parent.GID
		if file.Type == nfs.Directory {
			owner.Mode |= syscall.S_ISGID
		}
	}
	return m.Table.Create(ctx, file, owner)
}

// Change stores the record, and has set move the file's ctime: other nodes read the record
// again when they see that. Only a file's real owner can move it.
func (m Model) Change(ctx context.Context, _ *ownership.Caller, file ownership.File, change ownership.Change, set *nfs.SetAttr) (_ *ownership.Cached, err error) {
	stored := file.Cached
	if change != (ownership.Change{}) {
		var publish nfs.SetAttr
		m.publish(file, change, change.ApplyTo(stored.Owner), &publish)
		realModeStays := publish.Mode == nil || *publish.Mode == file.Attr.Mode
		if realModeStays && m.IsAsJustMade(ctx, file, change) {
			return &stored, nil
		}
		// A real mode that the change itself does not fix has to wait for what the record shows. Some change
		// goes with the record all the same, so that delegations are recalled even if this process dies then.
		if change.Mode == nil && publish.Mode != nil {
			publish = nfs.SetAttr{UID: &file.Attr.UID}
		}
		if file.FollowUp != nil && publish != (nfs.SetAttr{}) {
			file.FollowUp.File, file.FollowUp.Set = file.Handle, publish
		} else {
			file.FollowUp = nil
		}
		if stored, err = m.Set(ctx, file, change); err != nil {
			return nil, err
		}
	}
	m.publish(file, change, stored.Owner, set)
	return &stored, nil
}

// publish adds to set what moves the ctime of a file that has been given this owner.
func (m Model) publish(file ownership.File, change ownership.Change, owner ownership.Owner, set *nfs.SetAttr) {
	attr := file.Attr
	mode := owners.RealMode(attr.Type, owner.Mode) &^ owners.Withheld(attr, file.Cached.Mode)
	switch {
	case !m.Owns(attr):
	case attr.Type != nfs.Symlink && (change.Mode != nil || mode != attr.Mode):
		set.Mode = &mode
	default:
		// A cached mode might undo another node's chmod. A symlink has none, and Ganesha ignores its times.
		set.UID = &attr.UID
	}
}

// TookEffect is true: the record counts, whatever the server made of the real mode.
func (Model) TookEffect(nfs.SetAttr, nfs.Attr) bool { return true }

// Flush does not fail on a full share. Every owner is stable already, and the next walk makes up for the rest.
func (m Model) Flush(ctx context.Context) error {
	if err := m.Table.Flush(ctx); !errors.Is(err, nfs.ErrNoSpc) && !errors.Is(err, nfs.ErrDQuot) {
		return err
	}
	return nil
}
