package fs

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// outagePoll is how often an interrupted wait looks for an outage.
const outagePoll = 200 * time.Millisecond

// call is one FUSE request, or one piece of background work.
type call struct {
	fs        *FS
	ctx       context.Context
	interrupt <-chan struct{}
	unique    uint64
	caller    fuse.Caller
	closing   bool // a FLUSH
	anyone    bool // the server lets every identity do it
}

func (fs *FS) begin(cancel <-chan struct{}, header *fuse.InHeader) call {
	if fs.mayHaveBeenDone(header) {
		cancel = nil
	}
	return call{fs: fs, ctx: fs.requests.Load().ctx, interrupt: cancel, unique: header.Unique, caller: header.Caller}
}

// background returns a call that acts as the namespace's root.
func (fs *FS) background(ctx context.Context) call { return call{fs: fs, ctx: ctx} }

// uninterruptible is for the steps after a change has begun: EINTR would deny it.
func (c call) uninterruptible() call {
	c.interrupt = nil
	return c
}

func (c call) replayed() bool { return c.unique != 0 && c.fs.kernel.Replayed(c.unique) }

func (c call) context() context.Context {
	if c.interrupt == nil {
		return c.ctx
	}
	return interrupt.With(c.ctx, c.interrupt)
}

// wait waits for done. Like the NFS client, it heeds an interrupt only in an outage.
func (c call) wait(done <-chan struct{}) error {
	cancel := c.interrupt
	var poll <-chan time.Time
	for {
		select {
		case <-done:
			return nil
		case <-c.ctx.Done():
			c.fs.parkIfDetached()
			return c.ctx.Err()
		case <-cancel:
			cancel = nil
		case <-poll:
		}
		if c.fs.client.Outage() != nil {
			return interrupt.Err
		}
		poll = time.After(outagePoll)
	}
}

// ask runs op, an NFS call about the given nodes, as the right identity. op must
// read their handles anew each time, since the root's can change.
func (c call) ask(op func(context.Context) error, about ...*node) error {
	return c.attempt(noStep, op, about)
}

// A step tells the mutations of one request apart, the same way in every process.
type step uint64

const (
	noStep step = iota
	mainStep
	hideStep
	hideBesideStep

	stepBits    = 5
	retryStride = 4 // between the keys of one step's attempts
)

// change is ask for a mutation that must not happen twice.
func (c call) change(s step, op func(context.Context) error, about ...*node) error {
	if c.fs.options.ReadOnly {
		return syscall.EROFS
	}
	return c.attempt(s, op, about)
}

func (c call) attempt(s step, op func(context.Context) error, about []*node) error {
	run := func(ctx context.Context) error {
		if s != noStep && c.unique != 0 { // only a request is replayed, and only it has a key of its own
			key := c.unique<<stepBits | uint64(s)
			c.afterReply(func() { c.fs.client.Settle(key) })
			ctx = nfs.WithKey(ctx, key)
			s += retryStride
		}
		err := op(ctx)
		c.fs.parkIfDetached()
		return err
	}
	ctx := c.present(about)
	root := c.fs.root.handle()
	err := run(ctx)
	if errors.Is(err, nfs.ErrStale) && c.recoverFromStale(about, root) {
		err = run(ctx)
	}
	if errors.Is(err, nfs.ErrAccess) || errors.Is(err, nfs.ErrPerm) {
		if owner, ok := c.standIn(about); ok {
			err = run(auth.WithCred(ctx, owner))
		}
	}
	return err
}

// status turns a failure into the kernel's answer, and logs the cause that EIO hides.
func (c call) status(err error) fuse.Status {
	errno := nfs.Errno(err)
	if _, bare := err.(syscall.Errno); errno == syscall.EIO && !bare { //nolint:errorlint // as in nfs.Errno
		c.fs.parkIfDetached()
		c.fs.log.Warn("a request failed with EIO", "error", err)
	}
	return fuse.Status(errno)
}
