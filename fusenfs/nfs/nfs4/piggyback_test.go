package nfs4

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/test/lab"
)

func (r *rig) expectation(name string) nfs.Expectation {
	r.t.Helper()
	found, err := r.Lookup(r.ctx, r.root, name)
	lab.Check(r.t, err)
	return nfs.Expectation{Dir: r.root, Name: name, File: found.Handle, FileID: found.Attr.FileID}
}

func (r *rig) mkdirWith(ctx context.Context, name string, p nfs.Piggyback) error {
	_, err := r.Make(nfs.WithPiggyback(ctx, p), r.root, name, nfs.Object{Type: nfs.Directory})
	return err
}

func (r *rig) expectNoName(name string) {
	r.t.Helper()
	_, err := r.Lookup(r.ctx, r.root, name)
	lab.ExpectError(r.t, "looking up "+name, err, nfs.ErrNoEnt)
}

func anyCall(call lab.Call) bool { return call.Name != lab.Renewal }

// strandNext is strand for whatever call is next, since steps can change a COMPOUND's name.
func (r *rig) strandNext(where cut, call func() error) (wait func() error) {
	r.t.Helper()
	lab.Check(r.t, r.opens.FlushCloses(r.ctx))
	if where == beforeServer {
		r.proxy.BlackHoleAtCall(anyCall)
	} else {
		r.proxy.BlackHoleAtReply(anyCall)
	}
	pending := lab.Go(call)
	lab.Eventually(r.t, "the call is on its way", r.proxy.IsBlackHole)
	return func() error { return pending.Wait(r.t) }
}

// watch lists the operations of the COMPOUNDs that call makes, less SEQUENCE and PUTFH.
func (s *saboteur) watch(call func()) string {
	var compounds []string
	s.set(func(c *compound) {
		var names []string
		for _, op := range c.ops {
			if code := op.Code(); code != wire.OpSequence && code != wire.OpPutFH {
				names = append(names, code.String())
			}
		}
		if names != nil {
			compounds = append(compounds, strings.Join(names, " "))
		}
	})
	call()
	s.set(nil)
	return strings.Join(compounds, ", ")
}

func narrowing(ops, size uint32) func(*compound) {
	return func(c *compound) {
		if create, index := opOf[*wire.CreateSession](c); index >= 0 {
			c.forward(c.ops...)
			create.Res.Fore.MaxOps, create.Res.Fore.MaxRequest = ops, size
		}
	}
}

func TestStepsInTheSmallestSession(t *testing.T) {
	s, r := newSabotagedRig(t, narrowing(session.MinOps, 2*session.Overhead))
	journal, old := r.create("journal"), r.create("old")
	firm, ifFree := r.expectation("old"), r.expectation("journal")
	ifFree.IfFree = true
	first := func(size int) *nfs.FirstWrite { return &nfs.FirstWrite{File: journal.Handle, Data: make([]byte, size)} }
	write := func(ctx context.Context) error {
		_, err := r.Write(ctx, old, nfs.Write{Data: make([]byte, 600), Stable: true})
		return err
	}
	for _, c := range []struct {
		p    nfs.Piggyback
		call func(context.Context) error
		want string
	}{
		{nfs.Piggyback{First: first(8)}, write, "WRITE WRITE GETATTR"},
		{nfs.Piggyback{First: first(600)}, write, "WRITE GETATTR, WRITE GETATTR"},
		{nfs.Piggyback{First: first(8)}, func(ctx context.Context) error {
			_, err := r.Create(ctx, r.root, "new", private)
			return err
		}, "WRITE GETATTR, OPEN GETFH GETATTR GETATTR"},
		{nfs.Piggyback{Expect: []nfs.Expectation{firm}, Peek: &nfs.Peek{File: journal.Handle, Data: make([]byte, 32)}}, func(ctx context.Context) error {
			_, _, err := r.Open(ctx, nfs.File{Handle: old.Handle}, both)
			return err
		}, "LOOKUP VERIFY OPEN GETATTR"},
		{nfs.Piggyback{Expect: []nfs.Expectation{ifFree}, First: first(8)}, func(ctx context.Context) error {
			_, err := r.Remove(ctx, r.root, "new")
			return err
		}, "WRITE REMOVE GETATTR"},
		{nfs.Piggyback{Expect: []nfs.Expectation{firm, ifFree}}, func(ctx context.Context) error {
			_, _, err := r.Rename(ctx, r.root, "old", r.root, "journal")
			return err
		}, "LOOKUP GETFH GETATTR, SAVEFH RENAME GETATTR"},
	} {
		got := s.watch(func() { lab.Check(t, c.call(nfs.WithPiggyback(r.ctx, c.p))) })
		if got != c.want || c.p.First != nil && !c.p.First.Done || c.p.Peek != nil && c.p.Peek.Done {
			t.Errorf("got %s, want %s; First is %+v and Peek %+v", got, c.want, c.p.First, c.p.Peek)
		}
	}
}

