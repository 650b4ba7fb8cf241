package fs

import (
	"context"
	"errors"
	"syscall"

	"fusenfs.io/csi/fusenfs/internal/broadcast"
	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

// file is the state of a regular file that is open, or has work left from being open.
// All its descriptors share one open on the server.
type file struct {
	fs     *FS
	node   *node
	record state.Typed[fileRecord]
	gate   gate

	firstRead firstRead // guarded by gate

	// Guarded by node.mu.
	users   int // handles, and requests at work
	handles map[uint64]*handle
	hidden  state.Typed[hiddenRecord] // zero unless the file is unlinked
	queue   *writeback.Queue
	locks   fileLocks
	guard   writeGuard

	unhidden broadcast.Signal // wakes awaitRemoval
}

// gate is a lock that is held across calls to the server, so waiting for it can be given up.
type gate chan struct{}

func newGate() gate {
	g := make(gate, 1)
	g.release()
	return g
}

// hold runs work under the gate.
func (g gate) hold(r request, work func() error) error {
	if err := r.wait(g); err != nil {
		return err
	}
	defer g.release()
	return work()
}

func (g gate) release() { g <- struct{}{} }

// useFile returns n's file, which stays until a matching unuse.
func useFile(n *node) (*file, error) {
	n.lock()
	defer n.mu.Unlock()
	if n.file == nil {
		if !n.fs.nodes.pin(n, true) {
			return nil, syscall.ESTALE
		}
		r, err := state.Put(n.fs.store, fileKind, &fileRecord{node: n.id}, "")
		if err != nil {
			n.fs.nodes.pin(n, false)
			return nil, err
		}
		attachFile(n, r, false)
	}
	n.file.users++
	return n.file, nil
}

// attachFile needs n.lock.
func attachFile(n *node, r state.Typed[fileRecord], inherited bool) *file {
	f := &file{fs: n.fs, node: n, record: r, gate: newGate(), handles: map[uint64]*handle{}}
	f.queue, f.locks.file = n.fs.buffers.NewQueue(n.id, &n.mu, f), f
	f.guard = writeGuard{file: f, checking: newGate()}
	n.file = f
	n.cache.Attach(f.queue, inherited)
	n.fs.files.put(n.id, f)
	if id := f.openID(); id != 0 {
		n.fs.opens.put(id, f)
	}
	return f
}

// resume sends an inherited file's data again, and finishes a close that was cut short.
func (f *file) resume() {
	f.withQueue((*writeback.Queue).StartCommit)
	if f.record.Fields().failure.Load() != 0 {
		f.node.invalidate() // the earlier process may have died before the kernel dropped the unsaved data
	}
	f.locks.release(func(_, handle uint64) bool { return f.handles[handle] == nil })
	f.unuse()
}

// use is useFile for one who is a user already.
func (f *file) use() { f.node.with(func(*nodeCache) { f.users++ }) }

// unuse closes the file on the server if this was its last user. It never waits.
func (f *file) unuse() {
	n := f.node
	cache := n.lock()
	defer n.mu.Unlock()
	if f.users == 1 && (!f.queue.Empty() || !f.hidden.IsZero()) {
		go f.finish(f.fs.background(f.fs.life))
		return
	}
	if f.users--; f.users > 0 {
		return
	}
	f.closeOnServer()
	f.guard.reset()
	if f.hasUnreportedFailure() && !cache.Deleted() {
		return // it stays until somebody opens the file and is told
	}
	f.fs.files.delete(n.id)
	n.file = nil
	cache.Detach()
	f.record.Free()
	f.fs.nodes.pin(n, false)
}

// finish does the slow part of a last close, then hands the file to unuse again.
// It fails only at an unmount, where Shutdown sees to the file.
func (f *file) finish(r request) {
	if f.commit(r) == nil && f.gate.hold(r, func() error {
		f.node.mu.Lock()
		reopened := len(f.handles) > 0
		if f.users == 1 && f.queue.Empty() {
			f.closeOnServer() // first: FreeBSD takes no CLOSE for a removed file, and keeps the open
		}
		f.node.mu.Unlock()
		if !reopened {
			f.dropHidden(r)
		}
		return nil
	}) == nil {
		f.unuse()
	}
}

// hasWritableHandle needs node.mu.
func (f *file) hasWritableHandle() bool {
	for _, h := range f.handles {
		if h.writable {
			return true
		}
	}
	return false
}

func (f *file) openID() nfs.OpenID { return nfs.OpenID(f.record.Fields().openID.Load()) }

func (f *file) access() nfs.Access { return nfs.Access(f.record.Fields().access.Load()) }

// Target returns the file's open on the server.
func (f *file) Target() nfs.File { return nfs.File{Handle: f.node.handle(), Open: f.openID()} }

// setOpen needs node.mu. A process that dies halfway leaves too little access, never too much.
func (f *file) setOpen(id nfs.OpenID, access nfs.Access) {
	if f.openID() != id {
		f.fs.opens.delete(f.openID())
	}
	if id != 0 {
		f.fs.opens.put(id, f)
	}
	fields := f.record.Fields()
	fields.access.Store(0)
	fields.openID.Store(uint64(id))
	fields.access.Store(uint64(access))
}

// closeOnServer needs node.mu.
func (f *file) closeOnServer() {
	open := f.Target()
	f.setOpen(0, 0)
	f.fs.client.Close(open)
}

// openOnServer opens f or widens its open, and takes in fresh attributes. It needs f.gate.
// names, if any, must all be the file's, or it fails with nfs.ErrUnexpected. peek may be nil.
func (f *file) openOnServer(r request, access nfs.Access, names []givenName, peek *nfs.Peek) error {
	n := f.node
	var before, opened nfs.File
	var attr nfs.Attr
	var xattrs *nfs.XattrNames
	open := func(ctx context.Context) (err error) {
		before, xattrs = f.Target(), f.fs.xattrsWithOpen(access)
		steps := nfs.Piggyback{Peek: peek, Contents: f.firstRead.step(peek), Xattrs: xattrs}
		for _, name := range names {
			steps.Expect = append(steps.Expect, nfs.Expectation{Dir: name.dir.handle(), Name: name.name, File: n.handle(), FileID: n.fileID()})
		}
		opened, attr, err = f.fs.client.Open(nfs.WithPiggyback(ctx, steps), before, access)
		return err
	}
	n.with((*nodeCache).ForgetXattrs)
	trip, err := r.ask(open, n)
	if errors.Is(err, nfs.ErrLockLost) {
		f.locks.lose(before.Open)
		trip, err = r.ask(open, n)
	}
	if err != nil {
		return err
	}
	cache := n.lock()
	defer n.mu.Unlock()
	if f.openID() == before.Open { // or else it was lost meanwhile, and I/O goes on without one
		f.setOpen(opened.Open, access|f.access())
	}
	if err := n.confirm(attr); err != nil {
		return err
	}
	cache.learn(attr, trip, coherence.ByHandle)
	if xattrs != nil && xattrs.Done {
		cache.keepXattrs(xattrs.Names, trip)
	}
	f.firstRead.attr, f.firstRead.sent = attr, trip.Sent
	return nil
}

// call makes a data call that names target, as the one who opened a descriptor.
func (f *file) call(r request, target nfs.File, as writeback.Writer, call nfsCall) error {
	err := r.run(func(ctx context.Context) error { return call(identityOf(f.fs, as).In(ctx)) })
	if errors.Is(err, nfs.ErrLockLost) {
		f.locks.lose(target.Open)
	}
	return err
}
