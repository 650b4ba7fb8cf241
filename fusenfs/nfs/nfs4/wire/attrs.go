package wire

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Attr is an attribute's number.
type Attr uint32

// The attributes that this package codes (RFC 8881, sections 5.6 and 5.7).
const (
	AttrSupported         Attr = 0
	AttrType              Attr = 1
	AttrFHExpireType      Attr = 2
	AttrChange            Attr = 3
	AttrSize              Attr = 4
	AttrLinkSupport       Attr = 5
	AttrSymlinkSupport    Attr = 6
	AttrNamedAttr         Attr = 7
	AttrFSID              Attr = 8
	AttrUniqueHandles     Attr = 9
	AttrLeaseTime         Attr = 10
	AttrRdattrError       Attr = 11
	AttrACLSupport        Attr = 13
	AttrCanSetTime        Attr = 15
	AttrCaseInsensitive   Attr = 16
	AttrCasePreserving    Attr = 17
	AttrChownRestricted   Attr = 18
	AttrFileHandle        Attr = 19
	AttrFileID            Attr = 20
	AttrFilesAvail        Attr = 21
	AttrFilesFree         Attr = 22
	AttrFilesTotal        Attr = 23
	AttrHomogeneous       Attr = 26
	AttrMaxFileSize       Attr = 27
	AttrMaxLink           Attr = 28
	AttrMaxName           Attr = 29
	AttrMaxRead           Attr = 30
	AttrMaxWrite          Attr = 31
	AttrMode              Attr = 33
	AttrNoTrunc           Attr = 34
	AttrNumLinks          Attr = 35
	AttrOwner             Attr = 36
	AttrOwnerGroup        Attr = 37
	AttrRawDev            Attr = 41
	AttrSpaceAvail        Attr = 42
	AttrSpaceFree         Attr = 43
	AttrSpaceTotal        Attr = 44
	AttrSpaceUsed         Attr = 45
	AttrTimeAccess        Attr = 47
	AttrTimeAccessSet     Attr = 48
	AttrTimeCreate        Attr = 50
	AttrTimeDelta         Attr = 51
	AttrTimeMetadata      Attr = 52
	AttrTimeModify        Attr = 53
	AttrTimeModifySet     Attr = 54
	AttrMountedOnFileID   Attr = 55
	AttrSuppAttrExclCreat Attr = 75
	AttrChangeAttrType    Attr = 79
	AttrXattrSupport      Attr = 82
)

// Attrs is fattr4. Only the fields that Mask names have a meaning.
type Attrs struct {
	Mask Bitmap
	// Undecoded says that the sender included an attribute that this package
	// lacks, which hides the values of all that follow it.
	Undecoded bool

	Supported         Bitmap
	Type              nfs.FileType
	FHExpireType      uint32
	Change            uint64
	Size              uint64
	LinkSupport       bool
	SymlinkSupport    bool
	NamedAttr         bool
	FSID              nfs.FSID
	UniqueHandles     bool
	LeaseTime         uint32
	RdattrError       Status
	ACLSupport        uint32
	CanSetTime        bool
	CaseInsensitive   bool
	CasePreserving    bool
	ChownRestricted   bool
	FileHandle        nfs.Handle
	FileID            uint64
	FilesAvail        uint64
	FilesFree         uint64
	FilesTotal        uint64
	Homogeneous       bool
	MaxFileSize       uint64
	MaxLink           uint32
	MaxName           uint32
	MaxRead           uint64
	MaxWrite          uint64
	Mode              uint32
	NoTrunc           bool
	NumLinks          uint32
	Owner             string
	OwnerGroup        string
	RawDev            Device
	SpaceAvail        uint64
	SpaceFree         uint64
	SpaceTotal        uint64
	SpaceUsed         uint64
	TimeAccess        nfs.Time
	TimeAccessSet     nfs.SetTime
	TimeCreate        nfs.Time
	TimeDelta         nfs.Time
	TimeMetadata      nfs.Time
	TimeModify        nfs.Time
	TimeModifySet     nfs.SetTime
	MountedOnFileID   uint64
	SuppAttrExclCreat Bitmap
	ChangeAttrType    uint32
	XattrSupport      bool
}

// Device is specdata4.
type Device struct{ Major, Minor uint32 }

func (c codec) attrs(a *Attrs) {
	if c.decoding() {
		beyond := decodeBitmap(c.in, &a.Mask)
		values := xdr.NewDecoder(c.in.Opaque(MaxData))
		a.Undecoded = !a.values(codec{in: values}) || beyond
		if err := values.Err(); err != nil {
			c.in.Failf("attributes: %v", err)
		} else if !a.Undecoded && len(values.Rest()) > 0 {
			c.in.Failf("%d bytes follow the last attribute", len(values.Rest()))
		}
		return
	}
	c.bitmap(&a.Mask)
	at := c.out.Encoder.Len()
	c.out.Uint32(0)
	a.values(c)
	c.out.PatchUint32(at, uint32(c.out.Encoder.Len()-at-4))
}

