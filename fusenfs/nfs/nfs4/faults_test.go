package nfs4

import (
	"context"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/test/lab"
)

func TestPassingRefusalsAreRiddenOut(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f := r.create("f")
	lab.Check(t, r.Lock(r.ctx, f, everything))
	for _, status := range []nfs.Status{wire.ErrDelay, wire.ErrGrace, wire.ErrOldStateID, wire.ErrRetryUncachedRep} {
		strike(s, 2, refusing[*wire.Write](status))
		lab.Check(t, r.write(f, "through"))
	}
	for _, status := range []nfs.Status{wire.ErrDelay, wire.ErrSeqMisordered, wire.ErrBadSlot, wire.ErrDeadSession} {
		strike(s, 2, refusing[*wire.Sequence](status))
		lab.Check(t, r.write(f, "through"))
	}
	r.rival().awaitLocks(f.Handle, "x")
}

func TestLastingRefusalsEnd(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f := r.create("f")
	for status, want := range map[nfs.Status]error{
		wire.ErrBadStateID: wire.ErrBadStateID, wire.ErrBadHandle: nfs.ErrStale, wire.ErrFHExpired: nfs.ErrStale,
	} {
		strike(s, 1000, refusing[*wire.Write](status))
		lab.ExpectError(t, "a write", r.write(f, "never"), want)
	}
}

func TestMutationIsNotRepeatedForItsAttributes(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	for _, m := range mutations {
		call, check := r.stage(m, "delayed")
		strike(s, 1, refusing[*wire.GetAttr](wire.ErrDelay))
		check(call(r.ctx))
	}
}

func TestRevokedLockPoisonsOnlyItsOpen(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	revoked, spared := r.create("revoked"), r.create("spared")
	var victim wire.StateID
	strike(s, 1, altering(func(op *wire.Lock) { victim.Other = op.Res.Other }))
	lab.Check(t, r.Lock(r.ctx, revoked, everything))
	lab.Check(t, r.Lock(r.ctx, spared, everything))

	s.set(func(c *compound) {
		c.forward(c.ops...)
		if sequence, index := opOf[*wire.Sequence](c); index >= 0 && victim != (wire.StateID{}) {
			sequence.Res.Flags |= wire.StatusAdminStateRevoked
		}
		if test, index := opOf[*wire.TestStateID](c); index >= 0 {
			for i, stateID := range test.StateIDs {
				if stateID == victim {
					test.Res[i] = wire.ErrAdminRevoked
				}
			}
		}
		if free, index := opOf[*wire.FreeStateID](c); index >= 0 && free.StateID == victim {
			victim = wire.StateID{}
		}
	})
	r.handleOf("revoked")
	lab.ExpectError(t, "the next write", r.write(revoked, "late"), nfs.ErrLockLost)
	r.expectLost(revoked)
	lab.Check(t, r.write(spared, "mine"))
	r.rival().awaitLocks(spared.Handle, "x")
}

func TestNoSessionIsAnOutage(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	strike(s, 1000, refusing[*wire.ExchangeID](wire.ErrClientIDInUse))
	r.destroySession()
	signal := make(chan struct{})
	close(signal)
	_, err := r.GetAttr(interrupt.With(r.ctx, signal), r.root)
	lab.ExpectError(t, "an interrupted call", err, interrupt.Err)
	lab.ExpectError(t, "Outage", r.Outage(), wire.ErrClientIDInUse)

	s.set(nil)
	r.create("f")
	lab.Eventually(t, "the outage ends", func() bool { return r.Outage() == nil })
}

func TestSmallestSession(t *testing.T) {
	_, r := newSabotagedRig(t, func(c *compound) {
		if create, index := opOf[*wire.CreateSession](c); index >= 0 {
			c.forward(c.ops...)
			create.Res.Fore = wire.Channel{MaxRequest: 2 * session.Overhead, MaxResponse: 2 * session.Overhead, MaxOps: session.MinOps, MaxRequests: 1}
		} else if len(c.ops) > session.MinOps {
			c.refuse(0, wire.ErrTooManyOps)
		}
	})
	var all sync.WaitGroup
	for _, m := range mutations {
		call, _ := r.stage(m, "narrow")
		all.Go(func() {
			if err := call(r.ctx); err != nil {
				t.Errorf("%s: %v", m.name, err)
			}
		})
	}
	all.Wait()
	if info := r.Info(); info.MaxRead != session.Overhead || info.MaxWrite != session.Overhead {
		t.Errorf("Info is %+v", info)
	}
	lab.Check(t, r.Shutdown(r.ctx))
}

func TestShortTransfersAreCompleted(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f, text := r.create("f"), "in many small pieces"
	s.set(func(c *compound) {
		if write, index := opOf[*wire.Write](c); index >= 0 {
			write.Data, write.Stable = write.Data[:min(3, len(write.Data))], wire.Unstable
		}
		if read, index := opOf[*wire.Read](c); index >= 0 {
			read.Count = min(4, read.Count)
		}
	})
	r.proxy.TakeCounts()
	lab.Check(t, r.write(f, text))
	r.expectText(f.Handle, text)
	if counts := r.proxy.TakeCounts(); counts["COMMIT"] != 1 {
		t.Errorf("a stable write that the server left unstable took %v", counts)
	}
}

