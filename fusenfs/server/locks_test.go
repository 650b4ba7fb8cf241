package server

import (
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

func TestLocksExcludeOtherOwnersUntilUnlockOrClose(t *testing.T) {
	f := start(t)
	a, b := f.connect("a"), f.connect("b")
	fileA, fileB := a.open("f"), b.open("f")
	held := a.lock(wire.OK, fileA, 0)
	want := wire.Denied{Range: held.Range, Type: wire.WriteLock, Owner: wire.Owner{ClientID: a.id}}
	if got := b.lock(nfs.ErrDenied, fileB, 9).Denied; got != want {
		t.Errorf("the conflict is %+v, want %+v", got, want)
	}
	b.lock(wire.OK, fileB, 10)
	a.must(put(fileA.handle), &wire.LockT{Type: wire.WriteLock, Range: held.Range})
	a.expect(nfs.ErrDenied, put(fileA.handle), &wire.LockT{Type: wire.ReadLock, Range: held.Range, Owner: wire.Owner{Name: "other"}})
	a.expect(wire.ErrLocksHeld, &wire.FreeStateID{StateID: held.Res})
	b.expect(wire.ErrBadStateID, put(fileA.handle), &wire.LockU{Type: wire.WriteLock, StateID: held.Res, Range: held.Range})

	a.must(put(fileA.handle), &wire.LockU{Type: wire.WriteLock, StateID: held.Res, Range: held.Range}, &wire.FreeStateID{StateID: wire.CurrentStateID})
	b.lock(wire.OK, fileB, 0)
	b.must(put(fileB.handle), &wire.Close{StateID: fileB.state})
	a.lock(wire.OK, fileA, 5)
}

func TestStateIDsAreCheckedAgainstFileAccessAndAge(t *testing.T) {
	p := start(t).connect("a")
	file, other := p.open("f"), p.open("g")
	p.expect(wire.ErrBadStateID, put(other.handle), &wire.Write{StateID: file.state})
	narrow := &wire.OpenDowngrade{StateID: file.state, Access: wire.ShareRead}
	p.must(put(file.handle), narrow)
	p.expect(wire.ErrOldStateID, put(file.handle), &wire.Close{StateID: file.state})
	p.expect(nfs.ErrOpenMode, put(file.handle), &wire.Write{StateID: narrow.Res})
	p.lock(nfs.ErrOpenMode, openFile{file.handle, narrow.Res}, 0)
	p.must(put(file.handle), &wire.Close{StateID: wire.StateID{Other: file.state.Other}})
	test := &wire.TestStateID{StateIDs: []wire.StateID{narrow.Res, other.state}}
	if p.must(test); test.Res[0] != wire.ErrBadStateID || test.Res[1] != wire.OK {
		t.Errorf("a closed and an open stateid test as %d", test.Res)
	}
}

func TestAnExpiredLeaseFreesItsLocks(t *testing.T) {
	f := start(t)
	silent, live := f.connect("silent"), f.connect("live")
	silent.lock(wire.OK, silent.open("f"), 0)
	live.lock(wire.OK, live.open("g"), 0)
	f.passLease(live)
	live.lock(wire.OK, live.open("f"), 0)
	silent.expect(wire.ErrBadSession)
	late := f.connect("late")
	late.lock(nfs.ErrDenied, late.open("g"), 0)
}

func TestGraceEndsAsSoonAsTheLockHoldersHaveReclaimed(t *testing.T) {
	f := start(t)
	a, b := f.connect("a"), f.connect("b")
	fileA, fileB := a.open("f"), b.open("g")
	a.lock(wire.OK, fileA, 0)
	b.lock(wire.OK, fileB, 0)
	f.connect("holds no lock").open("f")
	f.restart()

	stranger := f.arrive("stranger")
	stranger.reclaim(wire.ErrNoGrace, fileA)
	stranger.must(&wire.ReclaimComplete{})
	file := stranger.open("f")
	stranger.must(put(file.handle), &wire.Write{Data: []byte("I/O goes on")})
	for name, held := range map[string]openFile{"a": fileA, "b": fileB} {
		stranger.lock(wire.ErrGrace, file, 50)
		stranger.expect(wire.ErrGrace, put(file.handle), &wire.LockT{Type: wire.ReadLock, Range: wire.Range{Length: 1}})
		p := f.arrive(name)
		p.reclaim(wire.OK, held)
		p.must(&wire.ReclaimComplete{})
	}
	stranger.lock(wire.OK, file, 50)
	stranger.lock(nfs.ErrDenied, file, 0)

	f.restart()
	f.arrive("a").reclaim(wire.OK, fileA)
}

func TestNoRestartWaitsForAClientThatGaveUpItsLocks(t *testing.T) {
	f := start(t)
	a := f.connect("a")
	file := a.open("f")
	a.lock(wire.OK, file, 0)
	a.must(put(file.handle), &wire.Close{StateID: file.state})
	f.clients.Tick()
	f.restart()
	b := f.connect("b")
	b.lock(wire.OK, b.open("f"), 0)
}

// The edge conditions of RFC 8881 section 8.4.3. In each, b has had a's lock in the
// meantime, and still holds another, so that the last restart has a grace period.
func TestALockThatAnotherHasHeldCannotBeReclaimed(t *testing.T) {
	for name, loseTheLock := range map[string]func(*fixture, openFile){
		"the lease expired":           func(f *fixture, _ openFile) { f.passLease() },
		"the grace period was missed": func(f *fixture, _ openFile) { f.restart(); f.passLease() },
		"the reclaim was not finished": func(f *fixture, file openFile) {
			f.restart()
			slow := f.arrive("a")
			f.passLease(slow)
			slow.reclaim(wire.ErrNoGrace, file)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t)
			a := f.connect("a")
			file := a.open("f")
			a.lock(wire.OK, file, 0)
			loseTheLock(f, file)

			b := f.connect("b")
			b.lock(wire.OK, b.open("g"), 0)
			meanwhile := b.open("f")
			b.lock(wire.OK, meanwhile, 0)
			b.must(put(file.handle), &wire.Close{StateID: meanwhile.state})
			f.restart()
			f.arrive("a").reclaim(wire.ErrNoGrace, file)
		})
	}
}

func TestALateReclaimCompleteRestoresTheRightToReclaim(t *testing.T) {
	f := start(t)
	a := f.connect("a")
	file := a.open("f")
	a.lock(wire.OK, file, 0)
	f.restart()
	a = f.arrive("a")
	a.reclaim(wire.OK, file)
	f.passLease(a)
	a.must(&wire.ReclaimComplete{})
	f.restart()
	f.arrive("a").reclaim(wire.OK, file)
}

func TestGraceLastsAsLongAsTheLeaseThatClientsWereGiven(t *testing.T) {
	f := start(t)
	a := f.connect("a")
	file := a.open("f")
	a.lock(wire.OK, file, 0)
	f.config.Lease /= 2
	f.restart()
	f.restart() // before a could learn of the shorter lease
	b := f.connect("b")
	f.passLease(b)
	b.lock(wire.ErrGrace, b.open("f"), 0)
	a = f.arrive("a")
	a.reclaim(wire.OK, file)
	a.must(&wire.ReclaimComplete{})

	f.clients.Tick()
	f.restart()
	b = f.connect("b")
	f.passLease(b)
	b.lock(wire.OK, b.open("f"), 0)
}
