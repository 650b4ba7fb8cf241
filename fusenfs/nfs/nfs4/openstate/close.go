package openstate

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

const (
	// closeDelay is how long a CLOSE waits for a COMPOUND to piggyback on.
	closeDelay = 500 * time.Millisecond
	// maxPiggyback keeps a COMPOUND within its overhead, and its reply small enough to cache.
	maxPiggyback = 2
)

// Close ends an open. The server hears of it soon after.
func (t *Table) Close(f nfs.File) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if o := t.opens[f.Open]; o != nil {
		t.beginClose(o)
	}
}

// CloseAll ends every open, and waits until the server has heard of it.
func (t *Table) CloseAll(ctx context.Context) error {
	t.mu.Lock()
	for _, o := range t.opens {
		t.beginClose(o)
	}
	t.mu.Unlock()
	return t.FlushCloses(ctx)
}

// FlushCloses waits until the server has heard of every Close so far.
func (t *Table) FlushCloses(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	left := slices.DeleteFunc(slices.Collect(maps.Values(t.opens)), func(o *open) bool { return !o.closing })
	return t.session.Await(ctx, "CLOSEs", &t.mu, func() bool {
		t.hurryCloses()
		left = slices.DeleteFunc(left, func(o *open) bool { return t.opens[o.id] != o })
		return len(left) == 0
	})
}

func (t *Table) hurryCloses() {
	for _, o := range t.closes {
		o.closeBy = time.Time{}
	}
	t.cleaner.Kick()
}

// unlink runs a REMOVE or RENAME. Some servers refuse those while the file is open,
// as it may be only because its CLOSE has not been sent yet.
func (t *Table) unlink(ctx context.Context, c *call) error {
	if err := t.returnLarge(ctx); err != nil {
		return err
	}
	t.mu.Lock()
	closesFirst := t.closesFirst
	t.mu.Unlock()
	if !closesFirst {
		if err := t.doWithSpace(ctx, c); !errors.Is(err, nfs.ErrFileOpen) {
			return err
		}
	}
	if err := t.FlushCloses(ctx); err != nil {
		return err
	}
	return t.do(ctx, c)
}

func (t *Table) beginClose(o *open) {
	if !o.closing {
		o.closing = true
		t.closing[o] = true
		t.save(o)
		t.review(o)
	}
}

// review queues an open that has state to give back or to put right.
func (t *Table) review(o *open) {
	switch {
	case o.queued || o.busy:
	case o.unwanted() && !o.granted():
		if o.closing && o.unheard && o.leaseNumber == t.session.LeaseNumber() {
			t.queueCleanup(o)
		} else if o.closing {
			t.forget(o)
		}
	case o.unwanted() && o.closing && len(o.owners) == 0 && o.pending == nil:
		o.queued, o.closeBy = true, time.Now().Add(closeDelay)
		if t.closes = append(t.closes, o); len(t.closes) == 1 {
			t.cleaner.Kick()
		}
	case o.unwanted(), o.pending != nil && !o.closing && !o.lost:
		t.queueCleanup(o)
	}
}

func (t *Table) queueCleanup(o *open) {
	o.queued = true
	t.cleanups = append(t.cleanups, o)
	t.cleaner.Kick()
}

func (t *Table) forget(o *open) {
	delete(t.opens, o.id)
	delete(t.closing, o)
	t.unindex(o)
	t.records.Write(o.record.Free)
	t.session.Wake()
}

// takeCloses returns the CLOSEs that go at the end of c. Each has its whole stateid, so it
// cannot undo an OPEN that we have not heard of (RFC 8881, section 8.2.2). If the server
// refuses one, the cleaner closes that open with the turn in hand.
func (t *Table) takeCloses(c *call, limits wire.Channel) (ops []wire.Op) {
	room := maxPiggyback
	if c.Recovery || c.Bulky {
		room = 0
	} else if len(c.Ops) == 0 {
		room = int(limits.MaxRequest) / (2 * nfs.MaxHandle)
	}
	room = min(room, (int(limits.MaxOps)-1-c.Len())/2)
	for c.closing = nil; len(t.closes) > 0 && len(c.closing) < room; {
		o := t.closes[0]
		if t.closes = t.closes[1:]; o.granted() && !t.sharesStateID(o) {
			c.closing = append(c.closing, o)
			ops = append(ops, &wire.PutFH{Handle: o.handle}, &wire.Close{StateID: wire.StateID(o.stateID)})
		} else {
			t.forget(o)
		}
	}
	return ops
}

