package nfs4

import (
	"context"
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
)

// request is a COMPOUND, less its SEQUENCE, over all the attempts that it takes.
type request struct {
	ops []wire.Op
	// main is the one of ops that the request is about. Once it has succeeded so has
	// the request, whatever becomes of those after it. If nil, all must succeed.
	main wire.Op
	// name labels the metrics, if main does not.
	name    wire.OpCode
	mutates bool
	// cached has the server keep the reply for a replay, as it does for all that mutates.
	cached bool
	// parting says that the request gives up its stateid, so a refusal of it starts no audit.
	parting bool
	// bulky says that the reply may be as large as the session allows.
	bulky bool
	// byKeeper lets the request pass while others wait, and leaves all recovery to its sender.
	byKeeper bool
	uses     []use
	entry    *journalEntry

	// prepare runs before each attempt, and absorb after each that it allowed, both
	// under mu and with no recovery in between. The status is OK, a refusal or noAnswer.
	prepare func() error
	absorb  func(nfs.Status)
	// consume runs while results that alias the reply are valid.
	consume func()

	done int // how many of ops succeeded
	// uncertain says that an attempt may have taken effect, and its answer is lost for good.
	uncertain bool
	// uncached says that the server has no room to keep the reply.
	uncached bool
}

// noAnswer is the status of an attempt that brought no results.
const noAnswer = ^nfs.Status(0)

// maxRejections bounds the attempts whose stateids the server refuses but does not disown.
const maxRejections = 3

var (
	errAgain = errors.New("the session must be repaired first")
	// errUncached has a request sent again at once.
	errUncached = errors.New("the server cannot keep the reply")
	// errNeedless, from prepare, ends a request with success.
	errNeedless = errors.New("there is nothing to send")
)

// succeeded says whether op has its result.
func (r *request) succeeded(op wire.Op) bool {
	for _, candidate := range r.ops[:r.done] {
		if candidate == op {
			return true
		}
	}
	return false
}

// setResult takes in how far the server got, and returns the request's status.
func (r *request) setResult(done int, status nfs.Status) nfs.Status {
	if r.done = min(done, len(r.ops)); r.done == len(r.ops) || r.succeeded(r.main) {
		return wire.OK
	}
	return status
}

// do runs a request to its end, through delays, grace periods and recovery.
func (c *client) do(ctx context.Context, r *request) error {
	for attempt, rejections := 0, 0; ; attempt++ {
		err := c.attempt(ctx, r)
		var stale staleOpen
		switch {
		case err == nil || errors.Is(err, errNeedless):
			return nil
		case errors.Is(err, errUncached):
			continue
		case errors.Is(err, wire.ErrDelay):
			err = c.rpc.Pause(ctx, attempt, "delay")
		case errors.Is(err, wire.ErrGrace):
			err = c.rpc.Pause(ctx, attempt, "grace")
		case errors.Is(err, wire.ErrRetryUncachedRep), errors.Is(err, errAgain) && !r.byKeeper:
			err = c.rpc.Pause(ctx, attempt, "session")
		case r.byKeeper:
			return err
		case errors.As(err, &stale):
			err = c.refresh(ctx, stale.open)
		case rejectsStateID(err) && rejections < maxRejections && !r.parting:
			rejections++
			c.mu.Lock()
			c.doubtStateIDs()
			c.mu.Unlock()
			err = c.rpc.Pause(ctx, attempt, "stateid")
		default:
			return neutral(err)
		}
		if err != nil {
			return err
		}
	}
}

func (c *client) attempt(ctx context.Context, r *request) error {
	c.mu.Lock()
	defer c.unlock()
	if r.entry != nil {
		if known, err := c.recall(ctx, r); known {
			return err
		}
	}
	sl, err := c.findSlot(ctx, r)
	if err != nil {
		return err
	}
	defer c.endUses(r)
	if err = c.beginUses(r); err == nil && r.prepare != nil {
		err = r.prepare()
	}
	if err != nil {
		return err
	}
	c.occupy(sl)
	riders := c.boardCloses(r, sl.session)
	x := c.exchangeFor(r, sl, riders)
	c.journalSend(ctx, r, x)
	earlier := x.call.Sends

	c.mu.Unlock()
	err = c.run(ctx, x)
	c.mu.Lock()

	if c.closed {
		// The outcome cannot be recorded any more, so only a successor may report it.
		return rpc.ErrClosed
	}
	c.alightCloses(riders, x, err == nil && x.answered())
	return c.conclude(r, x, x.call.Sends-earlier, err)
}

