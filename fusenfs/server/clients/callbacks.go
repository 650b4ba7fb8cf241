package clients

import (
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
)

// callbackPause lies between the tries of a callback that the client refuses.
const callbackPause = 100 * time.Millisecond

// Conn is a client's connection, over which the server can call it.
type Conn interface {
	// Call sends a CB_COMPOUND, and returns what wire.DecodeReply does.
	Call(header rpc.CallHeader, minor uint32, ops ...wire.Op) (done int, status wire.Status, err error)
	Closed() bool
}

// backChannel is a session's way back to its client. It uses one slot.
type backChannel struct {
	header   rpc.CallHeader
	minor    uint32
	sequence uint32 // that the client has last taken
	conn     Conn   // nil once a call has failed, until the client binds another
}

func (b *backChannel) up() bool { return b != nil && b.conn != nil && !b.conn.Closed() }

// callback is one operation that waits to be sent.
type callback struct {
	op wire.Op
	// wanted, if set, says whether it is still needed. It is then repeated for as long as the client refuses it.
	wanted func() bool
	// sentAt, if set, is given the time of the first try.
	sentAt *time.Time
}

// reachable returns a session by which c can be called, or nil.
func (c *Client) reachable() *session {
	for s := range c.sessions {
		if s.back.up() {
			return s
		}
	}
	return nil
}

// callBack queues a callback. It needs t.mu.
func (t *Table) callBack(c *Client, call callback) {
	c.callbacks = append(c.callbacks, call)
	t.startCalling(c)
}

func (t *Table) startCalling(c *Client) {
	if !c.calling && len(c.callbacks) > 0 {
		c.calling = true
		go t.call(c)
	}
}

// call sends c's callbacks in order. Those that find no way wait for the next binding.
func (t *Table) call(c *Client) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for s := c.reachable(); s != nil && len(c.callbacks) > 0; s = c.reachable() {
		next := c.callbacks[0]
		if c.callbacks = c.callbacks[1:]; next.wanted != nil && !next.wanted() {
			continue
		}
		if next.sentAt != nil && next.sentAt.IsZero() {
			*next.sentAt = time.Now()
		}
		back := *s.back
		t.mu.Unlock()
		done, status, err := back.conn.Call(back.header, back.minor, &wire.CBSequence{Session: s.id, Sequence: back.sequence + 1}, next.op)
		t.mu.Lock()
		switch {
		case err == nil && (done > 0 || status == wire.ErrRetryUncachedRep):
			s.back.sequence++
			c.calledBackAt = time.Now()
		case err == nil && status == wire.ErrDelay:
		case s.back.conn == back.conn:
			s.back.conn = nil
			t.log.Debug("cannot call a client back", "client", c.owner, "status", uint32(status), "error", err)
		}
		// A recall can overtake the reply that grants its delegation, and the client then knows of none.
		if (err != nil || status != wire.OK) && next.wanted != nil {
			time.AfterFunc(callbackPause, func() {
				t.mu.Lock()
				defer t.mu.Unlock()
				t.callBack(c, next)
			})
		}
	}
	c.calling = false
}

// statusFlags tells a client what it may have missed (RFC 8881 section 18.46.3).
func (s *session) statusFlags() (flags uint32) {
	if s.back != nil && !s.back.up() {
		if flags |= wire.StatusSessionCallbackPathDown; s.client.reachable() == nil {
			flags |= wire.StatusCallbackPathDown
		}
	}
	if s.client.revoked > 0 {
		flags |= wire.StatusRecallableStateRevoked
	}
	return flags
}
