package rpc

import (
	"bytes"
	"io"
	"reflect"
	"strings"
	"testing"

	"github.com/buildbarn/go-xdr/pkg/protocols/rpcv2"

	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

func TestFragments(t *testing.T) {
	long := strings.Repeat("x", 0x1000)
	stream := "\x00\x00\x00\x02ab" + "\x00\x00\x00\x00" + "\x80\x00\x10\x00" + long
	record, err := ReadRecord(strings.NewReader(stream), 0x1002)
	check(t, err)
	if string(record.Bytes) != "ab"+long {
		t.Errorf("got %d bytes", len(record.Bytes))
	}
	_, err = ReadRecord(strings.NewReader(stream), 0x1001)
	expectError(t, err, ErrTooLarge)
	_, err = ReadRecord(strings.NewReader(stream[:20]), MaxRecord)
	expectError(t, err, io.ErrUnexpectedEOF)
}

func TestBuffersWasteLittle(t *testing.T) {
	for size, want := range map[int]int{0: 2048, 2048: 2048, 2049: 3072, 1<<20 + 200: 1<<20 + 1024, 4 << 20: 4<<20 + 1024} {
		if b := GetBuffer(size); len(b.Bytes) != size || cap(b.Bytes) != want {
			t.Errorf("%d bytes got %d in %d", size, len(b.Bytes), cap(b.Bytes))
		}
	}
}

func TestCallHeaderAgreesWithGoXDR(t *testing.T) {
	var body, want bytes.Buffer
	_, err := (&rpcv2.AuthsysParms{Machinename: "fusenfs", Uid: 5, Gid: 6, Gids: []uint32{7, 8}}).WriteTo(&body)
	check(t, err)
	_, err = (&rpcv2.RpcMsg{Xid: 1, Body: &rpcv2.RpcMsgBody_CALL{Cbody: rpcv2.CallBody{
		Rpcvers: 2, Prog: 100003, Vers: 3, Proc: 4, Cred: rpcv2.OpaqueAuth{Flavor: rpcv2.AUTH_SYS, Body: body.Bytes()},
	}}}).WriteTo(&want)
	check(t, err)
	header := CallHeader{XID: 1, RPCVersion: 2, Program: 100003, Version: 3, Procedure: 4, Auth: auth.Plain{Flavor: auth.Sys, Cred: auth.Cred{UID: 5, GID: 6, Groups: []uint32{7, 8}}}}
	var e xdr.Encoder
	if header.Encode(&e); !bytes.Equal(e.Bytes(), want.Bytes()) {
		t.Errorf("got %x, want %x", e.Bytes(), want.Bytes())
	}
	if got := DecodeCall(xdr.NewDecoder(want.Bytes())); !reflect.DeepEqual(got, header) {
		t.Errorf("got %+v", got)
	}
}

type replySpy struct {
	auth.Plain
	auth.Reply
}

func (s *replySpy) Verify(reply auth.Reply) ([]byte, error) {
	s.Reply = reply
	return reply.Results, nil
}

func FuzzStream(f *testing.F) {
	var e xdr.Encoder
	(&CallHeader{Auth: auth.Plain{Flavor: auth.Sys, Cred: auth.Cred{Groups: []uint32{1}}}}).Encode(&e)
	var call bytes.Buffer
	_ = WriteRecord(&call, e.Bytes())
	f.Add(call.Bytes())
	f.Add([]byte("\x00\x00\x00\x04xid!\x80\x00\x00\x0c\x00\x00\x00\x01\x00\x00\x00\x01\x00\x00\x00\x01"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		const limit = 4096
		record, err := ReadRecord(bytes.NewReader(stream), limit)
		if err != nil {
			return
		}
		defer record.Release()
		header := DecodeCall(xdr.NewDecoder(record.Bytes))
		var seen replySpy
		_, _ = new(Client).decodeReply(xdr.NewDecoder(record.Bytes), &seen)
		verifier := seen.Verifier
		if len(record.Bytes) > limit || len(header.Auth.Cred.Groups) > 16 || len(verifier) > auth.MaxBody {
			t.Errorf("a limit was passed: %d bytes, %+v, %x", len(record.Bytes), header, verifier)
		}
	})
}
