package nfs4

import (
	"slices"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/record"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/test/lab"
)

// delegated makes a file that holds its name, and returns its delegation.
func (r *rig) delegated(name string) (nfs.Handle, nfs.Delegation) {
	r.t.Helper()
	return r.delegatedWith(name, name)
}

func (r *rig) delegatedWith(name, data string) (nfs.Handle, nfs.Delegation) {
	r.t.Helper()
	f := r.create(name)
	lab.Check(r.t, r.write(f, data))
	r.Close(f)
	attr, err := r.GetAttr(r.ctx, f.Handle)
	lab.Check(r.t, err)
	d := r.askFor(nfs.Expectation{Dir: r.root, Name: name, File: f.Handle, FileID: attr.FileID})
	lab.Check(r.t, r.opens.FlushCloses(r.ctx))
	return f.Handle, d
}

func (r *rig) askFor(file nfs.Expectation) nfs.Delegation {
	r.t.Helper()
	ask := &nfs.Delegate{}
	steps := nfs.Piggyback{Delegate: ask, Expect: []nfs.Expectation{file}}
	lab.Eventually(r.t, file.Name+" is delegated", func() bool {
		opened, _, err := r.Open(nfs.WithPiggyback(r.ctx, steps), nfs.File{Handle: file.File}, nfs.ReadAccess)
		lab.Check(r.t, err)
		r.Close(opened)
		return ask.Granted != nil
	})
	return ask.Granted
}

func (r *rig) openUnder(d nfs.Delegation, h nfs.Handle) (f nfs.File) {
	r.t.Helper()
	lab.Eventually(r.t, "the file opens with no call", func() (ok bool) {
		lab.Check(r.t, d.Confirm(r.ctx))
		f, ok = d.Open(r.ctx, nfs.File{Handle: h})
		return ok
	})
	return f
}

func (r *rig) awaitReturns() {
	r.t.Helper()
	lab.Eventually(r.t, "all delegations are back", func() bool {
		for range r.config.State.Records(record.Delegation) {
			return false
		}
		return true
	})
}

func (r *rig) expectState(d nfs.Delegation, want nfs.DelegationState) {
	r.t.Helper()
	if got := d.State(); got != want {
		r.t.Fatalf("the delegation's state is %d, want %d", got, want)
	}
}

func TestDelegations(t *testing.T) {
	onCallingServers(t, func(t *testing.T, connect func(...func(*nfs.Config)) *rig) {
		r := connect()
		other := r.rival()
		change := func(h nfs.Handle) {
			_, err := other.SetAttr(r.ctx, nfs.File{Handle: h}, nfs.SetAttr{Mode: new(uint32(0o644))})
			lab.Check(t, err)
		}

		// An open under a delegation reads and locks. It is claimed before the return, so it outlives a removal.
		h, d := r.delegated("locked")
		r.proxy.TakeCounts()
		f, buf := r.openUnder(d, h), make([]byte, 10)
		_, _, err := r.Read(r.ctx, f, 0, buf)
		if lab.Check(t, err); r.proxy.TakeCounts()["OPEN"] > 0 {
			t.Error("an OPEN was sent under a delegation")
		}
		lab.Check(t, r.Lock(r.ctx, f, bytesLock(0, 1, false)))
		other.awaitLocks(h, "ss.")
		change(h)
		r.expectState(d, nfs.Recalled)
		other.awaitLocks(h, "ss.")
		r.Close(f)

		h, d = r.delegated("removed")
		f = r.openUnder(d, h)
		_, err = other.Remove(r.ctx, r.root, "removed")
		lab.Check(t, err)
		r.expectState(d, nfs.Recalled)
		if n, _, err := r.Read(r.ctx, f, 0, buf); string(buf[:n]) != "removed" {
			t.Errorf("after its removal the open file reads %q, %v", buf[:n], err)
		}
		r.Close(f)

		_, d = r.delegated("removed here")
		_, err = r.Remove(r.ctx, r.root, "removed here")
		lab.Check(t, err)
		d.Return()
		r.awaitReturns()

		// A recall that is lost with its connection or its process is answered all the same.
		for name, event := range map[string]func(){"reconnect": r.proxy.Heal, "restart": r.takeOver} {
			h, d = r.delegated(name)
			r.proxy.BlackHole()
			changing := lab.Go(func() error { change(h); return nil })
			changing.ExpectBlocked(t, nfs.DelegationTrust)
			r.expectState(d, nfs.Unconfirmed)
			event()
			lab.Check(t, changing.Wait(t))
			if d.State() < nfs.Recalled {
				t.Errorf("a delegation is trusted after a %s", name)
			}
			r.awaitReturns()
		}

		_, d = r.delegated("unwanted")
		r.opens.RecallAny(0)
		r.expectState(d, nfs.Ended)
		r.awaitReturns()

		h, _ = r.delegated("left")
		lab.Check(t, r.Shutdown(r.ctx))
		began := time.Now()
		if change(h); time.Since(began) > 25*time.Second {
			t.Error("a delegation outlived its client")
		}
		lab.Check(t, other.Shutdown(r.ctx))
	})
}

