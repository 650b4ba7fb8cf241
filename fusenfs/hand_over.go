package fusenfs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/internal/holder"
)

const (
	// holderGrace covers a holder that is restarting at the same moment.
	holderGrace = 10 * time.Second
	// drainLimit can be short, since what is left stays in the state.
	drainLimit = 3 * time.Second
	// answersGrace is short because callers wait meanwhile, and a lock wait never ends.
	answersGrace = 100 * time.Millisecond
)

// HandOver commits what is buffered and leaves every mount to a successor. The process
// must exit next: only that lets the successor in.
//
// With no holder running, the mounts end instead, as in Unmount. They stay in the mount
// table, dead, so that nothing gets written to the directories beneath them.
func (h *Host) HandOver(ctx context.Context) error {
	h.mu.Lock()
	h.leaving = true
	h.mu.Unlock()

	var err error
	served := h.served()
	if h.holder != nil {
		if err = h.quiesce(ctx, served); err != nil {
			err = fmt.Errorf("the mounts end with this process: %w", err)
		}
		h.holder.Close()
	}
	held := h.holder != nil && err == nil
	if held {
		h.stopLingering(errHandedOver)
	}
	h.stopLingering(nil)
	for _, m := range served {
		if held {
			m.end(m.handOver)
		} else {
			m.end(func() error { return m.shutDown(limitOf(ctx), false) })
		}
	}
	for _, m := range served {
		err = errors.Join(err, m.await(ctx))
	}
	return err
}

func (h *Host) syncHolder(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, holderGrace)
	defer cancel()
	return retry(ctx, h.holder.Sync, func(err error) bool { return err != nil })
}

// quiesce commits what it can and stops taking requests. It fails unless a holder then has every mount.
func (h *Host) quiesce(ctx context.Context, served []*Mount) error {
	for _, m := range served {
		_ = holder.StopAttending(m.fence.fd) // fails only if the mount has just ended
	}
	// Every mount is served until all have drained, so that a slow server pauses no other's callers.
	drained := make([]bool, len(served))
	var all sync.WaitGroup
	for i, m := range served {
		all.Go(func() { drained[i] = m.drain(ctx) })
	}
	all.Wait()
	// With no holder, this process would itself wait for the pages of requests that it no longer takes.
	if err := h.syncHolder(ctx); err != nil {
		return err
	}
	for i, m := range served {
		all.Go(func() {
			m.conn.Pause()
			m.conn.Quiet(ctx, answersGrace)
			if !drained[i] || !m.drain(ctx) {
				m.log.Warn("leaving uncommitted data to the next process")
			}
		})
	}
	all.Wait()
	return h.syncHolder(ctx) // it may have restarted meanwhile
}

func (m *Mount) handOver() error {
	m.conn.Silence()
	m.fs.Detach()
	m.log.Info("handed over")
	// A handler may be halfway through changing the state. Only the end of the process stops
	// it at a point that a successor can go on from, so the store and its fence stay until then.
	return m.conn.Close()
}

func (m *Mount) drain(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, drainLimit)
	defer cancel()
	return m.fs.Drain(ctx) == nil
}
