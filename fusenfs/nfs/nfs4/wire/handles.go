package wire

import "fusenfs.io/csi/fusenfs/nfs"

type bare struct {
	noArgs
	noResult
}

// The operations that have neither arguments nor a result.
type (
	PutRootFH struct{ bare }
	PutPubFH  struct{ bare }
	SaveFH    struct{ bare }
	RestoreFH struct{ bare }
	LookupP   struct{ bare }
)

// PutFH is PUTFH.
type PutFH struct {
	noResult
	Handle nfs.Handle
}

func (o *PutFH) args(c codec) { c.handle(&o.Handle) }

// GetFH is GETFH.
type GetFH struct {
	noArgs
	Res nfs.Handle
}

func (o *GetFH) result(c codec) { c.handle(&o.Res) }

// Lookup is LOOKUP.
type Lookup struct {
	noResult
	Name string
}

func (o *Lookup) args(c codec) { c.name(&o.Name) }

// The bits of ACCESS.
const (
	AccessRead = 1 << iota
	AccessLookup
	AccessModify
	AccessExtend
	AccessDelete
	AccessExecute
	AccessXattrRead
	AccessXattrWrite
	AccessXattrList
)

// Access is ACCESS.
type Access struct {
	Access uint32
	Res    struct{ Supported, Access uint32 }
}

func (o *Access) args(c codec) { c.uint32(&o.Access) }

func (o *Access) result(c codec) {
	c.uint32(&o.Res.Supported)
	c.uint32(&o.Res.Access)
}

// GetAttr is GETATTR.
type GetAttr struct {
	Request Bitmap
	Res     Attrs
}

func (o *GetAttr) args(c codec)   { c.bitmap(&o.Request) }
func (o *GetAttr) result(c codec) { c.attrs(&o.Res) }

// SetAttr is SETATTR. Res names what was set, also after a failure.
type SetAttr struct {
	StateID StateID
	Attrs   Attrs
	Res     Bitmap
}

func (o *SetAttr) args(c codec) {
	c.stateID(&o.StateID)
	c.attrs(&o.Attrs)
}

func (o *SetAttr) result(c codec)            { c.bitmap(&o.Res) }
func (o *SetAttr) failure(c codec, _ Status) { c.bitmap(&o.Res) }

// Verify is VERIFY.
type Verify struct {
	noResult
	Attrs Attrs
}

func (o *Verify) args(c codec) { c.attrs(&o.Attrs) }

// NVerify is NVERIFY.
type NVerify struct{ Verify }

// SecInfo is SECINFO. Res lists flavors; the details of AuthGSS are dropped when
// decoded, and cannot be encoded.
type SecInfo struct {
	Name string
	Res  []uint32
}

func (o *SecInfo) args(c codec)   { c.name(&o.Name) }
func (o *SecInfo) result(c codec) { array(c, &o.Res, 64, 4, codec.flavor) }

// SecInfoNoName is SECINFO_NO_NAME, with the result of SecInfo.
type SecInfoNoName struct {
	Parent bool
	Res    []uint32
}

func (o *SecInfoNoName) args(c codec)   { c.bool(&o.Parent) }
func (o *SecInfoNoName) result(c codec) { array(c, &o.Res, 64, 4, codec.flavor) }

func (c codec) flavor(v *uint32) {
	if c.uint32(v); c.decoding() && *v == AuthGSS {
		skipOpaque(c.in)
		c.in.Fixed(8)
	}
}