// endCloses takes in what became of c's CLOSEs. A CLOSE can safely be repeated.
func (t *Table) endCloses(c *call, status nfs.Status) {
	for i, o := range c.closing {
		switch at := c.End() + 2*i; {
		case status == session.NoAnswer || c.Done < at:
			t.closes = slices.Insert(t.closes, 0, o)
			t.cleaner.Kick()
		case c.Done >= at+2:
			t.forget(o)
		default:
			t.queueCleanup(o)
		}
	}
}

// clean is one round of the cleaner.
func (t *Table) clean(ctx context.Context) (sleep time.Duration, err error) {
	t.mu.Lock()
	if sleep = time.Hour; len(t.closes) > 0 {
		sleep = time.Until(t.closes[0].closeBy)
	}
	cleanups := len(t.cleanups)
	t.mu.Unlock()
	switch {
	case cleanups > 0:
		return 0, t.cleanUpFirst(ctx)
	case sleep > 0:
		return sleep, nil
	}
	return 0, t.do(ctx, &call{Request: &session.Request{Name: wire.OpClose}, prepare: func() error {
		if len(t.closes) == 0 {
			return errNeedless
		}
		return nil
	}})
}

// cleanUpFirst puts right the locks of the first open in cleanups, or gives all its state back.
func (t *Table) cleanUpFirst(ctx context.Context) error {
	t.mu.Lock()
	o := t.cleanups[0]
	if err := t.session.Await(ctx, "another call on its open", &t.mu, func() bool { return !o.busy }); err != nil {
		t.mu.Unlock()
		return err
	}
	unwanted := o.unwanted()
	o.busy = true
	o.users++
	ctx = auth.WithCred(ctx, o.cred)
	t.mu.Unlock()
	defer t.endTurn(o)

	err := t.repair(ctx, o)
	if err == nil && unwanted {
		err = t.learnStateID(ctx, o)
	}
	if err == nil && unwanted {
		err = t.release(ctx, o)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cleanups, o.queued = t.cleanups[1:], false; err != nil {
		t.queueCleanup(o)
	}
	return err
}

// learnStateID repeats an OPEN whose reply is lost, since only its stateid can close what the server may have granted.
func (t *Table) learnStateID(ctx context.Context, o *open) error {
	t.mu.Lock()
	needed, r := o.unheard && !o.granted(), session.On(o.handle, o.openOp(o.access, wire.ClaimFH))
	t.mu.Unlock()
	if !needed {
		return nil
	}
	r.Tag = uint64(o.id)
	if err := t.do(ctx, &call{Request: r}); err != nil && !session.IsAnswer(err) {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	o.unheard = false
	return nil
}

// release drops an open's locks and closes it. A refusal is as good as it gets.
func (t *Table) release(ctx context.Context, o *open) error {
	t.mu.Lock()
	leaseNumber, id, owners := o.leaseNumber, o.stateID, slices.Clone(o.owners)
	t.mu.Unlock()
	send := func(ops ...wire.Op) error {
		r := &session.Request{Ops: ops, Name: ops[len(ops)-1].Code(), Mutates: true, Releases: true}
		return t.do(ctx, &call{Request: r, prepare: func() error {
			if o.leaseNumber != leaseNumber || o.stateID.Other != id.Other {
				return errStateChanged
			}
			return nil
		}})
	}
	giveBack := func(op wire.Op, id wire.StateID) error {
		err := send(&wire.PutFH{Handle: o.handle}, op)
		if errors.Is(err, nfs.ErrStale) {
			t.mu.Lock()
			t.closesFirst = true
			t.mu.Unlock()
		}
		revoked := errors.Is(err, wire.ErrExpired) || errors.Is(err, wire.ErrAdminRevoked)
		if revoked || err == nil && op.Code() == wire.OpLockU {
			err = send(&wire.FreeStateID{StateID: id})
		}
		if session.IsAnswer(err) {
			return nil
		}
		return err
	}
	for _, owner := range owners {
		op := &wire.LockU{Type: wire.WriteLock, StateID: owner.stateID.latest(), Range: wire.Range{Length: nfs.ToEnd}}
		if err := giveBack(op, op.StateID); err != nil {
			return err
		}
	}
	t.mu.Lock()
	shared := t.sharesStateID(o)
	if shared {
		t.count(o, [12]byte{}) // at once, or the other might leave the CLOSE to this one
	}
	t.mu.Unlock()
	if id != (stateID{}) && !shared {
		if err := giveBack(&wire.Close{StateID: id.latest()}, id.latest()); err != nil {
			return err
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if o.leaseNumber != leaseNumber {
		return errStateChanged
	}
	o.stateID, o.owners, o.locks = stateID{}, nil, lockset.Set{}
	t.save(o)
	return nil
}
