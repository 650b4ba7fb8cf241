package server

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/rpc"
)

type connection struct {
	*Server
	socket net.Conn
	reader *bufio.Reader

	writing sync.Mutex
	stream  net.Conn // the socket, or TLS over it
}

func (s *Server) serve(ctx context.Context, socket net.Conn) {
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	c := &connection{Server: s, socket: socket, stream: socket}
	err := socket.SetDeadline(time.Now().Add(greetingTimeout))
	if err == nil && s.tls != nil {
		// No call but the probe is ever run in plain text.
		if err = rpc.AcceptTLS(socket); err == nil {
			secure := tls.Server(socket, s.tls)
			c.stream, err = secure, secure.HandshakeContext(ctx)
		}
		if err != nil {
			defer linger(socket)
		}
	}
	if err == nil {
		err = c.run(ctx)
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, net.ErrClosed) && ctx.Err() == nil {
		s.refusals.add(socket, err)
	}
}

// linger lets a refused peer read why. Closing over unread input would reset the connection instead.
func linger(socket net.Conn) {
	_ = socket.(*net.TCPConn).CloseWrite()
	_ = socket.SetReadDeadline(time.Now().Add(time.Second))
	_, _ = io.CopyN(io.Discard, socket, 64<<10)
}

// received is a call that has been read, and its share of requestBytes.
type received struct {
	record *rpc.Buffer
	weight int64
}

// run starts workers as calls overlap, and keeps them: a goroutine for each call would regrow its stack.
func (c *connection) run(ctx context.Context) error {
	c.reader = bufio.NewReaderSize(c.stream, 16<<10)
	var workers errgroup.Group
	workers.SetLimit(maxRequestsPerConn)
	defer func() { _ = workers.Wait() }()
	calls := make(chan received)
	defer close(calls)
	for {
		next, err := c.readCall(ctx)
		if err != nil {
			return err
		}
		select {
		case calls <- next:
		default:
			workers.TryGo(func() error { c.work(ctx, calls); return nil })
			calls <- next
		}
	}
}

func (c *connection) work(ctx context.Context, calls <-chan received) {
	send := c.send
	for next := range calls {
		if err := c.program.Answer(ctx, next.record.Bytes, send); err != nil {
			c.log.Debug("closing a connection", "peer", c.socket.RemoteAddr().String(), "why", err)
			_ = c.socket.Close()
		}
		next.record.Release()
		c.requestBytes.Release(next.weight)
	}
}

func (c *connection) readCall(ctx context.Context) (next received, err error) {
	mark, err := c.reader.Peek(4)
	if err != nil {
		return next, err
	}
	// The mark of a last fragment has the top bit set. Any other wraps around, and is charged in full.
	next.weight = int64(min(binary.BigEndian.Uint32(mark)-1<<31, rpc.MaxRecord)) + 8<<10
	if err := c.requestBytes.Acquire(ctx, next.weight); err != nil {
		return next, err
	}
	_ = c.socket.SetReadDeadline(time.Now().Add(transferTimeout))
	if next.record, err = rpc.ReadRecord(c.reader, rpc.MaxRecord); err != nil {
		c.requestBytes.Release(next.weight)
	}
	_ = c.socket.SetReadDeadline(time.Time{})
	return next, err
}

func (c *connection) send(parts ...[]byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	_ = c.socket.SetWriteDeadline(time.Now().Add(transferTimeout))
	return rpc.WriteRecord(c.stream, parts...)
}
