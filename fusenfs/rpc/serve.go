package rpc

import (
	"context"

	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Program answers the calls of one version of a program, on a server's connection or a client's.
type Program struct {
	Number, Version uint32
	Procedures      map[uint32]Handler // all but NULL
}

// Handler runs one call. It returns the result of call.Send, or else a Refusal, which is sent for it.
type Handler func(ctx context.Context, call *Request) error

// Request is an incoming call. Its memory is valid until its Handler returns.
type Request struct {
	CallHeader
	Args xdr.Decoder
	Size int // of the whole call
	// Reply is the header of a successful reply, with room to append results.
	Reply []byte
	// Send writes Reply and the results, in any pieces, without keeping them.
	Send func(reply ...[]byte) error
}

// Answer runs the call in record and gives the reply to send. A nil Program refuses every call.
// After an error, which is send's or says that record is no call, the peer has no reply.
func (p *Program) Answer(ctx context.Context, record []byte, send func(...[]byte) error) error {
	call := &Request{Args: *xdr.NewDecoder(record), Size: len(record), Send: send}
	if call.CallHeader = DecodeCall(&call.Args); call.Args.Err() != nil {
		return call.Args.Err()
	}
	space := GetBuffer(2 << 10)
	defer space.Release()
	e := xdr.NewEncoder(space.Bytes[:0])
	EncodeSuccess(e, call.XID)
	call.Reply = e.Bytes()
	err := p.dispatch(ctx, call)
	if refusal := encodeRefusal(call.XID, err); refusal != nil {
		return send(refusal)
	}
	return err
}

func (p *Program) dispatch(ctx context.Context, call *Request) error {
	switch {
	case call.RPCVersion != protocolVersion:
		return rpcMismatch{}
	case call.Auth.Flavor != auth.None && call.Auth.Flavor != auth.Sys:
		return AuthBadCred
	case p == nil || call.Program != p.Number:
		return ProgramUnavailable
	case call.Version != p.Version:
		return VersionMismatch{Low: p.Version, High: p.Version}
	case call.Procedure == procNull:
		return call.Send(call.Reply)
	case p.Procedures[call.Procedure] == nil:
		return ProcedureUnavailable
	}
	return p.Procedures[call.Procedure](ctx, call)
}
