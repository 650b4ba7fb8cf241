package nfs3

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// A server announces its restart to the client's statd, which cannot be reached behind
// NAT. So a file's locks are in doubt whenever a connection has changed, and no call on
// the file is sent until they have been confirmed, reclaimed or declared lost.

// heartbeat is how often one file's locks are checked with no such sign. That finds a lock
// manager that restarted alone, and a dead connection that a user-mode network hides.
const heartbeat = 3 * time.Second

var errNotHeld = errors.New("the server no longer has the lock, and its grace period is over")

func (t *lockTable) kick() {
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

// reconnected is told of a new connection to NFS, which the lock manager's must follow.
func (t *lockTable) reconnected() {
	manager := t.manager.Load()
	if manager == nil {
		return
	}
	if manager.rpc.Remote() != t.client.rpc.Remote() {
		manager.rpc.Disconnect()
	}
	t.kick()
}

// confirm returns once a call on an open file may be sent.
func (t *lockTable) confirm(ctx context.Context, file nfs.File) error {
	t.mu.Lock()
	f := t.files[file.Handle]
	inDoubt := f != nil && !f.set.Empty() && f.confirmed != t.connections()
	t.mu.Unlock()
	if inDoubt {
		if err := t.withTurn(ctx, file.Handle, func(f *lockedFile) error { return t.resolveDoubt(ctx, f, false) }); err != nil {
			return err
		}
	}
	return t.client.opens.check(file.Open)
}

// watch does what no caller is waiting for: reclaims, unlocks and the heartbeat.
func (t *lockTable) watch() {
	for tick := time.Tick(heartbeat); ; {
		err := t.eachFile(t.life, slices.DeleteFunc(t.allFiles(), t.isSettled), func(f *lockedFile) error {
			if err := t.resolveDoubt(t.life, f, false); err != nil || !f.surplus {
				return err
			}
			return t.trim(t.life, f, wholeFile)
		})
		if err != nil {
			t.client.config.Log.Debug("locks are not settled yet", "error", err)
		}
		select {
		case <-t.life.Done():
			return
		case <-t.wake:
		case <-tick:
			t.list.prune(t.has)
			if files := t.allFiles(); len(files) > 0 {
				_ = t.withTurn(t.life, files[rand.N(len(files))].handle, func(f *lockedFile) error { return t.resolveDoubt(t.life, f, true) })
			}
		}
	}
}

func (t *lockTable) isSettled(f *lockedFile) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return f.confirmed == t.connections() && !f.surplus && len(f.closed) == 0
}

func (t *lockTable) eachFile(ctx context.Context, files []*lockedFile, work func(*lockedFile) error) error {
	var group errgroup.Group
	group.SetLimit(parallelCalls)
	for _, f := range files {
		group.Go(func() error { return t.withTurn(ctx, f.handle, work) })
	}
	return group.Wait()
}

// resolveDoubt ends any doubt about a file's locks, or checks a sample of them regardless.
// It fails only if the server could not be asked.
func (t *lockTable) resolveDoubt(ctx context.Context, f *lockedFile, sample bool) error {
	ctx, watched := t.client.rpc.Watch(auth.WithCred(ctx, f.cred), lockCalls, rpc.TheServer)
	defer watched.End()
	for {
		now := t.connections()
		if f.set.Empty() || f.confirmed == now && !sample {
			setGuarded(t, &f.confirmed, now)
			return nil
		}
		err := t.check(ctx, f, now)
		switch {
		case err == nil:
			setGuarded(t, &f.confirmed, now)
			sample = false
		case errors.Is(err, errReconnected):
		case errors.Is(err, errGrace): // it began or ended during the check
			if err := t.client.rpc.Pause(ctx, 3, "grace"); err != nil {
				return err
			}
		case errors.Is(err, nfs.ErrStale) && f.confirmed == now:
			// Another client removed the file, and every call on it will say so.
			return nil
		case errors.Is(err, errNotHeld) || isRefusal(err):
			if f.confirmed == now {
				t.doubtAll()
			}
			if err := t.lose(f, err.Error()); err != nil {
				return err
			}
		default:
			return err
		}
	}
}

// doubtAll is for a loss that no change of connection announced.
func (t *lockTable) doubtAll() { t.manager.Load().rpc.Disconnect() }