func TestImpossibleRepliesAreRefused(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f := r.create("f")
	lab.Check(t, r.write(f, "text"))
	refused := func(what string, err error) {
		t.Helper()
		lab.ExpectError(t, what, err, xdr.ErrMalformed)
	}
	for _, data := range []string{"", "more than was asked for"} {
		strike(s, 1, altering(func(op *wire.Read) { op.Res.Data, op.Res.EOF = []byte(data), false }))
		_, _, err := r.Read(r.ctx, f, 0, make([]byte, 2))
		refused("a READ of "+data, err)
	}
	for _, count := range []uint32{0, 5} {
		strike(s, 1, altering(func(op *wire.Write) { op.Res.Count = count }))
		refused("a miscounted WRITE", r.write(f, "text"))
	}
	for _, entry := range []wire.DirEntry{{Cookie: 3}, {Cookie: 3, Name: "../x"}, {Cookie: 3, Name: "a\x00"}, {Name: "f"}} {
		strike(s, 1, altering(func(op *wire.ReadDir) { op.Res.Entries = wire.DirList{}.Append(&entry) }))
		_, err := r.ReadDir(r.ctx, r.root, nfs.Cursor{})
		refused("the name "+entry.Name, err)
	}
	strike(s, 1, altering(func(op *wire.ReadDir) { op.Res.Entries, op.Res.EOF = nil, false }))
	_, err := r.ReadDir(r.ctx, r.root, nfs.Cursor{})
	refused("an endless listing", err)

	for _, alter := range []func(*wire.GetAttr){
		func(op *wire.GetAttr) { op.Res.Type = 99 },
		func(op *wire.GetAttr) { op.Res.Mask = wire.BitmapOf(wire.AttrSize) },
		func(op *wire.GetAttr) { op.Res.Owner = strings.Repeat("x", 1<<16) },
	} {
		strike(s, 1, altering(alter))
		_, err = r.GetAttr(r.ctx, f.Handle)
		refused("bad attributes", err)
	}
	strike(s, 1, altering(func(op *wire.Sequence) { op.Res.Slot++ }))
	_, err = r.GetAttr(r.ctx, f.Handle)
	refused("another slot's reply", err)
	r.expectText(f.Handle, "text")
}

func TestEntriesWithoutAttributesAreLookedUp(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f := r.create("f")
	strike(s, 1, altering(func(op *wire.ReadDir) {
		failed := wire.Attrs{Mask: wire.BitmapOf(wire.AttrRdattrError), RdattrError: wire.ErrDelay}
		op.Res.Entries = nil
		for i, name := range []string{".", "gone", "f"} {
			op.Res.Entries = op.Res.Entries.Append(&wire.DirEntry{Cookie: uint64(3 + i), Name: name, Attrs: failed})
		}
	}))
	page, err := r.ReadDir(r.ctx, r.root, nfs.Cursor{})
	if err != nil || len(page.Entries) != 1 || page.Entries[0].Handle != f.Handle {
		t.Errorf("ReadDir gave %+v, %v", page, err)
	}
}

func TestGarbledRepliesDoNoLastingHarm(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f, random := r.create("f"), rand.New(rand.NewPCG(1, 2))
	s.set(func(c *compound) {
		if open, index := opOf[*wire.Open](c); len(c.ops) < 3 || index >= 0 && !open.Create {
			return // recovery is left in peace
		}
		c.garble = func(reply []byte) []byte {
			at := random.IntN(len(reply)/4) * 4
			if random.IntN(4) == 0 {
				return reply[:at]
			}
			copy(reply[at:], []string{"\xff\xff\xff\xff", "\x7f\xff\xff\xf0", "\x00\x00\x00\x00", "\x00\x00\x00\x02"}[random.IntN(4)])
			return reply
		}
	})
	malformed := 0
	for range 40 {
		for _, call := range []func(context.Context) error{
			func(ctx context.Context) error { _, err := r.Lookup(ctx, r.root, "f"); return err },
			func(ctx context.Context) error { _, err := r.ReadDir(ctx, r.root, nfs.Cursor{}); return err },
			func(ctx context.Context) error { _, _, err := r.Read(ctx, f, 0, make([]byte, 9)); return err },
			func(ctx context.Context) error { _, err := r.Create(ctx, r.root, "g", private); return err },
			func(ctx context.Context) error { _, err := r.Remove(ctx, r.root, "g"); return err },
			func(context.Context) error { return r.write(f, "text") },
		} {
			if err := call(r.ctx); err != nil && !session.IsAnswer(err) {
				lab.ExpectError(t, "a garbled call", err, xdr.ErrMalformed)
				malformed++
			}
		}
	}
	s.set(nil)
	if r.expectText(f.Handle, "text"); malformed == 0 {
		t.Error("no reply was found malformed")
	}
}

func TestOwnerNames(t *testing.T) {
	for name, want := range map[string]uint32{
		"0": 0, "1234": 1234, "root@example.org": 0,
		"nobody@example.org": nfs.UnknownID, "123@example.org": nfs.UnknownID, "": nfs.UnknownID, "-1": nfs.UnknownID, "4294967296": nfs.UnknownID,
	} {
		if got := parseID(name); got != want {
			t.Errorf("%q is %d, want %d", name, got, want)
		}
	}
}

func TestRefusedStateIDsEndAWriteAcrossReopens(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f, writes := r.create("f"), 0
	s.set(func(c *compound) {
		if _, at := opOf[*wire.Write](c); at >= 0 && writes < 20 {
			writes++
			c.refuse(at, wire.ErrBadStateID)
		} else if op, at := opOf[*wire.TestStateID](c); at >= 0 {
			c.forward(c.ops...)
			for i := range op.Res {
				op.Res[i] = wire.ErrBadStateID
			}
		}
	})
	err := r.write(f, "x")
	s.set(nil)
	if writes > 4 {
		t.Errorf("%d WRITEs were refused, and the call ended with %v", writes, err)
	}
}
