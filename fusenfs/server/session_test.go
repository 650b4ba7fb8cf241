package server

import (
	"bytes"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/server/clients"
)

func TestARetryGetsTheFirstReplyOnAnyConnection(t *testing.T) {
	f := start(t)
	p := f.connect("a")
	call := encodeCall(2, p.next(root, &wire.Create{Type: nfs.Directory, Name: "d"}, &wire.GetFH{})...).Buffers()
	first := p.roundTrip(call...)
	if again := f.dial().roundTrip(call...); !bytes.Equal(first, again) {
		t.Errorf("the retry got\n%x, the first call\n%x", again, first)
	}
	p.expect(nfs.ErrExist, root, &wire.Create{Type: nfs.Directory, Name: "d"})
}

func TestARetryOfALongReplyDoesNotRunAgain(t *testing.T) {
	p := start(t).connect("a")
	file := p.open("f")
	p.must(put(file.handle), &wire.Write{Data: make([]byte, 64<<10)})
	ops := p.next(put(file.handle), &wire.Read{Count: 64 << 10})
	p.expectBare(wire.OK, ops...)
	p.expectBare(wire.ErrRetryUncachedRep, ops...)

	ops = p.next(put(file.handle), &wire.Read{Count: 64 << 10})
	ops[0].(*wire.Sequence).CacheThis = true
	p.expectBare(wire.ErrRepTooBigToCache, ops...)
	p.expectBare(wire.ErrRepTooBigToCache, ops...)
}

func TestMisplacedAndUnknownOperationsAreRefused(t *testing.T) {
	p := start(t).connect("a")
	p.expectBare(wire.ErrOpNotInSession, root)
	p.expectBare(wire.ErrNotOnlyOp, &wire.ExchangeID{Owner: "b"}, root)
	p.expectBare(wire.ErrBadSession, &wire.Sequence{Sequence: 1})
	p.expectBare(wire.ErrBadSlot, &wire.Sequence{Session: p.session, Sequence: 1, Slot: clients.MaxChannel.MaxRequests})
	p.expectBare(wire.ErrSeqMisordered, &wire.Sequence{Session: p.session, Sequence: p.sequence + 2})
	p.expect(wire.ErrSequencePos, &wire.Sequence{})
	p.expect(wire.ErrNoFileHandle, &wire.GetFH{})
	p.expect(wire.ErrNoFileHandle, root, &wire.SecInfoNoName{}, &wire.GetFH{})
	p.expect(wire.ErrCompleteAlready, &wire.ReclaimComplete{})
	const openAttr, clone = 19, 71
	p.expect(nfs.ErrNotSupp, root, &wire.Unknown{Op: openAttr})
	p.expect(nfs.ErrNotSupp, root, &wire.Unknown{Op: clone})
	p.expect(nfs.ErrNotSupp, root, &wire.ListXattrs{})
	p.expect(nfs.ErrNotSupp, root, &wire.Open{Access: wire.ShareRead, Deny: wire.ShareWrite, Name: "f"})
	p.expect(wire.ErrOpIllegal, &wire.Unknown{Op: 999})
	p.minor = 1
	p.expect(wire.ErrOpIllegal, root, &wire.Seek{})
	p.minor = 0
	p.expectBare(wire.ErrMinorVersMismatch, root)
}

func TestAClientKeepsItsStateUntilItsNextInstanceIsConfirmed(t *testing.T) {
	f := start(t)
	a, b := f.connect("a"), f.connect("b")
	a.lock(wire.OK, a.open("f"), 0)

	same := &wire.ExchangeID{Owner: "a"}
	a.expectBare(wire.OK, same)
	if same.Res.ClientID != a.id || same.Res.Flags&wire.ExchangeConfirmed == 0 {
		t.Errorf("the same instance got %+v, want the confirmed id %d", same.Res, a.id)
	}
	rebooted := &wire.ExchangeID{Owner: "a", Verifier: nfs.Verifier{1}}
	a.expectBare(wire.OK, rebooted)
	b.lock(nfs.ErrDenied, b.open("f"), 0)

	create := &wire.CreateSession{ClientID: rebooted.Res.ClientID, Sequence: rebooted.Res.Sequence, Fore: clients.MaxChannel}
	a.expectBare(wire.OK, create)
	first := create.Res.Session
	if a.expectBare(wire.OK, create); create.Res.Session != first {
		t.Error("a repeated CREATE_SESSION made a second session")
	}
	a.expect(wire.ErrBadSession)
	b.lock(wire.OK, b.open("f"), 0)
}

func TestAClientLeavesOnceItHasGivenEverythingBack(t *testing.T) {
	p := start(t).connect("a")
	p.expectBare(wire.ErrClientIDBusy, &wire.DestroyClientID{ClientID: p.id})
	p.expectBare(wire.OK, &wire.BindConnToSession{Binding: wire.Binding{Session: p.session, Direction: wire.BindForeOrBoth}})
	p.expectBare(wire.OK, &wire.DestroySession{Session: p.session})
	p.expectBare(wire.OK, &wire.DestroyClientID{ClientID: p.id})
	p.expectBare(wire.ErrStaleClientID, &wire.DestroyClientID{ClientID: p.id})
}

func TestLocksOutlastTheRunningRequestsOfAReplacedClient(t *testing.T) {
	f := start(t)
	a, b := f.connect("a"), f.connect("b")
	a.lock(wire.OK, a.open("f"), 0)
	slowWrite, err := f.clients.Begin(&wire.Sequence{Session: a.session, Sequence: 1, Slot: 1}, 1, 0)
	check(t, err)

	rebooted := &wire.ExchangeID{Owner: "a", Verifier: nfs.Verifier{1}}
	a.expectBare(wire.OK, rebooted)
	create := &wire.CreateSession{ClientID: rebooted.Res.ClientID, Sequence: rebooted.Res.Sequence, Fore: clients.MaxChannel}
	a.expectBare(wire.ErrDelay, create)
	a.expect(wire.ErrBadSession)
	f.clients.Tick()
	b.lock(nfs.ErrDenied, b.open("f"), 0)

	slowWrite.Finish(nil)
	a.expectBare(wire.OK, create)
	b.lock(wire.OK, b.open("f"), 0)
}

func TestTruncatedCompoundIsGarbage(t *testing.T) {
	p := start(t).connect("a")
	call := encodeCall(1).Bytes()
	reply := p.roundTrip(call[:len(call)-4])
	if len(reply) != replyHeaderSize || rpc.Refusal(reply[replyHeaderSize-1]) != rpc.GarbageArguments {
		t.Errorf("the reply is %x", reply)
	}
	p.must(root)
}