// check returns nil if the server has held the file's locks without a break, or has given them back.
func (t *lockTable) check(ctx context.Context, f *lockedFile, now connections) error {
	self := *t.manager.Load()
	self.guard = t.within(now)
	locks := f.union()
	if f.confirmed == now {
		locks = locks[rand.N(len(locks)):][:1]
	}
	var unproven []nfs.Lock
	for _, lock := range locks {
		ours, err := t.probe(ctx, f, self, lock)
		if errors.Is(err, errGrace) {
			return t.reclaim(ctx, f, self, now)
		}
		if err != nil {
			return err
		}
		if !ours {
			unproven = append(unproven, lock)
		}
	}
	current := f.boot
	if f.confirmed != now {
		var err error
		if current, err = t.bootIn(ctx, now, f.handle); err != nil {
			return err
		}
	}
	// Locks that may be ours are ours, unless the server has restarted.
	if len(unproven) > 0 && current != f.boot && f.confirmed.nlm != now.nlm {
		return errNotHeld
	}
	// Some Linux releases answer TEST as if no shared lock were held, so take those again.
	for _, lock := range unproven {
		if !lock.Exclusive {
			if _, err := self.lock(ctx, f.handle, lock, false); err != nil {
				return err
			}
		}
	}
	return t.noteBoot(f, self, current)
}

// probe asks who holds a range, as a stranger and then as ourselves. It fails with
// errNotHeld if that cannot be us, and reports whether it surely is: knfsd names no owner.
func (t *lockTable) probe(ctx context.Context, f *lockedFile, self nlm, lock nfs.Lock) (ours bool, err error) {
	stranger, everyone := self, lock
	stranger.owner, everyone.Exclusive = ownerOf("probe of "+self.owner.caller), true
	seen, err := stranger.test(ctx, f.handle, everyone)
	switch {
	case !lock.Exclusive && isRefusal(err):
		// knfsd opens the file for writing to test an exclusive lock. A shared test still finds a grace period.
		_, err = self.test(ctx, f.handle, lock)
		return false, err
	case err != nil:
		return false, err
	case seen != nil && seen.svid == self.owner.svid:
		return true, nil
	case !lock.Exclusive:
		return false, nil
	case seen == nil:
		return false, errNotHeld
	}
	other, err := self.test(ctx, f.handle, everyone)
	if other != nil {
		return false, errNotHeld
	}
	return false, err
}

func (t *lockTable) reclaim(ctx context.Context, f *lockedFile, self nlm, now connections) error {
	if f.confirmed == now && !t.inKnownGrace(now) {
		t.doubtAll()
		return errReconnected
	}
	for _, lock := range f.union() {
		if _, err := self.lock(ctx, f.handle, lock, true); err != nil {
			return err
		}
	}
	setGuarded(t, &t.graceOn, now)
	current, err := t.bootIn(ctx, now, f.handle)
	if err != nil {
		return err
	}
	return t.noteBoot(f, self, current)
}

func (t *lockTable) inKnownGrace(now connections) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.graceOn == now
}

// noteBoot records the run of the server that has the locks, if the connections are still those that said so.
func (t *lockTable) noteBoot(f *lockedFile, self nlm, current boot) error {
	if err := self.guard(false); err != nil || current == f.boot {
		return err
	}
	held := f.clone()
	held.boot = current
	return t.update(f, held, f.surplus)
}

// bootIn reads the server's write verifier, once for each pair of connections.
func (t *lockTable) bootIn(ctx context.Context, now connections, h nfs.Handle) (boot, error) {
	t.mu.Lock()
	known, current := t.bootOn == now, t.boot
	t.mu.Unlock()
	if known {
		return current, nil
	}
	written, err := t.client.Commit(ctx, nfs.File{Handle: h})
	if isAnswer(err) {
		attr, err := t.client.GetAttr(ctx, h)
		binary.BigEndian.PutUint64(written.Verifier[:], attr.Change)
		return boot{verifier: written.Verifier}, err
	}
	if err != nil {
		return boot{}, err
	}
	current = boot{true, written.Verifier}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.boot, t.bootOn = current, now
	return current, nil
}

// lose fails every open that has a lock on the file, and leaves the rest of its locks to be freed.
func (t *lockTable) lose(f *lockedFile, why string) error {
	for _, user := range f.users {
		t.report(nfs.File{Handle: f.handle, Open: user.open}, why)
	}
	defer t.kick()
	return t.update(f, heldLocks{cred: f.cred}, true)
}

func (t *lockTable) report(file nfs.File, why string) {
	if !t.client.opens.markLost(file.Open) {
		return
	}
	config := &t.client.config
	config.Log.Warn("the locks on a file are lost", "reason", why)
	if config.OnLockLost != nil {
		config.OnLockLost(file)
	}
}
