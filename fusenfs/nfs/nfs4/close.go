package nfs4

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

const (
	// closeDelay is how long a CLOSE waits for a COMPOUND to ride on.
	closeDelay = 500 * time.Millisecond
	// maxRiders keeps a COMPOUND within its overhead, and its reply small enough to cache.
	maxRiders = 2
)

func (c *client) Close(f nfs.File) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if o := c.opens[f.Open]; o != nil {
		c.beginClose(o)
	}
}

func (c *client) beginClose(o *open) {
	if !o.closing {
		o.closing = true
		c.saveOpen(o)
		c.review(o)
	}
}

// review hands on an open that has state to give back or to put right.
func (c *client) review(o *open) {
	unwanted := (o.closing || o.lost) && o.users == 0
	switch {
	case o.queued || o.busy:
	case unwanted && !o.granted():
		if o.closing {
			c.forget(o)
		}
	case unwanted && o.closing && len(o.lockIDs) == 0 && o.doubt == nil:
		o.queued, o.closeBy = true, time.Now().Add(closeDelay)
		if c.closes = append(c.closes, o); len(c.closes) == 1 {
			c.janitor.ring()
		}
	case unwanted, o.doubt != nil && !o.closing && !o.lost:
		c.addChore(o)
	}
}

func (c *client) addChore(o *open) {
	o.queued = true
	c.chores = append(c.chores, o)
	c.janitor.ring()
}

func (c *client) forget(o *open) {
	if c.opens[o.id] == o {
		delete(c.opens, o.id)
	}
	c.free(&o.record)
	c.broadcast()
}

// boardCloses picks the opens whose CLOSE goes at the end of r.
func (c *client) boardCloses(r *request, s *session) (riders []*open) {
	if r.byKeeper || r.bulky {
		return nil
	}
	room := (int(s.limits.MaxOps) - 1 - len(r.ops)) / 2
	if len(r.ops) > 0 {
		room = min(room, maxRiders)
	} else {
		room = min(room, int(s.limits.MaxRequest)/(2*nfs.MaxHandle))
	}
	for len(c.closes) > 0 && len(riders) < room {
		o := c.closes[0]
		if c.closes = c.closes[1:]; o.granted() {
			riders = append(riders, o)
		} else {
			c.forget(o)
		}
	}
	return riders
}

// alightCloses takes in what became of the riders. A CLOSE can safely be repeated.
func (c *client) alightCloses(riders []*open, x *exchange, answered bool) {
	for i, o := range riders {
		at := len(x.ops) - 2*(len(riders)-i)
		switch {
		case !answered || x.done < at:
			c.closes = slices.Insert(c.closes, 0, o)
			c.janitor.ring()
		case x.done >= at+2:
			c.forget(o)
		default:
			c.addChore(o)
		}
	}
}

// tidy is the janitor's life.
func (c *client) tidy() {
	for failures := 0; c.life.Err() == nil; {
		var (
			chore *open
			due   <-chan time.Time
			late  bool
			err   error
		)
		c.mu.Lock()
		if len(c.chores) > 0 {
			chore = c.chores[0]
		} else if len(c.closes) > 0 {
			wait := time.Until(c.closes[0].closeBy)
			late, due = wait <= 0, time.After(wait)
		}
		c.mu.Unlock()
		switch {
		case chore != nil:
			err = c.doChore(c.life, chore)
		case late:
			err = c.sendCloses(c.life)
		default:
			select {
			case <-c.janitor:
			case <-due:
			case <-c.life.Done():
			}
		}
		if err == nil {
			failures = 0
		} else if c.life.Err() == nil {
			_ = c.rpc.Pause(c.life, failures, "close")
			failures++
		}
	}
}

func (c *client) sendCloses(ctx context.Context) error {
	return c.do(ctx, &request{name: wire.OpClose, prepare: func() error {
		if len(c.closes) == 0 {
			return errNeedless
		}
		return nil
	}})
}

// doChore puts right the locks of the first open in chores, or gives all its state back.
func (c *client) doChore(ctx context.Context, o *open) error {
	c.mu.Lock()
	if err := c.await(ctx, false, func() bool { return !o.busy }); err != nil {
		c.mu.Unlock()
		return err
	}
	unwanted := (o.closing || o.lost) && o.users == 0
	o.busy = true
	o.users++
	ctx = auth.WithCred(ctx, o.cred)
	c.mu.Unlock()
	defer c.endTurn(o)

	err := c.resolveDoubt(ctx, o)
	if err == nil && unwanted {
		err = c.release(ctx, o)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.chores, o.queued = c.chores[1:], false
	if err != nil {
		c.addChore(o)
	}
	return err
}

// release drops an open's locks and closes it. A refusal is as good as it gets.
func (c *client) release(ctx context.Context, o *open) error {
	c.mu.Lock()
	epoch, stateID, lockIDs := o.epoch, o.stateID, maps.Clone(o.lockIDs)
	c.mu.Unlock()
	send := func(ops ...wire.Op) error {
		return c.do(ctx, &request{ops: ops, name: ops[len(ops)-1].Code(), mutates: true, parting: true, prepare: func() error {
			if o.epoch != epoch || o.stateID != stateID {
				return errStateChanged
			}
			return nil
		}})
	}
	put := &wire.PutFH{Handle: o.handle}
	part := func(op wire.Op, stateID wire.StateID) error {
		err := send(put, op)
		if errors.Is(err, nfs.ErrStale) {
			c.mu.Lock()
			c.closesFirst = true
			c.mu.Unlock()
		}
		if revoked := errors.Is(err, wire.ErrExpired) || errors.Is(err, wire.ErrAdminRevoked); revoked || err == nil && op.Code() == wire.OpLockU {
			err = send(&wire.FreeStateID{StateID: stateID})
		}
		if isAnswer(err) {
			return nil
		}
		return err
	}
	for _, lockID := range lockIDs {
		if err := part(&wire.LockU{Type: wire.WriteLock, StateID: lockID, Range: wire.Range{Length: nfs.ToEnd}}, lockID); err != nil {
			return err
		}
	}
	if stateID != (wire.StateID{}) {
		if err := part(&wire.Close{StateID: stateID}, stateID); err != nil {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if o.epoch != epoch {
		return errStateChanged
	}
	o.stateID, o.lockIDs, o.locks = wire.StateID{}, nil, lockset.Set{}
	c.saveOpen(o)
	return nil
}

var errStateChanged = errors.New("recovery has replaced the stateids")

// flushCloses waits until the server has heard of every Close so far.
func (c *client) flushCloses(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	pending := slices.DeleteFunc(slices.Collect(maps.Values(c.opens)), func(o *open) bool { return !o.closing })
	return c.await(ctx, true, func() bool {
		for _, o := range c.closes {
			o.closeBy = time.Time{}
		}
		c.janitor.ring()
		pending = slices.DeleteFunc(pending, func(o *open) bool { return c.opens[o.id] != o })
		return len(pending) == 0
	})
}

func (c *client) closeAll(ctx context.Context) error {
	c.mu.Lock()
	for _, o := range c.opens {
		c.beginClose(o)
	}
	c.mu.Unlock()
	return c.flushCloses(ctx)
}
