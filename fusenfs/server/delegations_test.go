package server

import (
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/server/clients"
)

// holder is a peer that the server can call back, on a connection apart.
type holder struct {
	*peer
	back *peer
}

func (f *fixture) connectHolder(name string) *holder {
	h, exchange := &holder{peer: f.dial()}, &wire.ExchangeID{Owner: name}
	h.expectBare(wire.OK, exchange)
	create := &wire.CreateSession{
		ClientID: exchange.Res.ClientID, Sequence: exchange.Res.Sequence, Flags: wire.SessionBackChannel,
		Fore: clients.MaxChannel, Back: wire.Channel{MaxOps: 2, MaxRequests: 1},
	}
	h.expectBare(wire.OK, create)
	h.id, h.session = create.ClientID, create.Res.Session
	h.bind(f)
	h.must(&wire.ReclaimComplete{})
	return h
}

func (h *holder) bind(f *fixture) {
	h.back = f.dial()
	h.back.expectBare(wire.OK, &wire.BindConnToSession{Binding: wire.Binding{Session: h.session, Direction: wire.BindBack}})
}

// called answers the next callback with status, and returns its operation.
func (h *holder) called(status wire.Status) wire.Op {
	h.t.Helper()
	record, err := rpc.ReadRecord(h.back.conn, rpc.MaxRecord)
	check(h.t, err)
	d, reply := xdr.NewDecoder(record.Bytes), &wire.Message{}
	rpc.EncodeSuccess(&reply.Encoder, rpc.DecodeCall(d).XID)
	wire.DecodeCallbackHeader(d)
	sequence, op := wire.DecodeCallbackArgs(d), wire.DecodeCallbackArgs(d)
	check(h.t, d.Err())
	reply.BeginReply("")
	reply.Result(sequence, wire.OK)
	reply.Result(op, status)
	reply.EndReply(status, 2)
	check(h.t, rpc.WriteRecord(h.back.conn, reply.Buffers()...))
	return op
}

func (h *holder) expectRecall(d openFile, status wire.Status) {
	h.t.Helper()
	if op, ok := h.called(status).(*wire.CBRecall); !ok || op.StateID != d.state || op.Handle != d.handle {
		h.t.Fatalf("the callback is %+v, want a recall of %+v", op, d)
	}
}

// ask opens and closes a file, and returns its delegation, whose stateid is zero if none was granted.
func (p *peer) ask(name string) openFile {
	p.t.Helper()
	op := &wire.Open{Access: wire.ShareRead | wire.WantRead, Name: name}
	h := p.handle(root, op, &wire.Close{StateID: wire.CurrentStateID})
	return openFile{h, op.Res.Delegation}
}

func (p *peer) expectGrant(name string, want bool) openFile {
	p.t.Helper()
	d := p.ask(name)
	if granted := d.state != (wire.StateID{}); granted != want {
		p.t.Fatalf("a delegation of %s was granted: %v, want %v", name, granted, want)
	}
	return d
}

func (p *peer) giveBack(want wire.Status, d openFile) {
	p.t.Helper()
	p.expect(want, put(d.handle), &wire.DelegReturn{StateID: d.state})
}

func (p *peer) flags() uint32 {
	ops := p.next()
	p.expectBare(wire.OK, ops...)
	return ops[0].(*wire.Sequence).Res.Flags
}

// persist repeats operations for as long as the server says DELAY.
func (p *peer) persist(ops ...wire.Op) {
	p.t.Helper()
	for p.bare(p.next(ops...)...) == wire.ErrDelay {
		time.Sleep(10 * time.Millisecond)
	}
	p.must(ops...)
}

func (f *fixture) plant(names ...string) {
	for _, name := range names {
		check(f.t, os.WriteFile(f.path(name), []byte(name), 0o644))
	}
}

func chmod(h nfs.Handle) []wire.Op { return []wire.Op{put(h), &wire.SetAttr{Attrs: withMode(0o600)}} }

