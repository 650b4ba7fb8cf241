package nfs4

import (
	"bytes"
	"fmt"
	"io"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/test/lab"
)

func keepAll[T any](T) bool  { return true }
func keepNone[T any](T) bool { return false }

func TestTakeoverKeepsSessionOpensAndLocks(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	kept, dropped := r.create("kept"), r.create("dropped")
	lab.Check(t, r.Lock(r.ctx, kept, bytesLock(0, 2, true)))
	lab.Check(t, r.Lock(r.ctx, dropped, everything))
	session, info := r.currentSession(), r.Info()

	r.takeOver()
	fresh := r.create("fresh")
	r.Prune(func(id nfs.OpenID) bool { return id == kept.Open }, keepNone)
	lab.Check(t, r.write(kept, "mine"))
	lab.Check(t, r.write(fresh, "new"))
	lab.Check(t, r.Unlock(r.ctx, kept, bytesLock(1, 1, true)))
	if r.currentSession() != session || r.Info() != info || fresh.Open <= dropped.Open {
		t.Errorf("the successor has session %x, %+v and OpenID %d", r.currentSession(), r.Info(), fresh.Open)
	}
	rival := r.rival()
	rival.awaitLocks(kept.Handle, "x.x.")
	rival.awaitClosed(dropped.Handle)
	rival.awaitLocks(dropped.Handle, ".")
}

func TestKeyedMutationHappensOnce(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	checkKeyedMutations(r)
}

func checkKeyedMutations(r *rig) {
	const afterReply, withSession cut = "after the reply", "with the session"
	rival, key := r.rival(), uint64(0)
	for _, m := range mutations {
		for _, where := range []cut{beforeServer, afterServer, withSession, afterReply} {
			if where == afterReply && m.name == "create" {
				continue // it would close its file; see TestRepeatedCreateHasTheSameOpen
			}
			key++
			ctx := nfs.WithKey(r.ctx, key)
			call, check := r.stage(m, string(where))
			if where == afterReply {
				lab.Check(r.t, call(ctx))
			} else {
				wait := r.strand(where, m.operation, func() error { return call(ctx) })
				r.Detach()
				lab.ExpectError(r.t, "the first call", wait(), rpc.ErrClosed)
			}
			if where == withSession {
				r.destroySession()
			}
			r.takeOver()
			r.takeOver()
			r.Prune(keepNone, keepAll)
			check(call(ctx))
			r.Settle(key)
		}
	}
	lab.Eventually(r.t, "no record is left", func() bool { return r.records() == 0 })
	lab.Check(r.t, rival.Shutdown(r.ctx))
}

func TestRepeatGetsTheFirstRefusal(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	ctx := nfs.WithKey(r.ctx, 1)
	wait := r.strand(afterServer, "REMOVE", func() error {
		_, err := r.Remove(ctx, r.root, "f")
		return err
	})
	r.Detach()
	lab.ExpectError(t, "the first call", wait(), rpc.ErrClosed)
	r.rival().create("f")
	r.takeOver()
	_, err := r.Remove(ctx, r.root, "f")
	lab.ExpectError(t, "the repeat", err, nfs.ErrNoEnt)
	r.handleOf("f")
}

func TestRepeatedCreateHasTheSameOpen(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	collected, err := r.Create(nfs.WithKey(r.ctx, 1), r.root, "collected", private)
	lab.Check(t, err)
	forsaken, err := r.Create(nfs.WithKey(r.ctx, 2), r.root, "forsaken", private)
	lab.Check(t, err)

	r.takeOver()
	r.Prune(keepNone, keepAll)
	again, err := r.Create(nfs.WithKey(r.ctx, 1), r.root, "collected", private)
	if err != nil || again.Entry != collected.Entry || again.Open != collected.Open {
		t.Fatalf("the repeat gave %+v, %v; want %+v", again, err, collected)
	}
	r.Settle(1)
	r.Settle(2)
	r.rival().awaitClosed(forsaken.Handle)
	lab.Check(t, r.write(collected.File(), "open"))
}

