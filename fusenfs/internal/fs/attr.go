package fs

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// blockSize is st_blksize, from which programs size their buffers.
const blockSize = 128 << 10

var typeBits = map[nfs.FileType]uint32{
	nfs.Regular:     syscall.S_IFREG,
	nfs.Directory:   syscall.S_IFDIR,
	nfs.BlockDevice: syscall.S_IFBLK,
	nfs.CharDevice:  syscall.S_IFCHR,
	nfs.Symlink:     syscall.S_IFLNK | 0o777,
	nfs.Socket:      syscall.S_IFSOCK,
	nfs.FIFO:        syscall.S_IFIFO,
}

// GetAttr answers stat.
func (fs *FS) GetAttr(signal <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	r, n := fs.begin(signal, &in.InHeader), fs.nodes.get(in.NodeId)
	if n == fs.nodes.root && fs.leaving.Fields().unused.Load() != 0 {
		describeUnusedRoot(r, out)
		return fuse.OK
	}
	_, done := fs.tries.step(r)
	defer done()
	var err error
	attrOf, byDescriptor := (*node).attrForCheck, in.Flags()&fuse.FUSE_GETATTR_FH != 0
	if byDescriptor {
		attrOf = (*node).attrForStat
	}
	// Only the server can give buffered writes their mtime. The kernel names a
	// descriptor when it asks for a read or a seek, which want just the size.
	if f := n.openFile(); f != nil && !byDescriptor {
		f.withQueue(func(q *writeback.Queue) { err = q.Send(r.wait) })
	}
	if err == nil {
		err = describe(r, n, attrOf, &out.Attr, out.SetTimeout)
	}
	if byDescriptor {
		return r.status(err)
	}
	if errors.Is(err, nfs.ErrStale) && fs.tries.hasFound(r, n) {
		err = n.describeAsFound(r, out)
	}
	if err == nil {
		err = n.recheckRefusal(r)
	}
	return r.answer(err, n, 0)
}

// describe fills in what the kernel is told of a node, and says how long it may keep that.
func describe(r request, n *node, attrOf func(*node, request) (nfs.Attr, error), out *fuse.Attr, keepFor func(time.Duration)) error {
	attr, err := attrOf(n, r)
	if err != nil {
		return err
	}
	if _, err := n.owner(r, attr); err != nil {
		return err
	}
	n.show(r, attr, out, keepFor)
	return nil
}

// show ends describe, with the owner that is cached, and returns that.
func (n *node) show(r request, attr nfs.Attr, out *fuse.Attr, keepFor func(time.Duration)) ownership.Owner {
	// Both are taken anew: a write may have been committed while the owner was read, or a later owner kept.
	c := n.lock()
	owner := c.owner
	attr, lifetime, dropPages := c.Describe(attr, coherence.Owner(owner.Owner), owner.Unsure)
	if c.awaitsSecondTry(r) {
		lifetime = 0
	}
	if n.file != nil && !n.file.hidden.IsZero() && attr.Nlink > 0 {
		attr.Nlink--
	}
	n.mu.Unlock()
	if dropPages {
		r.AfterReply(n.invalidate)
	}
	keepFor(lifetime)
	*out = kernelAttr(r.fs, attr, owner.Owner)
	return owner.Owner
}

// lastDescription is for a node whose server does not answer. The kernel must not keep it.
func lastDescription(n *node) fuse.Attr {
	c := n.lock()
	defer n.mu.Unlock()
	attr, known := c.Attr()
	if !known {
		attr = nfs.Attr{Type: n.fileType, FileID: n.fileID(), Nlink: 1}
	}
	if n.file != nil {
		attr.Size = c.Size()
	}
	return kernelAttr(n.fs, attr, c.owner.Owner)
}

func kernelAttr(fs *FS, attr nfs.Attr, owner ownership.Owner) fuse.Attr {
	return fuse.Attr{
		Ino:     attr.FileID,
		Size:    attr.Size,
		Blocks:  (attr.Used + 511) / 512,
		Mode:    typeBits[attr.Type] | owner.Mode,
		Nlink:   attr.Nlink,
		Owner:   fuse.Owner{Uid: fs.namespace.ShowUID(owner.UID), Gid: fs.namespace.ShowGID(owner.GID)},
		Rdev:    attr.RdevMinor&0xff | attr.RdevMajor<<8 | attr.RdevMinor&^0xff<<12,
		Blksize: blockSize,
		Atime:   uint64(attr.Atime.Sec), Atimensec: attr.Atime.Nsec,
		Mtime: uint64(attr.Mtime.Sec), Mtimensec: attr.Mtime.Nsec,
		Ctime: uint64(attr.Ctime.Sec), Ctimensec: attr.Ctime.Nsec,
	}
}