func TestClosesRideBehindSteps(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	journal, rival := r.create("journal"), r.rival()
	for name, peeked := range map[string]nfs.Handle{"read": journal.Handle, "refused": r.root} {
		f := r.create(name)
		p := nfs.Piggyback{Expect: []nfs.Expectation{r.expectation("journal")}, Peek: &nfs.Peek{File: peeked, Data: make([]byte, 32)}}
		got := s.watch(func() {
			r.Close(f)
			_, _, err := r.Open(nfs.WithPiggyback(r.ctx, p), journal, both)
			lab.Check(t, err)
		})
		// On a slow machine the CLOSE may have stopped waiting.
		if !strings.HasPrefix(got, "LOOKUP VERIFY GETATTR READ CLOSE") && !slices.Contains(strings.Split(got, ", "), "CLOSE") {
			t.Errorf("the calls were %s", got)
		}
		rival.awaitClosed(f.Handle)
	}
}

func TestStepsRideOutPassingRefusals(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	journal := r.create("journal")
	for i, status := range []nfs.Status{wire.ErrDelay, wire.ErrGrace} {
		for name, c := range map[string]struct {
			strike func()
			writes int
		}{
			"VERIFY": {func() { strike(s, 1, refusing[*wire.Verify](status)) }, 1},
			"WRITE":  {func() { strike(s, 1, refusing[*wire.Write](status)) }, 1},
			"CREATE": {func() { strike(s, 1, refusing[*wire.Create](status)) }, 0},
		} {
			c.strike()
			fault, attempts, writes := s.fault, 0, 0
			s.set(func(c *compound) {
				if _, index := opOf[*wire.Create](c); index >= 0 {
					if attempts++; attempts > 1 && slices.ContainsFunc(c.ops, func(op wire.Op) bool { return op.Code() == wire.OpWrite }) {
						writes++
					}
				}
				fault(c)
			})
			p := nfs.Piggyback{Expect: []nfs.Expectation{r.expectation("journal")}, First: &nfs.FirstWrite{File: journal.Handle, Data: []byte("x")}}
			lab.Check(t, r.mkdirWith(r.ctx, name+strings.Repeat("'", i), p))
			if s.set(nil); !p.First.Done || attempts != 2 || writes != c.writes {
				t.Errorf("%v at %s: Done is %v after %d attempts, and the second had %d writes", status, name, p.First.Done, attempts, writes)
			}
		}

		peek := &nfs.Peek{File: journal.Handle, Data: make([]byte, 1)}
		strike(s, 1, refusing[*wire.Read](status))
		_, _, err := r.Open(nfs.WithPiggyback(r.ctx, nfs.Piggyback{Peek: peek}), nfs.File{Handle: journal.Handle}, both)
		if err != nil || peek.Done {
			t.Errorf("%v at READ: Open gave %v, and Done is %v", status, err, peek.Done)
		}
	}
}

func TestFirstIsFinishedForAServerThatDoesLess(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	journal := r.create("journal")
	mkdir := func(name string) (done bool) {
		first := &nfs.FirstWrite{File: journal.Handle, Data: []byte(name)}
		lab.Check(t, r.mkdirWith(r.ctx, name, nfs.Piggyback{First: first}))
		return first.Done
	}
	short := func(c *compound, op *wire.Write, _ int) {
		op.Data = op.Data[:2]
		c.forward(c.ops...)
	}
	strike(s, 1, short)
	if !mkdir("short") {
		t.Error("a short write is not done")
	}
	r.expectText(journal.Handle, "short")

	strike(s, 2, func(c *compound, op *wire.Write, index int) {
		if op.Offset == 0 {
			short(c, op, index)
		} else {
			c.refuse(index, nfs.ErrNoSpc)
		}
	})
	if mkdir("no room") {
		t.Error("half a write is done")
	}

	// The server restarts before the COMMIT, and has lost the data.
	strike(s, 1, func(c *compound, op *wire.Write, _ int) {
		size := len(op.Data)
		op.Data = make([]byte, size)
		c.forward(c.ops...)
		op.Res.Committed = wire.Unstable
		op.Res.Verifier[0]++
	})
	if !mkdir("unstable") {
		t.Error("an unstable write is not done")
	}
	r.expectText(journal.Handle, "unstable")
	if got, want := s.watch(func() { mkdir("afterwards") }), "WRITE GETATTR, CREATE GETFH GETATTR GETATTR"; got != want {
		t.Errorf("the next call was %s, want %s", got, want)
	}
}

