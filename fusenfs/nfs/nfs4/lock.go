package nfs4

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// maxLockRanges keeps an open within the size of a state record.
const maxLockRanges = 1 << 14

// lockOwner names an owner's locks on one open, so that closing another cannot touch them.
func lockOwner(id nfs.OpenID, owner uint64) wire.Owner {
	return wire.Owner{Name: string(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, uint64(id)), owner))}
}

func lockType(lock nfs.Lock) uint32 {
	if lock.Exclusive {
		return wire.WriteLock
	}
	return wire.ReadLock
}

func (c *client) Lock(ctx context.Context, f nfs.File, lock nfs.Lock) error {
	if err := c.awaitReleases(ctx, f.Handle); err != nil {
		return err
	}
	o, err := c.takeTurn(ctx, f.Open)
	if err != nil {
		return err
	}
	defer c.endTurn(o)
	if err := c.resolveDoubt(ctx, o); err != nil {
		return err
	}
	c.mu.Lock()
	full := o.locks.Len() >= maxLockRanges
	weakens := !lock.Exclusive && slices.ContainsFunc(o.heldWithin(lock), func(held nfs.Lock) bool { return held.Exclusive })
	c.mu.Unlock()
	if full {
		return fmt.Errorf("%w: the file has %d locked ranges already", nfs.ErrNoLocks, maxLockRanges)
	}
	r := c.lockRequest(o, lock, false)
	c.trackChange(r, o, &lockChange{Lock: lock})
	for {
		if err = c.reopen(ctx, o); err == nil {
			err = c.do(ctx, r)
		}
		if weakens && r.uncertain && errors.Is(err, nfs.ErrTimeout) {
			// The caller goes on as if its lock were still exclusive.
			c.mu.Lock()
			c.loseLocks(o, err)
			c.saveOpen(o)
			c.unlock()
		}
		if errors.Is(err, nfs.ErrNotSupp) {
			return nfs.ErrNoLocks
		} else if !errors.Is(err, errStateChanged) {
			return err
		}
	}
}

// awaitReleases keeps the locks of closed files from being in the way.
func (c *client) awaitReleases(ctx context.Context, h nfs.Handle) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.await(ctx, true, func() bool {
		return !slices.ContainsFunc(c.chores, func(o *open) bool { return o.handle == h })
	})
}

// lockRequest returns a LOCK that records its stateid, but not its range.
func (c *client) lockRequest(o *open, lock nfs.Lock, reclaim bool) *request {
	op := &wire.Lock{Type: lockType(lock), Reclaim: reclaim, Range: wire.RangeOf(lock), Owner: lockOwner(o.id, lock.Owner)}
	r := &request{ops: []wire.Op{&wire.PutFH{Handle: o.handle}, op}, main: op, mutates: true}
	r.prepare = func() error {
		if !o.granted() {
			return errStateChanged
		}
		lockID, known := o.lockIDs[lock.Owner]
		if op.NewOwner, op.StateID = !known, lockID; !known {
			op.StateID = o.stateID
		}
		return nil
	}
	r.absorb = func(status nfs.Status) {
		if status == wire.OK && op.NewOwner {
			if o.lockIDs == nil {
				o.lockIDs = map[uint64]wire.StateID{}
			}
			o.lockIDs[lock.Owner] = wire.StateID{Other: op.Res.Other}
			c.saveOpen(o)
		}
	}
	return r
}

// Unlock that ends with no answer is completed in the background.
func (c *client) Unlock(ctx context.Context, f nfs.File, lock nfs.Lock) error {
	o, err := c.takeTurn(ctx, f.Open)
	if err != nil {
		return err
	}
	defer c.endTurn(o)
	if err := c.resolveDoubt(ctx, o); err != nil {
		return err
	}
	change := &lockChange{Lock: lock, unlock: true}
	r := c.unlockRequest(o, change)
	c.trackChange(r, o, change)
	if err = c.do(ctx, r); err != nil && !isAnswer(err) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !o.lost && o.locks.Holds(lock.Owner) {
			o.doubt = change
			c.saveOpen(o)
			if errors.Is(err, nfs.ErrTimeout) {
				return nil // a failure would say that the lock is still held
			}
		}
	}
	return err
}

// unlockRequest returns a LOCKU, which also frees the stateids that are left with no
// lock. They stay while I/O is in flight, since that may be using them.
func (c *client) unlockRequest(o *open, change *lockChange) *request {
	put, op := &wire.PutFH{Handle: o.handle}, &wire.LockU{Type: wire.WriteLock, Range: wire.RangeOf(change.Lock)}
	r := &request{main: op, mutates: true}
	var idle []uint64
	r.prepare = func() error {
		var known bool
		if op.StateID, known = o.lockIDs[change.Owner]; !known {
			return errNeedless
		}
		r.ops, idle = []wire.Op{put, op}, nil
		holders := o.holdersWithout(change.Lock)
		for owner, lockID := range o.lockIDs {
			if o.users == 1 && !holders[owner] && len(r.ops) < minOps-1 {
				r.ops, idle = append(r.ops, &wire.FreeStateID{StateID: lockID}), append(idle, owner)
			}
		}
		change.frees = slices.Contains(idle, change.Owner)
		return nil
	}
	r.absorb = func(status nfs.Status) {
		for i, owner := range idle {
			if status == wire.OK && r.succeeded(r.ops[2+i]) {
				delete(o.lockIDs, owner)
			}
		}
	}
	return r
}

// holdersWithout returns the owners that still have a lock once gone is unlocked.
func (o *open) holdersWithout(gone nfs.Lock) map[uint64]bool {
	holders := map[uint64]bool{}
	for _, held := range o.locks.All() {
		if held.Owner != gone.Owner || held.Start < gone.Start || held.End > gone.End {
			holders[held.Owner] = true
		}
	}
	return holders
}

func (c *client) TestLock(ctx context.Context, f nfs.File, lock nfs.Lock) (*nfs.Lock, error) {
	if err := c.awaitReleases(ctx, f.Handle); err != nil {
		return nil, err
	}
	op := &wire.LockT{Type: lockType(lock), Range: wire.RangeOf(lock), Owner: lockOwner(f.Open, lock.Owner)}
	var clientID uint64
	err := c.do(ctx, &request{ops: []wire.Op{&wire.PutFH{Handle: f.Handle}, op}, main: op, uses: []use{{file: f}}, prepare: func() error {
		clientID = c.identity.clientID
		op.Owner.ClientID = clientID
		return nil
	}})
	if !errors.Is(err, nfs.ErrDenied) {
		return nil, err
	}
	denied := op.Denied
	conflict := &nfs.Lock{Start: denied.Offset, Exclusive: denied.Type == wire.WriteLock || denied.Type == wire.WriteLockWait}
	conflict.End, _ = denied.End()
	if name := denied.Owner.Name; denied.Owner.ClientID == clientID && len(name) == len(op.Owner.Name) {
		conflict.Owner = binary.BigEndian.Uint64([]byte(name[8:]))
	}
	return conflict, nil
}
