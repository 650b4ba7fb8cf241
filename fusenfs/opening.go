package fusenfs

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/connect"
)

// Opening is a mount whose start may outlast the caller that wants it: the first mount of a
// copied volume restores the owners of all its files. Nothing reaches the mount table, or
// the holder, except during [Opening.Finish], so an Opening that nobody finishes leaves no mount.
type Opening struct {
	host   *Host
	spec   Spec
	cancel context.CancelFunc
	client atomic.Pointer[nfs.Client] // nil until it has connected

	attach chan struct{} // a send lets the mount appear, once the volume is ready
	done   chan struct{}
	mount  *Mount // set, like err, before done is closed
	err    error
}

// UnfinishedError says that an Opening goes on.
type UnfinishedError struct {
	Source string
	// Obstacle is what it waits for, or nil if it is at work.
	Obstacle error
}

func (e *UnfinishedError) Error() string {
	if e.Obstacle != nil {
		return fmt.Sprintf("still mounting %s: %v", e.Source, e.Obstacle)
	}
	return fmt.Sprintf("still mounting %s; the work goes on in the background. "+
		"If the volume's owners are being restored after a copy, the node plugin's log shows the progress", e.Source)
}

// Open begins what [Host.Mount] does, after prepare has succeeded. Both run in the background,
// until Finish has their result or Abandon stops them.
func (h *Host) Open(spec Spec, prepare func(context.Context) error) *Opening {
	ctx, cancel := context.WithCancel(context.Background())
	o := &Opening{host: h, spec: spec, cancel: cancel, attach: make(chan struct{}), done: make(chan struct{})}
	go func() {
		defer close(o.done)
		defer cancel()
		if o.err = prepare(ctx); o.err == nil {
			o.mount, o.err = h.mount(ctx, spec, o.dial, o.awaitFinish)
		}
	}()
	return o
}

func (o *Opening) dial(ctx context.Context, config nfs.Config) (nfs.Client, nfs.Entry, error) {
	client, root, err := connect.Dial(ctx, config)
	if err == nil {
		o.client.Store(&client)
	}
	return client, root, err
}

func (o *Opening) awaitFinish(ctx context.Context) error {
	select {
	case <-o.attach:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Finish waits for the volume and mounts it. If ctx ends first, it returns an *UnfinishedError and may be called again.
func (o *Opening) Finish(ctx context.Context) (*Mount, error) {
	select {
	case o.attach <- struct{}{}:
		<-o.done
	case <-o.done:
	case <-ctx.Done():
		return nil, &UnfinishedError{Source: o.spec.Source.String(), Obstacle: o.obstacle()}
	}
	return o.mount, o.err
}

func (o *Opening) obstacle() error {
	if client := o.client.Load(); client != nil {
		return (*client).Outage()
	}
	point, _ := resolve(o.spec.Dir) // the work reports a failure
	if earlier := o.host.lingeringBefore(point, o.spec.Source); len(earlier) > 0 {
		return errors.Join(errEarlierMount, earlier[0].fs.Outage())
	}
	return nil
}

// Abandon stops the work, and waits for as long as ctx allows until the mount point is free again.
// It must not overlap with Finish.
func (o *Opening) Abandon(ctx context.Context) error {
	o.cancel()
	select {
	case <-o.done:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("stop mounting %s: %w", o.spec.Source, ctx.Err())
	}
}