func TestStepsAfterALostSession(t *testing.T) {
	for name, ops := range map[string]uint32{"wide": 16, "narrow": session.MinOps} {
		t.Run(name, func(t *testing.T) {
			_, r := newSabotagedRig(t, narrowing(ops, 1<<20))
			journal, rival := r.create("journal"), r.rival()
			r.create("old")
			ctx := nfs.WithKey(r.ctx, 1)
			p := nfs.Piggyback{Expect: []nfs.Expectation{r.expectation("old")}, First: &nfs.FirstWrite{File: journal.Handle, Data: []byte("x")}}
			r.proxy.BlackHoleAtReply(func(call lab.Call) bool { return call.Name == "REMOVE" || ops > session.MinOps && anyCall(call) })
			pending := lab.Go(func() error {
				_, err := r.Remove(nfs.WithPiggyback(ctx, p), r.root, "old")
				return err
			})
			lab.Eventually(t, "the reply is lost", r.proxy.IsBlackHole)
			other := rival.create("old")
			r.destroySession()
			r.proxy.Heal()
			lab.Check(t, pending.Wait(t))

			r.takeOver()
			_, err := r.Remove(ctx, r.root, "old")
			lab.Check(t, err)
			if r.handleOf("old") != other.Handle {
				t.Error("the name has left the other node's file")
			}
		})
	}
}

func TestVetoHoldsForEverySend(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	checkLateSteps(r)
}

// checkLateSteps cuts a create off before the server. Nothing may then write its First, or make its file.
func checkLateSteps(r *rig) {
	journal := r.create("late journal")
	for i, end := range []func(){
		func() { r.proxy.Heal() },
		func() { r.destroySession(); r.proxy.Heal() },
		func() { r.takeOver() },
	} {
		var raised atomic.Bool
		key, c := uint64(1000+i), r.client
		ctx, stop := rpc.WithVeto(nfs.WithKey(r.ctx, key), raised.Load)
		p := nfs.Piggyback{First: &nfs.FirstWrite{File: journal.Handle, Data: []byte("late")}}
		wait := r.strandNext(beforeServer, func() error {
			_, err := c.Create(nfs.WithPiggyback(ctx, p), r.root, "late", private)
			return err
		})
		raised.Store(true)
		end()
		if err := wait(); !errors.Is(err, rpc.ErrVetoed) && !errors.Is(err, rpc.ErrClosed) {
			r.t.Errorf("the create gave %v", err)
		}
		stop()
		r.expectNoName("late")
		r.expectText(journal.Handle, "")
		r.Settle(key)
	}
}

func TestReplayFetchesTheOutcomeWithoutItsSteps(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	checkReplayedSteps(r)
}

// checkReplayedSteps changes the directory after each kill, so that only the reply cache can tell the outcome.
func checkReplayedSteps(r *rig) {
	journal, rival := r.create("replayed journal"), r.rival()
	p := nfs.Piggyback{Expect: []nfs.Expectation{r.expectation("replayed journal")}, First: &nfs.FirstWrite{File: journal.Handle, Data: []byte("x")}}
	kill := func(key uint64, name string) context.Context {
		ctx := nfs.WithKey(r.ctx, key)
		wait := r.strandNext(afterServer, func() error { return r.mkdirWith(ctx, name, p) })
		r.Detach()
		lab.ExpectError(r.t, "the first call", wait(), rpc.ErrClosed)
		_, _, err := rival.Rename(r.ctx, r.root, name, r.root, name+" aside")
		lab.Check(r.t, err)
		r.takeOver()
		return ctx
	}
	lab.Check(r.t, r.mkdirWith(kill(2000, "made"), "made", nfs.Piggyback{}))
	r.expectNoName("made")

	rival.create("taken")
	lab.ExpectError(r.t, "the repeat of a refused call", r.mkdirWith(kill(2001, "taken"), "taken", p), nfs.ErrExist)

	rival.create("stopped")
	p.Expect[0].FileID++
	lab.Check(r.t, r.mkdirWith(kill(2002, "stopped"), "stopped", nfs.Piggyback{}))
	r.handleOf("stopped")
	for key := range uint64(3) {
		r.Settle(2000 + key)
	}
	lab.Check(r.t, rival.Shutdown(r.ctx))
}