func (c *client) findSlot(ctx context.Context, r *request) (sl *slot, err error) {
	if r.byKeeper {
		if c.session.ended != wire.OK || c.session.slots[0].busy {
			return nil, errAgain
		}
		return &c.session.slots[0], nil
	}
	err = c.await(ctx, !r.mutates || !r.uncertain, func() bool {
		if c.ready() {
			sl = c.session.vacancy()
		}
		return sl != nil
	})
	return sl, err
}

func (c *client) exchangeFor(r *request, sl *slot, riders []*open) *exchange {
	name, ops := r.name, r.ops[:len(r.ops):len(r.ops)]
	if r.main != nil {
		name = r.main.Code()
	}
	for _, o := range riders {
		ops = append(ops, &wire.PutFH{Handle: o.handle}, &wire.Close{StateID: o.stateID})
	}
	x := newExchange(sl, name.String(), (r.mutates || r.cached) && !r.uncached, ops)
	x.patient, x.consume, x.call.Mutates = r.byKeeper, r.consume, r.mutates
	if r.uncertain {
		x.call.Sends = 1
	}
	if len(r.uses) > 0 {
		// The wait for a connection can be long. What is sent again needs no check,
		// since it names a lock by a stateid that the server no longer takes.
		x.call.BeforeSend = func(resend bool) error {
			c.mu.Lock()
			defer c.mu.Unlock()
			if !resend && !c.ready() && x.call.Sends == 0 {
				return errAgain
			}
			return r.lockLost()
		}
	}
	return x
}

// conclude disposes of the slot of an attempt that was sent so many times and ended with err.
func (c *client) conclude(r *request, x *exchange, sends int, err error) error {
	s, status, owed := x.slot.session, noAnswer, err != nil && sends > 0
	switch {
	case err != nil:
		r.uncertain = r.uncertain || owed
	case x.answered():
		c.heed(s, &x.sequence, x.sent)
		status = r.setResult(x.done, x.status)
		err = asError(status)
	default:
		r.uncertain = r.uncertain || sends > 1
		err = c.refusedSequence(r, x, sends)
	}
	if r.absorb != nil {
		r.absorb(status)
	}
	replay := c.journalReceive(r, status, owed)
	if s.held--; owed {
		s.debts = append(s.debts, debt{slot: x.slot, ordered: r.mutates || r.cached, entry: replay})
		c.keeper.ring()
		c.broadcast()
	} else {
		c.vacate(x.slot, sends > 0 && x.spent())
	}
	return err
}

// refusedSequence returns the error of an attempt that brought no results.
func (c *client) refusedSequence(r *request, x *exchange, sends int) error {
	switch {
	case x.status == wire.ErrRepTooBigToCache && x.sequence.CacheThis && sends == 1:
		// Nothing ran (RFC 8881, section 2.10.6.4). ONTAP caches only 640 bytes.
		r.uncached = true
		return errUncached
	case endsSession(x.status), sends > 1 && !x.spent():
		// If an earlier copy spent the number, the slot's next request would get its reply.
		c.endSession(x.slot.session, x.status)
		return errAgain
	}
	return x.status
}

func asError(status nfs.Status) error {
	if status == wire.OK {
		return nil
	}
	return status
}

// endsSession says whether a status of SEQUENCE blames the session, not the request.
func endsSession(status nfs.Status) bool {
	switch status {
	case wire.ErrBadSession, wire.ErrDeadSession, wire.ErrStaleClientID, wire.ErrExpired, wire.ErrConnNotBoundToSession,
		wire.ErrSeqMisordered, wire.ErrSeqFalseRetry, wire.ErrBadSlot, wire.ErrBadHighSlot:
		return true
	default:
		return false
	}
}

func rejectsStateID(err error) bool {
	var status nfs.Status
	errors.As(err, &status)
	switch status {
	case wire.ErrBadStateID, wire.ErrStaleStateID, wire.ErrOldStateID, wire.ErrExpired, wire.ErrAdminRevoked, wire.ErrStaleClientID:
		return true
	default:
		return false
	}
}

// neutral turns the statuses that only NFSv4 has into those of the interface.
func neutral(err error) error {
	var status nfs.Status
	if !errors.As(err, &status) {
		return err
	}
	switch status {
	case wire.ErrBadHandle, wire.ErrFHExpired:
		return nfs.ErrStale
	case wire.ErrNotSame:
		return nfs.ErrBadCookie
	case wire.ErrOpIllegal, wire.ErrUnionNotSupp, wire.ErrOffloadNoReqs, wire.ErrLockNotSupp, wire.ErrLockRange:
		return nfs.ErrNotSupp
	case wire.ErrBadRange:
		return nfs.ErrInval
	case wire.ErrMoved:
		return fmt.Errorf("the server refers to another one for this directory, and referrals are not followed: %w", nfs.ErrXDev)
	default:
		return status
	}
}
