package openstate

import (
	"context"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// maxLockedRepeats bounds the attempts of I/O that this client's own LOCKs keep overtaking.
const maxLockedRepeats = 32

// Use is a request's claim on a file, which is looked up anew for each attempt.
type Use struct {
	File nfs.File
	// StateID, if set, is filled in. It stays anonymous unless the open allows Needs.
	StateID *wire.StateID
	Needs   nfs.Access
	// Range is the bytes that the request reads or changes.
	Range wire.Range
	// Shorten, if set, cuts the request down to at most that many of them. Its caller then asks for the rest.
	Shorten func(length uint64)
}

// fillIn gives u the stateid of the owner that has locked its bytes, since a server with mandatory
// locks takes no other (RFC 8881, section 9.1.2). The kernel joins the writes of several processes
// and reads whole pages, so on such a server I/O also stops where the next owner's lock begins.
func (t *Table) fillIn(u Use, o *open) {
	end, _ := u.Range.End()
	// Only exclusive locks keep a reader out.
	wanted := nfs.Lock{Start: u.Range.Offset, End: end, Exclusive: u.Needs != nfs.ReadAccess}
	first, locked := o.locks.First(wanted)
	*u.StateID = o.ioStateID(first.Owner, locked)
	if !locked || !t.mandatory || u.Shorten == nil {
		return
	}
	wanted.Owner = first.Owner
	if next, found := o.locks.Conflict(wanted); found && next.Start > wanted.Start {
		u.Shorten(next.Start - wanted.Start)
	}
}

// ioStateID returns an owner's stateid if that is wanted, and else any lock's before the open's, so
// that the server itself refuses the I/O once that lock is gone (RFC 8881, section 8.2.5).
func (o *open) ioStateID(owner uint64, wanted bool) wire.StateID {
	usable := func(owner lockOwner) bool {
		freeing := o.pending != nil && o.pending.frees && o.pending.Owner == owner.id
		return !freeing && o.locks.Holds(owner.id)
	}
	if at, known := o.findOwner(owner); wanted && known && usable(o.owners[at]) {
		return o.owners[at].stateID.latest()
	}
	if at := slices.IndexFunc(o.owners, usable); at >= 0 {
		return o.owners[at].stateID.latest()
	}
	return o.stateID.latest()
}

// lockEvents grows whenever fillIn may come to another answer. It needs mu.
func (t *Table) lockEvents(opens []*open) (events int) {
	if t.mandatory {
		events++
	}
	for _, o := range opens {
		events += o.turns
	}
	return events
}

// mayPassNow follows LOCKED, and says whether the lock in the way may have been one of ours
// that the attempt did not reckon with.
func (t *Table) mayPassNow(ctx context.Context, c *call) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.mandatory = true
	// A LOCK that the server has granted may not have been answered yet.
	began := t.lockEvents(c.using)
	err := t.session.Await(ctx, "another call on its open", &t.mu, func() bool {
		return t.lockEvents(c.using) != began || !slices.ContainsFunc(c.using, func(o *open) bool { return o.busy })
	})
	c.lockedRepeats++
	return err == nil && t.lockEvents(c.using) != c.lockEvents && c.lockedRepeats <= maxLockedRepeats
}

// Allows says whether f is an open with that access.
func (t *Table) Allows(f nfs.File, access nfs.Access) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	o := t.opens[f.Open]
	return o != nil && o.access&access == access
}
