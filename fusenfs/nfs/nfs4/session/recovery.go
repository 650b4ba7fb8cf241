package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/gss"
)

const (
	// MinOps is the fewest operations that a session may allow. RENAME and LINK need them.
	MinOps = 8
	// Overhead is room for all that goes with a transfer's data.
	Overhead = 1024

	maxTransfer, maxSlots, maxOps, maxCachedReply = 1 << 20, 64, 64, 8 << 10
	// maxName is Linux's limit, which holds even where a server claims more, as Ganesha does.
	maxName = 255
	// defaultLeaseSeconds holds until the server has named its own.
	defaultLeaseSeconds = 15
)

// phase is a state of recovery; see the package comment.
type phase int

const (
	ready phase = iota
	fencing
	checking
	reclaiming
	establishing
)

func (c *Client) phase() phase {
	switch {
	case c.table == nil || c.table.ended != wire.OK:
		return establishing
	case c.identity.reclaiming:
		return reclaiming
	case c.suspect:
		return checking
	case c.table.abandoning > 0, slices.ContainsFunc(c.table.abandoned, func(sl *slot) bool { return sl.mutates }):
		return fencing
	default:
		return ready
	}
}

func (c *Client) endSession(t *slotTable, why nfs.Status) {
	t.ended = cmp.Or(t.ended, why)
	c.manager.Kick()
}

func (c *Client) beginLease() {
	c.identity.leaseNumber++
	c.identity.reclaiming = true
	c.saveIdentity()
}

// manage is one round of the state manager.
func (c *Client) manage(ctx context.Context) (sleep time.Duration, err error) {
	var untilBinding time.Duration
	if err = c.recover(ctx); err == nil {
		untilBinding = c.keepBound(ctx)
	}
	c.mu.Lock()
	if err == nil {
		c.broken = nil
	} else if ctx.Err() == nil && !errors.Is(err, errNotReady) {
		if c.broken == nil {
			c.config.Log.Warn("cannot restore the NFSv4 session yet", "error", err)
		}
		c.broken = fmt.Errorf("restore the NFSv4 session: %w", err)
		c.Wake()
	}
	lease := time.Duration(c.identity.leaseSeconds) * time.Second
	if sleep = time.Until(c.renewed.Add(lease / 3)); err != nil || sleep > 0 {
		c.mu.Unlock()
		return min(sleep, untilBinding), err
	}
	// The reply starts whatever recovery is needed. A flag that is still up gets another look.
	c.renewed, c.table.flags = time.Now(), 0
	c.mu.Unlock()
	if err := c.Do(ctx, &Request{Name: wire.OpSequence, Recovery: true}, Hooks{}); err != nil && ctx.Err() == nil {
		c.config.Log.Debug("could not renew the lease", "error", err)
	}
	return 0, nil
}

// recover takes steps until the client is ready and no slot is abandoned.
func (c *Client) recover(ctx context.Context) error {
	for ctx.Err() == nil {
		c.mu.Lock()
		err := c.Await(ctx, "the calls under way, before recovery", &c.mu, func() bool {
			return c.phase() <= fencing || c.table == nil || c.table.held == 0
		})
		phase := c.phase()
		var abandoned []*slot
		if c.table != nil {
			abandoned = slices.Clone(c.table.abandoned)
		}
		c.mu.Unlock()
		switch {
		case err != nil:
		case len(abandoned) > 0:
			var all sync.WaitGroup
			for _, sl := range abandoned {
				all.Go(func() { c.fence(ctx, sl) })
			}
			all.Wait()
		case phase == establishing:
			err = c.establish(ctx)
		case phase == reclaiming:
			err = c.reclaim(ctx)
		case phase == checking:
			err = c.leased.Check(ctx)
			c.mu.Lock()
			c.suspect = err != nil
			c.mu.Unlock()
		default:
			return nil
		}
		if err != nil {
			return err
		}
		c.Wake()
	}
	return context.Cause(ctx)
}

// fence sends something under an abandoned slot's sequence number. If the server has run
// the first request it says so, and if not it never will, since that request has become
// a repeat (RFC 8881, section 2.10.6.1).
func (c *Client) fence(ctx context.Context, sl *slot) {
	x, e := newFence(sl), sl.replay
	if e != nil {
		ops, _ := e.sent.decode()
		x, ctx = newReplay(sl, ops), auth.WithCred(ctx, e.sent.cred)
	}
	x.hard = true
	err := c.send(ctx, x)
	if c.records.Closed() || ctx.Err() != nil {
		return
	}
	if e != nil {
		c.finishReplay(e, x, err == nil && x.answered())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.endSession(sl.table, wire.ErrDeadSession)
	} else if !x.spent() && x.status != wire.ErrSeqFalseRetry {
		c.endSession(sl.table, x.status)
	}
	sl.table.abandoned = slices.DeleteFunc(sl.table.abandoned, func(other *slot) bool { return other == sl })
	c.freeSlot(sl, true)
}

