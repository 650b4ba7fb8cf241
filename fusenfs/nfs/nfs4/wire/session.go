package wire

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// SessionID is sessionid4.
type SessionID [16]byte

// Flags of EXCHANGE_ID.
const (
	ExchangeUseNonPNFS      = 0x00010000
	ExchangeUpdateConfirmed = 0x40000000
	ExchangeConfirmed       = 0x80000000
)

// Kinds of state protection.
const (
	ProtectNone = iota
	ProtectMachineCred
	ProtectSSV
)

// ExchangeID is EXCHANGE_ID. It is encoded, and its result coded, only with ProtectNone.
type ExchangeID struct {
	Verifier nfs.Verifier
	Owner    string
	Flags    uint32
	Protect  uint32
	Res      struct {
		ClientID     uint64
		Sequence     uint32
		Flags        uint32
		OwnerMinorID uint64
		OwnerMajorID string
		Scope        string
	}
}

func (o *ExchangeID) args(c Codec) {
	c.Fields(&o.Verifier, (*opaque)(&o.Owner), &o.Flags, &o.Protect)
	if c.Decoding() && o.Protect != ProtectNone {
		skipProtection(c, o.Protect)
	}
	c.ignored(1, skipImplementation)
}

func (o *ExchangeID) result(c Codec) {
	c.Fields(&o.Res.ClientID, &o.Res.Sequence, &o.Res.Flags)
	var protect uint32
	if c.Fields(&protect); protect != ProtectNone {
		c.refuse("state protection", protect)
	}
	c.Fields(&o.Res.OwnerMinorID, (*opaque)(&o.Res.OwnerMajorID), (*opaque)(&o.Res.Scope))
	c.ignored(1, skipImplementation)
}

func skipProtection(c Codec, protect uint32) {
	c.ignored(maxBitmapWords, skipWord)
	c.ignored(maxBitmapWords, skipWord)
	if protect == ProtectSSV {
		c.ignored(MaxOpaque, skipOpaque)
		c.ignored(MaxOpaque, skipOpaque)
		c.in.Fixed(8)
	} else if protect != ProtectMachineCred {
		c.refuse("state protection", protect)
	}
}

func skipImplementation(d *xdr.Decoder) {
	skipOpaque(d)
	skipOpaque(d)
	d.Fixed(12)
}

// Channel is channel_attrs4.
type Channel struct {
	HeaderPad, MaxRequest, MaxResponse, MaxResponseCached, MaxOps, MaxRequests uint32
}

func (c Codec) channel(v *Channel) {
	c.scalars(&v.HeaderPad, &v.MaxRequest, &v.MaxResponse, &v.MaxResponseCached, &v.MaxOps, &v.MaxRequests)
	c.ignored(1, skipWord)
}

// RPC authentication flavors.
const (
	AuthNone = 0
	AuthSys  = 1
	AuthGSS  = 6
)

// CreateSession is CREATE_SESSION. Callback security is sent as AUTH_NONE, and dropped when decoded.
type CreateSession struct {
	ClientID        uint64
	Sequence, Flags uint32
	Fore, Back      Channel
	CallbackProgram uint32
	Res             struct {
		Session         SessionID
		Sequence, Flags uint32
		Fore, Back      Channel
	}
}

func (o *CreateSession) args(c Codec) {
	c.Fields(&o.ClientID, &o.Sequence, &o.Flags, &o.Fore, &o.Back, &o.CallbackProgram)
	if c.Decoding() {
		c.ignored(16, skipCallbackSecurity)
	} else {
		c.out.Uint32(1)
		c.out.Uint32(AuthNone)
	}
}

func skipCallbackSecurity(d *xdr.Decoder) {
	switch flavor := d.Uint32(); flavor {
	case AuthNone:
	case AuthSys:
		d.Uint32()
		skipOpaque(d)
		d.Fixed(8)
		d.Fixed(4 * d.Count(16, 4))
	case AuthGSS:
		d.Uint32()
		skipOpaque(d)
		skipOpaque(d)
	default:
		d.Failf("%d is not a callback flavor", flavor)
	}
}

func (o *CreateSession) result(c Codec) {
	c.Fields(&o.Res.Session, &o.Res.Sequence, &o.Res.Flags, &o.Res.Fore, &o.Res.Back)
}

// Status flags of SEQUENCE (RFC 8881, section 18.46.3).
const (
	StatusExpiredAllStateRevoked  = 0x008
	StatusExpiredSomeStateRevoked = 0x010
	StatusAdminStateRevoked       = 0x020
	StatusRestartReclaimNeeded    = 0x100
)

// Sequence is SEQUENCE.
type Sequence struct {
	Session                     SessionID
	Sequence, Slot, HighestSlot uint32
	CacheThis                   bool
	Res                         struct {
		Session                                        SessionID
		Sequence, Slot, HighestSlot, TargetHighestSlot uint32
		Flags                                          uint32
	}
}

func (o *Sequence) args(c Codec) {
	c.Fields(&o.Session, &o.Sequence, &o.Slot, &o.HighestSlot, &o.CacheThis)
}

func (o *Sequence) result(c Codec) {
	c.Fields(&o.Res.Session, &o.Res.Sequence, &o.Res.Slot, &o.Res.HighestSlot, &o.Res.TargetHighestSlot, &o.Res.Flags)
}

// Directions of a Binding. The last two occur only in arguments.
const (
	BindFore       = 1
	BindBack       = 2
	BindForeOrBoth = 3
	BindBackOrBoth = 7
)

// Binding is both the argument and the result of BIND_CONN_TO_SESSION.
type Binding struct {
	Session   SessionID
	Direction uint32
	RDMA      bool
}

// BindConnToSession is BIND_CONN_TO_SESSION.
type BindConnToSession struct {
	Binding
	Res Binding
}

func (o *BindConnToSession) args(c Codec)   { c.Fields(&o.Binding) }
func (o *BindConnToSession) result(c Codec) { c.Fields(&o.Res) }

// DestroySession is DESTROY_SESSION.
type DestroySession struct {
	noResult
	Session SessionID
}

func (o *DestroySession) args(c Codec) { c.Fields(&o.Session) }

// DestroyClientID is DESTROY_CLIENTID.
type DestroyClientID struct {
	noResult
	ClientID uint64
}

func (o *DestroyClientID) args(c Codec) { c.Fields(&o.ClientID) }

// ReclaimComplete is RECLAIM_COMPLETE.
type ReclaimComplete struct {
	noResult
	OneFS bool
}

func (o *ReclaimComplete) args(c Codec) { c.Fields(&o.OneFS) }
