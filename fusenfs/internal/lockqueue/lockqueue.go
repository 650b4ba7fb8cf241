// Package lockqueue orders the calls that wait, on one node, for byte-range locks on one file.
//
// NFS has no call that waits for a lock, so a client must ask again and again. Here waiters take turns
// to ask, and only those whose answer is not known already:
//
//   - One that conflicts with a lock of this node sleeps until that lock is freed.
//   - One that the server has refused polls. Those behind it that the same lock of another node
//     must keep out sleep until it has been granted, or has left.
//
// A waiter is never held up for long by one that merely waits. As on a local filesystem, a reader
// joins other readers while a writer waits: a reader that holds the lock may be waiting for that one.
//
// The package does no I/O. Its user's lock guards a Queue and its waiters.
package lockqueue

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
)

const (
	// The pause between two polls doubles from the first of these to the second.
	firstPoll, lastPoll = 5 * time.Millisecond, 100 * time.Millisecond

	// A lock that goes from waiter to waiter, or back to its last holder, is free for one round trip, which another
	// node's poll rarely hits. So after tenure on this node it is left free for rest, which outlasts a poll's pause.
	tenure, rest = 2 * time.Second, 150 * time.Millisecond

	// mostFreed bounds the locks that are remembered for a caller who comes straight back.
	mostFreed = 16
)

// Queue is the waiters of one file.
type Queue struct {
	mu     sync.Locker
	isHeld func(nfs.Lock) bool

	waiters []*Waiter // in order of arrival
	asking  *Waiter   // has the turn
	timer   *time.Timer
	passed  []passedLock
	freed   []freedLock // the latest last
}

// passedLock is one that a waiter got from an earlier holder on this node, and still has.
type passedLock struct {
	nfs.Lock
	since time.Time // when the first of its holders in a row passed it on
}

// freedLock is one that this node has given up.
type freedLock struct {
	passedLock
	at time.Time
}

// New returns a queue that mu guards. isHeld runs under that, and reports whether a lock conflicts
// with one that this node is known to hold. Freed must follow the end of each such lock.
func New(mu sync.Locker, isHeld func(nfs.Lock) bool) *Queue { return &Queue{mu: mu, isHeld: isHeld} }

// Request is a call that waits.
type Request struct {
	nfs.Lock
	// Order is its place in the queue. The kernel's number of a request also outlasts a restart.
	Order uint64
	// Alone says that its owner may hold locks of which isHeld does not know. It must then ask for
	// itself, since the waiter before it may have been refused because of those.
	Alone bool
}

// Waiter is a Request in a Queue.
type Waiter struct {
	Request
	turn chan struct{}

	due       time.Time // when it may next ask
	restUntil time.Time
	since     time.Time // as in passedLock, or zero
	freeSince time.Time // if it came just after its lock was freed, and nobody has had that since
	held      bool      // a lock of this node keeps it out
	behind    bool      // an earlier waiter polls for it

	pause    time.Duration // before its next poll; zero until the server has refused it
	obstacle *nfs.Lock     // that it was refused for, if that is known
	outdated bool          // a lock was freed during its turn, so a refusal proves nothing
}

// Turn yields each time that the waiter may ask the server. Refused or Leave must follow.
func (w *Waiter) Turn() <-chan struct{} { return w.turn }

// Obstructed reports whether the waiter has met a conflict. If not, it only waits for its turn.
func (w *Waiter) Obstructed() bool { return w.held || w.behind || w.polls() }

func (w *Waiter) polls() bool { return w.pause != 0 }

// speaksFor reports whether the lock for which w was refused must keep out other too.
func (w *Waiter) speaksFor(other *Waiter) bool {
	within := other.Start <= w.Start && w.End <= other.End && (other.Exclusive || !w.Exclusive)
	return !other.Alone && (within || w.obstacle != nil && lockset.Conflict(*w.obstacle, other.Lock))
}

// Join adds a waiter. Leave must follow.
func (q *Queue) Join(r Request) *Waiter {
	w := &Waiter{Request: r, turn: make(chan struct{}, 1)}
	for _, other := range q.waiters {
		if other.restUntil.After(w.restUntil) && lockset.Overlap(other.Lock, w.Lock) {
			w.restUntil = other.restUntil
		}
	}
	q.continueTenure(w)
	w.askFrom(time.Now())
	at, _ := slices.BinarySearchFunc(q.waiters, w, func(a, b *Waiter) int { return cmp.Compare(a.Order, b.Order) })
	q.waiters = slices.Insert(q.waiters, at, w)
	q.giveTurn()
	return w
}

// continueTenure is for a thread that unlocks and locks again, and so never waits while its lock is freed.
// A rest would free nothing while others on this node hold those bytes, as readers can.
func (q *Queue) continueTenure(w *Waiter) {
	anyUse := w.Lock
	anyUse.Exclusive = true
	for _, last := range slices.Backward(q.freed) {
		if time.Since(last.at) < rest && lockset.Overlap(last.Lock, w.Lock) {
			if !q.isHeld(anyUse) {
				w.freeSince = last.at
				w.follow(last.since, last.at)
			}
			return
		}
	}
}

