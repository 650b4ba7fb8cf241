package wire

import "fusenfs.io/csi/fusenfs/nfs"

// StateID is stateid4. The zero value is the anonymous stateid.
type StateID struct {
	Seq   uint32
	Other [12]byte
}

// The other special stateids (RFC 8881, section 8.2.3).
var (
	CurrentStateID = StateID{Seq: 1}
	InvalidStateID = StateID{Seq: ^uint32(0)}
	BypassStateID  = StateID{Seq: ^uint32(0), Other: [12]byte{255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255}}
)

func (c codec) stateID(v *StateID) {
	c.uint32(&v.Seq)
	c.fixed(v.Other[:])
}

// Owner is state_owner4. A server ignores the ClientID of an argument.
type Owner struct {
	ClientID uint64
	Name     string
}

func (c codec) owner(v *Owner) {
	c.uint64(&v.ClientID)
	c.string(&v.Name, MaxOpaque)
}

// seqID is an owner's sequence number, which sessions made obsolete.
func (c codec) seqID() { c.uint32(new(uint32)) }

// The bits of share_access and share_deny.
const (
	ShareRead        = 0x0001
	ShareWrite       = 0x0002
	ShareBoth        = 0x0003
	WantMask         = 0xff00
	WantNoDelegation = 0x0400
)

// The values of Open.Mode.
const (
	Unchecked = iota
	Guarded
	Exclusive
	Exclusive41
)

// The values of Open.Claim.
const (
	ClaimNull = iota
	ClaimPrevious
	ClaimDelegateCurrent
	ClaimDelegatePrevious
	ClaimFH
	ClaimDelegateCurrentFH
	ClaimDelegatePreviousFH
)

// The bits of an OPEN's result flags.
const (
	OpenLocktypePOSIX    = 0x04
	OpenPreserveUnlinked = 0x08
)

// The kinds of delegation. Only the two that grant nothing can be encoded.
const (
	DelegateNone = iota
	DelegateRead
	DelegateWrite
	DelegateNoneExt
)

// Reasons that go with DelegateNoneExt.
const (
	WhyNotWanted = iota
	WhyContention
	WhyResource
	WhyNotSupported
)

// Open is OPEN.
type Open struct {
	Access, Deny uint32
	Owner        Owner

	Create   bool
	Mode     uint32
	Attrs    Attrs        // unless Mode is Exclusive
	Verifier nfs.Verifier // if Mode is Exclusive or Exclusive41

	Claim        uint32
	Name         string  // for ClaimNull, ClaimDelegateCurrent and ClaimDelegatePrevious
	DelegateType uint32  // for ClaimPrevious
	Delegation   StateID // for ClaimDelegateCurrent and ClaimDelegateCurrentFH

	Res struct {
		StateID      StateID
		Change       ChangeInfo
		Flags        uint32
		AttrSet      Bitmap
		DelegateType uint32
		Why          uint32
	}
}

func (o *Open) args(c codec) {
	c.seqID()
	c.uint32(&o.Access)
	c.uint32(&o.Deny)
	c.owner(&o.Owner)
	if c.bool(&o.Create); o.Create {
		o.createHow(c)
	}
	switch c.uint32(&o.Claim); o.Claim {
	case ClaimNull, ClaimDelegatePrevious:
		c.name(&o.Name)
	case ClaimPrevious:
		c.uint32(&o.DelegateType)
	case ClaimDelegateCurrent:
		c.stateID(&o.Delegation)
		c.name(&o.Name)
	case ClaimDelegateCurrentFH:
		c.stateID(&o.Delegation)
	case ClaimFH, ClaimDelegatePreviousFH:
	default:
		c.refuse("open claim", o.Claim)
	}
}

func (o *Open) createHow(c codec) {
	switch c.uint32(&o.Mode); o.Mode {
	case Unchecked, Guarded:
		c.attrs(&o.Attrs)
	case Exclusive:
		c.fixed(o.Verifier[:])
	case Exclusive41:
		c.fixed(o.Verifier[:])
		c.attrs(&o.Attrs)
	default:
		c.refuse("create mode", o.Mode)
	}
}

func (o *Open) result(c codec) {
	c.stateID(&o.Res.StateID)
	c.changeInfo(&o.Res.Change)
	c.uint32(&o.Res.Flags)
	c.bitmap(&o.Res.AttrSet)
	switch c.uint32(&o.Res.DelegateType); o.Res.DelegateType {
	case DelegateNone:
	case DelegateNoneExt:
		if c.uint32(&o.Res.Why); o.Res.Why == WhyContention || o.Res.Why == WhyResource {
			c.bool(new(bool))
		}
	case DelegateRead, DelegateWrite:
		if c.decoding() {
			skipDelegation(c, o.Res.DelegateType == DelegateWrite)
		}
	default:
		c.refuse("delegation type", o.Res.DelegateType)
	}
}

func skipDelegation(c codec, write bool) {
	const stateIDAndRecall, spaceLimit, aceWords = 20, 12, 12
	c.in.Fixed(stateIDAndRecall)
	if write {
		c.in.Fixed(spaceLimit)
	}
	c.in.Fixed(aceWords)
	skipOpaque(c.in)
}

// OpenDowngrade is OPEN_DOWNGRADE.
type OpenDowngrade struct {
	StateID      StateID
	Access, Deny uint32
	Res          StateID
}

func (o *OpenDowngrade) args(c codec) {
	c.stateID(&o.StateID)
	c.seqID()
	c.uint32(&o.Access)
	c.uint32(&o.Deny)
}

func (o *OpenDowngrade) result(c codec) { c.stateID(&o.Res) }

// Close is CLOSE.
type Close struct {
	StateID StateID
	Res     StateID
}

func (o *Close) args(c codec) {
	c.seqID()
	c.stateID(&o.StateID)
}

func (o *Close) result(c codec) { c.stateID(&o.Res) }

// MaxTestStateIDs is the most stateids in one TEST_STATEID.
const MaxTestStateIDs = 1024

// TestStateID is TEST_STATEID.
type TestStateID struct {
	StateIDs []StateID
	Res      []Status
}

func (o *TestStateID) args(c codec) { array(c, &o.StateIDs, MaxTestStateIDs, 16, codec.stateID) }

func (o *TestStateID) result(c codec) {
	array(c, &o.Res, MaxTestStateIDs, 4, func(c codec, v *Status) { c.uint32((*uint32)(v)) })
}

// FreeStateID is FREE_STATEID.
type FreeStateID struct {
	noResult
	StateID StateID
}

func (o *FreeStateID) args(c codec) { c.stateID(&o.StateID) }
