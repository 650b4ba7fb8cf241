package lab

import (
	"errors"
	"testing"
	"time"
)

// Pending is a call that runs in the background because it may block.
type Pending struct {
	done chan struct{}
	err  error // valid once done is closed
}

// Go starts call.
func Go(call func() error) *Pending {
	p := &Pending{done: make(chan struct{})}
	go func() {
		p.err = call()
		close(p.done)
	}()
	return p
}

// ExpectBlocked ends the test if the call returns within a while.
func (p *Pending) ExpectBlocked(t testing.TB, while time.Duration) {
	t.Helper()
	select {
	case <-p.done:
		t.Fatalf("a call that should block returned: %v", p.err)
	case <-time.After(while):
	}
}

// EndsWithin waits up to limit for the call to return.
func (p *Pending) EndsWithin(limit time.Duration) bool {
	select {
	case <-p.done:
		return true
	case <-time.After(limit):
		return false
	}
}

// Wait returns the call's error, and ends the test if it stays blocked.
func (p *Pending) Wait(t testing.TB) error {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		t.Fatalf("a call is still blocked after %v", Patience)
	}
	return p.err
}

// ExpectError fails the test unless err is one of want.
func ExpectError(t testing.TB, what string, err error, want ...error) {
	t.Helper()
	for _, w := range want {
		if errors.Is(err, w) {
			return
		}
	}
	t.Errorf("%s: got %v, want %v", what, err, want)
}
