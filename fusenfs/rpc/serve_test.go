package rpc

import (
	"bytes"
	"context"
	"sync/atomic"
	"testing"

	"github.com/buildbarn/go-xdr/pkg/protocols/rpcv2"

	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

func programOf(handler Handler) *Program {
	return &Program{Number: 7, Version: 3, Procedures: map[uint32]Handler{1: handler}}
}

func callOf(xid uint32, args string) []byte {
	var e xdr.Encoder
	(&CallHeader{XID: xid, Program: 7, Version: 3, Procedure: 1, Auth: auth.Plain{Flavor: auth.Sys, Cred: auth.Cred{UID: 5}}}).Encode(&e)
	return append(e.Bytes(), args...)
}

func accepted(data rpcv2.AcceptedReplyData) rpcv2.ReplyBody {
	return &rpcv2.ReplyBody_MSG_ACCEPTED{Areply: rpcv2.AcceptedReply{ReplyData: data}}
}

func refused(why rpcv2.AcceptStat) rpcv2.ReplyBody {
	return accepted(&rpcv2.AcceptedReplyData_default{Stat: why})
}

var succeeded = accepted(&rpcv2.AcceptedReplyData_SUCCESS{})

func expectReply(t *testing.T, got []byte, xid uint32, body rpcv2.ReplyBody, results string) {
	t.Helper()
	var want bytes.Buffer
	_, err := (&rpcv2.RpcMsg{Xid: xid, Body: &rpcv2.RpcMsgBody_REPLY{Rbody: body}}).WriteTo(&want)
	check(t, err)
	if want.WriteString(results); !bytes.Equal(got, want.Bytes()) {
		t.Errorf("got %x, want %x", got, want.Bytes())
	}
}

func TestAnswersAgreeWithGoXDR(t *testing.T) {
	program := programOf(func(_ context.Context, call *Request) error {
		if call.Auth.Cred.UID != 5 {
			return SystemError
		}
		return call.Send(call.Reply, call.Args.Rest())
	})
	versions, rpcVersions := &rpcv2.AcceptedReplyData_PROG_MISMATCH{}, &rpcv2.RejectedReply_RPC_MISMATCH{}
	versions.MismatchInfo.Low, versions.MismatchInfo.High = 3, 3
	rpcVersions.MismatchInfo.Low, rpcVersions.MismatchInfo.High = 2, 2
	for name, c := range map[string]struct {
		offset  int // of the word of the call that is changed
		value   uint32
		want    rpcv2.ReplyBody
		results string
	}{
		"good":        {0, 9, succeeded, "args"},
		"RPC version": {8, 3, &rpcv2.ReplyBody_MSG_DENIED{Rreply: rpcVersions}, ""},
		"program":     {12, 8, refused(rpcv2.PROG_UNAVAIL), ""},
		"version":     {16, 4, accepted(versions), ""},
		"NULL":        {20, 0, succeeded, ""},
		"procedure":   {20, 2, refused(rpcv2.PROC_UNAVAIL), ""},
		"flavor":      {24, 6, &rpcv2.ReplyBody_MSG_DENIED{Rreply: &rpcv2.RejectedReply_AUTH_ERROR{Stat: rpcv2.AUTH_BADCRED}}, ""},
		"handler":     {24, 0, refused(rpcv2.SYSTEM_ERR), ""},
	} {
		t.Run(name, func(t *testing.T) {
			call := xdr.NewEncoder(callOf(9, "args"))
			call.PatchUint32(c.offset, c.value)
			var got []byte
			check(t, program.Answer(t.Context(), call.Bytes(), func(reply ...[]byte) error {
				got = append(got, bytes.Join(reply, nil)...)
				return nil
			}))
			expectReply(t, got, 9, c.want, c.results)
		})
	}
	expectError(t, program.Answer(t.Context(), callOf(9, "")[:30], nil), xdr.ErrMalformed)
}

func TestClientWithNoProgramRefusesCalls(t *testing.T) {
	t.Parallel()
	xids := make(chan uint32, 1)
	s := startServer(t, nil, func(c testCall) {
		xids <- c.XID
		_ = WriteRecord(c.conn, callOf(c.XID, "")[:30]) // malformed, which must not cost the connection
		_ = WriteRecord(c.conn, callOf(c.XID, ""))
		echo(c)
	})
	check(t, roundTrip(t.Context(), dial(t, s.config()), 1, 1))
	expectReply(t, <-s.answers, <-xids, refused(rpcv2.PROG_UNAVAIL), "")
}

func TestCallbackMayMakeACall(t *testing.T) {
	t.Parallel()
	s := startServer(t, nil, func(c testCall) {
		if c.Procedure == 2 {
			_ = WriteRecord(c.conn, callOf(9, "args"))
		}
		echo(c)
	})
	var client atomic.Pointer[Client]
	config := s.config()
	config.Callbacks = programOf(func(ctx context.Context, call *Request) error {
		if err := roundTrip(ctx, client.Load(), 1, 1<<20); err != nil {
			return SystemError
		}
		return call.Send(call.Reply, call.Args.Rest())
	})
	client.Store(dial(t, config))
	check(t, client.Load().Do(t.Context(), &Call{Procedure: 2}))
	expectReply(t, <-s.answers, 9, succeeded, "args")
}

func TestCallbacksAreBoundedAndHoldUpNoReply(t *testing.T) {
	t.Parallel()
	config := startServer(t, nil, func(c testCall) {
		for xid := range uint32(10 * MaxCallbacks) {
			_ = WriteRecord(c.conn, callOf(xid, ""))
		}
		echo(c)
	}).config()
	var ended atomic.Int32
	config.Callbacks = programOf(func(ctx context.Context, _ *Request) error {
		<-ctx.Done()
		ended.Add(1)
		return SystemError
	})
	c := dial(t, config)
	check(t, roundTrip(t.Context(), c, 1, 1))
	c.Disconnect() // the bound is the client's, not a connection's
	check(t, roundTrip(t.Context(), c, 2, 2))
	if c.Close(); ended.Load() != MaxCallbacks {
		t.Errorf("%d handlers ran, want %d", ended.Load(), MaxCallbacks)
	}
}
