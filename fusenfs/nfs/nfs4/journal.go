package nfs4

import (
	"context"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/state"
)

// journalEntry follows a request whose result must outlive its caller: a keyed
// mutation, for its repeat, or an OPEN, for the stateid to close.
type journalEntry struct {
	key       uint64     // zero if the entry ends with its call
	open      nfs.OpenID // what the request opens
	birthmark nfs.Time   // of what it creates
	uncertain bool
	inherited bool // from an earlier process
	record    state.Record

	// The request, while it is on a slot.
	slot *slot
	cred auth.Cred
	ops  []wire.Op
	own  int // how many of ops are the request's, not CLOSEs that ride along

	outcome []byte // a reply to its own operations
}

// entryFor returns the entry of ctx's key, or nil if there is no key.
func (c *client) entryFor(ctx context.Context) *journalEntry {
	key := nfs.KeyOf(ctx)
	if key == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.keyed[key] == nil {
		c.keyed[key] = &journalEntry{key: key}
	}
	return c.keyed[key]
}

// recall ends a request with the outcome of an earlier one with its key, if that is known.
func (c *client) recall(ctx context.Context, r *request) (ended bool, err error) {
	e := r.entry
	if err := c.await(ctx, false, func() bool { return e.slot == nil }); err != nil {
		return true, err
	}
	r.uncertain = r.uncertain || e.uncertain
	if e.outcome == nil {
		return false, nil
	}
	d := xdr.NewDecoder(e.outcome)
	done, status := wire.DecodeReply(d, r.ops...)
	if d.Err() != nil {
		// Another release made the first request of other operations.
		r.uncertain = true
		return false, nil
	}
	return true, asError(r.setResult(done, status))
}

func (c *client) journalSend(ctx context.Context, r *request, x *exchange) {
	if e := r.entry; e != nil {
		e.slot, e.cred, e.ops, e.own, e.outcome = x.slot, auth.CredOf(ctx, c.config.Cred), x.ops, len(r.ops), nil
		c.saveEntry(e)
	}
}

// journalReceive records how an attempt ended. If an answer is still owed and is
// needed, it returns the entry to replay.
func (c *client) journalReceive(r *request, status nfs.Status, owed bool) *journalEntry {
	e := r.entry
	if e == nil {
		return nil
	}
	if o := c.opens[e.open]; owed && o != nil {
		o.users++
		e.ops, _ = decodeOps(encodeOps(e.ops)) // the caller keeps its own
		return e
	}
	e.uncertain = r.uncertain
	c.finishEntry(e, r.done, status)
	return nil
}

// journalReplayed takes in the keeper's replay of an entry.
func (c *client) journalReplayed(e *journalEntry, x *exchange, answered bool) {
	done, status := min(x.done, e.own), x.status
	if !answered {
		done, status, e.uncertain = 0, noAnswer, true
	}
	o := c.opens[e.open]
	if o != nil {
		defer c.endUse(o)
		c.absorbOpen(o, e.ops[:done])
	}
	if slices.ContainsFunc(e.ops[:done], mutatesNames) {
		status = wire.OK
	}
	c.finishEntry(e, done, status)
}

func mutatesNames(op wire.Op) bool {
	switch op.Code() {
	case wire.OpOpen, wire.OpCreate, wire.OpLink, wire.OpRemove, wire.OpRename, wire.OpSetXattr, wire.OpRemoveXattr:
		return true
	default:
		return false
	}
}

// finishEntry takes an entry off its slot, with an outcome if status is a final one.
func (c *client) finishEntry(e *journalEntry, done int, status nfs.Status) {
	again := status == noAnswer || status == wire.ErrDelay || status == wire.ErrGrace || status == nfs.ErrFileOpen || rejectsStateID(status)
	if e.key != 0 && !again {
		e.outcome = encodeOutcome(e.ops[:e.own], done, status)
	}
	e.slot, e.ops, e.own = nil, nil, 0
	if c.keyed[e.key] == e {
		c.saveEntry(e)
	} else {
		c.free(&e.record)
	}
}

func encodeOutcome(ops []wire.Op, done int, status nfs.Status) []byte {
	var m wire.Message
	m.BeginReply("")
	for _, op := range ops[:done] {
		m.Result(op, wire.OK)
	}
	switch {
	case done == len(ops):
		status = wire.OK
	case status == wire.OK:
		// Only attributes that ride behind the mutation are missing.
		status = nfs.ErrIO
	}
	m.EndReply(status, done)
	return m.Bytes()
}

func (c *client) Settle(key uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.keyed[key]; e != nil {
		c.dropEntry(e)
	}
}

func (c *client) dropEntry(e *journalEntry) {
	delete(c.keyed, e.key)
	if e.slot == nil {
		c.free(&e.record)
	}
	if o := c.opens[e.open]; o != nil && o.orphan {
		c.beginClose(o)
	}
}

func (c *client) Prune(keepOpen func(nfs.OpenID) bool, keepKey func(uint64) bool) {
	c.mu.Lock()
	var opens []*open
	for _, o := range c.opens {
		if o.inherited {
			opens = append(opens, o)
		}
	}
	var entries []*journalEntry
	for _, e := range c.keyed {
		if e.inherited {
			entries = append(entries, e)
		}
	}
	c.mu.Unlock()
	// The caller's functions may take its own locks, so they run without ours.
	unclaimed := slices.DeleteFunc(slices.Clone(opens), func(o *open) bool { return keepOpen(o.id) })
	entries = slices.DeleteFunc(entries, func(e *journalEntry) bool { return keepKey(e.key) })

	c.mu.Lock()
	defer c.unlock()
	for _, e := range entries {
		c.dropEntry(e)
	}
	awaited := map[nfs.OpenID]bool{}
	for _, e := range c.keyed {
		awaited[e.open] = true
	}
	for _, o := range unclaimed {
		// An open that a repeated Create has handed out is no longer inherited.
		if o.orphan = o.inherited; o.orphan && !awaited[o.id] {
			c.beginClose(o)
		}
	}
	for _, o := range opens {
		// The earlier process may have died before it could tell.
		if o.lost && !o.closing {
			c.lostNews = append(c.lostNews, o.file())
		}
	}
}