func TestEveryChangeWaitsForTheDelegation(t *testing.T) {
	file := []wire.Op{root, lookup("file")}
	for name, ops := range map[string][]wire.Op{
		"open to write": {root, &wire.Open{Access: wire.ShareWrite, Name: "file"}},
		"create over":   {root, creating("file", wire.Unchecked)},
		"write":         append(file, &wire.Write{Data: []byte("x")}),
		"chmod":         append(file, &wire.SetAttr{Attrs: withMode(0o600)}),
		"truncate":      append(file, &wire.SetAttr{Attrs: wire.Attrs{Mask: wire.BitmapOf(wire.AttrSize)}}),
		"allocate":      append(file, &wire.Allocate{Range: wire.Range{Length: 100}}),
		"copy into":     {root, lookup("other"), save, root, lookup("file"), &wire.Copy{}},
		"link":          append(file, save, root, &wire.Link{Name: "link"}),
		"remove":        {root, &wire.Remove{Name: "file"}},
		"rename":        {root, save, &wire.Rename{From: "file", To: "new"}},
		"rename over":   {root, save, &wire.Rename{From: "other", To: "file"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := start(t)
			f.plant("file", "other")
			a, b := f.connectHolder("a"), f.connect("b")
			d := a.expectGrant("file", true)
			before := a.attrs(d.handle)
			b.expect(wire.ErrDelay, ops...)
			a.expectRecall(d, wire.OK)
			if after := a.attrs(d.handle); after.Change != before.Change {
				t.Fatal("the file changed while it was delegated")
			}
			a.must(put(d.handle), &wire.Open{Access: wire.ShareRead, Claim: wire.ClaimDelegateCurrentFH, Delegation: d.state})
			a.giveBack(wire.OK, d)
			b.must(ops...)
			a.giveBack(wire.ErrBadStateID, d)
		})
	}
}

func TestWhatIsNotDelegated(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("quiet", "contended")
	a, b := f.connectHolder("a"), f.connect("b")
	b.expectGrant("quiet", false) // it cannot be called back
	unwanted := &wire.Open{Access: wire.ShareRead | wire.WantNoDelegation, Name: "quiet"}
	if a.must(root, unwanted); unwanted.Res.DelegateType != wire.DelegateNoneExt {
		t.Error("a delegation was granted against the client's wish")
	}

	written := b.open("written")
	a.expectGrant("written", false)
	b.must(put(written.handle), &wire.Close{StateID: written.state})
	a.expectGrant("written", true)
	a.expectGrant("written", false)

	d := a.expectGrant("contended", true)
	b.expect(wire.ErrDelay, chmod(d.handle)...)
	a.giveBack(wire.OK, d)
	a.expectGrant("contended", false) // or else the writer might never have its turn
	f.passLease(a.peer, b)
	f.passLease(a.peer, b)
	a.expectGrant("contended", true)
}

func TestDelegationsStayWithinEachShare(t *testing.T) {
	t.Parallel()
	f := start(t, func(c *Config) { c.Limits.Delegations = 16 })
	a, granted := f.connectHolder("a"), 0
	for name := range "0123456789abcdef" {
		name := string(rune('a' + name))
		if f.plant(name); a.ask(name).state != (wire.StateID{}) {
			granted++
		}
	}
	if granted < 8 || granted > 14 {
		t.Errorf("one client got %d of 16", granted)
	}
	f.connectHolder("b").expectGrant("a", true)

	f = start(t, func(c *Config) { c.Limits.Delegations = 0 })
	f.plant("file")
	f.connectHolder("a").expectGrant("file", false)
}

func TestARecallOutlastsARefusalAndALostConnection(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("file")
	a, b := f.connectHolder("a"), f.connect("b")
	d := a.expectGrant("file", true)
	b.expect(wire.ErrDelay, chmod(d.handle)...)
	a.expectRecall(d, wire.ErrBadStateID)
	a.expectRecall(d, wire.ErrDelay)
	check(t, a.back.conn.Close())
	for a.flags()&wire.StatusCallbackPathDown == 0 {
		time.Sleep(time.Millisecond)
	}
	a.bind(f)
	a.expectRecall(d, wire.OK)
	if flags := a.flags(); flags != 0 {
		t.Errorf("the flags are %#x after a new binding", flags)
	}
}