// SetAttr answers chmod, chown, truncate and utimens. The kernel has checked permission.
func (fs *FS) SetAttr(signal <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	r, n := fs.beginChange(signal, &in.InHeader), fs.nodes.get(in.NodeId)
	if fs.readOnly() {
		return fuse.EROFS
	}
	var err error
	if in.Valid&(fuse.FATTR_SIZE|fuse.FATTR_FH) == fuse.FATTR_SIZE && (in.Size != 0 || !endsOpen(r, n)) {
		err = recheckTruncate(r, n)
	}
	if err == nil {
		err = setAttr(r, n, in)
	}
	if errors.Is(err, nfs.ErrStale) && in.Valid&fuse.FATTR_SIZE == 0 && n.firstRunStored(r, changeOf(in)) {
		out.Attr = lastDescription(n)
		return fuse.OK
	}
	if err == nil {
		n.with(func(c *nodeCache) {
			shown, _ := c.shownOwner()
			c.OwnerChanged(coherence.Owner(changeOf(in).ApplyTo(shown)), r.thread)
		})
		err = describe(r.uninterruptible(), n, (*node).anyAttr, &out.Attr, out.SetTimeout)
		if err != nil && !errors.Is(err, nfs.ErrStale) {
			out.Attr, err = lastDescription(n), nil // the change has been made
		}
	}
	return r.answer(err, n, 0)
}

func changeOf(in *fuse.SetAttrIn) ownership.Change {
	return ownership.Change{UID: given(in.GetUID()), GID: given(in.GetGID()), Mode: given(in.GetMode())}
}

// truncateOpened does what O_TRUNC asks of the file that this request has opened.
func truncateOpened(r request, n *node) error {
	in := &fuse.SetAttrIn{}
	in.Valid, in.Fh = fuse.FATTR_SIZE|fuse.FATTR_FH, r.Unique
	return setAttr(r, n, in)
}

