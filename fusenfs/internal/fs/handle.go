package fs

import (
	"cmp"
	"context"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/readahead"
	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// handle is one open file description.
type handle struct {
	id       uint64
	file     *file
	record   state.Typed[handleRecord]
	writable bool
	writer   writeback.Writer
	lost     atomic.Bool // a lock that was held through it is lost, so it fails with EIO for good
	ahead    readahead.Window

	// Guarded by node.mu.
	pages     coherence.Descriptor
	flushedAt coherence.Time
	opener    uint32         // the thread
	openedAt  coherence.Time // zero if an earlier process opened it, and once it has been truncated
}

// newHandle returns the handle that this request opens, which its first run may have made.
func newHandle(r request, f *file, flags uint32, out *fuse.OpenOut) (*handle, error) {
	out.Fh = r.Unique
	if h := r.fs.handles.get(r.Unique); h != nil {
		return h, nil
	}
	fields := handleRecord{id: r.Unique, node: f.node.id, writer: writerOf(r.identities([]*node{f.node}, (*node).lastAttr))}
	if accessOf(flags)&nfs.WriteAccess != 0 {
		fields.writable = 1
	}
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	fields.reported.Store(f.record.Fields().reported.Load())
	record, err := state.Put(r.fs.store, handleKind, &fields, "")
	if err != nil {
		return nil, err
	}
	return f.addHandle(record), nil
}

// addHandle makes the handle of a record, which uses the file. It needs node.mu.
func (f *file) addHandle(r state.Typed[handleRecord]) *handle {
	fields := r.Fields()
	h := &handle{id: fields.id, file: f, record: r, writable: fields.writable != 0, writer: fields.writer}
	h.lost.Store(fields.lost.Load() != 0)
	h.ahead.Budget, h.ahead.ChunkSize, h.ahead.Fetch = f.fs.buffers.Budget, chunkSize(f.fs.info.MaxRead), h.fetchAhead
	f.handles[h.id] = h
	f.users++
	f.fs.handles.put(h.id, h)
	return h
}

// markLost needs node.mu.
func (h *handle) markLost() {
	h.record.Fields().lost.Store(1)
	h.lost.Store(true)
}

// writerOf packs the identity for an open file's data: uid and gid, then one more group. No
// refusal can be retried from the background, so it is the last that a call would try. For
// root that is the owner, whom servers let do any I/O.
func writerOf(identities []ownership.Identity) writeback.Writer {
	if len(identities) == 0 {
		return writeback.Writer{}
	}
	cred := identities[len(identities)-1].Cred
	return writeback.Writer{uint64(cred.UID)<<32 | uint64(cred.GID), uint64(append(cred.Groups, cred.GID)[0])}
}

func identityOf(fs *FS, w writeback.Writer) ownership.Identity {
	if !fs.owners.ActsAsCallers() && w == (writeback.Writer{}) {
		return ownership.Server
	}
	return ownership.Identity{Cred: &auth.Cred{UID: uint32(w[0] >> 32), GID: uint32(w[0]), Groups: []uint32{uint32(w[1])}}}
}

// call makes a data call for the descriptor. A lock that some other descriptor lost does not fail it.
func (h *handle) call(r request, call func(context.Context, nfs.File) error) error {
	for f := h.file; ; {
		target := f.Target()
		if h.lost.Load() {
			return syscall.EIO
		}
		err := f.call(r, target, h.writer, func(ctx context.Context) error { return call(ctx, target) })
		if err == nil || f.openID() == target.Open {
			return err
		}
	}
}

// sync makes the file's data and its owner stable, and returns any failure that h has not reported.
func (h *handle) sync(r request, closing bool) error {
	n := h.file.node
	if err := h.file.commit(r); err != nil {
		return err
	}
	ownerErr := syncOwner(r, n)
	n.mu.Lock()
	defer n.mu.Unlock()
	return cmp.Or(h.takeFailure(r, closing), ownerErr)
}

// takeFailure returns the failure of a delayed write that h has not reported yet. It needs node.mu.
func (h *handle) takeFailure(r request, closing bool) error {
	f := h.file
	failure := f.record.Fields().failure.Load()
	if failure == h.record.Fields().reported.Load() && !h.lost.Load() {
		return nil
	}
	r.AfterReply(func() {
		f.node.mu.Lock()
		defer f.node.mu.Unlock()
		// A close may be that of a child's copy, where nobody looks at the result.
		if !h.record.IsZero() && !closing {
			h.record.Fields().reported.Store(failure)
		}
		if !f.record.IsZero() {
			f.record.Fields().reported.Store(failure)
		}
	})
	if h.lost.Load() {
		return syscall.EIO
	}
	return syscall.Errno(failure & (1<<failureErrnoBits - 1))
}
