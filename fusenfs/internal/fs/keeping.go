package fs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/crossing"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/emulated"
	"fusenfs.io/csi/fusenfs/ownership/native"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/quota"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/fusenfs/tree"
)

// This file chooses how a mount keeps its owners, and chooses again when a read-only mount
// becomes writable, or when owners come to be stored in a volume that had no room for them.

const keepingKind = state.FilesystemKinds + 0x30

// keepingRecord is what the mount found out at its start. With no record, all is zero.
type keepingRecord struct {
	unstored             atomic.Uint64 // a flag: see unstoredModel
	squashed             uint64        // a flag: see squash.go
	squashUID, squashGID uint64        // the server's ids
}

// keeping is the mount's ownership.Model, and what that rests on.
type keeping struct {
	ownership.Replaceable
	record   state.Typed[keepingRecord]
	table    atomic.Pointer[owners.Table] // nil unless the model has one
	writable atomic.Bool                  // although the options say ro
	stoodIn  atomic.Bool                  // the kernel may have pages that the server identity could not read
	claims   claims

	// changing is held across calls to the server, whose contexts end with the filesystem's life.
	changing sync.Mutex
}

// Close waits for a change of the model, which would otherwise go on writing to the state.
func (k *keeping) Close() {
	k.changing.Lock()
	defer k.changing.Unlock()
	k.Replaceable.Close()
}

// tracker is the mount's present quota.Tracker.
type tracker struct{ now atomic.Pointer[quota.Tracker] }

func (t *tracker) Load(ctx context.Context) error   { return t.now.Load().Load(ctx) }
func (t *tracker) Grow(bytes, inodes int64) error   { return t.now.Load().Grow(bytes, inodes) }
func (t *tracker) Fits(bytes int64) bool            { return t.now.Load().Fits(bytes) }
func (t *tracker) Stat(share nfs.FSStat) nfs.FSStat { return t.now.Load().Stat(share) }
func (t *tracker) Close()                           { t.now.Load().Close() }

func (fs *FS) readOnly() bool { return fs.options.ReadOnly && !fs.keeping.writable.Load() }

// StoresOwners reports whether a chown or an fsGroup is kept in the volume.
func (fs *FS) StoresOwners() bool { return fs.keeping.table.Load() != nil }

// Root returns the handle and the file id that the volume's directory was last known by.
func (fs *FS) Root() nfs.Entry {
	return nfs.Entry{Handle: fs.nodes.root.handle(), Attr: nfs.Attr{FileID: fs.nodes.root.fileID()}}
}

// Version returns the version of NFS that is in use.
func (fs *FS) Version() options.Version { return fs.info.Version }

// openOwners is for a new mount.
func (fs *FS) openOwners(ctx context.Context, root nfs.Entry) (err error) {
	var table *owners.Table
	var squash *native.Squash
	fields := &keepingRecord{}
	if fs.options.Ownership == options.Native {
		squash, err = native.FindSquash(ctx, fs.client, root, !fs.readOnly())
	} else if table, err = fs.openTable(ctx, root, fs.readOnly()); table == nil {
		fields.unstored.Store(1)
	}
	if squash != nil {
		fields.squashed, fields.squashUID, fields.squashGID = 1, uint64(squash.UID), uint64(squash.GID)
		fs.log.Info("the export squashes every user, so the server alone checks permissions", "uid", squash.UID, "gid", squash.GID)
	}
	if err == nil {
		fs.keeping.record, err = state.Put(fs.store, keepingKind, fields, "")
	}
	if err != nil {
		if table != nil {
			table.Close()
		}
		return err
	}
	fs.owners = &fs.keeping
	fs.useTable(table)
	return nil
}

// resumeOwners does not wait for the server.
func (fs *FS) resumeOwners() (err error) {
	k := &fs.keeping
	k.stoodIn.Store(true)
	for k.record = range state.All[keepingRecord](fs.store, keepingKind) {
	}
	if k.record.IsZero() {
		k.record, err = state.Put(fs.store, keepingKind, &keepingRecord{}, "")
	}
	var table *owners.Table
	if err == nil && fs.options.Ownership != options.Native && k.record.Fields().unstored.Load() == 0 {
		table, err = owners.Resume(fs.ownersConfig(fs.readOnly()))
	}
	if err == nil {
		fs.owners = k
		fs.useTable(table)
	}
	return err
}

func (fs *FS) ownersConfig(readOnly bool) owners.Config {
	o := &fs.options
	return owners.Config{
		Client: fs.client, Root: fs.nodes.findRoot, State: fs.store, Log: fs.log, ReadOnly: readOnly, MaxAge: o.DirAttrMax,
		ServerUID: o.ServerUID, ServerGID: o.ServerGID, UIDMap: o.UIDMap, GIDMap: o.GIDMap,
	}
}

