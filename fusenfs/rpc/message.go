package rpc

import (
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Flavor is a kind of authentication.
type Flavor uint32

// The flavors of RFC 5531, and the probe of RFC 9289.
const (
	AuthNone Flavor = 0
	AuthSys  Flavor = 1
	AuthGSS  Flavor = 6
	AuthTLS  Flavor = 7
)

// ALPN is the protocol name that both ends of a TLS connection must agree on (RFC 9289 section 7.2).
const ALPN = "sunrpc"

// ProtocolVersion is the only version of RPC itself.
const ProtocolVersion = 2

const (
	messageCall, messageReply  = 0, 1
	replyAccepted, replyDenied = 0, 1
	deniedVersion, deniedAuth  = 0, 1

	maxAuthBody    = 400
	maxMachineName = 255
	maxGroups      = 16
	machineName    = "fusenfs"
	startTLS       = "STARTTLS"
)

// CallHeader is what precedes a procedure's arguments.
type CallHeader struct {
	XID                         uint32
	RPCVersion                  uint32 // Encode ignores it
	Program, Version, Procedure uint32
	Flavor                      Flavor
	Cred                        auth.Cred // only with AuthSys
}

// Encode appends the header.
func (h *CallHeader) Encode(e *xdr.Encoder) {
	encodeWords(e, h.XID, messageCall, ProtocolVersion, h.Program, h.Version, h.Procedure, uint32(h.Flavor), 0)
	if h.Flavor == AuthSys {
		start := e.Len()
		groups := h.Cred.Groups[:min(len(h.Cred.Groups), maxGroups)]
		e.Uint32(0) // stamp
		e.String(machineName)
		encodeWords(e, h.Cred.UID, h.Cred.GID, uint32(len(groups)))
		encodeWords(e, groups...)
		e.PatchUint32(start-4, uint32(e.Len()-start))
	}
	encodeWords(e, uint32(AuthNone), 0)
}

// DecodeCall reads a call's header and leaves d at the arguments. If RPCVersion is
// not ProtocolVersion, only XID is valid besides. The caller checks d.Err.
func DecodeCall(d *xdr.Decoder) CallHeader {
	h := CallHeader{XID: d.Uint32()}
	if kind := d.Uint32(); kind != messageCall {
		d.Failf("message type %d is not a call", kind)
	}
	if h.RPCVersion = d.Uint32(); h.RPCVersion != ProtocolVersion {
		return h
	}
	h.Program, h.Version, h.Procedure, h.Flavor = d.Uint32(), d.Uint32(), d.Uint32(), Flavor(d.Uint32())
	if body := xdr.NewDecoder(d.Opaque(maxAuthBody)); h.Flavor == AuthSys {
		body.Uint32() // stamp
		body.Opaque(maxMachineName)
		h.Cred.UID, h.Cred.GID = body.Uint32(), body.Uint32()
		for range body.Count(maxGroups, 4) {
			h.Cred.Groups = append(h.Cred.Groups, body.Uint32())
		}
		if err := body.Err(); err != nil {
			d.Failf("AUTH_SYS credential: %v", err)
		}
	}
	d.Uint32() // the verifier
	d.Opaque(maxAuthBody)
	return h
}

// EncodeSuccess appends the header of a reply whose results follow.
func EncodeSuccess(e *xdr.Encoder, xid uint32) { EncodeRefusal(e, xid, 0) }

// EncodeRefusal appends a whole reply that says why a call was not run.
func EncodeRefusal(e *xdr.Encoder, xid uint32, why Refusal) {
	encodeWords(e, xid, messageReply, replyAccepted, uint32(AuthNone), 0, uint32(why))
}

// EncodeVersionMismatch appends a whole reply that lists the versions of a program.
func EncodeVersionMismatch(e *xdr.Encoder, xid uint32, offered VersionMismatch) {
	EncodeRefusal(e, xid, programMismatch)
	encodeWords(e, offered.Low, offered.High)
}

// EncodeRPCMismatch appends the whole reply to a call whose RPCVersion is wrong.
func EncodeRPCMismatch(e *xdr.Encoder, xid uint32) {
	encodeWords(e, xid, messageReply, replyDenied, deniedVersion, ProtocolVersion, ProtocolVersion)
}

// EncodeAuthError appends a whole reply that rejects a call's credentials.
func EncodeAuthError(e *xdr.Encoder, xid uint32, why AuthError) {
	encodeWords(e, xid, messageReply, replyDenied, deniedAuth, uint32(why))
}

// EncodeStartTLS appends the whole reply to a NULL call with AuthTLS, after which
// the client begins its handshake (RFC 9289 section 4.1).
func EncodeStartTLS(e *xdr.Encoder, xid uint32) {
	encodeWords(e, xid, messageReply, replyAccepted, uint32(AuthNone))
	e.String(startTLS)
	e.Uint32(0)
}

// decodeReply reads a reply's header and leaves d at the results.
func (c *Client) decodeReply(d *xdr.Decoder) (xid uint32, verifier []byte, err error) {
	xid = d.Uint32()
	if kind := d.Uint32(); kind != messageReply {
		d.Failf("message type %d is not a reply", kind)
	}
	if denied := d.Bool(); !denied {
		d.Uint32()
		verifier = d.Opaque(maxAuthBody)
		switch why := Refusal(d.Uint32()); why {
		case 0:
		case programMismatch:
			err = VersionMismatch{Low: d.Uint32(), High: d.Uint32()}
		default:
			err = why
		}
	} else if d.Uint32() == deniedAuth {
		err = rejection{AuthError(d.Uint32()), c.config.Rejected}
	} else {
		err = errRPCMismatch
	}
	if d.Err() != nil {
		err = d.Err()
	}
	return xid, verifier, err
}

func encodeWords(e *xdr.Encoder, words ...uint32) {
	for _, word := range words {
		e.Uint32(word)
	}
}
