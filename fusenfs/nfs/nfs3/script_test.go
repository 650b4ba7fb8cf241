package nfs3

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"

	"github.com/buildbarn/go-xdr/pkg/protocols/nfsv3"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// step is a call that must come next, and its reply, both in another project's encoding.
type step struct {
	proc  procedure
	args  io.WriterTo // nil for any
	reply io.WriterTo
}

// script is a server that follows steps, for the answers that real ones rarely give.
type script struct {
	*client
	t     *testing.T
	ctx   context.Context
	steps chan step
}

func newScript(t *testing.T) *script {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	s := &script{client: newClient(nfs.Config{}), t: t, ctx: t.Context(), steps: make(chan step, 32)}
	s.info.MaxRead = maxTransfer
	served := make(chan struct{})
	go func() {
		defer close(served)
		defer listener.Close()
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			s.serve(conn)
		}
	}()
	s.rpc, err = rpc.Dial(s.ctx, rpc.Config{Host: "127.0.0.1", Port: listener.Addr().(*net.TCPAddr).Port})
	check(t, err)
	t.Cleanup(func() {
		s.Detach()
		<-served
		if len(s.steps) > 0 {
			t.Errorf("%s was never called", (<-s.steps).proc.name)
		}
	})
	return s
}

func (s *script) serve(conn net.Conn) {
	for {
		record, err := rpc.ReadRecord(conn, rpc.MaxRecord)
		if err != nil {
			return
		}
		d, e := xdr.NewDecoder(record.Bytes), &xdr.Encoder{}
		call, next := rpc.DecodeCall(d), step{reply: &bytes.Buffer{}}
		if call.Procedure != 0 && len(s.steps) > 0 {
			next = <-s.steps
		}
		if call.Procedure != next.proc.number {
			s.t.Errorf("procedure %d was called, want %q", call.Procedure, next.proc.name)
		} else if next.args != nil && !bytes.Equal(d.Rest(), s.bytesOf(next.args)) {
			s.t.Errorf("%s has the arguments\n%x, want\n%x", next.proc.name, d.Rest(), s.bytesOf(next.args))
		}
		rpc.EncodeSuccess(e, call.XID)
		if rpc.WriteRecord(conn, e.Bytes(), s.bytesOf(next.reply)) != nil {
			return
		}
	}
}

func (s *script) bytesOf(value io.WriterTo) []byte {
	var buf bytes.Buffer
	if _, err := value.WriteTo(&buf); err != nil {
		s.t.Error(err)
	}
	return buf.Bytes()
}

func (s *script) expect(proc procedure, args, reply io.WriterTo) { s.steps <- step{proc, args, reply} }

func check(t interface{ Fatal(...any) }, err error) {
	if err != nil {
		t.Fatal(err)
	}
}

var (
	noAttr   = &nfsv3.PostOpAttr_FALSE{}
	noChange = nfsv3.WccData{Before: &nfsv3.PreOpAttr_FALSE{}, After: noAttr}
)

func fh(h nfs.Handle) nfsv3.NfsFh3 { return nfsv3.NfsFh3{Data: []byte(h)} }

func refusal(status nfs.Status) io.WriterTo {
	return &nfsv3.Getattr3res_default{Status: nfsv3.Nfsstat3(status)}
}
