package holder

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/internal/fusedev/fusewrite"
)

// patience bounds each request that has no reason to wait.
const patience = 5 * time.Second

type server struct {
	log  *slog.Logger
	mu   sync.Mutex
	held map[string][]int // nil once the holder has stopped
}

// Serve holds descriptors for clients of the socket at path, until ctx ends.
func Serve(ctx context.Context, path string, log *slog.Logger) error {
	listener, err := listen(path)
	if err != nil {
		return fmt.Errorf("listen on %s: %w", path, err)
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	s := &server{log: log, held: map[string][]int{}}
	defer s.stop()
	log.Info("holding", "socket", path)
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return nil
		}
		if err != nil { // such as a lack of descriptors: giving up would put every mount at risk
			log.Error("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go s.serve(ctx, conn)
	}
}

func listen(path string) (*net.UnixListener, error) {
	if err := checkPath(path); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	address := &net.UnixAddr{Net: network, Name: path}
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, errors.New("it exists and is not a socket")
		}
		conn, err := net.DialUnix(network, nil, address)
		if err == nil {
			_ = conn.Close()
			return nil, errors.New("another holder is listening there")
		}
		if !errors.Is(err, unix.ECONNREFUSED) {
			return nil, fmt.Errorf("it may be in use: %w", err)
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	listener, err := net.ListenUnix(network, address)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

func checkPath(path string) error {
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; path == "" || len(path) > limit {
		return fmt.Errorf("the path of a socket must have 1 to %d bytes, not %d", limit, len(path))
	}
	return nil
}

func (s *server) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, descriptors := range s.held {
		CloseAll(descriptors)
	}
	s.held = nil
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
	clientLeft := errors.Is(err, io.EOF) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET)
	if err != nil && !clientLeft && ctx.Err() == nil {
		s.log.Warn("refused a request", "error", err)
		_ = send(conn, message{kind: errorReply, body: []byte(err.Error())})
	}
}

func (s *server) answer(conn *net.UnixConn, request message) error {
	if request.kind == putRequest {
		return s.replace(conn, string(request.body), request.descriptors)
	}
	defer CloseAll(request.descriptors)
	switch request.kind {
	case dropRequest:
		return s.replace(conn, string(request.body), nil)
	case getRequest:
		s.mu.Lock()
		defer s.mu.Unlock()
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

func (s *server) replace(conn *net.UnixConn, key string, descriptors []int) error {
	s.mu.Lock()
	if s.held == nil {
		s.mu.Unlock()
		CloseAll(descriptors)
		return net.ErrClosed
	}
	old := s.held[key]
	delete(s.held, key)
	if len(descriptors) > 0 {
		s.held[key] = descriptors
	}
	s.mu.Unlock()
	CloseAll(old)
	s.log.Debug("changed what is held", "key", key, "descriptors", len(descriptors))
	return send(conn, message{kind: doneReply})
}

func (s *server) list(conn *net.UnixConn) error {
	s.mu.Lock()
	keys := slices.Sorted(maps.Keys(s.held))
	s.mu.Unlock()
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
