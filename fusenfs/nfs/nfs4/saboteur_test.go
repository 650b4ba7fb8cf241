package nfs4

import (
	"bytes"
	"net"
	"slices"
	"sync"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/test/lab"
)

// saboteur stands in front of a real server and rewrites COMPOUNDs and their replies.
type saboteur struct {
	lab.Endpoint
	mu    sync.Mutex
	fault func(*compound)
}

// compound is a call in the hands of a fault, which calls forward once, if at all.
type compound struct {
	ops    []wire.Op
	done   int
	status nfs.Status
	// forward sends ops to the server, and fills in their results.
	forward func(ops ...wire.Op)
	garble  func([]byte) []byte
}

func opOf[T wire.Op](c *compound) (op T, index int) {
	index = slices.IndexFunc(c.ops, func(candidate wire.Op) (ok bool) {
		op, ok = candidate.(T)
		return ok
	})
	return op, index
}

// refuse runs the operations before index, and fails that one.
func (c *compound) refuse(index int, status nfs.Status) {
	if index > 0 {
		c.forward(c.ops[:index]...)
	}
	c.done, c.status = index, status
}

func newSabotagedRig(t *testing.T, fault func(*compound)) (*saboteur, *rig) {
	t.Helper()
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{Protocols: "4"})
	s := &saboteur{Endpoint: lab.NewLoopback(t), fault: fault}
	listener, err := net.Listen("tcp", s.Address(lab.NFSPort))
	lab.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go s.serve(conn, g.Address(lab.NFSPort))
		}
	}()
	r := newRig(t, s.Endpoint, lab.NoSquash)
	r.server = g.Endpoint
	return s, r
}

func (s *saboteur) set(fault func(*compound)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fault = fault
}

// strike applies fault to the next COMPOUNDs that have a T, so many times.
func strike[T wire.Op](s *saboteur, times int, fault func(c *compound, op T, index int)) {
	s.set(func(c *compound) {
		if op, index := opOf[T](c); index >= 0 && times > 0 {
			times--
			fault(c, op, index)
		}
	})
}

func refusing[T wire.Op](status nfs.Status) func(*compound, T, int) {
	return func(c *compound, _ T, index int) { c.refuse(index, status) }
}

func altering[T wire.Op](alter func(T)) func(*compound, T, int) {
	return func(c *compound, op T, _ int) {
		c.forward(c.ops...)
		alter(op)
	}
}

func (s *saboteur) serve(client net.Conn, address string) {
	defer client.Close()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer server.Close()
	for {
		call, err := rpc.ReadRecord(client, rpc.MaxRecord)
		if err != nil || rpc.WriteRecord(client, s.answer(call.Bytes, server)) != nil {
			return
		}
	}
}

func (s *saboteur) answer(call []byte, server net.Conn) []byte {
	d := xdr.NewDecoder(call)
	header := rpc.DecodeCall(d)
	var reply wire.Message
	if rpc.EncodeSuccess(&reply.Encoder, header.XID); header.Procedure == wire.ProcNull {
		return reply.Bytes()
	}
	headerSize, minor := reply.Len(), wire.DecodeCallHeader(d).Minor
	c := &compound{done: -1, garble: slices.Clip[[]byte]}
	_ = wire.Decode(d.Rest(), func(codec wire.Codec) { codec.Ops(&c.ops) })
	c.forward = func(ops ...wire.Op) {
		var m wire.Message
		header.Encode(&m.Encoder)
		m.Call(minor, ops...)
		_ = rpc.WriteRecord(server, m.Buffers()...)
		c.done, c.status = 0, nfs.ErrServerFault
		if record, err := rpc.ReadRecord(server, rpc.MaxRecord); err == nil {
			c.done, c.status = wire.DecodeReply(xdr.NewDecoder(record.Bytes[headerSize:]), ops...)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fault != nil {
		s.fault(c)
	}
	if c.done < 0 {
		c.forward(c.ops...)
	}
	reply.BeginReply("")
	results := c.ops[:c.done]
	for _, op := range results {
		reply.Result(op, wire.OK)
	}
	if c.status != wire.OK {
		results = c.ops[:c.done+1]
		reply.Result(c.ops[c.done], c.status)
	}
	reply.EndReply(c.status, len(results))
	whole := bytes.Join(reply.Buffers(), nil)
	return append(whole[:headerSize:headerSize], c.garble(whole[headerSize:])...)
}
