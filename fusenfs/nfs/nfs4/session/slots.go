package session

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/state"
)

// slotTable is the client's side of one session (RFC 8881, section 2.10.6.1).
type slotTable struct {
	id     wire.SessionID
	limits wire.Channel
	slots  []slot

	record     state.Record
	usable     int        // how many slots the server wants used
	held       int        // how many are in the hands of a call
	abandoned  []*slot    // the other busy ones
	abandoning int        // mutations that are about to join them
	flags      uint32     // the last status flags
	ended      nfs.Status // why the session must be replaced, or OK
}

type slot struct {
	table    *slotTable
	index    uint32
	sequence uint32 // of the request on it, or else of the last one
	busy     bool

	// A slot is abandoned when its caller goes away before the answer comes. The server
	// may have run the request, or may still be going to.
	mutates bool   // no later call may be sent, lest the request overtake it
	replay  *entry // if set, has the request, whose result is still needed
}

func newSlotTable(id wire.SessionID, limits wire.Channel) *slotTable {
	t := &slotTable{id: id, limits: limits, slots: make([]slot, limits.MaxRequests), usable: int(limits.MaxRequests)}
	for i := range t.slots {
		t.slots[i] = slot{table: t, index: uint32(i)}
	}
	return t
}

// vacancy returns a slot for an ordinary call, or nil. The first slot is kept for
// the state manager, so that slow calls cannot cost the lease.
func (t *slotTable) vacancy() *slot {
	for i := min(1, t.usable-1); i < t.usable; i++ {
		if !t.slots[i].busy {
			return &t.slots[i]
		}
	}
	return nil
}

func (sl *slot) abandon(mutates bool, replay *entry) {
	sl.mutates, sl.replay = mutates, replay
	sl.table.abandoned = append(sl.table.abandoned, sl)
}