func (a *Attrs) values(c codec) (known bool) {
	for attr := range a.Mask.All() {
		if !a.value(c, attr) {
			return false
		}
	}
	return true
}

func (a *Attrs) value(c codec, attr Attr) (known bool) {
	switch attr {
	case AttrSupported:
		c.bitmap(&a.Supported)
	case AttrType:
		c.uint32((*uint32)(&a.Type))
	case AttrFHExpireType:
		c.uint32(&a.FHExpireType)
	case AttrChange:
		c.uint64(&a.Change)
	case AttrSize:
		c.uint64(&a.Size)
	case AttrLinkSupport:
		c.bool(&a.LinkSupport)
	case AttrSymlinkSupport:
		c.bool(&a.SymlinkSupport)
	case AttrNamedAttr:
		c.bool(&a.NamedAttr)
	case AttrFSID:
		c.fsid(&a.FSID)
	case AttrUniqueHandles:
		c.bool(&a.UniqueHandles)
	case AttrLeaseTime:
		c.uint32(&a.LeaseTime)
	case AttrRdattrError:
		c.uint32((*uint32)(&a.RdattrError))
	case AttrACLSupport:
		c.uint32(&a.ACLSupport)
	case AttrCanSetTime:
		c.bool(&a.CanSetTime)
	case AttrCaseInsensitive:
		c.bool(&a.CaseInsensitive)
	case AttrCasePreserving:
		c.bool(&a.CasePreserving)
	case AttrChownRestricted:
		c.bool(&a.ChownRestricted)
	case AttrFileHandle:
		c.handle(&a.FileHandle)
	case AttrFileID:
		c.uint64(&a.FileID)
	case AttrFilesAvail:
		c.uint64(&a.FilesAvail)
	case AttrFilesFree:
		c.uint64(&a.FilesFree)
	case AttrFilesTotal:
		c.uint64(&a.FilesTotal)
	case AttrHomogeneous:
		c.bool(&a.Homogeneous)
	case AttrMaxFileSize:
		c.uint64(&a.MaxFileSize)
	case AttrMaxLink:
		c.uint32(&a.MaxLink)
	case AttrMaxName:
		c.uint32(&a.MaxName)
	case AttrMaxRead:
		c.uint64(&a.MaxRead)
	case AttrMaxWrite:
		c.uint64(&a.MaxWrite)
	case AttrMode:
		c.uint32(&a.Mode)
	case AttrNoTrunc:
		c.bool(&a.NoTrunc)
	case AttrNumLinks:
		c.uint32(&a.NumLinks)
	case AttrOwner:
		c.string(&a.Owner, MaxOpaque)
	case AttrOwnerGroup:
		c.string(&a.OwnerGroup, MaxOpaque)
	case AttrRawDev:
		c.device(&a.RawDev)
	case AttrSpaceAvail:
		c.uint64(&a.SpaceAvail)
	case AttrSpaceFree:
		c.uint64(&a.SpaceFree)
	case AttrSpaceTotal:
		c.uint64(&a.SpaceTotal)
	case AttrSpaceUsed:
		c.uint64(&a.SpaceUsed)
	case AttrTimeAccess:
		c.time(&a.TimeAccess)
	case AttrTimeAccessSet:
		c.setTime(&a.TimeAccessSet)
	case AttrTimeCreate:
		c.time(&a.TimeCreate)
	case AttrTimeDelta:
		c.time(&a.TimeDelta)
	case AttrTimeMetadata:
		c.time(&a.TimeMetadata)
	case AttrTimeModify:
		c.time(&a.TimeModify)
	case AttrTimeModifySet:
		c.setTime(&a.TimeModifySet)
	case AttrMountedOnFileID:
		c.uint64(&a.MountedOnFileID)
	case AttrSuppAttrExclCreat:
		c.bitmap(&a.SuppAttrExclCreat)
	case AttrChangeAttrType:
		c.uint32(&a.ChangeAttrType)
	case AttrXattrSupport:
		c.bool(&a.XattrSupport)
	default:
		return false
	}
	return true
}

func (c codec) fsid(v *nfs.FSID) {
	c.uint64(&v.Major)
	c.uint64(&v.Minor)
}

func (c codec) device(v *Device) {
	c.uint32(&v.Major)
	c.uint32(&v.Minor)
}

func (c codec) setTime(v *nfs.SetTime) {
	given := !v.Now
	if c.bool(&given); given {
		c.time(&v.Time)
	}
	if c.decoding() {
		v.Now = !given
	}
}
