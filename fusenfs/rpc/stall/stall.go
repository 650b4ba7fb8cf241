// Package stall logs the calls that wait long, and what each waits for.
//
// An outage is logged by itself. But a call can also wait while the server answers: with "not yet", or
// to other calls only. Such a wait is made of many short ones, so it is timed from the start of the call,
// and each of them only leaves a note in the call's context.
//
// No other lock is taken under a Monitor's.
package stall

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// A call's age is counted in looks, not read from a clock. So the time for which this process was frozen does not count.
const (
	lookInterval = 5 * time.Second
	// overdueLooks has a call reported within 30 s, and repeatLooks again every 5 minutes.
	overdueLooks, repeatLooks = 6, 60
)

// Monitor follows the calls of one client or one mount. An idle one has no timer.
type Monitor struct {
	log     *slog.Logger
	message string

	mu         sync.Mutex
	newest     *Call // of a list
	looking    bool
	looks      int
	reportedAt map[wait]int // the look at which each was last logged, while any call is overdue
}

// NewMonitor returns a Monitor that logs with this message.
func NewMonitor(log *slog.Logger, message string) *Monitor {
	return &Monitor{log: log, message: message, reportedAt: map[wait]int{}}
}

// wait is what the calls of one line of the log have in common.
type wait struct{ call, object, retryReason string }

// Call is one that a Monitor follows.
type Call struct {
	monitor *Monitor

	// Guarded by monitor.mu.
	wait
	began        int // the monitor's looks by then
	ended        bool
	older, newer *Call
}

// Begin follows a call that waits for object, until End.
func (m *Monitor) Begin(name, object string) *Call {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := &Call{monitor: m, wait: wait{call: name, object: object}, began: m.looks, older: m.newest}
	if m.newest != nil {
		m.newest.newer = c
	}
	if m.newest = c; !m.looking {
		m.looking = true
		time.AfterFunc(lookInterval, m.look)
	}
	return c
}

type callKey struct{}

// Watch is Begin for a call that has a context. If that belongs to a call already, this is one
// step of it: the call then waits for object, and the result is nil.
func (m *Monitor) Watch(ctx context.Context, name, object string) (context.Context, *Call) {
	if note(ctx, func(w *wait) { w.object = object }) {
		return ctx, nil
	}
	c := m.Begin(name, object)
	return context.WithValue(ctx, callKey{}, c), c
}

// Retrying notes why the call of ctx is about to be tried again.
func Retrying(ctx context.Context, reason string) {
	note(ctx, func(w *wait) { w.retryReason = reason })
}

// note reports whether ctx has a call that is under way.
func note(ctx context.Context, change func(*wait)) bool {
	c, _ := ctx.Value(callKey{}).(*Call)
	if c == nil {
		return false
	}
	c.monitor.mu.Lock()
	defer c.monitor.mu.Unlock()
	change(&c.wait)
	return !c.ended
}

// End comes once. It may be called on nil.
func (c *Call) End() {
	if c == nil {
		return
	}
	m := c.monitor
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.older != nil {
		c.older.newer = c.newer
	}
	if c.newer != nil {
		c.newer.older = c.older
	} else {
		m.newest = c.older
	}
	c.ended, c.older, c.newer = true, nil, nil
}

// overdue is the calls that have waited long in the same way.
type overdue struct{ count, mostLooks int }

func (m *Monitor) look() {
	for w, calls := range m.news() {
		attrs := []any{"for", w.object, "count", calls.count, "atLeast", time.Duration(calls.mostLooks-1) * lookInterval}
		if w.call != "" {
			attrs = append([]any{"call", w.call}, attrs...)
		}
		if w.retryReason != "" {
			attrs = append(attrs, "retried", w.retryReason)
		}
		m.log.Warn(m.message, attrs...)
	}
}

// news returns the overdue calls whose kind of wait was not logged lately, and sets the timer for the next look.
func (m *Monitor) news() map[wait]overdue {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.looks++
	found := map[wait]overdue{}
	for c := m.newest; c != nil; c = c.older {
		if age := m.looks - c.began; age >= overdueLooks {
			found[c.wait] = overdue{found[c.wait].count + 1, age}
		}
	}
	if len(found) == 0 {
		clear(m.reportedAt)
	}
	for w := range found {
		if last, known := m.reportedAt[w]; known && m.looks-last < repeatLooks {
			delete(found, w)
		} else {
			m.reportedAt[w] = m.looks
		}
	}
	if m.looking = m.newest != nil; m.looking {
		time.AfterFunc(lookInterval, m.look)
	}
	return found
}