// openTable returns no table, and no error, for a volume that does without: see unstoredModel.
func (fs *FS) openTable(ctx context.Context, root nfs.Entry, readOnly bool) (*owners.Table, error) {
	table, denial := tree.OpenOwners(ctx, fs.ownersConfig(readOnly), root)
	if o := fs.options; !ownership.Denied(denial) || o.OwnershipGiven || o.HasOneIdentity() {
		return table, denial
	}
	if stored, err := fs.hasStoredOwners(ctx); stored || err != nil {
		return nil, errors.Join(denial, err)
	}
	// The kernel would refuse pods their own new files, and its checks cannot be turned on later, should owners be stored.
	if squash, err := native.FindSquash(ctx, fs.client, root, !readOnly); squash != nil || err != nil {
		return nil, errors.Join(fmt.Errorf("%w; or, since the export squashes every user, mount with ownership=native", denial), err)
	}
	fs.log.Info("the server identity may not write the volume's top directory, so pods have the server's owners, and chown is the server's to allow",
		"uid", root.Attr.UID, "gid", root.Attr.GID, "mode", fmt.Sprintf("%04o", root.Attr.Mode))
	return nil, nil //nolint:nilnil // see above
}

// useTable makes the model, and starts to follow the volume's quota. It closes the earlier ones.
func (fs *FS) useTable(table *owners.Table) {
	k := &fs.keeping
	real := &native.Model{Client: fs.client, Root: fs.nodes.findRoot, Options: &fs.options, Namespace: fs.namespace.Namespace}
	var model ownership.Model = real
	if table != nil {
		model = &mixedModel{emulated.WithSnapshots(table, fs.ownersConfig(true), fs.nodes.root.handle), fs, table}
		if table.ProbedAt != (nfs.Time{}) {
			fs.clock.SawFresh(table.ProbedAt, fs.clock.Answered(coherence.LongAgo))
		}
	} else if fs.options.Ownership != options.Native {
		model = &unstoredModel{Model: real, fs: fs}
	}
	k.table.Store(table)
	if earlier := k.Replace(model); earlier != nil {
		earlier.Close()
	}
	next := quota.Track(quota.Config{Client: fs.client, Root: fs.nodes.findRoot, ReadOnly: fs.readOnly(), Owners: table, Log: fs.log})
	if earlier := fs.quota.now.Swap(next); earlier != nil {
		earlier.Close()
		context.AfterFunc(fs.life, next.Close) // an unmount may have closed the earlier one in its place
	}
}

// StartWriting makes a read-only filesystem writable, as if it had been mounted so.
func (fs *FS) StartWriting(ctx context.Context) error {
	return fs.chooseAgain(ctx, false, fs.readOnly)
}

// chooseAgain opens the owners anew, if that is still needed once it has its turn.
func (fs *FS) chooseAgain(ctx context.Context, readOnly bool, needed func() bool) error {
	k := &fs.keeping
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(fs.life, cancel)()
	k.changing.Lock()
	defer k.changing.Unlock()
	if err := fs.life.Err(); err != nil || !needed() {
		return err
	}
	root, err := fs.nodes.findRoot(ctx)
	if o := fs.options; err == nil {
		o.ReadOnly = readOnly
		_, err = tree.Volume{Client: fs.client.(*crossing.Client).Server(), Root: root, Options: o, Log: fs.log}.ChooseIDs(ctx)
	}
	var table *owners.Table
	var unstored uint64
	if err == nil && fs.options.Ownership != options.Native {
		if table, err = fs.openTable(ctx, root, readOnly); table == nil {
			unstored = 1
		}
	}
	if err != nil {
		return err
	}
	if fs.options.Ownership == options.Native && !fs.ServerChecks() {
		if squash, _ := native.FindSquash(ctx, fs.client, root, true); squash != nil {
			fs.log.Warn("the export squashes every user, which the read-only volume that was mounted first could not see, so pods that are not root " +
				"may be refused their own files: stop the pods of both volumes on this node, and start a writable one first")
		}
	}
	k.record.Fields().unstored.Store(unstored)
	if !readOnly {
		k.writable.Store(true)
	}
	fs.useTable(table)
	// Only a mount that writes learns whom the server identity is squashed to, and so whose files to show as root's.
	for _, n := range fs.janitor.watched() {
		n.with(func(c *nodeCache) { c.owner.ReadAt, c.owner.Sought = time.Time{}, false })
		n.invalidateAttr()
	}
	_ = fs.quota.Load(ctx) // it logs a failure and keeps trying
	return nil
}
