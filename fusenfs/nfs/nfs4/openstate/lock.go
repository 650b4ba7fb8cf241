package openstate

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

var errTooManyLocks = fmt.Errorf("%w: one file may have %d locked ranges, of %d owners", nfs.ErrNoLocks, maxRanges, maxOwners)

func lockType(lock nfs.Lock) uint32 {
	if lock.Exclusive {
		return wire.WriteLock
	}
	return wire.ReadLock
}

// Lock takes a lock, or changes its kind.
func (t *Table) Lock(ctx context.Context, f nfs.File, lock nfs.Lock) error {
	if err := t.awaitCleanups(ctx, f.Handle); err != nil {
		return err
	}
	change := &lockChange{Lock: lock}
	o, err := t.beginChange(ctx, f, change)
	if err != nil {
		return err
	}
	defer t.endTurn(o)
	t.mu.Lock()
	weakens := !lock.Exclusive && slices.ContainsFunc(o.heldWithin(lock), func(held nfs.Lock) bool { return held.Exclusive })
	t.mu.Unlock()
	c := t.track(t.lockCall(o, lock, false), o, change)
	t.askForNotice(ctx, c)
	for err = errStateChanged; errors.Is(err, errStateChanged); {
		if err = t.reopen(ctx, o); err == nil {
			err = t.do(ctx, c)
		}
	}
	if weakens && c.Uncertain && errors.Is(err, nfs.ErrTimeout) {
		// The caller goes on as if its lock were still exclusive.
		t.mu.Lock()
		t.loseLocks(o, err)
		t.save(o)
		t.unlock()
	}
	return asNoLocks(err)
}

// asNoLocks turns the refusals of a server that has no locks, or no room for another, into the one that fcntl(2) knows.
func asNoLocks(err error) error {
	if errors.Is(err, nfs.ErrNotSupp) || errors.Is(err, nfs.ErrNoSpc) || errors.Is(err, nfs.ErrDQuot) {
		return fmt.Errorf("%w: %v", nfs.ErrNoLocks, err) //nolint:errorlint // the status would be taken for a full disk
	}
	return err
}

// Unlock frees a range. If it gets no answer, the cleaner completes it.
func (t *Table) Unlock(ctx context.Context, f nfs.File, lock nfs.Lock) error {
	change := &lockChange{Lock: lock, unlock: true}
	o, err := t.beginChange(ctx, f, change)
	if err != nil {
		return err
	}
	defer t.endTurn(o)
	if err = t.do(ctx, t.track(unlockCall(o, change), o, change)); err != nil && !session.IsAnswer(err) {
		t.mu.Lock()
		defer t.mu.Unlock()
		if !o.lost && o.locks.Holds(lock.Owner) {
			o.pending = change
			t.save(o)
			if errors.Is(err, nfs.ErrTimeout) {
				return nil // a failure would say that the lock is still held
			}
		}
	}
	return asNoLocks(err)
}

// TestLock returns a lock that conflicts, or nil.
func (t *Table) TestLock(ctx context.Context, f nfs.File, lock nfs.Lock) (*nfs.Lock, error) {
	if err := t.awaitCleanups(ctx, f.Handle); err != nil {
		return nil, err
	}
	op := &wire.LockT{Type: lockType(lock), Range: wire.RangeOf(lock), Owner: ownerName(uint64(f.Open), lock.Owner)}
	err := t.do(ctx, &call{Request: session.On(f.Handle, op), uses: []Use{{File: f}}, prepare: func() error {
		op.Owner.ClientID = t.session.ClientID()
		return nil
	}})
	if !errors.Is(err, nfs.ErrDenied) {
		return nil, err
	}
	denied := op.Denied
	conflict := &nfs.Lock{Start: denied.Offset, Exclusive: denied.Type == wire.WriteLock || denied.Type == wire.WriteLockWait}
	conflict.End, _ = denied.End()
	if name := denied.Owner.Name; denied.Owner.ClientID == op.Owner.ClientID && len(name) == len(op.Owner.Name) {
		conflict.Owner = binary.BigEndian.Uint64([]byte(name[8:]))
	}
	return conflict, nil
}

// awaitCleanups keeps the locks of closed files from being in the way.
func (t *Table) awaitCleanups(ctx context.Context, h nfs.Handle) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.session.Await(ctx, "the release of a closed file's locks", &t.mu, func() bool {
		return !slices.ContainsFunc(t.cleanups, func(o *open) bool { return o.handle == h })
	})
}

// beginChange takes the turn of an open that has no pending change, and has room for this one.
func (t *Table) beginChange(ctx context.Context, f nfs.File, change *lockChange) (*open, error) {
	o, err := t.takeTurn(ctx, f.Open)
	if err != nil {
		return nil, err
	}
	err = t.repair(ctx, o)
	t.mu.Lock()
	if err == nil && !o.hasRoomFor(change) {
		err = errTooManyLocks
	}
	t.mu.Unlock()
	if err != nil {
		t.endTurn(o)
	}
	return o, err
}