func TestARevokedDelegationHoldsUntilItsTrustHasRunOut(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("file")
	a, b := f.connectHolder("fusenfs-a"), f.connect("b")
	d := a.expectGrant("file", true)
	var lastConfirmed time.Time
	for b.bare(b.next(chmod(d.handle)...)...) == wire.ErrDelay {
		if asked := time.Now(); a.flags() == 0 {
			lastConfirmed = asked
		}
	}
	if since := time.Since(lastConfirmed); since < nfs.DelegationTrust || a.flags() != wire.StatusRecallableStateRevoked {
		t.Fatalf("the change came %v after the last confirmation, and the flags are %#x", since, a.flags())
	}
	a.expect(wire.ErrDelegRevoked, put(d.handle), &wire.Read{StateID: d.state})
	a.giveBack(wire.ErrDelegRevoked, d)
	if a.must(&wire.FreeStateID{StateID: d.state}); a.flags() != 0 {
		t.Error("the flag stays up with nothing left to free")
	}
}

func TestASilentHolderIsWaitedForOnce(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("first", "second")
	a, b := f.connectHolder("fusenfs-a"), f.connect("b")
	first, second := a.expectGrant("first", true), a.expectGrant("second", true)
	check(t, a.back.conn.Close())
	b.persist(chmod(first.handle)...)
	b.must(chmod(second.handle)...)

	// It may not know what to free, if the reply that granted it was lost.
	a.bind(f)
	for range 2 {
		if flags := a.flags(); flags != wire.StatusRecallableStateRevoked {
			t.Fatalf("the flags are %#x while a delegation is revoked", flags)
		}
		a.must(&wire.FreeStateID{StateID: a.called(wire.OK).(*wire.CBRecall).StateID})
	}
	if flags := a.flags(); flags != 0 {
		t.Errorf("the flags are %#x with nothing left to free", flags)
	}
}

func TestReturnsOfOthersDoNotKeepADelegationForever(t *testing.T) {
	t.Parallel()
	f := start(t, func(c *Config) { c.Lease = 2 * time.Second })
	f.plant("kept")
	a, b := f.connectHolder("fusenfs-a"), f.connect("b")
	kept := a.expectGrant("kept", true)
	b.expect(wire.ErrDelay, chmod(kept.handle)...)
	for i := 0; a.flags()&wire.StatusRecallableStateRevoked == 0; i++ {
		if i == 20 {
			t.Fatal("it is not revoked after two leases")
		}
		name := fmt.Sprint(i)
		f.plant(name)
		d := a.expectGrant(name, true)
		b.bare(b.next(chmod(d.handle)...)...)
		a.bare(a.next(put(d.handle), &wire.DelegReturn{StateID: d.state})...)
	}
}

// Linux tells the server of no lock on a delegated file, until it has to reclaim one.
func TestAHolderReclaimsLocksThatTheServerNeverSaw(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("file")
	a := f.connectHolder("a")
	d := a.expectGrant("file", true)
	f.passLease(a.peer)
	f.restart()
	back, open := f.arrive("a"), &wire.Open{Access: wire.ShareRead, Claim: wire.ClaimPrevious}
	back.must(put(d.handle), open)
	back.must(put(d.handle), &wire.Lock{Type: wire.ReadLock, Range: wire.Range{Length: 10}, Reclaim: true, NewOwner: true, StateID: open.Res.StateID})
	back.must(&wire.ReclaimComplete{})
	b := f.connect("b")
	b.lock(nfs.ErrDenied, b.open("file"), 0)
}

func TestDelegationsEndWithTheLease(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("file")
	b := f.connect("b")
	d := f.connectHolder("a").expectGrant("file", true)
	b.expect(wire.ErrDelay, chmod(d.handle)...)
	f.passLease(b)
	b.must(chmod(d.handle)...)
}

