package openstate

import (
	"context"
	"errors"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

const (
	// returnDelay is how long a delegation that nobody has recalled waits for others to share a COMPOUND with.
	returnDelay = 500 * time.Millisecond
	maxReturns  = 24
	// maxReturning bounds what a server's recalls of unknown stateids can make us keep.
	maxReturning = 1 << 16
	// largeFile is the size from which a file's space is worth a round trip.
	largeFile = 1 << 20
)

// Recall is part of session.Listener. An unknown stateid may be one whose grant was lost, so it goes back too.
func (t *Table) Recall(id wire.StateID, h nfs.Handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := t.delegations.byID[id.Other]
	if d == nil {
		if t.delegations.strayRecalls++; len(t.delegations.returning) >= maxReturning {
			return
		}
		d = t.addDelegation(delegationRecord{t.session.LeaseNumber(), id, h}, 0)
	}
	t.recall(d)
}

func (t *Table) recall(d *delegation) {
	d.recalled = true
	t.giveBack(d, 0)
}

// RecallAny is part of session.Listener.
func (t *Table) RecallAny(keep int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.keepOnly(keep)
}

func (t *Table) keepOnly(keep int) {
	for _, d := range t.delegations.byID {
		if d.channel == nil || keep == 0 {
			t.giveBack(d, 0)
		} else {
			keep--
		}
	}
}

// CallbacksChanged is part of session.Listener.
func (t *Table) CallbacksChanged() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.followChannel()
}

// followChannel returns all that was granted under a back channel that has ended.
func (t *Table) followChannel() {
	former := t.delegations.channel
	if t.delegations.channel = t.session.BackChannel(); former != nil && former != t.delegations.channel {
		t.keepOnly(0)
	}
}

// ReturnAll waits until the server has all delegations back.
func (t *Table) ReturnAll(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.keepOnly(0)
	return t.session.Await(ctx, "the return of delegations", &t.mu, func() bool { return len(t.delegations.returning) == 0 })
}

// returnLarge comes before a removal. A delegation keeps its file's space in use, and a program that
// removes a file may need that for its next write. Those of small files still wait to share a COMPOUND.
func (t *Table) returnLarge(ctx context.Context) error {
	return t.flushReturns(ctx, func(d *delegation) bool { return d.large })
}

// flushReturns waits until the server has the chosen ones of those that are on their way back.
func (t *Table) flushReturns(ctx context.Context, chosen func(*delegation) bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	var left []*delegation
	for d := range t.delegations.returning {
		if chosen(d) {
			left = append(left, d)
			t.giveBack(d, 0)
		}
	}
	return t.session.Await(ctx, "the return of delegations", &t.mu, func() bool {
		return !slices.ContainsFunc(left, func(d *delegation) bool { return t.delegations.returning[d] })
	})
}

// giveBack ends all trust in d, and has it returned within that time.
func (t *Table) giveBack(d *delegation, within time.Duration) {
	all, by := &t.delegations, time.Now().Add(within)
	if d.channel = nil; all.byID[d.stateID.Other] != d || all.returning[d] && d.returnBy.Before(by) {
		return
	}
	all.returning[d], d.returnBy = true, by
	if within == 0 || len(all.returning) == 1 || len(all.returning) >= 2*maxReturns {
		all.returner.Kick()
	}
}

func (t *Table) forgetDelegation(d *delegation) {
	all := &t.delegations
	delete(all.byID, d.stateID.Other)
	if delete(all.returning, d); all.byHandle[d.handle] == d {
		delete(all.byHandle, d.handle)
	}
	t.records.Write(d.record.Free)
	t.session.Wake()
}

// nextReturns takes the delegations for one COMPOUND, the recalled ones first, or says how long none is due.
func (t *Table) nextReturns() (batch []*delegation, sleep time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	info, leaseNumber := t.session.Info(), t.session.LeaseNumber()
	var others []*delegation
	sleep = time.Hour
	for d := range t.delegations.returning {
		switch {
		case d.leaseNumber != leaseNumber:
			t.forgetDelegation(d) // the server has, and none is ever reclaimed
			continue
		case d.recalled:
			batch = append(batch, d)
		case len(others) < maxReturns:
			others = append(others, d)
		}
		sleep = min(sleep, time.Until(d.returnBy))
	}
	if sleep > 0 && len(t.delegations.returning) < 2*maxReturns {
		return nil, sleep
	}
	batch = append(batch, others...)
	batch = batch[:min(len(batch), maxReturns, (max(info.MaxOperations, session.MinOps)-1)/2, max(info.MaxWrite/(2*nfs.MaxHandle), 1))]
	for _, d := range batch {
		d.onItsWay = true
	}
	return batch, 0
}

// returnDelegations is one round of the returner. A DELEGRETURN can safely be repeated.
func (t *Table) returnDelegations(ctx context.Context) (sleep time.Duration, err error) {
	batch, sleep := t.nextReturns()
	if len(batch) == 0 {
		return sleep, nil
	}
	r := &session.Request{Name: wire.OpDelegReturn, Releases: true}
	for _, d := range batch {
		if err := t.claimOpens(ctx, d); err != nil {
			return 0, err
		}
		r.Ops = append(r.Ops, &wire.PutFH{Handle: d.handle}, &wire.DelegReturn{StateID: d.stateID})
	}
	if err = t.Do(ctx, r); session.IsAnswer(err) {
		// It was revoked, or its file is gone. The server keeps a flag up until the stateid is freed.
		batch = batch[:min(r.Done/2+1, len(batch))]
		free := &wire.FreeStateID{StateID: batch[len(batch)-1].stateID}
		if !errors.Is(err, wire.ErrBadStateID) {
			err = t.Do(ctx, &session.Request{Ops: []wire.Op{free}, Main: free, Releases: true})
		}
	}
	if err != nil && !session.IsAnswer(err) {
		return 0, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, d := range batch {
		t.forgetDelegation(d)
	}
	return 0, nil
}

// claimOpens tells the server of the opens that were made under d, so that it keeps their file as it would
// have (RFC 8881, section 10.4.4). It waits for no open's turn, since the call that has it may be waiting for d.
func (t *Table) claimOpens(ctx context.Context, d *delegation) error {
	for number := range uint64(poolSize) {
		t.mu.Lock()
		o := t.byOwner[ownedFile{d.handle, firstOpener + number}]
		if o == nil || o.granted() || o.busy || o.closing || o.lost || o.access != nfs.ReadAccess {
			t.mu.Unlock()
			continue
		}
		o.busy = true
		o.users++
		op, cred := o.openOp(o.access, wire.ClaimDelegateCurrentFH), o.cred
		t.mu.Unlock()

		op.Delegation = d.stateID
		r := session.On(d.handle, op)
		r.Tag, r.Releases = uint64(o.id), true
		err := t.Do(auth.WithCred(ctx, cred), r)
		// After a refusal, the open's next use sends a plain OPEN.
		if t.endTurn(o); err != nil && !session.IsAnswer(err) {
			return err
		}
	}
	return nil
}
