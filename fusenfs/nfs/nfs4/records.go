package nfs4

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/state"
)

// The records are XDR, but for the slots of a session, which are words in the machine's order.
const (
	identityKind = state.NFS4Kinds + iota
	sessionKind
	openKind
	journalKind
)

const (
	slotsOffset = 32 // after the session's id and four limits
	slotBusy    = 1 << 32
	anyCount    = 1 << 24
)

func (c *client) recording() bool { return c.config.State != nil && !c.closed }

// save replaces a record. With no room for that it drops it: a successor can report
// what it does not know, but not what it knows wrongly.
func (c *client) save(r *state.Record, kind state.Kind, encode func(*xdr.Encoder)) {
	if !c.recording() {
		return
	}
	e := xdr.NewEncoder(make([]byte, 0, 256))
	encode(e)
	var err error
	if r.IsZero() {
		*r, err = c.config.State.Put(kind, e.Bytes())
	} else if err = r.Replace(e.Bytes()); err != nil {
		r.Free()
	}
	if err != nil {
		c.log.Error("cannot record NFSv4 state, so a restart would lose it", "error", err)
	}
}

func (c *client) free(r *state.Record) {
	if c.recording() {
		r.Free()
	}
}

func (c *client) dropRecords() {
	if !c.recording() {
		return
	}
	for _, kind := range []state.Kind{journalKind, openKind, sessionKind, identityKind} {
		for r := range c.config.State.Records(kind) {
			r.Free()
		}
	}
}

// load reads an earlier process's records, and changes none.
func (c *client) load() error {
	if c.config.State == nil {
		return errors.New("there is no state")
	}
	for _, loader := range []struct {
		kind state.Kind
		load func(*xdr.Decoder, state.Record)
	}{{identityKind, c.loadIdentity}, {sessionKind, c.loadSession}, {openKind, c.loadOpen}, {journalKind, c.loadEntry}} {
		for r := range c.config.State.Records(loader.kind) {
			d := xdr.NewDecoder(slices.Clone(r.Bytes()))
			if loader.load(d, r); d.Err() != nil {
				return fmt.Errorf("%w: record of kind %#x: %w", state.ErrUnreadable, loader.kind, d.Err())
			}
		}
	}
	if c.record.IsZero() {
		return fmt.Errorf("%w: it names no NFSv4 client", state.ErrUnreadable)
	}
	c.minor = minorOf(c.identity.info.Version)
	return nil
}

func (c *client) saveIdentity() {
	c.save(&c.record, identityKind, func(e *xdr.Encoder) {
		id := &c.identity
		e.String(id.name)
		e.Fixed(id.verifier[:])
		e.Uint32(id.generation)
		e.Uint64(id.clientID)
		e.Uint32(id.sequence)
		e.Uint32(id.epoch)
		e.Bool(id.reclaiming)
		e.Uint32(uint32(id.lease / time.Second))
		e.Bool(id.surveyed)
		e.String(string(id.info.Version))
		e.Uint32(uint32(id.info.MaxRead))
		e.Uint32(uint32(id.info.MaxWrite))
		e.Uint32(uint32(id.info.MaxName))
		e.Uint64(id.info.MaxFileSize)
		e.Bool(id.info.Xattrs)
	})
}

func (c *client) loadIdentity(d *xdr.Decoder, r state.Record) {
	id := &c.identity
	c.record, id.name = r, d.String(anyCount)
	copy(id.verifier[:], d.Fixed(len(id.verifier)))
	id.generation, id.clientID, id.sequence, id.epoch, id.reclaiming = d.Uint32(), d.Uint64(), d.Uint32(), d.Uint32(), d.Bool()
	id.lease, id.surveyed = time.Duration(d.Uint32())*time.Second, d.Bool()
	id.info = nfs.Info{
		Version: options.Version(d.String(anyCount)),
		MaxRead: int(d.Uint32()), MaxWrite: int(d.Uint32()), MaxName: int(d.Uint32()),
		MaxFileSize: d.Uint64(), Xattrs: d.Bool(),
	}
}

func (c *client) saveSession() {
	s := c.session
	c.save(&s.record, sessionKind, func(e *xdr.Encoder) {
		e.Fixed(s.id[:])
		e.Uint32(s.limits.MaxRequest)
		e.Uint32(s.limits.MaxResponse)
		e.Uint32(s.limits.MaxOps)
		e.Uint32(s.limits.MaxRequests)
		e.Fixed(make([]byte, 8*len(s.slots)))
	})
}

func (c *client) saveSlot(sl *slot) {
	if r := sl.session.record; c.recording() && !r.IsZero() {
		word := uint64(sl.sequence)
		if sl.busy {
			word |= slotBusy
		}
		r.Word(slotsOffset + 8*int(sl.index)).Store(word)
	}
}

