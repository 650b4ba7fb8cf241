package nfs4

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

const simLease, simGrace = 30 * time.Second, 20 * time.Second

// simServer is a model of Linux 6.1's server, with one client. This file has its sessions, and sim_state_test.go the rest.
type simServer struct {
	*simNetwork
	slots int

	mu         sync.Mutex
	client     *simClient // nil until one introduces itself, and after an expiry or a restart
	lastID     uint64
	files      map[nfs.Handle]*simFile
	graceUntil time.Time
	// Faults.
	delayUntil time.Time     // it answers OPEN and READ with DELAY
	nextTakes  time.Duration // the next COMPOUND stays on its slot for so long
}

type simClient struct {
	id                   uint64
	confirmed, reclaimed bool
	created              wire.CreateSession // the last
	sessions             map[wire.SessionID][]simSlot
	renewed              time.Time
	running              int
	states               map[[12]byte]*simState

	backSession wire.SessionID
	back        *simConn
}

type simSlot struct {
	sequence        uint32
	busy, cacheThis bool
	ops             int
	reply           []byte
}

func (s *simServer) newID() uint64 {
	s.lastID++
	return s.lastID
}

// receive runs a COMPOUND's SEQUENCE at once, and the rest a little later. So others can overtake it.
func (s *simServer) receive(conn *simConn, record []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if rpc.IsReply(record) {
		s.noteRecallAnswered(binary.BigEndian.Uint32(record))
		return
	}
	d := xdr.NewDecoder(record)
	header := rpc.DecodeCall(d)
	answer := func(results []byte) {
		var e xdr.Encoder
		rpc.EncodeSuccess(&e, header.XID)
		conn.send(slices.Concat(e.Bytes(), results))
	}
	if header.Procedure == wire.ProcNull {
		answer(nil)
		return
	}
	var ops []wire.Op
	for range wire.DecodeCallHeader(d).Count {
		ops = append(ops, wire.DecodeArgs(d))
	}
	sequence, inSession := ops[0].(*wire.Sequence)
	if !inSession {
		status := s.runAlone(conn, ops[0])
		answer(results(ops, func(wire.Op) nfs.Status { return status }))
		return
	}
	c := s.client
	slot, refusal := s.takeSlot(sequence, ops)
	if slot == nil {
		answer(refusal)
		return
	}
	takes := s.upTo(2*time.Millisecond) + s.nextTakes
	s.nextTakes = 0
	s.workers.Go(func() {
		time.Sleep(takes)
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.client == c { // or else the server has restarted
			slot.reply = results(ops, (&simCompound{simServer: s}).run)
			slot.busy, c.running, c.renewed = false, c.running-1, time.Now()
			answer(slot.reply)
		}
	})
}

// results runs ops until one fails, and encodes the reply.
func results(ops []wire.Op, run func(wire.Op) nfs.Status) []byte {
	var m wire.Message
	m.BeginReply("")
	done, status := 0, wire.OK
	for ; done < len(ops) && status == wire.OK; done++ {
		status = run(ops[done])
		m.Result(ops[done], status)
	}
	m.EndReply(status, done)
	return bytes.Join(m.Buffers(), nil)
}

// takeSlot returns the slot of a new request, or else the whole reply.
func (s *simServer) takeSlot(op *wire.Sequence, ops []wire.Op) (*simSlot, []byte) {
	refuse := func(at wire.Op, status nfs.Status) (*simSlot, []byte) {
		return nil, results(ops, func(op wire.Op) nfs.Status { return unless(op != at, status) })
	}
	c := s.client
	if c == nil || c.sessions[op.Session] == nil {
		return refuse(op, wire.ErrBadSession)
	}
	c.renewed = time.Now()
	op.Res.Session, op.Res.Sequence, op.Res.Slot = op.Session, op.Sequence, op.Slot
	op.Res.HighestSlot, op.Res.TargetHighestSlot, op.Res.Flags = uint32(s.slots-1), uint32(s.slots-1), c.flags()
	switch slot := &c.sessions[op.Session][op.Slot]; {
	case op.Sequence == slot.sequence+1 && !slot.busy:
		*slot = simSlot{sequence: op.Sequence, busy: true, cacheThis: op.CacheThis, ops: len(ops)}
		c.running++
		return slot, nil
	case op.Sequence != slot.sequence || slot.ops == 0:
		return refuse(op, wire.ErrSeqMisordered)
	case slot.busy:
		return refuse(op, wire.ErrDelay)
	case op.CacheThis != slot.cacheThis || len(ops) != slot.ops:
		return refuse(op, wire.ErrSeqFalseRetry)
	case slot.cacheThis || slot.ops == 1:
		return nil, slot.reply
	}
	return refuse(ops[1], wire.ErrRetryUncachedRep)
}

func unless(fine bool, refusal nfs.Status) nfs.Status {
	if fine {
		return wire.OK
	}
	return refusal
}

func (s *simServer) runAlone(conn *simConn, op wire.Op) nfs.Status {
	c := s.client
	switch op := op.(type) {
	case *wire.ExchangeID:
		if c == nil || !c.confirmed {
			c = &simClient{id: s.newID(), sessions: map[wire.SessionID][]simSlot{}, states: map[[12]byte]*simState{}}
		} else {
			op.Res.Flags = wire.ExchangeConfirmed
		}
		s.client, c.renewed = c, time.Now()
		op.Res.ClientID, op.Res.Sequence = c.id, c.created.Sequence+1
	case *wire.CreateSession:
		return s.createSession(conn, op)
	case *wire.BindConnToSession:
		if c == nil || c.sessions[op.Session] == nil {
			return wire.ErrBadSession
		}
		op.Res = wire.Binding{Session: op.Session, Direction: wire.BindBoth}
		s.callBackOn(conn, op.Session)
	case *wire.DestroySession:
		if c == nil || c.sessions[op.Session] == nil {
			return wire.ErrBadSession
		}
		if slices.ContainsFunc(c.sessions[op.Session], func(slot simSlot) bool { return slot.busy }) {
			return wire.ErrDelay
		}
		delete(c.sessions, op.Session)
	case *wire.DestroyClientID:
		s.client = nil
	}
	return wire.OK
}

func (s *simServer) createSession(conn *simConn, op *wire.CreateSession) nfs.Status {
	switch c := s.client; {
	case c == nil || c.id != op.ClientID:
		return wire.ErrStaleClientID
	case c.confirmed && op.Sequence == c.created.Sequence:
		op.Res = c.created.Res
	case op.Sequence != c.created.Sequence+1:
		return wire.ErrSeqMisordered
	default:
		binary.BigEndian.PutUint64(op.Res.Session[:], s.newID())
		op.Res.Sequence, op.Res.Flags, op.Res.Fore, op.Res.Back = op.Sequence, op.Flags, op.Fore, op.Back
		op.Res.Fore.MaxRequests, op.Res.Fore.MaxOps, op.Res.Fore.MaxResponseCached = uint32(s.slots), 16, 2128
		c.sessions[op.Res.Session], c.created, c.confirmed = make([]simSlot, s.slots), *op, true
		s.callBackOn(conn, op.Res.Session)
	}
	return wire.OK
}

// restart forgets the client.
func (s *simServer) restart(downFor time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cut(downFor)
	s.client, s.graceUntil = nil, time.Now().Add(downFor+simGrace)
}

func (s *simServer) with(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}
