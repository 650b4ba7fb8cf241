package nfs3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// maxRanges keeps a file's record within the store's limit.
const maxRanges = 20000

var errTooManyLocks = fmt.Errorf("%w: a file has %d locked ranges already", nfs.ErrNoLocks, maxRanges)

func (c *client) Lock(ctx context.Context, file nfs.File, lock nfs.Lock) error {
	t, weakened := c.locks, false
	err := t.withConfirmedLocks(ctx, file, lock, func(ctx context.Context, f *lockedFile, manager nlm) error {
		return t.lock(ctx, f, manager, file.Open, clampLock(lock), &weakened)
	})
	if weakened && (errors.Is(err, nfs.ErrTimeout) || errors.Is(err, interrupt.Err)) {
		// The caller goes on as if its lock were still exclusive.
		t.report(file, "the answer to a downgrade never came")
		t.close(file)
	}
	return err
}

func (c *client) TestLock(ctx context.Context, file nfs.File, lock nfs.Lock) (conflict *nfs.Lock, err error) {
	err = c.locks.withConfirmedLocks(ctx, file, lock, func(ctx context.Context, f *lockedFile, manager nlm) error {
		if local, ok := f.set.Conflict(clampLock(lock)); ok {
			conflict = &local
			return nil
		}
		other, err := manager.test(ctx, f.handle, clampLock(lock))
		if err == nil && other != nil {
			conflict = &other.Lock
		}
		return err
	})
	return conflict, err
}

// Unlock succeeds once the lock is out of the record: what the server does not
// free at once is freed in the background.
func (c *client) Unlock(ctx context.Context, file nfs.File, lock nfs.Lock) error {
	t := c.locks
	if err := t.client.opens.check(file.Open); err != nil || t.manager.Load() == nil {
		return err
	}
	return t.withTurn(ctx, file.Handle, func(f *lockedFile) error {
		if err := t.client.opens.check(file.Open); err != nil || !f.set.Holds(lock.Owner) {
			return err
		}
		held, near := f.clone(), clampLock(lock)
		if held.unlock(near); held.set.Len() > max(f.set.Len(), maxRanges) {
			return errTooManyLocks
		}
		if f.surplus {
			near = wholeFile
		}
		if err := t.update(f, held, true); err != nil {
			return err
		}
		if t.trim(ctx, f, near) != nil {
			t.kick()
		}
		return nil
	})
}

// lockCalls names, in the log, a run of calls to the lock manager.
const lockCalls = "NLM"

// withConfirmedLocks runs work on the connections on which the file's locks were confirmed,
// and again after a reconnect or a grace period. It gives up the turn in between, for the reclaim.
func (t *lockTable) withConfirmedLocks(ctx context.Context, file nfs.File, lock nfs.Lock, work func(context.Context, *lockedFile, nlm) error) error {
	if file.Open == 0 || lock.Start > lock.End || lock.Start > math.MaxInt64 {
		return nfs.ErrInval
	}
	ctx, watched := t.client.rpc.Watch(ctx, lockCalls, rpc.TheServer)
	defer watched.End()
	err := t.connect(ctx)
	for attempt := 0; err == nil; attempt++ {
		err = t.withTurn(ctx, file.Handle, func(f *lockedFile) error {
			if err := t.resolveDoubt(ctx, f, false); err != nil {
				return err
			}
			if err := t.client.opens.check(file.Open); err != nil {
				return err
			}
			ctx, err := t.asLocker(ctx, f)
			if err != nil {
				return err
			}
			manager := *t.manager.Load()
			manager.guard = t.within(f.confirmed)
			return work(ctx, f, manager)
		})
		switch {
		case errors.Is(err, errReconnected):
			err = nil
		case errors.Is(err, errGrace):
			err = t.client.rpc.Pause(ctx, attempt, "grace")
		default:
			return t.explain(err)
		}
	}
	return t.explain(err)
}