// lockCall returns a LOCK that records its stateid, but not its range.
func (t *Table) lockCall(o *open, lock nfs.Lock, reclaim bool) *call {
	op := &wire.Lock{Type: lockType(lock), Reclaim: reclaim, Range: wire.RangeOf(lock), Owner: ownerName(uint64(o.id), lock.Owner)}
	c := &call{Request: session.On(o.handle, op)}
	c.Mutates, c.Recovery = true, reclaim
	c.prepare = func() error {
		if !o.granted() {
			return errStateChanged
		}
		at, known := o.findOwner(lock.Owner)
		if op.NewOwner, op.StateID = !known, o.stateID.latest(); known {
			op.StateID = o.owners[at].stateID.latest()
		}
		return nil
	}
	c.finish = func(status nfs.Status) {
		if status != wire.OK {
			return
		}
		if o.updateOwner(lock.Owner, op.Res); op.NewOwner {
			t.save(o)
		}
	}
	return c
}

// unlockCall returns a LOCKU, which also frees the stateids that are left with no
// lock. They stay while I/O is in flight, since that may be using them.
func unlockCall(o *open, change *lockChange) *call {
	op := &wire.LockU{Type: wire.WriteLock, Range: wire.RangeOf(change.Lock)}
	c := &call{Request: session.On(o.handle, op)}
	c.Mutates = true
	var idle []uint64
	c.prepare = func() error {
		at, known := o.findOwner(change.Owner)
		if !known {
			return errNeedless
		}
		op.StateID, c.Ops, idle = o.owners[at].stateID.latest(), c.Ops[:2], nil
		holders := o.holdersWithout(change.Lock)
		for _, owner := range o.owners {
			if o.users == 1 && !holders[owner.id] && len(c.Ops) < session.MinOps-1 {
				c.Ops, idle = append(c.Ops, &wire.FreeStateID{StateID: owner.stateID.latest()}), append(idle, owner.id)
			}
		}
		change.frees = slices.Contains(idle, change.Owner)
		return nil
	}
	c.finish = func(status nfs.Status) {
		if status != wire.OK {
			return
		}
		if op.Res.Other == op.StateID.Other { // LOCKU only ever moves the seqid
			o.updateOwner(change.Owner, op.Res)
		}
		for _, id := range idle[:min(len(idle), c.Done-2)] {
			o.dropOwner(id)
		}
	}
	return c
}

// track has c record its change as pending before each attempt, and as made after it.
func (t *Table) track(c *call, o *open, change *lockChange) *call {
	prepare, finish := c.prepare, c.finish
	c.prepare = func() error {
		_, err := t.find(o.id)
		if err == nil {
			err = prepare()
		}
		if err == nil {
			o.pending = change
			t.save(o)
		}
		return err
	}
	c.finish = func(status nfs.Status) {
		finish(status)
		switch {
		case status == wire.OK && change.unlock:
			o.locks.Unlock(change.Lock)
		case status == wire.OK:
			o.locks.Lock(change.Lock)
		case c.Uncertain && status != nfs.ErrDenied:
			return
		}
		o.pending = nil
		t.save(o)
	}
	return c
}

// repair makes the server's locks agree with o's after a change that got no answer.
// The caller has the turn.
func (t *Table) repair(ctx context.Context, o *open) error {
	t.mu.Lock()
	change := o.pending
	if change == nil {
		t.mu.Unlock()
		return nil
	}
	o.assumeWeaker()
	steps := t.repairSteps(o, change)
	t.mu.Unlock()

	for _, c := range steps {
		prepare := c.prepare
		c.prepare = func() error {
			if o.pending != change {
				return errNeedless // recovery has dealt with it
			}
			return prepare()
		}
		// A refusal means that the server holds no more than it should.
		if err := t.do(ctx, c); err != nil && !session.IsAnswer(err) && !errors.Is(err, errStateChanged) {
			return err
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	o.pending = nil
	t.save(o)
	return nil
}

// repairSteps unlocks what o does not hold of the change's range, and shares what it holds shared.
func (t *Table) repairSteps(o *open, change *lockChange) (steps []*call) {
	if _, known := o.findOwner(change.Owner); !known && !change.unlock {
		// Only a LOCK tells the stateid that a LOCKU needs.
		steps = append(steps, t.lockCall(o, change.Lock, false))
	}
	unlock := func(start, end uint64) {
		steps = append(steps, unlockCall(o, &lockChange{Lock: nfs.Lock{Owner: change.Owner, Start: start, End: end}}))
	}
	next := change.Start
	for _, held := range o.heldWithin(change.Lock) {
		if held.Start > next {
			unlock(next, held.Start-1)
		}
		if !held.Exclusive {
			steps = append(steps, t.lockCall(o, held, false))
		}
		if held.End == change.End {
			return steps
		}
		next = held.End + 1
	}
	unlock(next, change.End)
	return steps
}