// establish replaces the session, under the same client id if the server still has it.
func (c *Client) establish(ctx context.Context) error {
	c.mu.Lock()
	old, id := c.table, &c.identity
	c.table, c.suspect = nil, true
	hello := &wire.ExchangeID{Verifier: id.verifier, Owner: id.name, Flags: wire.ExchangeUseNonPNFS}
	c.mu.Unlock()
	if old != nil {
		c.records.Write(old.record.Free)
		c.config.Log.Info("the NFSv4 session has ended", "status", uint32(old.ended))
		if old.ended != wire.ErrBadSession {
			_ = c.sendAlone(ctx, &wire.DestroySession{Session: old.id})
		}
	}
	if err := c.sendAlone(ctx, hello); err != nil {
		return err
	}

	c.mu.Lock()
	if hello.Res.Flags&wire.ExchangeConfirmed == 0 || hello.Res.ClientID != id.clientID {
		id.clientID, id.sequence = hello.Res.ClientID, hello.Res.Sequence
		c.beginLease()
	}
	create := &wire.CreateSession{
		ClientID: id.clientID, Sequence: id.sequence,
		Fore: wire.Channel{
			MaxRequest: maxTransfer + 4*Overhead, MaxResponse: maxTransfer + 4*Overhead,
			MaxResponseCached: maxCachedReply, MaxOps: maxOps, MaxRequests: maxSlots,
		},
		Back: backLimits, CallbackProgram: callbackProgram,
	}
	c.mu.Unlock()
	if c.wantsCallbacks() {
		create.Flags = wire.SessionBackChannel
	}
	link, err := c.sendAloneOn(ctx, create)
	if errors.Is(err, wire.ErrSeqMisordered) {
		// Servers differ on whether a refused CREATE_SESSION spends its number.
		create.Sequence = hello.Res.Sequence
		link, err = c.sendAloneOn(ctx, create)
	}
	if err != nil {
		return err
	}
	return c.adopt(create, link)
}

func (c *Client) adopt(create *wire.CreateSession, link rpc.Link) error {
	limits := create.Res.Fore
	limits.MaxRequests, limits.MaxOps = min(limits.MaxRequests, maxSlots), min(limits.MaxOps, maxOps)
	if c.config.Options.UsesKerberos() {
		// The limits are on whole RPC messages (RFC 8881, section 18.36.3).
		for _, size := range []*uint32{&limits.MaxRequest, &limits.MaxResponse, &limits.MaxResponseCached} {
			*size -= min(*size, gss.Overhead)
		}
	}
	room := min(limits.MaxRequest, limits.MaxResponse)
	if limits.MaxRequests == 0 || limits.MaxOps < MinOps || room < 2*Overhead {
		return fmt.Errorf("the server offers a session of %d slots, %d operations and %d bytes, and the least that will do is 1, %d and %d",
			limits.MaxRequests, limits.MaxOps, room, MinOps, 2*Overhead)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.identity.sequence, c.identity.info.MaxOperations = create.Sequence+1, int(limits.MaxOps)
	if info := &c.identity.info; info.MaxRead == 0 {
		info.MaxRead = transferSize(c.config.Options.ReadSize, uint64(limits.MaxResponse-Overhead))
		info.MaxWrite = transferSize(c.config.Options.WriteSize, uint64(limits.MaxRequest-Overhead))
		info.MaxName, info.MaxFileSize = maxName, math.MaxInt64
	}
	c.saveIdentity()
	c.table, c.renewed = newSlotTable(create.Res.Session, limits), time.Now()
	c.saveTable()
	c.adoptBackChannel(create, link)
	return nil
}

func (c *Client) reclaim(ctx context.Context) error {
	if err := c.leased.Reclaim(ctx); err != nil {
		return err
	}
	complete := &wire.ReclaimComplete{}
	err := c.Do(ctx, &Request{Ops: []wire.Op{complete}, Main: complete, Recovery: true}, Hooks{})
	if err != nil && !errors.Is(err, wire.ErrCompleteAlready) {
		return fmt.Errorf("%v: %w", complete.Code(), err)
	}
	// The server may have come back with other settings. The first time, Survey learns them.
	attrs := &wire.GetAttr{Request: wire.BitmapOf(wire.AttrLeaseTime)}
	r := &Request{Ops: []wire.Op{&wire.PutRootFH{}, attrs}, Main: attrs, Recovery: true}
	learnt := c.LeaseNumber() > 1 && c.Do(ctx, r, Hooks{}) == nil

	c.mu.Lock()
	defer c.mu.Unlock()
	if learnt {
		c.identity.leaseSeconds = cmp.Or(attrs.Res.LeaseTime, c.identity.leaseSeconds)
	}
	c.identity.reclaiming, c.suspect = false, false
	c.saveIdentity()
	return nil
}
