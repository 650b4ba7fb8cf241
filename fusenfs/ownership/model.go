// Package ownership says whose a file is, and as whom the server is asked for it.
//
// A mount follows one Model: package emulated keeps owners in the volume, in the layout of
// package owners, and package native leaves them to the server. In both, the node's kernel
// checks permissions against what the Model shows. docs/ownership.md is the user's view.
package ownership

import (
	"context"
	"iter"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// SetIDBits are the setuid and setgid bits of a mode.
const SetIDBits = syscall.S_ISUID | syscall.S_ISGID

// Owner is what pods see of a file. Its ids are the cluster's, and may be ones that
// the user namespace does not map: see Namespace.
type Owner struct {
	UID, GID uint32
	Mode     uint32 // the low twelve bits
}

// Change lists the fields to set; nil leaves one alone.
type Change struct {
	UID, GID, Mode *uint32
}

// ApplyTo returns o with the change made.
func (c Change) ApplyTo(o Owner) Owner {
	if c.UID != nil {
		o.UID = *c.UID
	}
	if c.GID != nil {
		o.GID = *c.GID
	}
	if c.Mode != nil {
		o.Mode = *c.Mode
	}
	return o
}

// GroupMode returns a mode as the kubelet's fsGroup walk leaves it.
func GroupMode(fileType nfs.FileType, mode uint32) uint32 {
	switch fileType {
	case nfs.Directory:
		return mode | 0o2770
	case nfs.Symlink:
		return mode
	default:
		return mode | 0o660
	}
}

// Cached is an Owner that the filesystem keeps with a file, and hands back to its Model.
type Cached struct {
	Owner
	ReadAt     time.Time // zero if it is only as good as the attributes that it came from
	Generation uint64    // of the volume's fsGroup
}

// Caller is the process behind a request, in the cluster's ids.
type Caller struct {
	UID, GID uint32
	// NewGroup is the server's id of a group that the request gives a file to.
	NewGroup *uint32
}

// Model is one mount's way of keeping owners. It is safe for concurrent use.
type Model interface {
	// ActsAsCallers reports whether the server sees each caller's ids, and checks them too.
	ActsAsCallers() bool
	// Identities returns whom a call presents, for Try. The first of files is the one that
	// it is about. Asking for them may cost a round trip, so a Model does so only if it must.
	Identities(caller Caller, files iter.Seq[nfs.Attr]) []Identity

	// Owner returns a file's owner as it was at notBefore or later. That may be cached itself.
	Owner(ctx context.Context, file nfs.Entry, cached Cached, notBefore time.Time) (Cached, error)

	// NewFile returns the owner of a file that is about to be made in parent, and its mode on the server.
	NewFile(fileType nfs.FileType, asked, parent Owner) (owner Owner, realMode uint32)
	// Created gives the file that owner. It waits for no server; Sync does.
	Created(file nfs.Entry, owner Owner) (Cached, error)
	// Sync returns once the owner that Created gave a file is on stable storage.
	Sync(ctx context.Context, fileID uint64) error

	// Change begins a chown or chmod. It completes set, which the filesystem then sends as
	// caller. If the Model has already stored a part, it returns the new owner.
	Change(ctx context.Context, caller *Caller, file nfs.Entry, current Owner, change Change, set *nfs.SetAttr) (*Cached, error)
	// TookEffect reports whether the server's answer to set shows the owner that was asked for.
	TookEffect(set nfs.SetAttr, answer nfs.Attr) bool
	// ApplyGroup gives gid the access to every file that the kubelet gives an fsGroup.
	ApplyGroup(ctx context.Context, gid uint32) error
	// LastGroup asks the server for the group that was applied last. It is nil if there is none.
	LastGroup(ctx context.Context) (*uint32, error)

	// Removing comes before a file's last name is removed, and removed after that has succeeded.
	Removing(ctx context.Context, file nfs.Entry) (removed func())

	// Flush makes stable all that was left to the background.
	Flush(ctx context.Context) error
	// Close stops the background work, and leaves the rest to a successor.
	Close()
}
