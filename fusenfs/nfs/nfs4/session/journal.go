package session

import (
	"cmp"
	"context"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/record"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/state"
)

// entry follows a request whose result must outlive its caller: one with a key, for its
// repeat, or one with a tag, for the state that it acquires.
type entry struct {
	entryRecord
	record    state.Record
	inherited bool // from an earlier process
}

// keyedEntry returns the entry of ctx's key, once no earlier request of it is on a slot.
// With no key it returns one that ends with its call. The caller holds mu.
func (c *Client) keyedEntry(ctx context.Context) (*entry, error) {
	key := nfs.KeyOf(ctx)
	e := cmp.Or(c.keyed[key], &entry{entryRecord: entryRecord{key: key}})
	if key != 0 {
		c.keyed[key] = e
	}
	return e, c.Await(interrupt.With(ctx, nil), "the outcome of its first attempt", &c.mu, func() bool { return e.sent == nil })
}

// Recall returns the Memo of an earlier request with ctx's key, or else the zero Memo.
func (c *Client) Recall(ctx context.Context) (Memo, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, err := c.keyedEntry(ctx)
	return e.Memo, err
}

// beginEntry gives r its entry, if it needs one. It ends r with the outcome of an earlier
// request with the same key, if that is known.
func (c *Client) beginEntry(ctx context.Context, r *Request) (ended bool, err error) {
	if !r.Keyed || nfs.KeyOf(ctx) == 0 {
		if r.Tag != 0 {
			r.entry = &entry{entryRecord: entryRecord{Memo: r.Memo}}
		}
		return false, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	e, err := c.keyedEntry(ctx)
	if err != nil {
		return true, err
	}
	e.Memo = cmp.Or(r.Memo, e.Memo)
	if r.entry, r.Uncertain = e, r.Uncertain || e.uncertain; len(e.outcome) == 0 {
		return false, nil
	}
	d := xdr.NewDecoder(e.outcome)
	done, status := wire.DecodeReply(d, r.Ops...)
	if d.Err() != nil {
		// Another release made the first request of other operations.
		r.Uncertain = true
		return false, nil
	}
	r.Recalled = true
	return true, neutral(r.setResult(done, status))
}

// recordRequest keeps a copy of ops, since the caller gets them back if it gives up.
func (c *Client) recordRequest(ctx context.Context, r *Request, sl *slot, ops []wire.Op) {
	if r.Steps != nil && r.Mutates {
		ops = disarm(ops)
	}
	sent := &sentRequest{
		session: sl.table.id, slot: sl.index, sequence: sl.sequence, cred: auth.CredOf(ctx, c.config.Cred),
		own: uint32(len(r.before) + len(r.Ops)), ops: wire.Encode(func(c wire.Codec) { c.Ops(&ops) }),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	r.entry.sent, r.entry.outcome = sent, nil
	c.records.Save(&r.entry.record, record.Journal, r.entry.layout)
}

// finishReplay takes in what the state manager's replay of an entry brought.
func (c *Client) finishReplay(e *entry, x *compound, answered bool) {
	steps := leadingSteps(x.ops[:e.sent.own])
	ops := x.ops[steps:e.sent.own]
	done, status := min(x.done-steps, len(ops)), x.status
	if !answered || isDisarmed(x.ops) || done < 0 {
		done, status = 0, NoAnswer
	}
	c.leased.Replayed(e.Tag, ops[:done])
	// The record does not say which operation is the main one.
	if slices.ContainsFunc(ops[:done], changesNames) {
		status = wire.OK
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finishEntry(e, ops, done, status, e.uncertain || !answered)
}

func changesNames(op wire.Op) bool {
	return slices.Contains([]wire.OpCode{
		wire.OpOpen, wire.OpCreate, wire.OpLink, wire.OpRemove, wire.OpRename, wire.OpSetXattr, wire.OpRemoveXattr,
	}, op.Code())
}

// finishEntry takes an entry off its slot, with an outcome if status is a final one.
func (c *Client) finishEntry(e *entry, ops []wire.Op, done int, status nfs.Status, uncertain bool) {
	if e.sent, e.uncertain = nil, uncertain; c.keyed[e.key] != e {
		c.records.Write(e.record.Free)
		return
	}
	if !slices.Contains([]nfs.Status{NoAnswer, wire.ErrDelay, wire.ErrGrace, nfs.ErrFileOpen}, status) && !rejectsStateID(status) {
		e.outcome = encodeOutcome(ops, min(done, len(ops)), status)
	}
	c.records.Save(&e.record, record.Journal, e.layout)
}

func encodeOutcome(ops []wire.Op, done int, status nfs.Status) []byte {
	var m wire.Message
	m.BeginReply("")
	for _, op := range ops[:done] {
		m.Result(op, wire.OK)
	}
	if done == len(ops) {
		status = wire.OK
	} else if status == wire.OK {
		status = nfs.ErrIO // of the attributes that follow the mutation
	}
	m.EndReply(status, done)
	return m.Bytes()
}

// Reconsider drops the refusal that r's key has as its outcome, so that r is sent again. Nobody may have been told of it.
func (c *Client) Reconsider(r *Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := r.entry; e != nil && c.keyed[e.key] == e {
		e.outcome = nil
		c.records.Save(&e.record, record.Journal, e.layout)
	}
}

// Conclude gives r's key the outcome of a refusal that r did not get, for its repeat to judge.
// Without one, a repeat that has no steps would be sent.
func (c *Client) Conclude(r *Request, refusal nfs.Status) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := r.entry; e != nil && c.keyed[e.key] == e {
		c.finishEntry(e, r.Ops, 0, refusal, true)
	}
	if c.records.Closed() {
		return rpc.ErrClosed
	}
	return nil
}

// Settle drops the entry of a key, and returns its tag.
func (c *Client) Settle(key uint64) (tag uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.keyed[key]
	if e == nil {
		return 0
	}
	if delete(c.keyed, key); e.sent == nil {
		c.records.Write(e.record.Free)
	}
	return e.Tag
}

// Keys returns the keys of earlier processes that are not settled, and the tags of all such keys, ours too.
func (c *Client) Keys() (inherited []uint64, tags map[uint64]bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	tags = map[uint64]bool{}
	for key, e := range c.keyed {
		if tags[e.Tag] = true; e.inherited {
			inherited = append(inherited, key)
		}
	}
	return inherited, tags
}
