package nfs4

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// keep is the keeper's life. It alone replaces the session.
func (c *client) keep() {
	for failures := 0; c.life.Err() == nil; {
		c.mu.Lock()
		troubled := c.needsRecovery() || len(c.session.debts) > 0
		idle := time.Until(c.renewed.Add(c.identity.lease / 3))
		c.mu.Unlock()
		switch {
		case troubled:
			err := c.recover(c.life)
			c.reportRecovery(err)
			if err == nil {
				failures = 0
			} else {
				_ = c.rpc.Pause(c.life, failures, "session")
				failures++
			}
		case idle <= 0:
			c.renew(c.life)
		default:
			select {
			case <-c.keeper:
			case <-time.After(idle):
			case <-c.life.Done():
			}
		}
	}
}

// renew leaves it to the reply to start whatever recovery is needed.
func (c *client) renew(ctx context.Context) {
	c.mu.Lock()
	c.renewed = time.Now()
	c.session.flags = 0 // so that one that is still raised gets another look
	c.mu.Unlock()
	if err := c.do(ctx, &request{name: wire.OpSequence, byKeeper: true}); err != nil && ctx.Err() == nil {
		c.log.Debug("could not renew the lease", "error", err)
	}
}

func (c *client) reportRecovery(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err == nil:
		c.broken = nil
	case c.life.Err() == nil && !errors.Is(err, errAgain):
		if c.broken == nil {
			c.log.Warn("cannot restore the NFSv4 session yet", "error", err)
		}
		c.broken = fmt.Errorf("restore the NFSv4 session: %w", err)
	}
	c.broadcast()
}

// recover does what stands between the client and ready.
func (c *client) recover(ctx context.Context) error {
	c.mu.Lock()
	s, exclusive := c.session, c.needsRecovery()
	var err error
	if s != nil && exclusive {
		err = c.await(ctx, false, func() bool { return s.held == 0 })
	}
	c.mu.Unlock()
	if err != nil {
		return err
	}
	if s != nil {
		c.settleDebts(ctx, s)
	}
	if !exclusive || ctx.Err() != nil {
		return ctx.Err()
	}
	if c.retire(ctx, s) {
		if err := c.establish(ctx); err != nil {
			return err
		}
	}
	if err := c.reclaim(ctx); err != nil {
		return err
	}
	return c.audit(ctx)
}

// retire drops the session if it has ended, and says whether a new one is needed.
func (c *client) retire(ctx context.Context, s *session) bool {
	if s == nil {
		return true
	}
	c.mu.Lock()
	why := s.ended
	if why != wire.OK {
		// Until the audit, no call may slip in on the new session.
		c.session, c.suspect = nil, true
		c.free(&s.record)
	}
	c.mu.Unlock()
	if why == wire.OK {
		return false
	}
	c.log.Info("the NFSv4 session has ended", "status", uint32(why))
	if why != wire.ErrBadSession {
		_ = c.callAlone(ctx, &wire.DestroySession{Session: s.id})
	}
	return true
}

func (c *client) settleDebts(ctx context.Context, s *session) {
	c.mu.Lock()
	debts := slices.Clone(s.debts)
	c.mu.Unlock()
	var all sync.WaitGroup
	for _, d := range debts {
		all.Go(func() { c.settleDebt(ctx, d) })
	}
	all.Wait()
}

// settleDebt sends something under the sequence number that is in doubt. If the
// server has run the first request it says so, and if not it never will, since
// that request has become a repeat (RFC 8881, section 2.10.6.1).
func (c *client) settleDebt(ctx context.Context, d debt) {
	x := newFence(d.slot)
	if d.entry != nil {
		x = newExchange(d.slot, "replay", true, d.entry.ops)
		ctx = auth.WithCred(ctx, d.entry.cred)
	}
	x.patient = true
	err := c.run(ctx, x)

	c.mu.Lock()
	defer c.unlock()
	if c.closed || ctx.Err() != nil {
		return
	}
	s := d.slot.session
	switch {
	case err != nil:
		c.endSession(s, wire.ErrDeadSession)
	case !x.spent() && x.status != wire.ErrSeqFalseRetry:
		c.endSession(s, x.status)
	}
	if d.entry != nil {
		c.journalReplayed(d.entry, x, err == nil && x.answered())
	}
	s.debts = slices.DeleteFunc(s.debts, func(other debt) bool { return other == d })
	c.vacate(d.slot, true)
}

// newFence returns a lone SEQUENCE, whose reply may be the cached one of any request.
func newFence(sl *slot) *exchange {
	x := newExchange(sl, wire.OpSequence.String(), false, nil)
	x.call.Decode = func(d *xdr.Decoder) error {
		x.done, x.status = 0, wire.DecodeFirstStatus(d)
		if x.status != wire.OK {
			x.done = -1
		}
		return nil
	}
	return x
}