func TestARevocationEndsAllTrustAndIsMadeGood(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	r := newRig(t, b.Endpoint, "/", withCallbacks)
	h, revoked := r.delegated("revoked")
	_, bystander := r.delegated("bystander")
	// The recall arrives as one for a program that the client does not have.
	r.proxy.AlterReplies(func(message []byte) []byte {
		if isCall := message[7] == 0; isCall {
			message[12]++
		}
		return message
	})
	_, err := r.rival().SetAttr(r.ctx, nfs.File{Handle: h}, private)
	lab.Check(t, err)
	if revoked.State() == nfs.Confirmed || !strings.Contains(b.Daemon.Log(), "revoking") {
		t.Fatalf("the delegation's state is %d, and the server says:\n%s", revoked.State(), b.Daemon.Log())
	}
	r.proxy.AlterReplies(nil)
	lab.Check(t, revoked.Confirm(r.ctx))
	r.expectState(revoked, nfs.Ended)
	r.expectState(bystander, nfs.Ended)
	r.awaitReturns()
	r.delegated("later")
}

func TestARemovalFreesTheSpaceOfADelegatedFile(t *testing.T) {
	t.Parallel()
	r := newRig(t, lab.StartBuiltin(t, lab.BuiltinConfig{}).Endpoint, "/", withCallbacks)
	h, d := r.delegatedWith("large", strings.Repeat("x", 1<<20))
	d.Return()
	_, err := r.Remove(r.ctx, r.root, "large")
	lab.Check(t, err)
	_, err = r.GetAttr(r.ctx, h)
	lab.ExpectError(t, "the removed file's attributes", err, nfs.ErrStale)
}

// Ganesha grants nothing, so the saboteur does.
func TestGrantsThatCannotBeTrustedGoBack(t *testing.T) {
	withBackChannel := func(c *compound) {
		create, creates := c.ops[0].(*wire.CreateSession)
		if creates {
			create.Flags = 0
		}
		if c.forward(c.ops...); creates {
			create.Res.Flags = wire.SessionBackChannel
		} else if sequence, ok := c.ops[0].(*wire.Sequence); ok {
			sequence.Res.Flags = 0
		}
	}
	s, _ := newSabotagedRig(t, withBackChannel)
	r := newRig(t, s.Endpoint, lab.NoSquash, withCallbacks)
	h := r.create("file").Handle
	attr, err := r.GetAttr(r.ctx, h)
	lab.Check(t, err)
	for i, c := range []struct {
		name    string
		trusted bool
		alter   func(*compound, *wire.Open)
	}{
		{"as it should be", true, func(*compound, *wire.Open) {}},
		{"renamed just before the grant", false, func(c *compound, _ *wire.Open) {
			c.done = slices.IndexFunc(c.ops[5:], func(op wire.Op) bool { return op.Code() == wire.OpLookup }) + 5
			c.status = nfs.ErrNoEnt
		}},
		{"overtaken by its recall", false, func(_ *compound, op *wire.Open) { r.opens.Recall(op.Res.Delegation, h) }},
		{"recalled in the grant", false, func(_ *compound, op *wire.Open) { op.Res.Recalled = true }},
		{"for writing", false, func(_ *compound, op *wire.Open) { op.Res.DelegateType = wire.DelegateWrite }},
	} {
		id, returned := wire.StateID{Seq: 1, Other: [12]byte{byte(1 + i)}}, make(chan wire.StateID, 16)
		s.set(func(call *compound) {
			withBackChannel(call)
			if op, index := opOf[*wire.Open](call); index >= 0 {
				op.Res.DelegateType, op.Res.Delegation = wire.DelegateRead, id
				c.alter(call, op)
			} else if op, index := opOf[*wire.DelegReturn](call); index >= 0 {
				returned <- op.StateID
				call.done, call.status = index, wire.ErrBadStateID
			}
		})
		ask := &nfs.Delegate{}
		steps := nfs.Piggyback{Delegate: ask, Expect: []nfs.Expectation{{Dir: r.root, Name: "file", File: h, FileID: attr.FileID}}}
		f, _, err := r.Open(nfs.WithPiggyback(r.ctx, steps), nfs.File{Handle: h}, nfs.ReadAccess)
		if lab.Check(t, err); (ask.Granted != nil) != c.trusted {
			t.Fatalf("%s: trusted is %v", c.name, !c.trusted)
		}
		if r.Close(f); c.trusted {
			ask.Granted.Return()
		}
		r.awaitReturns()
		lab.Eventually(t, c.name+": it is returned", func() bool { return len(returned) > 0 && <-returned == id })
	}

	// A server may answer each OPEN with the delegation that the client has already. Here one
	// OPEN runs just before that delegation's return, and is answered after it.
	returning := make(chan struct{}, 16)
	s.set(func(call *compound) {
		withBackChannel(call)
		if op, index := opOf[*wire.Open](call); index >= 0 && op.Access&wire.WantMask == wire.WantRead {
			op.Res.DelegateType, op.Res.Delegation = wire.DelegateRead, wire.StateID{Seq: 1, Other: [12]byte{99}}
		} else if _, index := opOf[*wire.DelegReturn](call); index >= 0 {
			returning <- struct{}{}
			time.Sleep(200 * time.Millisecond)
			call.done, call.status = index, wire.ErrBadStateID
		}
	})
	open := func() nfs.Delegation {
		ask := &nfs.Delegate{}
		steps := nfs.Piggyback{Delegate: ask, Expect: []nfs.Expectation{{Dir: r.root, Name: "file", File: h, FileID: attr.FileID}}}
		_, _, err := r.Open(nfs.WithPiggyback(r.ctx, steps), nfs.File{Handle: h}, nfs.ReadAccess)
		lab.Check(t, err)
		return ask.Granted
	}
	open().Return()
	if <-returning; open() != nil {
		t.Error("a delegation is trusted after its return")
	}
}
