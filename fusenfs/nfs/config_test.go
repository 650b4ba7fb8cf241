package nfs

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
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
		if call, err := rpc.ReadRecord(conn, rpc.MaxRecord); err == nil {
			var reply xdr.Encoder
			rpc.EncodeAuthError(&reply, rpc.DecodeCall(xdr.NewDecoder(call.Bytes)).XID, rpc.AuthTooWeak)
			_ = rpc.WriteRecord(conn, reply.Bytes())
		}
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
