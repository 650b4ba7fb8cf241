package fs

import (
	"context"
	"errors"
	"fmt"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/nfs"
)

// errUnmounted is why Shutdown gives up data.
var errUnmounted = errors.New("the volume was unmounted while its server was not answering")

// generation is the context of some calls, which are cut short together.
type generation struct {
	ctx    context.Context
	cancel context.CancelFunc
}

func newGeneration(life context.Context) *generation {
	ctx, cancel := context.WithCancel(life)
	return &generation{ctx: ctx, cancel: cancel}
}

// Start begins the background work. It comes once, before any request.
func (fs *FS) Start(kernel Kernel) {
	fs.kernel, fs.journal = kernel, journal.Open(fs.store, fs.client, kernel.Replayed)
	fs.tries.restore(fs)
	restoreDepartures(fs)
	close(fs.started)
	fs.client.Prune(func(id nfs.OpenID) bool { return fs.opens.get(id) != nil }, fs.journal.NeedsKey)
	for _, f := range fs.files.all() {
		f.resume()
	}
	go fs.janitor.run(fs)
}

// Replied says that a request is answered, and will not be replayed.
func (fs *FS) Replied(unique uint64) { fs.journal.Replied(unique) }

// Outage says why the server is not answering, or is nil while it is.
func (fs *FS) Outage() error { return fs.client.Outage() }

// Info returns what was agreed with the server.
func (fs *FS) Info() nfs.Info { return fs.info }

// ReleaseBlocked fails every request now waiting for the server with EIO.
// Buffered data stays, and later requests wait as usual.
func (fs *FS) ReleaseBlocked() { fs.requests.Swap(newGeneration(fs.life)).cancel() }

// freeBuffers makes room for a write that waits for the budget.
func (fs *FS) freeBuffers() {
	for _, h := range fs.handles.all() {
		h.ahead.Drop()
	}
	fs.startCommits()
}

func (fs *FS) startCommits() {
	for _, f := range fs.files.all() {
		f.withQueue((*writeback.Queue).StartCommit)
	}
}

// Drain commits all buffered data, for as long as ctx allows.
func (fs *FS) Drain(ctx context.Context) error {
	fs.startCommits()
	for _, done := range fs.orphans.all() {
		if err := fs.background(ctx).wait(done); err != nil {
			return err
		}
	}
	for _, f := range fs.files.all() {
		if err := f.commit(fs.background(ctx)); err != nil {
			return err
		}
	}
	return fs.owners.Flush(ctx)
}

// Detach stops the filesystem and leaves its state to a successor.
// Requests that were waiting for the server never return.
func (fs *FS) Detach() {
	fs.detached.Store(true)
	fs.quota.Close()
	fs.client.Detach() // before any context ends: the client forgets a call that its caller gave up
	fs.stop()
}

func (fs *FS) stop() {
	fs.endLife()
	fs.owners.Close()
	fs.buffers.Budget.Close()
}

// Shutdown follows the unmount. It saves what ctx allows, reports the rest, and
// gives the server its state back.
func (fs *FS) Shutdown(ctx context.Context) error {
	fs.ReleaseBlocked()
	drained, r := fs.Drain(ctx), fs.background(ctx)
	unsaved, unreported := 0, 0
	for _, f := range fs.files.all() {
		f.node.mu.Lock()
		if !f.record.IsZero() && f.hasUnreportedFailure() {
			unreported++
		}
		unsaved += f.queue.Discard(errUnmounted)
		f.node.mu.Unlock()
		f.removeHidden(r)
	}
	if fs.trash.dir.Load() != nil {
		fs.trash.sweep(r, true)
	}
	fs.quota.Close()
	fs.stop()
	if err := fs.client.Shutdown(ctx); err != nil {
		fs.log.Warn("could not say goodbye to the server; it keeps this mount's locks until they expire", "error", err)
	}
	if unreported > 0 {
		drained = errors.Join(drained, fmt.Errorf("data written to %d files was not saved, and no program was told; the log has the cause", unreported))
	}
	if unsaved > 0 {
		return errors.Join(fmt.Errorf("%d written bytes were not saved", unsaved), fs.client.Outage(), drained)
	}
	return drained
}

// locksLost hears from the client that the server dropped the locks of an open.
func (fs *FS) locksLost(open nfs.OpenID) {
	select {
	case <-fs.life.Done():
	case <-fs.started:
		if f := fs.opens.get(open); f != nil {
			f.locks.lose(open)
		}
	}
}

// begin returns the request that a handler works with.
func (fs *FS) begin(signal <-chan struct{}, header *fuse.InHeader) request {
	return request{
		fs: fs, ctx: fs.requests.Load().ctx, signal: signal, Entry: fs.journal.Begin(header.Unique),
		caller: fs.callerOf(header), thread: header.Pid,
	}
}

// beginChange is begin for a request that changes something. An earlier process may have
// done that already, and EINTR would then deny a change that took effect.
func (fs *FS) beginChange(signal <-chan struct{}, header *fuse.InHeader) request {
	r := fs.begin(signal, header)
	if r.Replayed {
		return r.uninterruptible()
	}
	return r
}

// background returns a request that acts as the namespace's root.
func (fs *FS) background(ctx context.Context) request { return request{fs: fs, ctx: ctx} }
