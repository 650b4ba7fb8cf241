package nfstest

import (
	"context"
	"errors"
	"slices"
)

// A Hook stands between the clients and the server. It runs in a goroutine of the call's own, each
// time the call is sent. What it does before execute happens to the request, and what it does
// afterwards happens to the reply. It returns what the caller gets: execute's result, any other
// error, or ErrLost.
//
// ctx ends when the client is detached, and a hook that waits must then return. From then on
// execute does nothing.
type Hook func(ctx context.Context, call Call, execute func() error) error

// ErrLost, from a Hook, loses the request or, after execute, the reply. A hard client sends the
// call again after ResendAfter, and it takes effect once. A soft one waits for nfs.ErrTimeout.
var ErrLost = errors.New("lost in the network")

var errCutOff = errors.New("the test has cut the client off from the server")

// Intercept adds a hook for the calls that are sent from now until remove is called. The hook
// that was added last is nearest to the server.
func (s *Server) Intercept(hook Hook) (remove func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hooks = append(slices.Clip(s.hooks), &hook)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.hooks = slices.DeleteFunc(slices.Clone(s.hooks), func(other *Hook) bool { return other == &hook })
	}
}

func through(ctx context.Context, hooks []*Hook, call Call, execute func() error) error {
	if len(hooks) == 0 {
		return execute()
	}
	return (*hooks[0])(ctx, call, func() error { return through(ctx, hooks[1:], call, execute) })
}

// Disconnect cuts the named client and its successors off. Its new calls are not sent, and
// replies do not reach it, until Reconnect. That is its only outage: a hook's delay is a slow
// server. Its lease lasts until ExpireLease.
func (s *Server) Disconnect(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mountOf(name); s.cutOff[name] == nil {
		s.cutOff[name] = make(chan struct{})
	}
}

// Reconnect undoes Disconnect.
func (s *Server) Reconnect(name string) {
	s.mu.Lock()
	m := s.mountOf(name)
	if back := s.cutOff[name]; back != nil {
		close(back)
		delete(s.cutOff, name)
	}
	for _, o := range m.sortedOpens() {
		if o.closed {
			s.release(m, o)
		}
	}
	c := m.client
	s.mu.Unlock()
	c.reportLostLocks()
}

func (c *client) Outage() error {
	if c.reconnected() != nil {
		return errCutOff
	}
	return nil
}

// reconnected returns a channel that Reconnect closes, or nil if the client is not cut off.
func (c *client) reconnected() <-chan struct{} {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	return c.server.cutOff[c.config.ClientName]
}

func (c *client) awaitLink(ctx context.Context) error {
	for back := c.reconnected(); back != nil; back = c.reconnected() {
		if err := receive(ctx, back); err != nil {
			return err
		}
	}
	return nil
}

func receive[T any](ctx context.Context, ready <-chan T) error {
	select {
	case <-ready:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
