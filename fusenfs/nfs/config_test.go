package nfs

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
)

func TestWhatProgramsSeeOfTransportErrors(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		conn, err := listener.Accept()
		if listener.Close(); err != nil {
			return
		}
		defer conn.Close()
		_ = rpc.AcceptTLS(conn) // which rejects plain text
	}()
	config := Config{Source: options.Source{Server: "127.0.0.1"}, Options: options.Mount{Port: listener.Addr().(*net.TCPAddr).Port}}.RPC(4)

	_, err = rpc.Dial(t.Context(), config)
	if !errors.Is(err, rpc.AuthTooWeak) || !errors.Is(err, ErrAccess) || Errno(err) != syscall.EACCES {
		t.Errorf("rejected credentials gave %q, and %v", err, Errno(err))
	}
	_, err = rpc.Dial(t.Context(), config)
	if !errors.Is(err, syscall.ECONNREFUSED) || Errno(err) != syscall.EIO {
		t.Errorf("a refused connection gave %q, and %v", err, Errno(err))
	}
}
