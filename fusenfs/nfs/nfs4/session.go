package nfs4

import (
	"context"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/state"
)

// session is the client's side of a slot table (RFC 8881, section 2.10.6.1).
type session struct {
	id     wire.SessionID
	limits wire.Channel
	record state.Record

	slots  []slot
	usable int    // how many slots the server wants used
	held   int    // how many are in the hands of a call
	debts  []debt // the other busy ones
	flags  uint32 // the last status flags
	ended  nfs.Status
}

type slot struct {
	session  *session
	index    uint32
	sequence uint32 // of the request on it, or else of the last one
	busy     bool
}

// debt is a slot whose call went away before the answer came. The server may have
// run the request, or may still be going to.
type debt struct {
	slot *slot
	// ordered holds back all calls, so that none is overtaken by the request.
	ordered bool
	// entry, if set, has the request, whose result is still needed.
	entry *journalEntry
}

func newSession(id wire.SessionID, limits wire.Channel) *session {
	s := &session{id: id, limits: limits, slots: make([]slot, limits.MaxRequests), usable: int(limits.MaxRequests)}
	for i := range s.slots {
		s.slots[i] = slot{session: s, index: uint32(i)}
	}
	return s
}

// vacancy returns a slot for an ordinary call, or nil. The first slot is kept for
// the keeper, so that slow calls cannot cost the lease.
func (s *session) vacancy() *slot {
	for i := min(1, s.usable-1); i < s.usable; i++ {
		if !s.slots[i].busy {
			return &s.slots[i]
		}
	}
	return nil
}

// needsRecovery says that the keeper must act with no call in flight.
func (c *client) needsRecovery() bool {
	return c.session == nil || c.session.ended != wire.OK || c.identity.reclaiming || c.suspect
}

// ready says that calls may be sent. Every stateid is then of the present client id.
func (c *client) ready() bool {
	return !c.needsRecovery() && !slices.ContainsFunc(c.session.debts, func(d debt) bool { return d.ordered })
}

func (c *client) occupy(sl *slot) {
	sl.sequence++
	sl.busy = true
	sl.session.held++
	c.saveSlot(sl)
}

// vacate frees a slot, whose sequence number stays spent only if the server took it.
func (c *client) vacate(sl *slot, spent bool) {
	if !spent {
		sl.sequence--
	}
	sl.busy = false
	c.saveSlot(sl)
	c.broadcast()
}

// endSession has the keeper replace s.
func (c *client) endSession(s *session, why nfs.Status) {
	if s.ended == wire.OK {
		s.ended = why
		c.keeper.ring()
	}
}

// heed takes in the result of a SEQUENCE that set out at sent.
func (c *client) heed(s *session, sequence *wire.Sequence, sent time.Time) {
	const revoked = wire.StatusExpiredAllStateRevoked | wire.StatusExpiredSomeStateRevoked | wire.StatusAdminStateRevoked
	if sent.After(c.renewed) && !c.renewed.IsZero() {
		c.renewed = sent
	}
	s.usable = int(min(sequence.Res.TargetHighestSlot, sequence.Res.HighestSlot, uint32(len(s.slots)-1))) + 1
	raised := sequence.Res.Flags &^ s.flags
	s.flags = sequence.Res.Flags
	if raised&revoked != 0 {
		c.doubtStateIDs()
	}
	if raised&wire.StatusRestartReclaimNeeded != 0 && !c.identity.reclaiming {
		c.beginEpoch()
		c.keeper.ring()
	}
}

func (c *client) doubtStateIDs() {
	c.suspect = true
	c.keeper.ring()
}

func (c *client) broadcast() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

// await waits until condition holds, releasing mu meanwhile. It gives up as a call
// does, and counts a server that answers but grants no session as one that is out.
func (c *client) await(ctx context.Context, interruptible bool, condition func() bool) error {
	began := time.Now()
	for !c.closed && !condition() {
		if c.changed == nil {
			c.changed = make(chan struct{})
		}
		changed := c.changed
		c.mu.Unlock()
		err := c.rpc.Wait(ctx, changed, interruptible)
		if err == nil && c.Outage() != nil {
			err = c.patienceEnded(ctx, interruptible, began)
		}
		c.mu.Lock()
		if err != nil {
			return err
		}
	}
	if c.closed {
		return rpc.ErrClosed
	}
	return nil
}

func (c *client) patienceEnded(ctx context.Context, interruptible bool, began time.Time) error {
	if interruptible {
		select {
		case <-interrupt.WatchOf(ctx).Due:
			return interrupt.Err
		default:
		}
	}
	// Each try waits timeo longer than the last (nfs(5)).
	o := &c.config.Options
	if tries := o.Retransmits + 1; o.Soft && time.Since(began) > o.Timeout*time.Duration(tries*(tries+1)/2) {
		return nfs.ErrTimeout
	}
	return nil
}
