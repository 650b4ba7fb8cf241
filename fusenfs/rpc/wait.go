package rpc

import (
	"context"
	"fmt"
	"time"

	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/rpc/stall"
)

const (
	maxTimeout    = 600 * time.Second // nfs(5)
	maxRetryPause = time.Second
)

// TheServer is what a call waits for once it can be sent.
const TheServer = "the server"

// waiter applies the rules of giving up to all the waits of one call.
type waiter struct {
	client        *Client
	ctx           context.Context // a waiter lives within one call
	interruptible bool
	timer         *time.Timer
	timeouts      int
}

func (c *Client) newWaiter(ctx context.Context) waiter {
	return waiter{client: c, ctx: ctx, timer: time.NewTimer(c.config.Timeout)}
}

// await receives from ready. If cn is not nil, a timeout may cost that connection,
// after which ready must deliver.
func await[T any](w *waiter, ready <-chan T, cn *conn) (T, error) {
	select {
	case value := <-ready:
		return value, nil
	default:
	}
	var (
		none    T
		watch   interrupt.Watch
		replies uint64
	)
	if w.interruptible {
		watch = interrupt.WatchOf(w.ctx)
	}
	if cn != nil {
		replies = cn.replies.Load()
	}
	for {
		select {
		case value := <-ready:
			return value, nil
		case <-w.ctx.Done():
			return none, context.Cause(w.ctx)
		case <-w.client.life.Done():
			return none, ErrClosed
		case <-w.timer.C:
			if err := w.timedOut(cn, &replies); err != nil {
				return none, err
			}
		case <-watch.Due:
			if err := watch.Check(w.client); err != nil {
				return none, err
			}
		}
	}
}

// timedOut follows nfs(5): each wait is timeo longer than the last, and a soft mount
// gives up after retrans retries. A retry takes a new connection, as NFSv4 demands
// (RFC 8881 section 2.9.2), so one that still answers other calls is spared until the last.
func (w *waiter) timedOut(cn *conn, replies *uint64) error {
	o := &w.client.config
	w.timeouts++
	w.restartTimer()
	last := w.timeouts%(o.Retransmits+1) == 0
	if cn != nil {
		before := *replies
		if *replies = cn.replies.Load(); last || *replies == before {
			cn.fail(fmt.Errorf("%w within timeo", ErrSilent))
		}
	}
	if last && o.Soft {
		return ErrTimeout
	}
	return nil
}

func (w *waiter) restartTimer() {
	w.timer.Reset(min(time.Duration(w.timeouts+1)*w.client.config.Timeout, maxTimeout))
}

// Watch has a call logged if it waits long. Do and Wait see to that themselves, so this is for a wait
// of another kind, and for a loop around Pause.
func (c *Client) Watch(ctx context.Context, name, object string) (context.Context, *stall.Call) {
	return c.stalls.Watch(ctx, name, object)
}

// Wait receives from ready, for a call that cannot be sent until it has object. It gives up as Do would.
func (c *Client) Wait(ctx context.Context, object string, ready <-chan struct{}, interruptible bool) error {
	ctx, watched := c.Watch(ctx, "", object)
	defer watched.End()
	w := c.newWaiter(ctx)
	defer w.timer.Stop()
	w.interruptible = interruptible
	_, err := await(&w, ready, nil)
	return err
}

// Pause backs off before a call is tried again at the server's wish, and counts the
// retry under reason. The first attempt is 0. A server that answers never times out.
func (c *Client) Pause(ctx context.Context, attempt int, reason string) error {
	c.CountRetry(reason)
	stall.Retrying(ctx, reason)
	select {
	case <-time.After(backOff(attempt+1, maxRetryPause)):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-c.life.Done():
		return ErrClosed
	}
}
