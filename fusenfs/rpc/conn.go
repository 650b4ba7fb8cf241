package rpc

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
)

// conn is one connection and the calls that wait on it.
type conn struct {
	socket  *net.TCPConn
	stream  net.Conn // socket, or TLS over it
	local   netip.AddrPort
	remote  netip.Addr
	slot    int
	writing chan struct{} // holds a token while nobody writes
	dead    chan struct{}

	mu      sync.Mutex
	err     error
	replies uint64
	pending map[uint32]chan<- reply
}

// reply is a record, an error for this call alone, or neither if the connection was lost.
type reply struct {
	record *Buffer
	err    error
}

func newConn(socket *net.TCPConn, remote netip.Addr) *conn {
	cn := &conn{
		socket:  socket,
		stream:  socket,
		local:   socket.LocalAddr().(*net.TCPAddr).AddrPort(),
		remote:  remote,
		writing: make(chan struct{}, 1),
		dead:    make(chan struct{}),
		pending: map[uint32]chan<- reply{},
	}
	cn.writing <- struct{}{}
	return cn
}

// fail ends the connection and wakes its calls.
func (cn *conn) fail(err error) {
	cn.mu.Lock()
	defer cn.mu.Unlock()
	if cn.err != nil {
		return
	}
	cn.err = err
	_ = cn.socket.Close()
	close(cn.dead)
	for _, waiter := range cn.pending {
		waiter <- reply{}
	}
	cn.pending = nil
}

func (cn *conn) isDead() bool {
	select {
	case <-cn.dead:
		return true
	default:
		return false
	}
}

// expect registers a call, which then gets exactly one reply unless it is forgotten.
func (cn *conn) expect(xid uint32, waiter chan<- reply) bool {
	cn.mu.Lock()
	defer cn.mu.Unlock()
	if cn.err == nil {
		cn.pending[xid] = waiter
	}
	return cn.err == nil
}

func (cn *conn) forget(xid uint32) {
	cn.mu.Lock()
	defer cn.mu.Unlock()
	delete(cn.pending, xid)
}

func (cn *conn) replyCount() uint64 {
	cn.mu.Lock()
	defer cn.mu.Unlock()
	return cn.replies
}

func (cn *conn) deliver(xid uint32, r reply) bool {
	cn.mu.Lock()
	defer cn.mu.Unlock()
	cn.replies++
	waiter, ok := cn.pending[xid]
	if ok {
		delete(cn.pending, xid)
		waiter <- r
	}
	return ok
}

// receive hands out replies until the connection or ctx ends, and returns why.
func (cn *conn) receive(ctx context.Context, h *health) error {
	defer context.AfterFunc(ctx, func() { cn.fail(ErrClosed) })()
	r := bufio.NewReaderSize(heardReader{cn.stream, h}, 8<<10)
	for {
		if err := cn.receiveOne(r); err != nil {
			cn.fail(err)
			return cn.err
		}
	}
}

func (cn *conn) receiveOne(r *bufio.Reader) error {
	start, err := r.Peek(8)
	if err != nil {
		return err
	}
	xid := binary.BigEndian.Uint32(start[4:])
	record, err := ReadRecord(r, MaxRecord)
	if errors.Is(err, ErrTooLarge) {
		// Sending that call again would only bring the same reply.
		cn.deliver(xid, reply{err: err})
	}
	if err != nil {
		return err
	}
	// An NFSv4.1 server may send calls of its own, whose xids have nothing to do with ours.
	isReply := len(record.Bytes) >= 8 && binary.BigEndian.Uint32(record.Bytes[4:]) != messageCall
	if !isReply || !cn.deliver(binary.BigEndian.Uint32(record.Bytes), reply{record: record}) {
		record.Release()
	}
	return nil
}

// heardReader counts any bytes as a sign of life, since one reply can take long on a slow link.
type heardReader struct {
	io.Reader
	health *health
}

func (r heardReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if n > 0 {
		r.health.heard()
	}
	return n, err
}
