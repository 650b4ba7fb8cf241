package nfs4

import (
	"context"
	"errors"
	"fmt"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// exchange is one COMPOUND under one sequence number of a slot.
type exchange struct {
	slot     *slot
	sequence wire.Sequence
	ops      []wire.Op // those after SEQUENCE
	call     rpc.Call
	// patient sends again when a soft mount times out.
	patient bool
	// consume, if set, runs while results that alias the reply are valid.
	consume func()

	sent   time.Time
	done   int // how many of ops succeeded; -1 if SEQUENCE failed
	status nfs.Status
}

func newExchange(sl *slot, name string, cache bool, ops []wire.Op) *exchange {
	s := sl.session
	x := &exchange{slot: sl, ops: ops, call: rpc.Call{Procedure: wire.ProcCompound, Name: name}}
	// Claiming the whole table keeps the server from retiring slots (RFC 8881, section 2.10.6.1).
	x.sequence = wire.Sequence{Session: s.id, Slot: sl.index, Sequence: sl.sequence, HighestSlot: uint32(len(s.slots) - 1), CacheThis: cache}
	return x
}

// run sends the COMPOUND until the server has either run or refused it.
func (c *client) run(ctx context.Context, x *exchange) error {
	ops := append(append(make([]wire.Op, 0, 1+len(x.ops)), &x.sequence), x.ops...)
	c.encode(&x.call, ops...)
	if x.call.Decode == nil {
		x.call.Decode = func(d *xdr.Decoder) error {
			x.decode(d, ops)
			return nil
		}
	}
	for attempt := 0; ; attempt++ {
		x.sent = time.Now()
		err := c.rpc.Do(ctx, &x.call)
		switch {
		case x.patient && errors.Is(err, nfs.ErrTimeout):
		case err != nil || x.done >= 0 || x.status != wire.ErrDelay:
			return err
		default:
			// An earlier copy may still be running, so the number must stay (RFC 8881, section 2.10.6.2).
			if err := c.rpc.Pause(ctx, attempt, "delay"); err != nil {
				return err
			}
		}
	}
}

func (x *exchange) decode(d *xdr.Decoder, ops []wire.Op) {
	x.done, x.status = wire.DecodeReply(d, ops...)
	if x.done--; x.done < 0 || d.Err() != nil || x.status == wire.ErrRetryUncachedRep {
		return
	}
	if s := &x.sequence; s.Res.Session != s.Session || s.Res.Slot != s.Slot || s.Res.Sequence != s.Sequence {
		d.Failf("it is for slot %d and sequence %d of session %x", s.Res.Slot, s.Res.Sequence, s.Res.Session)
	} else if x.consume != nil {
		x.consume()
	}
}

// answered says that the reply holds the results of the operations.
func (x *exchange) answered() bool { return x.done >= 0 && x.status != wire.ErrRetryUncachedRep }

// spent says that the server has taken the sequence number.
func (x *exchange) spent() bool { return x.done >= 0 || x.status == wire.ErrRetryUncachedRep }

// encode sets a call's arguments. At most one operation may carry bulk data.
func (c *client) encode(call *rpc.Call, ops ...wire.Op) {
	m := wire.NewMessage(make([]byte, 0, 384))
	m.Call(c.minor, ops...)
	buffers := m.Buffers()
	if call.Args = buffers[0]; len(buffers) > 1 {
		call.Payload, call.Trailer = buffers[1], buffers[2][len(xdr.Padding(len(buffers[1]))):]
	}
}

// callAlone sends one of the operations that need no session.
func (c *client) callAlone(ctx context.Context, op wire.Op) error {
	var status nfs.Status
	call := rpc.Call{Procedure: wire.ProcCompound, Name: op.Code().String(), Decode: func(d *xdr.Decoder) error {
		_, status = wire.DecodeReply(d, op)
		return nil
	}}
	c.encode(&call, op)
	for attempt := 0; ; attempt++ {
		err := c.rpc.Do(ctx, &call)
		switch {
		case err != nil:
		case status == wire.OK:
			return nil
		case status == wire.ErrDelay:
			err = c.rpc.Pause(ctx, attempt, "delay")
		default:
			err = status
		}
		if err != nil {
			return fmt.Errorf("%v: %w", op.Code(), err)
		}
	}
}