func TestOpenInFlightDoesNotLeak(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	rival := r.rival()
	for _, where := range []cut{beforeServer, afterServer} {
		name := string(where)
		for _, call := range []func() error{
			func() error { _, err := r.Create(r.ctx, r.root, name, private); return err },
			func() error { _, _, err := r.Open(r.ctx, nfs.File{Handle: rival.handleOf(name)}, both); return err },
		} {
			wait := r.strand(where, "OPEN", call)
			r.Detach()
			lab.ExpectError(t, "the first call", wait(), rpc.ErrClosed)
			r.takeOver()
			r.Prune(keepNone, keepNone)
			rival.awaitClosed(r.handleOf(name))
		}
	}
	lab.Eventually(t, "no record is left", func() bool { return r.records() == 0 })
}

func TestLockInFlightEndsAtTheWeakerState(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	checkLocksInFlight(r)
}

func checkLocksInFlight(r *rig) {
	t, rival := r.t, r.rival()
	for i, c := range []struct {
		operation        string
		lock             nfs.Lock
		weaker, repeated string
	}{
		{"LOCK", bytesLock(0, 5, true), ".x.s..", "xxxxxx"},
		{"LOCK", bytesLock(0, 5, false), ".s.s..", "ssssss"},
		{"LOCK", nfs.Lock{Owner: 2, Start: 4, End: 5, Exclusive: true}, ".x.s..", ".x.sxx"},
		{"LOCKU", bytesLock(0, 2, false), "...s..", "...s.."},
		{"LOCKU", everything, "......", "......"},
	} {
		for _, where := range []cut{beforeServer, afterServer} {
			f := r.create(fmt.Sprint(i, where))
			lab.Check(t, r.Lock(r.ctx, f, bytesLock(1, 1, true)))
			lab.Check(t, r.Lock(r.ctx, f, bytesLock(3, 3, false)))
			call := func() error {
				if c.operation == "LOCKU" {
					return r.Unlock(r.ctx, f, c.lock)
				}
				return r.Lock(r.ctx, f, c.lock)
			}
			wait := r.strand(where, c.operation, call)
			r.Detach()
			lab.ExpectError(t, "the first call", wait(), rpc.ErrClosed)

			r.takeOver()
			lab.Check(t, r.write(f, "not poisoned"))
			rival.awaitLocks(f.Handle, c.weaker)
			lab.Check(t, call())
			lab.Check(t, r.write(f, "nor now"))
			rival.awaitLocks(f.Handle, c.repeated)
			r.Close(f)
			rival.awaitClosed(f.Handle)
		}
	}
	lab.Check(t, rival.Shutdown(r.ctx))
}

func TestTakeoverInTheMiddleOfAReclaim(t *testing.T) {
	g, r := onGanesha(t, shortGrace)
	f := r.create("f")
	lab.Check(t, r.Lock(r.ctx, f, bytesLock(0, 0, true)))
	lab.Check(t, r.Lock(r.ctx, f, bytesLock(2, 2, false)))
	r.proxy.BlackHoleAtReply(named("LOCK"))
	g.Restart()
	lab.Eventually(t, "the first lock is reclaimed", r.proxy.IsBlackHole)
	r.takeOver()
	lab.Check(t, r.write(f, "mine"))
	r.rival().awaitLocks(f.Handle, "x.s")
}

func TestDetachLeavesTheStoreAlone(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	made, err := r.Create(nfs.WithKey(r.ctx, 1), r.root, "f", private)
	lab.Check(t, err)
	wait := r.strand(afterServer, "LOCK", func() error { return r.Lock(r.ctx, made.File(), everything) })
	snapshot := func() []byte {
		data, err := io.ReadAll(io.NewSectionReader(r.config.State.File(), 0, 1<<30))
		lab.Check(t, err)
		return data
	}
	r.Detach()
	before := snapshot()
	lab.ExpectError(t, "the call in flight", wait(), rpc.ErrClosed)
	_, err = r.Create(r.ctx, r.root, "g", private)
	lab.ExpectError(t, "a later call", err, rpc.ErrClosed)
	r.Settle(1)
	r.Close(made.File())
	lab.ExpectError(t, "Shutdown", r.Shutdown(r.ctx), rpc.ErrClosed)
	if !bytes.Equal(before, snapshot()) {
		t.Error("the store changed after Detach")
	}
}
