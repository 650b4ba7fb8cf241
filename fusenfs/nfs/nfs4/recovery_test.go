package nfs4

import (
	"context"
	"errors"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

var (
	shortGrace = lab.GaneshaConfig{Lease: 10 * time.Second, Grace: 10 * time.Second}
	shortLease = lab.GaneshaConfig{Lease: 4 * time.Second, Grace: 4 * time.Second}
)

func TestRebootReclaims(t *testing.T) {
	g, r := onGanesha(t, shortGrace)
	checkRebootReclaims(r, g.Restart)
}

func checkRebootReclaims(r *rig, reboot func()) {
	t, locked, plain := r.t, r.create("locked"), r.create("plain")
	lab.Check(t, r.Lock(r.ctx, locked, bytesLock(0, 5, true)))
	lab.Check(t, r.Lock(r.ctx, locked, bytesLock(1, 2, false)))
	lab.Check(t, r.Unlock(r.ctx, locked, bytesLock(4, 4, false)))
	lab.Check(t, r.Lock(r.ctx, locked, nfs.Lock{Owner: 2, Start: 7, End: nfs.ToEnd}))

	// The client is idle, and must find out by itself before the grace period ends.
	reboot()
	rival := r.rival()
	rival.awaitLocks(locked.Handle, "xssx.x.ss")
	if !rival.isOpen(plain.Handle, true) {
		t.Error("the open was not reclaimed")
	}
	lab.Check(t, r.write(locked, "mine"))
	lab.Check(t, r.Unlock(r.ctx, locked, everything))
	rival.awaitLocks(locked.Handle, ".......ss")
	lab.Check(t, rival.Shutdown(r.ctx))
}

func TestRebootWithoutGraceLosesLocks(t *testing.T) {
	g, r := onGanesha(t, lab.GaneshaConfig{Graceless: true})
	locked, plain := r.create("locked"), r.create("plain")
	lab.Check(t, r.Lock(r.ctx, locked, everything))
	g.Restart()
	r.expectLost(locked)
	lab.Check(t, r.write(plain, "reopened"))
	lab.Check(t, r.Lock(r.ctx, plain, everything))

	r.takeOver()
	lab.ExpectError(t, "the successor's write", r.write(locked, "late"), nfs.ErrLockLost)
	r.Prune(func(nfs.OpenID) bool { return true }, func(uint64) bool { return true })
	r.expectLost(locked)
}

func TestIdleClientKeepsItsLease(t *testing.T) {
	_, r := onGanesha(t, shortLease)
	f := r.create("f")
	lab.Check(t, r.Lock(r.ctx, f, everything))
	time.Sleep(3 * shortLease.Lease)
	r.rival().awaitLocks(f.Handle, "x")
	lab.Check(t, r.write(f, "still mine"))
}

func TestWaitingWriteDiesWithItsLock(t *testing.T) {
	_, r := onGanesha(t, shortLease)
	checkWaitingWriteDies(r)
}

func checkWaitingWriteDies(r *rig) {
	t, locked, plain := r.t, r.create("contested"), r.create("uncontested")
	lab.Check(t, r.Lock(r.ctx, locked, everything))
	wait := r.strand(beforeServer, "WRITE", func() error { return r.write(locked, "ours") })

	rival := r.rival()
	theirs := rival.open(locked.Handle)
	lab.Eventually(t, "the lease expires", func() bool { return rival.Lock(r.ctx, theirs, everything) == nil })
	lab.Check(t, rival.write(theirs, "theirs"))
	lab.Check(t, rival.Shutdown(r.ctx))

	r.proxy.Heal()
	lab.ExpectError(t, "the waiting write", wait(), nfs.ErrLockLost)
	r.expectLost(locked)
	r.expectText(locked.Handle, "theirs")
	lab.Check(t, r.write(plain, "reopened"))
}

func TestLostSessionKeepsLocks(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	checkLostSessionKeepsLocks(r)
}

func checkLostSessionKeepsLocks(r *rig) {
	f, rival := r.create("kept"), r.rival()
	lab.Check(r.t, r.Lock(r.ctx, f, everything))
	for range 2 {
		r.destroySession()
		lab.Check(r.t, r.write(f, "still mine"))
		rival.awaitLocks(f.Handle, "x")
	}
	lab.Check(r.t, rival.Shutdown(r.ctx))
}

// mutation is a call that fails if it takes effect twice. Its directory starts with "old" in it.
type mutation struct {
	name, operation string
	run             func(ctx context.Context, c *client, dir, old nfs.Handle) error
}

func making(what nfs.Object) func(context.Context, *client, nfs.Handle, nfs.Handle) error {
	return func(ctx context.Context, c *client, dir, _ nfs.Handle) error {
		_, err := c.Make(ctx, dir, "new", what)
		return err
	}
}

var mutations = []mutation{
	{"create", "OPEN", func(ctx context.Context, c *client, dir, _ nfs.Handle) error {
		made, err := c.Create(ctx, dir, "new", private)
		if err == nil {
			defer c.Close(made.File())
			err = c.Lock(ctx, made.File(), everything)
		}
		return err
	}},
	{"mkdir", "CREATE", making(nfs.Object{Type: nfs.Directory})},
	{"mkfifo", "CREATE", making(nfs.Object{Type: nfs.FIFO})},
	{"symlink", "CREATE", making(nfs.Object{Type: nfs.Symlink, Target: "old"})},
	{"link", "LINK", func(ctx context.Context, c *client, dir, old nfs.Handle) error {
		_, _, err := c.Link(ctx, old, dir, "new")
		return err
	}},
	{"remove", "REMOVE", func(ctx context.Context, c *client, dir, _ nfs.Handle) error {
		_, err := c.Remove(ctx, dir, "old")
		return err
	}},
	{"rename", "RENAME", func(ctx context.Context, c *client, dir, _ nfs.Handle) error {
		_, _, err := c.Rename(ctx, dir, "old", dir, "new")
		return err
	}},
}

// stage makes a mutation's directory, and returns the call and a check that it has taken effect.
func (r *rig) stage(m mutation, label string) (call func(context.Context) error, check func(error)) {
	dir, err := r.Make(r.ctx, r.root, m.name+" "+label, nfs.Object{Type: nfs.Directory})
	lab.Check(r.t, err)
	old, err := r.Create(r.ctx, dir.Handle, "old", private)
	lab.Check(r.t, err)
	r.Close(old.File())
	call = func(ctx context.Context) error { return m.run(ctx, r.client, dir.Handle, old.Handle) }
	return call, func(err error) {
		r.t.Helper()
		if err != nil {
			r.t.Fatalf("%s %s: %v", m.name, label, err)
		}
		lab.ExpectError(r.t, "a second "+m.name, call(r.ctx), nfs.ErrExist, nfs.ErrNoEnt)
	}
}

func TestMutationOutlivesItsReply(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	checkMutationOutlivesItsReply(r)
}

func checkMutationOutlivesItsReply(r *rig) {
	rival := r.rival()
	for _, m := range mutations {
		for _, label := range []string{"and its session", "alone"} {
			call, check := r.stage(m, label)
			wait := r.strand(afterServer, m.operation, func() error { return call(r.ctx) })
			if label != "alone" {
				r.destroySession()
			}
			r.proxy.Heal()
			check(wait())
		}
	}
	lab.Eventually(r.t, "no record is left", func() bool { return r.records() == 0 })
	lab.Check(r.t, rival.Shutdown(r.ctx))
}

func TestAnothersFileIsNotOurs(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	rival := r.rival()
	for _, m := range mutations[:3] {
		dir, err := r.Make(r.ctx, r.root, m.name, nfs.Object{Type: nfs.Directory})
		lab.Check(t, err)
		wait := r.strand(beforeServer, m.operation, func() error { return m.run(r.ctx, r.client, dir.Handle, "") })
		lab.Check(t, m.run(r.ctx, rival.client, dir.Handle, ""))
		r.destroySession()
		r.proxy.Heal()
		lab.ExpectError(t, m.name, wait(), nfs.ErrExist)
	}
}

func TestAbandonedCallsLeaveSlotsUsable(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	checkAbandonedCalls(r)
}

func checkAbandonedCalls(r *rig) {
	t, f, rival, before := r.t, r.create("abandoned"), r.rival(), r.currentSession()
	idle := r.create("idle")
	r.Close(idle)
	for _, where := range []cut{beforeServer, afterServer} {
		abandon := func(operation string, call func(context.Context) error) {
			t.Helper()
			ctx, cancel := context.WithCancel(r.ctx)
			wait := r.strand(where, operation, func() error { return call(ctx) })
			cancel()
			lab.ExpectError(t, operation, wait(), context.Canceled)
			r.proxy.Heal()
			lab.Check(t, r.write(f, "next"))
		}
		abandon("WRITE", func(ctx context.Context) error {
			_, err := r.Write(ctx, f, nfs.Write{Data: []byte("gone")})
			return err
		})
		r.expectText(f.Handle, "next")

		abandon("OPEN", func(ctx context.Context) error {
			_, _, err := r.Open(ctx, nfs.File{Handle: idle.Handle}, both)
			return err
		})
		rival.awaitClosed(idle.Handle)

		abandon("LOCK", func(ctx context.Context) error { return r.Lock(ctx, f, everything) })
		rival.awaitLocks(f.Handle, "...")
		lab.Check(t, r.Lock(r.ctx, f, everything))
		abandon("LOCKU", func(ctx context.Context) error { return r.Unlock(ctx, f, everything) })
		rival.awaitLocks(f.Handle, "...")
	}
	if r.currentSession() != before {
		t.Error("the session was replaced")
	}
	lab.Check(t, rival.Shutdown(r.ctx))
}

func TestSoftMountGivesUpAndComesBack(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{}, func(c *nfs.Config) {
		c.Options.Soft, c.Options.Timeout, c.Options.Retransmits = true, time.Second, 0
	})
	f := r.create("f")
	r.proxy.BlackHole()
	for range 2 {
		lab.ExpectError(t, "a write", r.write(f, "gone"), nfs.ErrTimeout)
	}
	r.proxy.Heal()
	lab.Eventually(t, "a write succeeds", func() bool { return !errors.Is(r.write(f, "back"), nfs.ErrTimeout) })
	r.expectText(f.Handle, "back")
}
