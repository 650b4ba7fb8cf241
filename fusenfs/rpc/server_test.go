package rpc

import (
	"bytes"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// testServer answers NULL itself, and hands every other call to handle, one at a time on each connection.
type testServer struct {
	listener net.Listener
	answers  chan []byte // to the server's own calls
	accepted atomic.Int32
	deadPort atomic.Int32 // connections from it are closed at once
}

type testCall struct {
	CallHeader
	conn         net.Conn
	record, args []byte
}

func (c testCall) reply(results ...[]byte) {
	var e xdr.Encoder
	EncodeSuccess(&e, c.XID)
	_ = WriteRecord(c.conn, append([][]byte{e.Bytes()}, results...)...)
}

func echo(c testCall) { c.reply(c.args) }

func startServer(t testing.TB, secure *tls.Config, handle func(testCall)) *testServer {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	s := &testServer{listener: listener, answers: make(chan []byte, 1000)}
	var workers sync.WaitGroup
	workers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			s.accepted.Add(1)
			if conn.RemoteAddr().(*net.TCPAddr).Port == int(s.deadPort.Load()) {
				conn.Close()
			}
			workers.Go(func() { s.serve(conn, secure, handle) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		workers.Wait()
	})
	return s
}

func (s *testServer) serve(conn net.Conn, secure *tls.Config, handle func(testCall)) {
	defer conn.Close()
	if secure != nil {
		if AcceptTLS(conn) != nil {
			return
		}
		conn = tls.Server(conn, secure)
	}
	for {
		record, err := ReadRecord(conn, 4<<20)
		if err != nil {
			return
		}
		d := xdr.NewDecoder(record.Bytes)
		call := testCall{CallHeader: DecodeCall(d), conn: conn, record: record.Bytes}
		switch call.args = d.Rest(); {
		case d.Err() != nil:
			s.answers <- bytes.Clone(record.Bytes)
		case call.Procedure == 0:
			call.reply()
		default:
			handle(call)
		}
		record.Release()
	}
}

func (s *testServer) config() Config {
	return Config{Host: "127.0.0.1", Port: s.listener.Addr().(*net.TCPAddr).Port, Program: 100003, Version: 4}
}

func dial(t testing.TB, config Config) *Client {
	t.Helper()
	c, err := Dial(t.Context(), config)
	check(t, err)
	t.Cleanup(c.Close)
	return c
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("it never happened that " + what)
		}
	}
}
