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
	"sync/atomic"
)

// conn is one connection and the calls that wait on it.
type conn struct {
	socket    net.Conn
	stream    net.Conn // socket, or TLS over it
	remote    netip.Addr
	index     int // in Client.conns
	replies   atomic.Uint64
	callbacks atomic.Int32  // the server's calls that have been read and not yet handled
	writing   chan struct{} // holds a token while nobody writes

	mu      sync.Mutex
	err     error
	pending map[uint32]chan<- reply
}

// reply is a record, or why there is none.
type reply struct {
	record *Buffer
	err    error
}

func newConn(socket net.Conn, remote netip.Addr) *conn {
	cn := &conn{
		socket:  socket,
		stream:  socket,
		remote:  remote,
		writing: make(chan struct{}, 1),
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
	for _, waiter := range cn.pending {
		waiter <- reply{err: errAgain}
	}
	cn.pending = nil
}

func (cn *conn) isDead() bool {
	cn.mu.Lock()
	defer cn.mu.Unlock()
	return cn.err != nil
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

func (cn *conn) deliver(xid uint32, r reply) bool {
	cn.mu.Lock()
	defer cn.mu.Unlock()
	cn.replies.Add(1)
	waiter, ok := cn.pending[xid]
	if ok {
		delete(cn.pending, xid)
		waiter <- r
	}
	return ok
}

// receive hands out what arrives until the connection ends or the client is closed, and returns why.
func (c *Client) receive(cn *conn) error {
	defer context.AfterFunc(c.life, func() { cn.fail(ErrClosed) })()
	r := bufio.NewReaderSize(heardReader{cn.stream, &c.health}, 8<<10)
	for {
		if err := c.receiveOne(cn, r); err != nil {
			cn.fail(err)
			return cn.err
		}
	}
}

func (c *Client) receiveOne(cn *conn, r *bufio.Reader) error {
	start, err := r.Peek(8)
	if err != nil {
		return err
	}
	xid := binary.BigEndian.Uint32(start[4:])
	record, err := ReadRecord(r, MaxRecord)
	switch {
	case errors.Is(err, ErrTooLarge):
		// Sending that call again would only bring the same reply.
		cn.deliver(xid, reply{err: err})
	case err != nil:
	case len(record.Bytes) >= 8 && binary.BigEndian.Uint32(record.Bytes[4:]) == messageCall:
		c.callBack(cn, record) // the server's xids have nothing to do with ours
	case len(record.Bytes) < 8 || !cn.deliver(binary.BigEndian.Uint32(record.Bytes), reply{record: record}):
		record.Release()
	}
	return err
}

// callBack answers a server's call on another goroutine, since its handler may wait for a reply
// that only this one can read. For that reason too, a call past MaxCallbacks is dropped.
func (c *Client) callBack(cn *conn, record *Buffer) {
	cn.callbacks.Add(1) // a dropped call counts for good
	started := c.callbacks.TryGo(func() error {
		defer record.Release()
		handled := sync.OnceFunc(func() { cn.callbacks.Add(-1) })
		defer handled()
		return c.config.Callbacks.Answer(c.life, record.Bytes, func(reply ...[]byte) error {
			handled()
			<-cn.writing
			defer func() { cn.writing <- struct{}{} }()
			return cn.write(reply...)
		})
	})
	if !started {
		record.Release()
	}
}

// write sends one record, or else ends the connection. The caller has the token of cn.writing.
func (cn *conn) write(parts ...[]byte) error {
	err := WriteRecord(cn.stream, parts...)
	if err != nil {
		cn.fail(err)
	}
	return err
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