func (c *client) loadSession(d *xdr.Decoder, r state.Record) {
	var id wire.SessionID
	copy(id[:], d.Fixed(len(id)))
	limits := wire.Channel{MaxRequest: d.Uint32(), MaxResponse: d.Uint32(), MaxOps: d.Uint32(), MaxRequests: uint32(d.Count(anyCount, 8))}
	if limits.MaxRequests == 0 {
		d.Failf("a session has no slot")
		return
	}
	s := newSession(id, limits)
	for i := range s.slots {
		sl, word := &s.slots[i], binary.NativeEndian.Uint64(d.Fixed(8))
		if sl.sequence, sl.busy = uint32(word), word&slotBusy != 0; sl.busy {
			s.debts = append(s.debts, debt{slot: sl, ordered: true})
		}
	}
	c.session, s.record = s, r
}

func (c *client) saveOpen(o *open) {
	if c.opens[o.id] != o {
		return
	}
	c.save(&o.record, openKind, func(e *xdr.Encoder) {
		e.Uint64(uint64(o.id))
		e.String(string(o.handle))
		e.Uint32(uint32(o.access))
		encodeCred(e, o.cred)
		e.Uint32(o.epoch)
		e.Fixed(o.stateID.Other[:])
		e.Bool(o.unclaimed)
		e.Bool(o.lost)
		e.Bool(o.closing)
		e.Uint32(uint32(len(o.lockIDs)))
		for _, owner := range slices.Sorted(maps.Keys(o.lockIDs)) {
			lockID := o.lockIDs[owner]
			e.Uint64(owner)
			e.Fixed(lockID.Other[:])
		}
		e.Uint32(uint32(o.locks.Len()))
		for _, lock := range o.locks.All() {
			encodeLock(e, lock)
		}
		if e.Bool(o.doubt != nil); o.doubt != nil {
			encodeLock(e, o.doubt.Lock)
			e.Bool(o.doubt.unlock)
			e.Bool(o.doubt.frees)
		}
	})
}

func (c *client) loadOpen(d *xdr.Decoder, r state.Record) {
	o := &open{
		id: nfs.OpenID(d.Uint64()), handle: nfs.Handle(d.String(nfs.MaxHandle)), access: nfs.Access(d.Uint32()), cred: decodeCred(d),
		epoch: d.Uint32(), stateID: decodeStateID(d), unclaimed: d.Bool(), lost: d.Bool(), closing: d.Bool(),
		lockIDs: map[uint64]wire.StateID{}, record: r, inherited: true,
	}
	for range d.Count(anyCount, 20) {
		owner := d.Uint64()
		o.lockIDs[owner] = decodeStateID(d)
	}
	for range d.Count(anyCount, 28) {
		o.locks.Lock(decodeLock(d))
	}
	if d.Bool() {
		o.doubt = &lockChange{Lock: decodeLock(d), unlock: d.Bool(), frees: d.Bool()}
	}
	c.opens[o.id] = o
}

func (c *client) saveEntry(entry *journalEntry) {
	c.save(&entry.record, journalKind, func(e *xdr.Encoder) {
		e.Uint64(entry.key)
		e.Uint64(uint64(entry.open))
		e.Uint64(uint64(entry.birthmark.Sec))
		e.Uint32(entry.birthmark.Nsec)
		e.Bool(entry.uncertain)
		e.Opaque(entry.outcome)
		if e.Bool(entry.slot != nil); entry.slot != nil {
			e.Fixed(entry.slot.session.id[:])
			e.Uint32(entry.slot.index)
			e.Uint32(entry.slot.sequence)
			encodeCred(e, entry.cred)
			e.Uint32(uint32(entry.own))
			e.Opaque(encodeOps(entry.ops))
		}
	})
}

func (c *client) loadEntry(d *xdr.Decoder, r state.Record) {
	e := &journalEntry{
		key: d.Uint64(), open: nfs.OpenID(d.Uint64()), birthmark: nfs.Time{Sec: int64(d.Uint64()), Nsec: d.Uint32()},
		uncertain: d.Bool(), record: r, inherited: true,
	}
	if outcome := d.Opaque(anyCount); len(outcome) > 0 {
		e.outcome = outcome
	}
	if e.key != 0 {
		c.keyed[e.key] = e
	}
	if onSlot := d.Bool(); !onSlot {
		return
	}
	id, index, sequence := string(d.Fixed(len(wire.SessionID{}))), d.Uint32(), d.Uint32()
	e.cred, e.own = decodeCred(d), int(d.Uint32())
	var err error
	if e.ops, err = decodeOps(d.Opaque(anyCount)); err != nil || e.own > len(e.ops) {
		d.Failf("a request cannot be read")
	}
	if s := c.session; s != nil && id == string(s.id[:]) {
		for i, owed := range s.debts {
			if owed.slot.index == index && owed.slot.sequence == sequence {
				e.slot, s.debts[i].entry = owed.slot, e
			}
		}
	}
	switch o := c.opens[e.open]; {
	case e.slot == nil && e.key == 0:
		c.obsolete = append(c.obsolete, r)
	case e.slot == nil:
		e.uncertain = true
	case o != nil:
		o.users++
	}
}