func setAttr(r request, n *node, in *fuse.SetAttrIn) (err error) {
	set := nfs.SetAttr{
		Size:  given(in.GetSize()),
		Atime: timeToSet(in.Valid, fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
		Mtime: timeToSet(in.Valid, fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
	}
	change := changeOf(in)
	if change.UID != nil || change.GID != nil {
		defer func() { r.fs.lastChown.Store(&chown{r.thread, r.fs.clock.Now()}) }()
	}

	// Data sent afterwards would undo a new size or mtime, or be refused to a former owner.
	if f := n.openFile(); f != nil && (set != nfs.SetAttr{} || r.fs.owners.ActsAsCallers()) {
		if done, err := commitBefore(r, f, set, set.Size == nil && change == ownership.Change{}); done || err != nil {
			return err
		}
	}
	attr, err := n.anyAttr(r)
	asked, began := set, r.fs.clock.Now()
	var stored *ownership.Cached
	var followUp *nfs.FollowUp
	if asked == (nfs.SetAttr{}) {
		followUp = &nfs.FollowUp{}
	}
	if err == nil && change != (ownership.Change{}) {
		if stored, err = changeOwner(&r, n, attr, change, &set, followUp); stored != nil && set.Size == nil {
			defer func() { err = unlessRemoved(r, err, *stored, change) }()
		}
	}
	switch {
	case err != nil || set == nfs.SetAttr{}:
		return err
	case stored != nil && asked == nfs.SetAttr{}:
		if n.learnFollowUp(followUp, set, began) {
			return nil
		}
		return publishChange(r, n, attr, set)
	}
	fh, _ := in.GetFh()
	send := func(h *handle, source coherence.Source) error {
		err := sendAttr(r, n, h, set, source)
		if stored != nil && ownership.RefusesMode(err) {
			return sendAttr(r, n, h, asked, source) // a truncate that drops a setuid bit has a mode too
		}
		return err
	}
	if set.Size == nil {
		return send(nil, coherence.OwnChange)
	}
	defer n.with((*nodeCache).Truncated)
	return n.growing(r, *set.Size, func() error { return send(r.fs.handles.get(fh), coherence.OwnResize) })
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

// commitBefore commits a file's data. If set has only times, as tar's has, it may piggyback
// on the write, and done says that it did.
func commitBefore(r request, f *file, set nfs.SetAttr, onlyTimes bool) (done bool, err error) {
	f.withQueue(func(q *writeback.Queue) {
		var piggyback *writeback.Piggyback
		if onlyTimes {
			piggyback = q.Piggyback(&set)
		}
		if piggyback != nil {
			r = r.uninterruptible()
		}
		err = q.Commit(r.wait)
		done = piggyback != nil && piggyback.Done
	})
	return done, err
}

// changeOwner begins a chown or chmod, and adds to set what the server must do. If a part is stored
// already, it returns the new owner and makes the request uninterruptible.
func changeOwner(r *request, n *node, attr nfs.Attr, change ownership.Change, set *nfs.SetAttr, followUp *nfs.FollowUp) (*ownership.Cached, error) {
	owner, err := n.owner(*r, attr)
	if err != nil {
		return nil, err
	}
	change.UID = unlessSubstitute(change.UID, owner.UID, r.fs.namespace.ShowUID)
	change.GID = unlessSubstitute(change.GID, owner.GID, r.fs.namespace.ShowGID)
	file := n.forModel(attr)
	file.Cached, file.FollowUp = owner, followUp
	if err := r.Decide(uint64(owner.Key.Nonce)); err != nil { // for firstRunStored
		return nil, err
	}
	var stored *ownership.Cached
	err = r.run(func(ctx context.Context) (err error) {
		stored, err = r.fs.owners.Change(ctx, &r.caller, file, change, set)
		return err
	})
	if stored != nil {
		n.keepOwner(*stored)
		*r = r.uninterruptible()
	}
	return stored, err
}

// unlessRemoved drops the error of a file that has gone since its new owner was stored. Others may have
// seen that owner, and the kernel would repeat the call on whichever file has the name next.
func unlessRemoved(r request, outcome error, stored ownership.Cached, change ownership.Change) error {
	if !errors.Is(outcome, nfs.ErrStale) {
		return outcome
	}
	return r.run(func(ctx context.Context) error {
		r.fs.owners.Missed(ctx, stored, change)
		return nil
	})
}

// unlessSubstitute drops an id that only repeats the substitute shown for an unmapped one.
func unlessSubstitute(id *uint32, current uint32, show func(uint32) uint32) *uint32 {
	if id != nil && *id != current && *id == show(current) {
		return nil
	}
	return id
}

// sendAttr names the open of h, if there is one: ftruncate needs no other permission.
func sendAttr(r request, n *node, h *handle, set nfs.SetAttr, source coherence.Source) error {
	var attr nfs.Attr
	trip, err := r.ask(func(ctx context.Context) (err error) {
		target := nfs.File{Handle: n.handle()}
		if h != nil && h.writable {
			target = h.file.Target()
		}
		if h != nil && h.lost.Load() {
			return syscall.EIO
		}
		attr, err = r.fs.client.SetAttr(ctx, target, set)
		return err
	}, n)
	if err != nil {
		n.changed() // a part of it may have been done
		if (set.UID != nil || set.GID != nil) && nfs.Errno(err) == syscall.EACCES {
			return syscall.EPERM
		}
		return err
	}
	n.learn(attr, trip, source)
	if !r.fs.owners.TookEffect(set, attr) {
		n.invalidateAttr()
		return syscall.EPERM
	}
	return nil
}

// HasMetadata reports whether the volume's metadata directory has an entry of that name.
func (fs *FS) HasMetadata(ctx context.Context, name string) (bool, error) {
	entry, err := fs.nodes.findRoot(ctx)
	if err == nil {
		entry, err = metadir.Find(ctx, fs.client, entry.Handle)
	}
	if err == nil {
		_, err = fs.client.Lookup(ctx, entry.Handle, name)
	}
	if errors.Is(err, nfs.ErrNoEnt) || errors.Is(err, nfs.ErrNotDir) {
		return false, nil
	}
	return err == nil, err
}

// LastGroup returns the fsGroup that any node applied last, or nil.
func (fs *FS) LastGroup(ctx context.Context) (*uint32, error) { return fs.owners.LastGroup(ctx) }

// ApplyGroup gives gid the access to every file that the kubelet gives an fsGroup.
func (fs *FS) ApplyGroup(ctx context.Context, gid uint32) error {
	if fs.readOnly() {
		return nil
	}
	err := fs.owners.ApplyGroup(ctx, gid)
	for _, n := range fs.janitor.watched() {
		if fs.owners.ActsAsCallers() { // then the real attributes have changed
			n.expire()
		}
		n.invalidateAttr()
	}
	return err
}
