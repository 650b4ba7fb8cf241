// Package interrupt holds the one rule for signals: a signal ends a wait only while the
// server is not answering. Harmless signals reach callers all the time, and the kernel does
// not restart a call that we fail with EINTR, so a wait for a healthy server ignores them.
package interrupt

import (
	"context"
	"errors"
	"time"
)

// Err ends a wait that was interrupted.
var Err = errors.New("interrupted while the server was not answering")

// Poll is how often an interrupted wait looks for an outage.
const Poll = 100 * time.Millisecond

// Server is what a wait waits for.
type Server interface {
	// Outage says why the server is not answering, or is nil while it is.
	Outage() error
}

type signalKey struct{}

// With lets waits under ctx end with Err once signal is closed. A nil signal forbids that again.
func With(ctx context.Context, signal <-chan struct{}) context.Context {
	return context.WithValue(ctx, signalKey{}, signal)
}

// Watch applies the rule to a select statement. The zero Watch is never due.
type Watch struct{ Due <-chan struct{} }

// WatchOf returns the Watch for the signal that With set.
func WatchOf(ctx context.Context) Watch {
	signal, _ := ctx.Value(signalKey{}).(<-chan struct{})
	return Watch{Due: signal}
}

// Check follows a receive from Due. It returns Err, or else makes the Watch due again later.
func (w *Watch) Check(server Server) error {
	if server.Outage() != nil {
		return Err
	}
	due := make(chan struct{})
	time.AfterFunc(Poll, func() { close(due) })
	w.Due = due
	return nil
}

// Await receives from ready, unless ctx ends or the wait is interrupted.
func Await(ctx context.Context, server Server, ready <-chan struct{}) error {
	for watch := WatchOf(ctx); ; {
		select {
		case <-ready:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-watch.Due:
			if err := watch.Check(server); err != nil {
				return err
			}
		}
	}
}
