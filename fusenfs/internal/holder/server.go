package holder

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/internal/fusedev/fusewrite"
)

// patience bounds each request that has no reason to wait.
const patience = 5 * time.Second

type server struct {
	Config
	socket socket
	close  func() // closes socket and its connections

	mu   sync.Mutex
	held map[string][]int // nil once the holder has stopped
}

func (s *server) accept(ctx context.Context, listener socket) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // such as a lack of descriptors: giving up would put every mount at risk
			s.Log.Error("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go s.serve(ctx, conn)
	}
}

func (s *server) serve(ctx context.Context, conn *net.UnixConn) {
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(patience))

	err := checkPeer(conn)
	if err == nil {
		var request message
		if request, err = receive(conn); err == nil {
			err = s.answer(conn, request)
		}
	}
	if err != nil && !hungUp(err) && !errors.Is(err, net.ErrClosed) && ctx.Err() == nil {
		s.Log.Warn("refused a request", "error", err)
		_ = send(conn, message{kind: errorReply, body: []byte(err.Error())})
	}
}

func (s *server) answer(conn *net.UnixConn, request message) error {
	if request.kind == putRequest {
		return s.put(conn, string(request.body), request.descriptors)
	}
	defer CloseAll(request.descriptors)
	switch request.kind {
	case dropRequest:
		return s.put(conn, string(request.body), nil)
	case getRequest:
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.held == nil {
			return net.ErrClosed
		}
		return send(conn, message{kind: doneReply, descriptors: s.held[string(request.body)]})
	case listRequest:
		return s.list(conn)
	case writeRequest:
		return write(conn, request)
	case watchRequest:
		_ = conn.SetDeadline(time.Time{})
		if err := send(conn, message{kind: doneReply}); err != nil {
			return err
		}
		_, err := conn.Read(make([]byte, 1))
		return err
	}
	return fmt.Errorf("unknown request %q", byte(request.kind))
}

func (s *server) put(conn *net.UnixConn, key string, descriptors []int) error {
	if !s.replace(key, descriptors) {
		return net.ErrClosed
	}
	return send(conn, message{kind: doneReply})
}

// replace reports false if the holder has stopped.
func (s *server) replace(key string, descriptors []int) bool {
	s.mu.Lock()
	if s.held == nil {
		s.mu.Unlock()
		CloseAll(descriptors)
		return false
	}
	old := s.held[key]
	delete(s.held, key)
	if len(descriptors) > 0 {
		s.held[key] = descriptors
	}
	s.mu.Unlock()
	CloseAll(old)
	s.Log.Debug("changed what is held", "key", key, "descriptors", len(descriptors))
	return true
}

func (s *server) list(conn *net.UnixConn) error {
	s.mu.Lock()
	keys, stopped := slices.Sorted(maps.Keys(s.held)), s.held == nil
	s.mu.Unlock()
	if stopped { // an empty list would hide what a successor has
		return net.ErrClosed
	}
	for _, key := range keys {
		if err := send(conn, message{kind: keyReply, body: []byte(key)}); err != nil {
			return err
		}
	}
	return send(conn, message{kind: doneReply})
}

// write may wait for as long as the client is down.
func write(conn *net.UnixConn, request message) error {
	if len(request.descriptors) != 1 {
		return fmt.Errorf("a write takes one descriptor, not %d", len(request.descriptors))
	}
	_ = conn.SetDeadline(time.Time{})
	err := fusewrite.Message(request.descriptors[0], request.body)
	errno, _ := errors.AsType[syscall.Errno](err)
	return send(conn, message{kind: doneReply, body: binary.LittleEndian.AppendUint32(nil, uint32(errno))})
}
