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
	"fusenfs.io/csi/fusenfs/nfs/steps"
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

// Key is how a Model knows a file. Unlike a file id, it is not given to a later file.
type Key struct {
	FileID uint64
	Nonce  uint32
}

// Cached is an Owner that the filesystem keeps with a file, and hands back to its Model.
type Cached struct {
	Owner
	// ByName says that it was found through the file's name. It cannot be found again
	// without that, so the filesystem keeps both for as long as the kernel knows the file.
	ByName bool
	// Unsure says that it may be wrong by the next call. Not even the kernel may keep it.
	Unsure bool
	// Sought says of a file with no stored owner that its name has been looked into.
	Sought     bool
	Key        Key
	ReadAt     time.Time // zero if it is only as good as the attributes that it came from
	Generation uint64    // of the volume's fsGroup
}

// Place is a name in a directory. The zero Place stands for the root's, and for one that is not known.
type Place struct {
	Name string
	// Dir returns the directory's owner. It may ask the server, so a Model calls it only if it must.
	Dir func(context.Context) (Cached, error)
	// Handle is the directory's. Only a Model that looks the name up again later needs it.
	Handle nfs.Handle
	// Raced, if set, reports whether the rename that made this change may have replaced a file that has only just come.
	Raced func(nfs.DirChange) bool
}

// File is a file, and what the filesystem knows of it.
type File struct {
	nfs.Entry
	At     Place     // where it was last seen
	Cached Cached    // zero if there is none
	Peek   *nfs.Peek // from Model.Peek, if that went with the call which gave Attr
	// FollowUp, if set, lets Model.Change send its change of attributes along with a write of its own.
	FollowUp *nfs.FollowUp
}

// NewFile is a file that a pod is about to make.
type NewFile struct {
	Dir  nfs.Handle
	Name string
	// Object has no mode, since the Model chooses that. Its access time is the file's birthmark
	// (see package resent), and is the same in a replay. A symlink has one too, which is not sent.
	nfs.Object
	Asked  Owner  // the caller's ids, and the mode after the umask
	Parent Cached // of the directory that the pod named
	// Hidden says that Dir is the mount's trash, where no pod sees Name.
	Hidden bool
	// Replayed says that an earlier process may have made the file, perhaps long ago.
	Replayed bool
	// FreeAt is when a lookup was sent that found the name free, or zero.
	FreeAt time.Time
	// Maker is set if the pod's own user is to make the file, where the server identity may not.
	Maker Identity
}

// Make sends the one call that makes the file, with this mode on the server. A Maker's file
// gets the mode that was asked for instead, and the steps that go with the call are not made in their name.
func (f NewFile) Make(ctx context.Context, c nfs.Client, mode uint32) (nfs.Created, error) {
	if f.Maker != Server {
		var before nfs.Piggyback
		before, ctx = nfs.TakePiggyback(ctx)
		if _, err := steps.Before(nfs.WithKey(ctx, 0), c, before, f.Replayed); err != nil {
			return nfs.Created{}, err
		}
		ctx, mode = f.Maker.In(ctx), f.Asked.Mode&^SetIDBits
	}
	f.Set.Mode = &mode
	switch f.Type {
	case nfs.Regular:
		return c.Create(ctx, f.Dir, f.Name, f.Set)
	case nfs.Symlink:
		f.Set.Atime = nil // not every server sets a symlink's times
	default:
	}
	return c.Make(ctx, f.Dir, f.Name, f.Object)
}

// Namer runs a link or rename, which takes along the write that it is given, if any, and returns
// what it did to the new name's directory. It may run it again if that write stops it.
type Namer func(call func(*nfs.FirstWrite) (nfs.DirChange, error)) error

// JustName is the Namer that adds nothing.
func JustName(call func(*nfs.FirstWrite) (nfs.DirChange, error)) error {
	_, err := call(nil)
	return err
}

// Caller is the process behind a request, in the cluster's ids.
type Caller struct {
	UID, GID uint32
	// NewGroup is the server's id of a group that the request gives a file to.
	NewGroup *uint32
	// Process has the same ids, unless the server takes every caller for one user.
	Process Process
}

// Process is a caller as the kernel names it.
type Process struct{ Thread, UID, GID uint32 }

// Model is one mount's way of keeping owners. It is safe for concurrent use.
type Model interface {
	// ActsAsCallers reports whether the server sees each caller's ids, and checks them too.
	ActsAsCallers() bool
	// Identities returns whom a call presents, for Try. The first of files is the one that
	// it is about. Asking for them may cost a round trip, so a Model does so only if it must.
	Identities(caller Caller, files iter.Seq[nfs.Attr]) []Identity

	// Owner returns a file's owner as it was at notBefore or later. That may be file.Cached itself.
	// It saves a call if file.Attr, which must be as recent, shows that nothing has changed.
	Owner(ctx context.Context, file File, notBefore time.Time) (Cached, error)
	// Peek returns a read that tells Owner of any change, for a call that has room for one. It may be nil.
	Peek(file nfs.Entry) *nfs.Peek

	// Create makes a file, under ctx's key. Whoever can see its name sees its owner.
	Create(ctx context.Context, file NewFile) (nfs.Created, Cached, error)
	// Carry runs write, a small one to a file as the server identity, and may have it take along what is yet
	// to be written for a file that Create made. It runs write again if that has stopped it.
	Carry(ctx context.Context, fileID uint64, write func(context.Context) error) error
	// Sync returns once nothing more needs writing for a file that Create made.
	Sync(ctx context.Context, fileID uint64) error

	// Change begins a chown or chmod. It completes set, which the filesystem then sends as
	// caller. If the Model has already stored a part, it returns the new owner.
	Change(ctx context.Context, caller *Caller, file File, change Change, set *nfs.SetAttr) (*Cached, error)
	// Missed follows a Change that stored this owner, if the file turns out to be gone.
	Missed(ctx context.Context, stored Cached, change Change)
	// TookEffect reports whether the server's answer to set shows the owner that was asked for.
	TookEffect(set nfs.SetAttr, answer nfs.Attr) bool
	// ApplyGroup gives gid the access to every file that the kubelet gives an fsGroup.
	ApplyGroup(ctx context.Context, gid uint32) error
	// LastGroup asks the server for the group that was applied last. It is nil if there is none.
	LastGroup(ctx context.Context) (*uint32, error)

	// Naming comes before a link or rename gives a file the name to, and returns the owner to keep
	// from then on. The call itself goes through name.
	Naming(ctx context.Context, file File, to Place) (owner Cached, name Namer, err error)
	// Unnaming comes before a file loses the name file.At in any way, and unnamed after that has succeeded.
	// In a replay, it and Removing work on a file that has gone, if file.Cached is the first run's owner.
	// Both fail if they cannot read what is stored. Their other results then do what is possible without.
	Unnaming(ctx context.Context, file File) (owner Cached, unnamed func(nfs.DirChange), err error)
	// Removing comes before a file's last name is removed, and removed after that has succeeded.
	Removing(ctx context.Context, file File) (removed func(), err error)

	// Flush makes stable all that was left to the background.
	Flush(ctx context.Context) error
	// Close stops the background work, and leaves the rest to a successor.
	Close()
}