// follow makes w the next holder of a lock that this node has had since then, and has freed at that time.
func (w *Waiter) follow(since, freedAt time.Time) {
	if w.since.IsZero() || since.Before(w.since) {
		w.since = since
	}
	if freedAt.Sub(w.since) >= tenure {
		w.restUntil = freedAt.Add(rest)
		w.since = w.restUntil
	}
}

// Granted announces the server's reply that grants a lock. The time for which that was free counts as part of a
// rest, so a program never waits if its own pauses and round trips leave other nodes' polls as much room.
func (q *Queue) Granted(lock nfs.Lock) {
	if w := q.asking; w != nil && w.Lock == lock && !w.freeSince.IsZero() && !w.since.IsZero() {
		earned := time.Duration(float64(min(time.Since(w.freeSince), rest)) / float64(rest) * float64(tenure))
		w.since = w.since.Add(min(earned, time.Since(w.since)))
	}
}

func (w *Waiter) askFrom(now time.Time) {
	if w.due = now; w.restUntil.After(now) {
		w.due = w.restUntil
	}
}

// Leave removes a waiter, whether or not it has the turn.
func (q *Queue) Leave(w *Waiter, granted bool) {
	if granted && !w.since.IsZero() {
		q.passed = append(q.passed, passedLock{w.Lock, w.since})
	}
	q.waiters = slices.DeleteFunc(q.waiters, func(other *Waiter) bool { return other == w })
	if q.asking == w {
		q.asking = nil
	}
	q.giveTurn()
}

// WantsObstacle reports whether it is worth a call to learn which lock w was refused for: there
// are later waiters that this may speak for, and the refusal alone does not.
func (q *Queue) WantsObstacle(w *Waiter) bool {
	refusal := Waiter{Request: w.Request}
	return slices.ContainsFunc(q.waiters, func(other *Waiter) bool {
		return other.Order > w.Order && !other.held && !other.Alone && !refusal.speaksFor(other)
	})
}

// Refused ends a turn in which the server found a conflict. obstacle may be nil.
func (q *Queue) Refused(w *Waiter, obstacle *nfs.Lock) {
	// A server that cannot tell the range repeats the one that was asked for (RFC 8881, section 18.11.3).
	if w.obstacle = obstacle; obstacle != nil && obstacle.Start == w.Start && obstacle.End == w.End {
		w.obstacle = nil
	}
	if w.pause = min(max(2*w.pause, firstPoll), lastPoll); !w.outdated {
		w.due = time.Now().Add(w.pause)
	}
	for _, other := range q.waiters {
		// Another node has had its turn. A mere overlap would not show that: its lock may be on other bytes.
		if other == w || w.speaksFor(other) {
			other.since = time.Time{}
		}
	}
	q.asking = nil
	q.giveTurn()
}

// Freed announces that locks of this node have gone or become shared.
func (q *Queue) Freed(locks []nfs.Lock) {
	now := time.Now()
	since := now
	q.passed = slices.DeleteFunc(q.passed, func(p passedLock) bool {
		ends := slices.ContainsFunc(locks, func(freed nfs.Lock) bool { return freed.Owner == p.Owner && lockset.Overlap(freed, p.Lock) })
		if ends && p.since.Before(since) {
			since = p.since
		}
		return ends
	})
	for _, lock := range locks[:min(len(locks), mostFreed)] {
		q.freed = append(q.freed, freedLock{passedLock{lock, since}, now})
	}
	q.freed = slices.Delete(q.freed, 0, max(len(q.freed)-mostFreed, 0))
	for _, w := range q.waiters {
		if !slices.ContainsFunc(locks, func(freed nfs.Lock) bool { return lockset.Conflict(freed, w.Lock) }) {
			continue
		}
		w.follow(since, now)
		w.held, w.outdated, w.freeSince = false, true, time.Time{}
		w.askFrom(now)
	}
	q.giveTurn()
}

// Notified announces the server's word that a lock may be free. It does not say enough to spare a poll.
func (q *Queue) Notified() {
	now := time.Now()
	for _, w := range q.waiters {
		if (w.polls() || w == q.asking) && !w.held {
			w.outdated = true
			w.askFrom(now)
		}
	}
	q.giveTurn()
}

// giveTurn lets the next waiter ask, or sets the timer for it. A file's lock calls go one at a time anyway.
func (q *Queue) giveTurn() {
	if q.timer != nil {
		q.timer.Stop()
	}
	if q.asking != nil {
		return
	}
	next := q.next()
	if next == nil {
		return
	}
	if wait := time.Until(next.due); wait > 0 {
		q.timer = time.AfterFunc(wait, func() {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.giveTurn()
		})
		return
	}
	q.asking, next.outdated = next, false
	next.turn <- struct{}{}
}

// next returns the waiter that is due first, and of several the earliest. If the order alone
// decided, enough waiters that poll would keep all later ones from asking.
func (q *Queue) next() (next *Waiter) {
	var polling []*Waiter
	for _, w := range q.waiters {
		if w.held {
			continue
		}
		w.behind = slices.ContainsFunc(polling, func(p *Waiter) bool { return p.speaksFor(w) })
		sooner := next == nil || w.due.Before(next.due)
		if w.behind || !sooner && !w.polls() {
			continue
		}
		if w.held = q.isHeld(w.Lock); w.held {
			continue
		}
		if w.polls() {
			polling = append(polling, w)
		}
		if sooner {
			next = w
		}
	}
	return next
}