func TestAfterARestartChangesWaitForHolders(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("file")
	d, written := f.connectHolder("a").expectGrant("file", true), f.connect("b").open("written")
	for range 2 {
		f.restart()
		b := f.arrive("b")
		b.must(put(written.handle), &wire.Write{StateID: b.reopen(written).state, Data: []byte("x")}, &wire.ReclaimComplete{})
		b.expect(wire.ErrDelay, chmod(d.handle)...)
		f.passLease(b)
	}
	f.connectHolder("a")
	f.connect("c").must(chmod(d.handle)...)

	f.passLease() // strikes a off
	f.connectHolder("fusenfs-a").expectGrant("file", true)
	began := time.Now()
	f.restart()
	if f.connect("c").persist(chmod(d.handle)...); time.Since(began) < nfs.DelegationTrust {
		t.Error("a change came while a client could still trust its delegation")
	}
}

func TestAChangeOnTheDiskRecalls(t *testing.T) {
	for name, change := range map[string]func(path string) error{
		"write":  func(path string) error { return os.WriteFile(path, nil, 0) },
		"chmod":  func(path string) error { return os.Chmod(path, 0o600) },
		"rename": func(path string) error { return os.Rename(path, path+"2") },
		"remove": os.Remove,
		"mapped write": func(path string) error {
			file, err := os.OpenFile(path, os.O_RDWR, 0)
			if err != nil {
				return err
			}
			defer file.Close()
			time.Sleep(20 * time.Millisecond) // for the next tick of the filesystem's clock
			page, err := unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_WRITE, unix.MAP_SHARED)
			if err != nil {
				return err
			}
			page[0]++
			return unix.Munmap(page)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := start(t)
			f.plant("file")
			a := f.connectHolder("a")
			d := a.expectGrant("file", true)
			check(t, change(f.path("file")))
			a.expectRecall(d, wire.OK)
			a.giveBack(wire.OK, d)
		})
	}
}

func TestAHolderReturnsWhatItHasRemoved(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("file")
	a := f.connectHolder("a")
	d := a.expectGrant("file", true)
	a.must(root, &wire.Remove{Name: "file"})
	a.expect(nfs.ErrStale, put(d.handle)) // so its space is free
	a.giveBack(wire.OK, d)
}

func TestTheFileOfAReturnStaysCurrent(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.plant("file", "other")
	a := f.connectHolder("a")
	d, other := a.expectGrant("file", true), a.expectGrant("other", true)
	a.giveBack(wire.ErrBadStateID, openFile{other.handle, d.state})
	a.expect(wire.ErrNoFileHandle, &wire.DelegReturn{StateID: d.state})
	if h := a.handle(put(d.handle), &wire.DelegReturn{StateID: d.state}); h != d.handle {
		t.Errorf("the current handle is %x, want %x", h, d.handle)
	}
}

func TestAWaiterIsToldWhenItsLockIsFree(t *testing.T) {
	t.Parallel()
	f := start(t)
	a, b := f.connectHolder("a"), f.connect("b")
	ours, theirs := a.open("file"), b.open("file")
	b.lock(wire.OK, theirs, 0)
	held := b.lock(wire.OK, theirs, 100)
	for owner, offset := range map[string]uint64{"still blocked": 0, "free": 100} {
		a.expect(nfs.ErrDenied, put(ours.handle), &wire.Lock{
			Type: wire.WriteLockWait, Range: wire.Range{Offset: offset, Length: 1}, NewOwner: true, StateID: ours.state, Owner: wire.Owner{Name: owner},
		})
	}
	b.must(put(theirs.handle), &wire.LockU{Type: wire.WriteLock, StateID: held.Res, Range: held.Range})
	b.must(put(theirs.handle), &wire.Close{StateID: theirs.state})
	for _, owner := range []string{"free", "still blocked"} {
		if op, ok := a.called(wire.OK).(*wire.CBNotifyLock); !ok || op.Owner != (wire.Owner{ClientID: a.id, Name: owner}) || op.Handle != ours.handle {
			t.Fatalf("the callback is %+v, want a notice for %q", op, owner)
		}
	}
}