// asLocker gives the lock manager a uid under Kerberos, where only the server knows the principal's.
// It is that of the file's owner, who is the principal for every file that a mount has made.
func (t *lockTable) asLocker(ctx context.Context, f *lockedFile) (context.Context, error) {
	switch {
	case !t.client.config.Options.UsesKerberos():
		return ctx, nil
	case !f.set.Empty():
		return auth.WithCred(ctx, f.cred), nil
	}
	attr, err := t.client.GetAttr(ctx, f.handle)
	return auth.WithCred(ctx, auth.Cred{UID: attr.UID, GID: attr.GID}), err
}

// within returns a guard that lets calls out only on the given connections.
func (t *lockTable) within(only connections) func(bool) error {
	return func(bool) error {
		if t.connections() != only {
			return errReconnected
		}
		return nil
	}
}

// explain logs, once, why programs get ENOLCK.
func (t *lockTable) explain(err error) error {
	if errors.Is(err, nfs.ErrNoLocks) && !t.warned.Swap(true) {
		t.client.config.Log.Warn("locks fail with ENOLCK: use NFSv4.1, open the server's portmapper and lock manager to this node, "+
			"or mount with nolock if only one node uses the volume", "error", err)
	}
	return err
}

// lock sets weakened if the server may have made an exclusive lock shared without our hearing of it.
func (t *lockTable) lock(ctx context.Context, f *lockedFile, manager nlm, open nfs.OpenID, lock nfs.Lock, weakened *bool) error {
	if _, conflict := f.set.Conflict(lock); conflict {
		return nfs.ErrDenied
	}
	if f.set.Len() >= maxRanges {
		return errTooManyLocks
	}
	held := f.clone()
	held.cred = auth.CredOf(ctx, t.client.config.Cred)
	if f.set.Empty() {
		var err error
		if held.boot, err = t.bootIn(ctx, f.confirmed, f.handle); err != nil {
			return err
		}
	}
	// A successor must find the file, and no more on it than is sure to be held.
	least := held.clone()
	weakens := least.downgrade(lock)
	if err := t.save(f, &least); err != nil {
		return err
	}
	t.list.add(f.handle, held.cred)

	sent, err := manager.lock(ctx, f.handle, lock, false)
	switch {
	case err == nil:
		held.lock(open, lock)
		if err = t.update(f, held, f.surplus); err != nil {
			setGuarded(t, &f.surplus, true)
		}
		return err
	case !sent || isRefusal(err) || errors.Is(err, errGrace):
		return cmp.Or(t.update(f, held, f.surplus), err)
	}
	*weakened = *weakened || weakens
	defer t.kick()
	return cmp.Or(t.update(f, least, true), err)
}

// trim unlocks on the server what no owner holds near a range, and so clears f.surplus.
func (t *lockTable) trim(ctx context.Context, f *lockedFile, near nfs.Lock) error {
	for _, gap := range f.gaps(near) {
		err := t.manager.Load().unlock(auth.WithCred(ctx, f.cred), f.handle, gap)
		if err != nil && !isRefusal(err) {
			return err
		}
	}
	setGuarded(t, &f.surplus, false)
	return nil
}

// releaseAll frees every lock, waiting out a grace period if ctx allows: nothing else ever would.
func (t *lockTable) releaseAll(ctx context.Context) error {
	ctx, watched := t.client.rpc.Watch(ctx, lockCalls, rpc.TheServer)
	defer watched.End()
	for attempt := 0; ; attempt++ {
		err := t.eachFile(ctx, t.allFiles(), func(f *lockedFile) error { return t.trim(ctx, f, wholeFile) })
		if errors.Is(err, errGrace) {
			if err = t.client.rpc.Pause(ctx, attempt, "grace"); err == nil {
				continue
			}
		}
		if err != nil {
			return fmt.Errorf("the server may keep locks on %d files until this node locks them again: %w", len(t.allFiles()), err)
		}
		t.list.remove()
		return nil
	}
}
