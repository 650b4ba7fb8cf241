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

func (o *PutFH) args(c Codec) { c.Fields(&o.Handle) }

// GetFH is GETFH.
type GetFH struct {
	noArgs
	Res nfs.Handle
}

func (o *GetFH) result(c Codec) { c.Fields(&o.Res) }

// Lookup is LOOKUP.
type Lookup struct {
	noResult
	Name string
}

func (o *Lookup) args(c Codec) { c.Fields(&o.Name) }

// The bits of ACCESS.
const (
	AccessRead = 1 << iota
	AccessLookup
	AccessModify
	AccessExtend
	AccessDelete
	AccessExecute
)

// Access is ACCESS.
type Access struct {
	Access uint32
	Res    struct{ Supported, Access uint32 }
}

func (o *Access) args(c Codec)   { c.Fields(&o.Access) }
func (o *Access) result(c Codec) { c.Fields(&o.Res.Supported, &o.Res.Access) }

// GetAttr is GETATTR.
type GetAttr struct {
	Request Bitmap
	Res     Attrs
}

func (o *GetAttr) args(c Codec)   { c.Fields(&o.Request) }
func (o *GetAttr) result(c Codec) { c.Fields(&o.Res) }

// SetAttr is SETATTR. Res names what was set, also after a failure.
type SetAttr struct {
	StateID StateID
	Attrs   Attrs
	Res     Bitmap
}

func (o *SetAttr) args(c Codec)              { c.Fields(&o.StateID, &o.Attrs) }
func (o *SetAttr) result(c Codec)            { c.Fields(&o.Res) }
func (o *SetAttr) failure(c Codec, _ Status) { c.Fields(&o.Res) }

// Verify is VERIFY.
type Verify struct {
	noResult
	Attrs Attrs
}

func (o *Verify) args(c Codec) { c.Fields(&o.Attrs) }

// NVerify is NVERIFY.
type NVerify struct{ Verify }

// SecInfo is SECINFO. Res lists flavors; the details of AuthGSS are dropped when
// decoded, and cannot be encoded.
type SecInfo struct {
	Name string
	Res  []uint32
}

func (o *SecInfo) args(c Codec)   { c.Fields(&o.Name) }
func (o *SecInfo) result(c Codec) { Array(c, &o.Res, 64, 4, Codec.flavor) }

// SecInfoNoName is SECINFO_NO_NAME, with the result of SecInfo.
type SecInfoNoName struct {
	Parent bool
	Res    []uint32
}

func (o *SecInfoNoName) args(c Codec)   { c.Fields(&o.Parent) }
func (o *SecInfoNoName) result(c Codec) { Array(c, &o.Res, 64, 4, Codec.flavor) }

func (c Codec) flavor(v *uint32) {
	if c.Fields(v); c.Decoding() && *v == AuthGSS {
		skipOpaque(c.in)
		c.in.Fixed(8)
	}
}
