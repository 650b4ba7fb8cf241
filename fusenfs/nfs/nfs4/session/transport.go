package session

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// transport puts COMPOUNDs on the wire. It does not change after Dial or Resume.
type transport struct {
	rpc   *rpc.Client
	minor uint32
}

var minorOf = map[options.Version]uint32{options.V41: 1, options.V42: 2}

// compound is one COMPOUND under one sequence number of a slot.
type compound struct {
	sequence wire.Sequence
	ops      []wire.Op // those after SEQUENCE
	call     rpc.Call
	hard     bool   // it is sent again when a soft mount times out
	consume  func() // see Request.Consume

	sent   time.Time
	done   int // how many of ops succeeded; -1 if SEQUENCE failed
	status nfs.Status
}

func newCompound(sl *slot, name string, cache bool, ops []wire.Op) *compound {
	x := &compound{ops: ops, call: rpc.Call{Name: name}}
	x.sequence = wire.Sequence{Session: sl.table.id, Slot: sl.index, Sequence: sl.sequence, HighestSlot: sl.highest, CacheThis: cache}
	x.call.Decode = x.decode
	return x
}

// newFence returns a lone SEQUENCE, whose reply may be the cached one of any request.
func newFence(sl *slot) *compound {
	x := newCompound(sl, wire.OpSequence.String(), false, nil)
	x.call.Decode = func(d *xdr.Decoder) error {
		if x.done, x.status = 0, wire.DecodeFirstStatus(d); x.status != wire.OK {
			x.done = -1
		}
		return nil
	}
	return x
}

func (x *compound) allOps() []wire.Op { return append([]wire.Op{&x.sequence}, x.ops...) }

func (x *compound) decode(d *xdr.Decoder) error {
	x.done, x.status = wire.DecodeReply(d, x.allOps()...)
	x.done--
	switch s := &x.sequence; {
	case d.Err() != nil || !x.answered():
	case s.Res.Session != s.Session || s.Res.Slot != s.Slot || s.Res.Sequence != s.Sequence:
		d.Failf("it is for slot %d and sequence %d of session %x", s.Res.Slot, s.Res.Sequence, s.Res.Session)
	case x.consume != nil:
		x.consume()
	}
	return nil
}

// answered says that the reply holds the results of the operations.
func (x *compound) answered() bool { return x.done >= 0 && x.status != wire.ErrRetryUncachedRep }

// spent says that the server has taken the sequence number.
func (x *compound) spent() bool { return x.done >= 0 || x.status == wire.ErrRetryUncachedRep }

// send sends x until the server has either run or refused it.
func (t *transport) send(ctx context.Context, x *compound) error {
	ctx, watched := t.rpc.Watch(ctx, x.call.Name, rpc.TheServer)
	defer watched.End()
	t.encode(&x.call, x.allOps()...)
	for attempt := 0; ; attempt++ {
		x.sent = time.Now()
		err := t.rpc.Do(ctx, &x.call)
		switch {
		case x.hard && errors.Is(err, nfs.ErrTimeout):
		case err != nil || x.done >= 0 || x.status != wire.ErrDelay:
			return err
		default:
			// An earlier copy may still be running, so the number must stay (RFC 8881, section 2.10.6.2).
			if err := t.rpc.Pause(ctx, attempt, "delay"); err != nil {
				return err
			}
		}
	}
}

// sendAlone sends one of the operations that need no session.
func (t *transport) sendAlone(ctx context.Context, op wire.Op) error {
	_, err := t.sendAloneOn(ctx, op)
	return err
}

// sendAloneOn also returns the connection that the reply came on.
func (t *transport) sendAloneOn(ctx context.Context, op wire.Op) (_ rpc.Link, err error) {
	call := rpc.Call{Name: op.Code().String(), Decode: func(d *xdr.Decoder) error {
		_, status := wire.DecodeReply(d, op)
		return asError(status)
	}}
	ctx, watched := t.rpc.Watch(ctx, call.Name, rpc.TheServer)
	defer watched.End()
	t.encode(&call, op)
	for attempt := 0; err == nil; attempt++ {
		if err = t.rpc.Do(ctx, &call); err == nil {
			return call.SentOn, nil
		} else if errors.Is(err, wire.ErrDelay) {
			err = t.rpc.Pause(ctx, attempt, "delay")
		}
	}
	return rpc.Link{}, fmt.Errorf("%v: %w", op.Code(), err)
}

// encode sets a call's procedure and arguments. Of several operations with data, all but the last have it copied.
func (t *transport) encode(call *rpc.Call, ops ...wire.Op) {
	m := wire.NewMessage(make([]byte, 0, 384))
	m.Call(t.minor, ops...)
	buffers := m.Buffers()
	if last := len(buffers) - 2; last > 1 {
		buffers = [][]byte{slices.Concat(buffers[:last]...), buffers[last], buffers[last+1]}
	}
	if call.Procedure, call.Args = wire.ProcCompound, buffers[0]; len(buffers) > 1 {
		call.Payload, call.Trailer = buffers[1], buffers[2][len(xdr.Padding(len(buffers[1]))):]
	}
}
