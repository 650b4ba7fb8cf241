package nfs4

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// reclaim asks for all opens and locks again, under a client id that has none. Only
// a server that has rebooted agrees (RFC 8881, section 8.4.2.1). After an expired
// lease another client may have had the locks, so they are never taken afresh.
func (c *client) reclaim(ctx context.Context) error {
	c.mu.Lock()
	if !c.identity.reclaiming {
		c.mu.Unlock()
		return nil
	}
	returning := c.identity.epoch > 1
	var unclaimed []*open
	for _, o := range c.opens {
		if o.epoch != c.identity.epoch {
			o.unclaimed = !o.lost && (o.unclaimed || o.granted())
			o.yieldDoubt()
			o.epoch, o.stateID, o.lockIDs, o.doubt, o.refused = c.identity.epoch, wire.StateID{}, nil, nil, false
			c.saveOpen(o)
		}
		if o.unclaimed {
			unclaimed = append(unclaimed, o)
		}
	}
	// Locks go first, in case the grace period ends.
	slices.SortFunc(unclaimed, func(a, b *open) int { return cmp.Compare(b.locks.Len(), a.locks.Len()) })
	c.mu.Unlock()

	for _, o := range unclaimed {
		if err := c.reclaimOpen(ctx, o); err != nil {
			return err
		}
	}
	complete := &wire.ReclaimComplete{}
	err := c.do(ctx, &request{ops: []wire.Op{complete}, main: complete, byKeeper: true})
	if err != nil && !errors.Is(err, wire.ErrCompleteAlready) {
		return fmt.Errorf("%v: %w", complete.Code(), err)
	}
	if returning {
		c.surveyLease(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.identity.reclaiming, c.suspect = false, false
	c.saveIdentity()
	return nil
}

// reclaimOpen records each step, since a successor must know all that the server has granted.
func (c *client) reclaimOpen(ctx context.Context, o *open) error {
	c.mu.Lock()
	if c.opens[o.id] != o {
		c.mu.Unlock()
		return nil
	}
	o.users++
	ctx = auth.WithCred(ctx, o.cred)
	op := o.openOp(o.access, wire.ClaimPrevious)
	r := &request{ops: []wire.Op{&wire.PutFH{Handle: o.handle}, op}, main: op, byKeeper: true}
	r.absorb = func(status nfs.Status) {
		if status == wire.OK {
			c.grant(o, op)
		}
	}
	locks := o.locks.All()
	c.mu.Unlock()

	err := c.do(ctx, r)
	for ; err == nil && len(locks) > 0; locks = locks[1:] {
		r = c.lockRequest(o, locks[0], true)
		r.byKeeper = true
		err = c.do(ctx, r)
	}

	c.mu.Lock()
	defer c.unlock()
	defer c.endUse(o)
	if err != nil && !isAnswer(err) {
		return err
	}
	if o.unclaimed = false; err != nil && !o.locks.Empty() {
		c.loseLocks(o, err)
	}
	c.saveOpen(o)
	return nil
}

// holding is one stateid of an open.
type holding struct {
	open    *open
	stateID wire.StateID
	isLock  bool
	owner   uint64
}

// audit finds out which stateids the server has revoked (RFC 8881, section 8.5).
func (c *client) audit(ctx context.Context) error {
	const batch = 48 // fits in the smallest session
	c.mu.Lock()
	if !c.suspect {
		c.mu.Unlock()
		return nil
	}
	var holdings []holding
	for _, o := range c.opens {
		for _, owner := range slices.Sorted(maps.Keys(o.lockIDs)) {
			holdings = append(holdings, holding{o, o.lockIDs[owner], true, owner})
		}
		if o.granted() {
			holdings = append(holdings, holding{open: o, stateID: o.stateID})
		}
	}
	c.mu.Unlock()

	for some := range slices.Chunk(holdings, batch) {
		test := &wire.TestStateID{}
		for _, h := range some {
			test.StateIDs = append(test.StateIDs, h.stateID)
		}
		if err := c.do(ctx, &request{ops: []wire.Op{test}, main: test, byKeeper: true}); err != nil {
			return fmt.Errorf("%v: %w", test.Code(), err)
		}
		if len(test.Res) != len(some) {
			return fmt.Errorf("%v: %d answers for %d stateids", test.Code(), len(test.Res), len(some))
		}
		for i, status := range test.Res {
			if status != wire.OK && status != wire.ErrOldStateID {
				c.revoked(ctx, some[i], status)
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.suspect = false
	return nil
}

func (c *client) revoked(ctx context.Context, h holding, why nfs.Status) {
	c.mu.Lock()
	o := h.open
	o.yieldDoubt()
	if h.isLock && o.locks.Holds(h.owner) || !h.isLock && !o.locks.Empty() {
		c.loseLocks(o, why)
	}
	if h.isLock {
		delete(o.lockIDs, h.owner)
	} else {
		o.stateID, o.doubt = wire.StateID{}, nil
	}
	c.saveOpen(o)
	c.review(o)
	c.unlock()

	if why != wire.ErrBadStateID {
		// This lowers the status flag. If it fails, the flag brings another audit.
		free := &wire.FreeStateID{StateID: h.stateID}
		_ = c.do(ctx, &request{ops: []wire.Op{free}, main: free, byKeeper: true})
	}
}

// loseLocks poisons an open for good. The caller saves it.
func (c *client) loseLocks(o *open, why error) {
	if o.lost {
		return
	}
	o.lost = true
	if !o.closing {
		c.log.Warn("the server dropped the locks on a file", "handle", fmt.Sprintf("%x", o.handle), "error", why)
		c.lostNews = append(c.lostNews, o.file())
	}
}
