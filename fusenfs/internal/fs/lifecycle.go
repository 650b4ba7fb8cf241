package fs

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"fusenfs.io/csi/fusenfs/nfs"
)

// generation is the context of all requests since the last ReleaseBlocked.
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
	fs.kernel = kernel
	close(fs.started)
	fs.followUp.adopt(fs)
	fs.client.Prune(
		func(id nfs.OpenID) bool { return fs.opens.fileOf(id) != nil },
		func(key uint64) bool { return kernel.Replayed(key >> stepBits) },
	)
	for _, f := range fs.opens.allFiles() {
		fs.resumeFile(f)
	}
	go fs.runJanitor()
}

// ReleaseBlocked fails every request now waiting for the server with EIO.
// Buffered data stays, and later requests wait as usual.
func (fs *FS) ReleaseBlocked() {
	fs.requests.Swap(newGeneration(fs.life)).cancel()
}

// Drain commits all buffered data, for as long as ctx allows.
func (fs *FS) Drain(ctx context.Context) error {
	files := fs.opens.allFiles()
	for _, f := range files {
		f.beginCommit()
	}
	c := fs.background(ctx)
	for _, f := range files {
		if err := f.commit(c); err != nil {
			return err
		}
	}
	if fs.owners == nil {
		return nil
	}
	return fs.owners.Flush(ctx)
}

// Detach stops the filesystem and leaves its state to a successor.
// Requests that were waiting for the server never return.
func (fs *FS) Detach() {
	fs.detached.Store(true)
	fs.claim.Close()
	fs.client.Detach() // before any context ends: the client forgets a call that its caller gave up
	fs.stopBackground()
	fs.buffers.close()
}

// parkIfDetached keeps a call that Detach cut short from being taken for a failure.
func (fs *FS) parkIfDetached() {
	if fs.detached.Load() {
		select {}
	}
}

// Shutdown follows the unmount. It saves what ctx allows, reports the rest, and
// gives the server its state back.
func (fs *FS) Shutdown(ctx context.Context) error {
	fs.ReleaseBlocked()
	drained := fs.Drain(ctx)
	unsaved, unreported := 0, 0
	for _, f := range fs.opens.allFiles() {
		f.node.mu.Lock()
		if !f.record.IsZero() && f.record.get(fileFailure) != f.record.get(fileReported) {
			unreported++
		}
		unsaved += f.discardAll(syscall.EIO, "the volume was unmounted while its server was not answering")
		hidden := f.hidden
		f.node.mu.Unlock()
		if hidden != nil {
			fs.removeHidden(fs.background(ctx), f.node, hidden)
		}
	}
	if fs.trash.directory.Load() != nil {
		fs.sweepTrash(ctx, true)
	}
	if fs.claim != nil {
		fs.claim.Close()
	}
	fs.stopBackground()
	if err := fs.client.Shutdown(ctx); err != nil {
		fs.log.Warn("could not say goodbye to the server; it keeps this mount's locks until they expire", "error", err)
	}
	fs.buffers.close()
	if unreported > 0 {
		drained = errors.Join(drained, fmt.Errorf("data written to %d files was not saved, and no program was told; the log has the cause", unreported))
	}
	if unsaved > 0 {
		return errors.Join(fmt.Errorf("%d written bytes were not saved", unsaved), fs.client.Outage(), drained)
	}
	return drained
}

func (fs *FS) stopBackground() {
	fs.endLife()
	if fs.owners != nil {
		fs.owners.Close()
	}
}
