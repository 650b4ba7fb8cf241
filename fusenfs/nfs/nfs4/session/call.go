package session

import (
	"context"
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// maxRejections bounds the attempts whose stateids the server refuses but does not disown.
const maxRejections = 3

var (
	errNotReady = errors.New("the session must be repaired first")
	errUncached = errors.New("the server cannot keep the reply")
)

// Do runs a request to its end, through delays, grace periods and recovery.
func (c *Client) Do(ctx context.Context, r *Request, hooks Hooks) error {
	if slices.ContainsFunc(r.Ops, func(op wire.Op) bool { return !op.Code().Defined(c.minor) }) {
		return nfs.ErrNotSupp
	}
	ctx, watched := c.rpc.Watch(ctx, r.name(), rpc.TheServer)
	defer watched.End()
	if known, err := c.beginEntry(ctx, r); known {
		return err
	}
	for ; ; r.attempts++ {
		attempt, err := r.attempts, c.attempt(ctx, r, hooks)
		switch status, refused := errors.AsType[nfs.Status](err); {
		case err == nil:
			r.attempts, r.rejections = 0, 0
			return nil
		case errors.Is(err, errUncached):
			continue
		case status == wire.ErrDelay:
			err = c.rpc.Pause(ctx, attempt, "delay")
		case status == wire.ErrGrace:
			err = c.rpc.Pause(ctx, attempt, "grace")
		case status == wire.ErrRetryUncachedRep, errors.Is(err, errNotReady) && !r.Recovery:
			err = c.rpc.Pause(ctx, attempt, "session")
		case r.Recovery || !refused:
			return err
		case rejectsStateID(status) && r.rejections < maxRejections && !r.Releases:
			r.rejections++
			c.mu.Lock()
			c.suspect = true
			c.mu.Unlock()
			c.manager.Kick()
			err = c.rpc.Pause(ctx, attempt, "stateid")
		default:
			return neutral(status)
		}
		if err != nil {
			return err
		}
	}
}

// attempt sends r under one sequence number. The order of its records matters: the slot and
// the journal's request go before the send, and after the reply the State goes before the
// journal's outcome, and that before the slot. So until all of a reply is recorded, a
// successor finds the slot busy and can get the reply again.
func (c *Client) attempt(ctx context.Context, r *Request, hooks Hooks) error {
	sl, err := c.takeSlot(ctx, r)
	if err != nil {
		return err
	}
	x, err := c.prepare(ctx, r, sl, hooks)
	if err == nil && c.records.Closed() {
		err = rpc.ErrClosed // Detach may have come before a record, and a successor would then run this again
	}
	sends := 0
	if err == nil {
		earlier := x.call.Sends
		err = c.send(ctx, x)
		sends = x.call.Sends - earlier
	}
	unanswered, status := err != nil && sends > 0, NoAnswer
	if err == nil {
		status, err = c.receive(r, sl.table, x, sends)
	}
	r.Uncertain, r.Replaying = r.Uncertain || unanswered, unanswered && r.Tag != 0
	mustFence := unanswered && r.changesState()
	if mustFence {
		// Finish lets go of the open, whose LOCKU or CLOSE must not overtake this request.
		c.mu.Lock()
		sl.table.abandoning++
		c.mu.Unlock()
	}
	if x != nil && hooks.Finish != nil {
		hooks.Finish(status)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	var replay *entry
	if r.Replaying {
		replay = r.entry
	} else if x != nil && r.entry != nil {
		if x.done < len(r.before) {
			status = NoAnswer
		}
		c.finishEntry(r.entry, r.Ops, r.Done, status, r.Uncertain)
	}
	if mustFence {
		sl.table.abandoning--
	}
	if sl.table.held--; unanswered {
		sl.abandon(mustFence, replay)
		c.manager.Kick()
		c.Wake()
	} else {
		c.freeSlot(sl, sends > 0 && x.spent())
	}
	if c.records.Closed() {
		// The outcome may not have been recorded, so only a successor may report it.
		return rpc.ErrClosed
	}
	return err
}

func (c *Client) takeSlot(ctx context.Context, r *Request) (sl *slot, err error) {
	if r.Mutates && r.Uncertain {
		ctx = interrupt.With(ctx, nil)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !r.Recovery {
		err = c.Await(ctx, "the session's recovery, or a free slot", &c.mu, func() bool {
			if c.phase() == ready {
				sl = c.table.vacancy()
			}
			return sl != nil
		})
	} else if sl = &c.table.slots[0]; sl.busy || c.table.ended != wire.OK {
		err = errNotReady
	}
	if err != nil {
		return nil, err
	}
	sl.sequence++
	sl.busy = true
	sl.highest = sl.table.highest()
	sl.table.held++
	c.saveSlot(sl)
	return sl, nil
}

// freeSlot leaves the slot's sequence number spent only if the server took it.
func (c *Client) freeSlot(sl *slot, spent bool) {
	if !spent {
		sl.sequence--
	}
	sl.busy = false
	c.saveSlot(sl)
	c.Wake()
}

// prepare returns the COMPOUND of one attempt, which is then in the journal.
func (c *Client) prepare(ctx context.Context, r *Request, sl *slot, hooks Hooks) (x *compound, err error) {
	if limits := &sl.table.limits; r.Fit != nil {
		r.Fit(limits.MaxRequest-Overhead, limits.MaxResponse-Overhead)
	}
	consume := r.Consume
	if r.Steps != nil {
		if r.before, r.after, err = r.Steps.Plan(r, sl.table.limits); err != nil {
			return nil, err
		}
		consume = r.Steps.Consume
	}
	var piggyback []wire.Op
	if hooks.Prepare != nil {
		if piggyback, err = hooks.Prepare(sl.table.limits); err != nil {
			return nil, err
		}
	}
	x = newCompound(sl, r.name(), r.changesState() && !r.uncached && !r.LongReply, slices.Concat(r.before, r.Ops, r.after, piggyback))
	x.hard, x.consume, x.call.Mutates, x.call.Via, x.call.Keep = r.Recovery, consume, r.Mutates, r.via, r.Keep
	if r.Uncertain {
		x.call.Sends = 1
	}
	if hooks.Guard != nil {
		// The wait for a connection can be long. What is sent again needs no check of the
		// phase, since it names a lock by a stateid that the server no longer takes.
		x.call.BeforeSend = func(resend bool) error {
			c.mu.Lock()
			phase := c.phase()
			c.mu.Unlock()
			if !resend && phase != ready && x.call.Sends == 0 {
				return errNotReady
			}
			return hooks.Guard()
		}
	}
	if r.entry != nil {
		c.recordRequest(ctx, r, sl, x.ops)
	}
	return x, nil
}

// receive takes in the reply to a COMPOUND that was sent so many times.
func (c *Client) receive(r *Request, t *slotTable, x *compound, sends int) (nfs.Status, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if x.answered() {
		c.noteSequence(t, x)
		status := r.takeAnswer(x.done, x.status)
		return status, asError(status)
	}
	r.Uncertain = r.Uncertain || sends > 1
	switch {
	case x.status == wire.ErrRepTooBigToCache && x.sequence.CacheThis && sends == 1:
		// Nothing ran (RFC 8881, section 2.10.6.4). ONTAP caches only 640 bytes.
		r.uncached = true
		return NoAnswer, errUncached
	case endsSession(x.status), sends > 1 && !x.spent():
		// If an earlier copy spent the number, the slot's next request would get its reply.
		c.endSession(t, x.status)
		return NoAnswer, errNotReady
	}
	return NoAnswer, x.status
}

// noteSequence takes in the result of a SEQUENCE. A flag counts only when it goes up.
func (c *Client) noteSequence(t *slotTable, x *compound) {
	const revoked = wire.StatusExpiredAllStateRevoked | wire.StatusExpiredSomeStateRevoked | wire.StatusAdminStateRevoked
	res := &x.sequence.Res
	if x.sent.After(c.renewed) && !c.renewed.IsZero() {
		c.renewed = x.sent
	}
	t.follow(min(res.TargetHighestSlot, res.HighestSlot), x.sent)
	c.noteCallbackFlags(x)
	raised := res.Flags &^ t.flags
	t.flags = res.Flags
	if raised&revoked != 0 {
		c.suspect = true
		c.manager.Kick()
	}
	if raised&wire.StatusRestartReclaimNeeded != 0 && !c.identity.reclaiming {
		c.beginLease()
		c.manager.Kick()
	}
}
