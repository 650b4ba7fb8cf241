package fs

import (
	"context"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/state"
)

// This file sees a mount out while its server is away: the kubelet must be able to stat it
// once the last pod has gone, and the writes that it acknowledged must outlast the unmount.

// unusedPatience is how long a stat of an unused mount waits for the server.
const unusedPatience = 2 * time.Second

// openLeavingRecord finds the record, or makes it: the first release had none.
func openLeavingRecord(store *state.Store) (state.Typed[leavingRecord], error) {
	for r := range state.All[leavingRecord](store, leavingKind) {
		return r, nil
	}
	return state.Put(store, leavingKind, &leavingRecord{}, "")
}

// SetUnused says whether every pod has left the mount.
func (fs *FS) SetUnused(unused bool) {
	var word uint64
	if unused {
		word = 1
	}
	fs.leaving.Fields().unused.Store(word)
}

// describeUnusedRoot never waits long. The kubelet stats the staging path before it unstages a
// volume, and if that hangs, every later pod of the claim does. No pod can be misled.
func describeUnusedRoot(r request, out *fuse.AttrOut) {
	var cancel context.CancelFunc
	r.ctx, cancel = context.WithTimeout(r.ctx, unusedPatience)
	defer cancel()
	if root := r.fs.nodes.root; r.fs.Outage() != nil || describe(r, root, (*node).freshAttr, &out.Attr, out.SetTimeout) != nil {
		out.Attr = lastDescription(root)
	}
}

// Lingering reports whether this or an earlier process has called Linger.
func (fs *FS) Lingering() bool { return fs.leaving.Fields().lingerSince.Load() != 0 }

// Linger is Drain for a mount that has been unmounted. It gives up when keep has passed since its
// first call. begun runs once a successor would carry on with it.
func (fs *FS) Linger(ctx context.Context, keep time.Duration, begun func()) error {
	since := &fs.leaving.Fields().lingerSince
	since.CompareAndSwap(0, time.Now().UnixNano())
	fs.noteOutage()
	begun()
	ctx, cancel := context.WithDeadline(ctx, time.Unix(0, since.Load()).Add(keep))
	defer cancel()
	return fs.Drain(ctx)
}

// noteOutage is called every second.
func (fs *FS) noteOutage() {
	if fs.Outage() == nil {
		fs.outageAt.Store(0)
		return
	}
	fs.outageAt.CompareAndSwap(0, int64(fs.clock.Now()))
	for _, f := range fs.files.all() {
		f.guard.raiseIfDeserted()
	}
}
