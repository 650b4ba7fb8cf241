package nfs4

import (
	"bytes"
	"encoding/binary"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
)

const simRoot nfs.Handle = "/"

// simFile has its name for its handle, and its version for its contents.
type simFile struct {
	id, version uint64
	contended   bool // another client waits to change it
}

// simState is an open, or else a delegation.
type simState struct {
	id    wire.StateID
	file  nfs.Handle
	owner string // empty for a delegation

	recalledAt    time.Time
	told, revoked bool // the client has answered its recall; it has not returned it in time
}

func (c *simClient) find(file nfs.Handle, owner string) *simState {
	for _, state := range c.states {
		if state.file == file && state.owner == owner && !state.revoked {
			return state
		}
	}
	return nil
}

func (c *simClient) flags() (flags uint32) {
	if !c.back.alive() {
		flags = wire.StatusCallbackPathDown
	}
	for _, state := range c.states {
		if state.revoked {
			flags |= wire.StatusRecallableStateRevoked
		}
	}
	return flags
}

func (c *simClient) test(id wire.StateID) nfs.Status {
	if state := c.states[id.Other]; state != nil {
		return unless(!state.revoked, wire.ErrDelegRevoked)
	}
	return wire.ErrBadStateID
}

// simCompound is the operations of a request that has its slot.
type simCompound struct {
	*simServer
	current nfs.Handle
}

func (x *simCompound) run(op wire.Op) nfs.Status {
	c, f := x.client, x.files[x.current]
	switch op := op.(type) {
	case *wire.Sequence:
	case *wire.PutRootFH:
		x.current = simRoot
	case *wire.PutFH:
		x.current = op.Handle
	case *wire.Lookup:
		x.current = nfs.Handle(op.Name)
	case *wire.GetFH:
		op.Res = x.current
	case *wire.Verify:
		return unless(op.Attrs.FileID == f.id, wire.ErrNotSame)
	case *wire.GetAttr:
		op.Res = wire.Attrs{Mask: op.Request, Type: nfs.Regular, Change: f.version, Size: 8, FileID: f.id, NumLinks: 1, Owner: "0", OwnerGroup: "0"}
		op.Res.LeaseTime = uint32(simLease.Seconds())
	case *wire.ReclaimComplete:
		defer func() { c.reclaimed = true }()
		return unless(!c.reclaimed, wire.ErrCompleteAlready)
	case *wire.Open:
		return x.open(op)
	case *wire.Read:
		op.Res.Data, op.Res.EOF = binary.BigEndian.AppendUint64(nil, f.version), true
		return x.admit(op.StateID)
	case *wire.Write:
		op.Res.Count, op.Res.Committed = uint32(len(op.Data)), wire.FileSync
		return x.admit(op.StateID)
	case *wire.Close:
		return x.release(op.StateID, wire.OK)
	case *wire.DelegReturn:
		return x.release(op.StateID, wire.OK)
	case *wire.FreeStateID:
		return x.release(op.StateID, wire.ErrDelegRevoked)
	case *wire.TestStateID:
		for _, id := range op.StateIDs {
			op.Res = append(op.Res, c.test(id))
		}
	default:
		return nfs.ErrNotSupp
	}
	return wire.OK
}

// admit decides on I/O under a stateid.
func (s *simServer) admit(id wire.StateID) nfs.Status {
	switch now := time.Now(); {
	case now.Before(s.graceUntil):
		return wire.ErrGrace
	case now.Before(s.delayUntil):
		return wire.ErrDelay
	case id == wire.StateID{}:
		return wire.OK
	}
	return s.client.test(id)
}

// release drops a stateid that has this status.
func (s *simServer) release(id wire.StateID, required nfs.Status) nfs.Status {
	status := s.client.test(id)
	if status == required {
		delete(s.client.states, id.Other)
		return wire.OK
	}
	if status == wire.OK {
		return wire.ErrLocksHeld
	}
	return status
}

func (x *simCompound) open(op *wire.Open) nfs.Status {
	c, status := x.client, x.admit(op.Delegation)
	if op.Claim == wire.ClaimPrevious {
		status = unless(status == wire.ErrGrace && !c.reclaimed, wire.ErrNoGrace)
	} else if !c.reclaimed {
		status = wire.ErrGrace
	}
	if status != wire.OK {
		return status
	}
	grant := func(owner string) wire.StateID {
		state := c.find(x.current, owner)
		if state == nil {
			state = &simState{file: x.current, owner: owner}
			binary.BigEndian.PutUint64(state.id.Other[4:], x.newID())
			c.states[state.id.Other] = state
		}
		state.id.Seq++
		return state.id
	}
	op.Res.StateID = grant(op.Owner.Name)
	if op.Access&wire.WantMask == wire.WantRead && c.back.alive() && !x.files[x.current].contended && c.find(x.current, "") == nil {
		op.Res.DelegateType, op.Res.Delegation = wire.DelegateRead, grant("")
	}
	return wire.OK
}

// tryChange is another client's. It recalls the file's delegation, if there is one, and then fails.
func (s *simServer) tryChange(file nfs.Handle) (changed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.files[file]
	if f.contended = true; time.Now().Before(s.graceUntil) {
		return false
	}
	if s.client != nil {
		if d := s.client.find(file, ""); d != nil {
			if d.recalledAt.IsZero() {
				d.recalledAt = time.Now()
				s.sendRecall(d)
			}
			return false
		}
	}
	f.version, f.contended = f.version+1, false
	return true
}

// xid is that of the delegation's recall.
func (d *simState) xid() uint32 { return binary.BigEndian.Uint32(d.id.Other[8:]) }

func (s *simServer) sendRecall(d *simState) {
	c := s.client
	header := rpc.CallHeader{
		XID: d.xid(), Program: c.created.CallbackProgram, Version: wire.CallbackVersion, Procedure: wire.ProcCallbackCompound,
	}
	var m wire.Message
	header.Encode(&m.Encoder)
	m.CallbackCall(2, &wire.CBSequence{Session: c.backSession}, &wire.CBRecall{StateID: d.id, Handle: d.file})
	c.back.send(bytes.Join(m.Buffers(), nil))
}

func (s *simServer) noteRecallAnswered(xid uint32) {
	if s.client != nil {
		for _, d := range s.client.states {
			d.told = d.told || d.xid() == xid
		}
	}
}

// callBackOn also sends again the recalls that got no answer.
func (s *simServer) callBackOn(conn *simConn, session wire.SessionID) {
	s.client.back, s.client.backSession = conn, session
	for _, d := range s.client.states {
		if !d.recalledAt.IsZero() && !d.told && !d.revoked {
			s.sendRecall(d)
		}
	}
}

// launder revokes the delegations that were not returned within a lease. A client whose own lease
// has run out is kept out of courtesy, unless it is in another's way or the server wants the room.
func (s *simServer) launder() {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.client
	if c == nil {
		return
	}
	inTheWay := false
	for _, d := range c.states {
		if !d.recalledAt.IsZero() && !d.revoked {
			inTheWay, d.revoked = true, time.Since(d.recalledAt) > simLease
		}
	}
	if time.Since(c.renewed) > simLease && c.running == 0 && (inTheWay || s.roll(20) == 0) {
		s.client = nil
	}
}
