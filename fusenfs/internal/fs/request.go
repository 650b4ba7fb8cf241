package fs

import (
	"context"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// request is one FUSE request, or one piece of background work. Every NFS call goes through
// its run, and every wait through its wait.
type request struct {
	journal.Entry
	fs     *FS
	ctx    context.Context
	signal <-chan struct{} // closed when the kernel interrupts the request; see watchCaller
	caller ownership.Caller
	thread uint32 // the caller's, or zero if that is outside our pid namespace
}

// nfsCall is one call of the client. It must read handles anew each time, since the root's can change.
type nfsCall = func(context.Context) error

// uninterruptible is for the steps after a change has begun: EINTR would deny it to a caller
// who lives on. One who is known to be dying is let go all the same.
func (r request) uninterruptible() request {
	r.signal = nil
	return r
}

// run makes a call as the server identity. Detach cuts calls short, and the handler must not
// take that for a failure and undo its work in the successor's state. So it then never returns.
func (r request) run(call nfsCall) error {
	ctx, stop := watchCaller(r)
	err := call(ctx)
	stop()
	if r.fs.detached.Load() {
		<-r.fs.exited
	}
	return err
}

// wait receives from ready, and gives up when a call would.
func (r request) wait(ready <-chan struct{}) error {
	select {
	case <-ready:
		return nil
	default:
		return r.run(func(ctx context.Context) error { return interrupt.Await(ctx, r.fs.client, ready) })
	}
}

// ask makes a call about some nodes, as whom the ownership model says.
func (r request) ask(call nfsCall, about ...*node) (trip coherence.RoundTrip, err error) {
	if !r.fs.owners.ActsAsCallers() {
		if trip, err = r.askAs(nil, call, about); r.fs.mayBeDenial(err, about) {
			err = r.askAgain(err, func(standIn ownership.Identity) (err error) {
				trip, err = r.askAs([]ownership.Identity{standIn}, call, about)
				return err
			}, about)
		}
		return trip, err
	}
	return r.askAs(r.identities(about, func(n *node) (nfs.Attr, error) { return n.anyAttr(r) }), call, about)
}

// identities gets the attributes of the nodes from attrOf: after a restart the kernel has them,
// and we do not. A failure to get them is left for the call itself to report.
func (r request) identities(about []*node, attrOf func(*node) (nfs.Attr, error)) []ownership.Identity {
	caller := r.caller
	switch {
	case !r.fs.owners.ActsAsCallers():
		return r.standInForData(about[0])
	case r.fs.ServerChecks():
		// The kernel has checked nothing, so nothing is added: the export may have stopped squashing.
		caller, about = ownership.Caller{UID: caller.Process.UID, GID: caller.Process.GID}, nil
	}
	return r.fs.owners.Identities(caller, func(yield func(nfs.Attr) bool) {
		for _, n := range about {
			attr, err := attrOf(n)
			if err != nil {
				attr = nfs.Attr{UID: nfs.UnknownID, GID: nfs.UnknownID}
			}
			if !yield(attr) {
				return
			}
		}
	})
}

func (r request) askAs(identities []ownership.Identity, call nfsCall, about []*node) (trip coherence.RoundTrip, err error) {
	noteStandIn(identities, about)
	trip.Sent = r.fs.clock.Now()
	err = r.run(func(ctx context.Context) error {
		return ownership.Try(ctx, func(callerCtx context.Context) error {
			root := r.fs.nodes.root.handle()
			err := call(callerCtx)
			if errors.Is(err, nfs.ErrStale) && r.fs.nodes.recoverFromStale(ctx, about, root) {
				return call(callerCtx)
			}
			return err
		}, identities...)
	})
	trip.Received = r.fs.clock.Now()
	return trip, err
}

// change is ask for a mutation that must not happen twice.
func (r request) change(step journal.Step, mutate nfsCall, about ...*node) (trip coherence.RoundTrip, err error) {
	if r.fs.readOnly() {
		return trip, syscall.EROFS
	}
	if owner := r.onlyWriter(about); owner.Cred != nil {
		trip, err = r.askAs([]ownership.Identity{owner, ownership.Server}, r.Once(step, mutate), about)
	} else {
		trip, err = r.ask(r.Once(step, mutate), about...)
	}
	if r.Replayed {
		trip.Sent = coherence.LongAgo // the answer may be the one that the earlier process got
	}
	return trip, err
}

// status turns a failure into the kernel's answer, and logs the cause that EIO hides.
func (r request) status(err error) fuse.Status {
	errno := nfs.Errno(err)
	if _, bare := err.(syscall.Errno); errno == syscall.EIO && !bare { //nolint:errorlint // as in nfs.Errno
		r.fs.log.Warn("a request failed with EIO", "error", err)
	}
	return fuse.Status(errno)
}
