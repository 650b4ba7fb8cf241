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

func (c Codec) attrs(a *Attrs) {
	if c.Decoding() {
		beyond := decodeBitmap(c.in, &a.Mask)
		values := xdr.NewDecoder(c.in.Opaque(MaxData))
		a.Undecoded = !a.values(Codec{in: values}) || beyond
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

func (a *Attrs) values(c Codec) (known bool) {
	fields := [32 * len(Bitmap{})]any{
		AttrSupported:         &a.Supported,
		AttrType:              (*uint32)(&a.Type),
		AttrFHExpireType:      &a.FHExpireType,
		AttrChange:            &a.Change,
		AttrSize:              &a.Size,
		AttrLinkSupport:       &a.LinkSupport,
		AttrSymlinkSupport:    &a.SymlinkSupport,
		AttrNamedAttr:         &a.NamedAttr,
		AttrFSID:              &a.FSID,
		AttrUniqueHandles:     &a.UniqueHandles,
		AttrLeaseTime:         &a.LeaseTime,
		AttrRdattrError:       (*uint32)(&a.RdattrError),
		AttrACLSupport:        &a.ACLSupport,
		AttrCanSetTime:        &a.CanSetTime,
		AttrCaseInsensitive:   &a.CaseInsensitive,
		AttrCasePreserving:    &a.CasePreserving,
		AttrChownRestricted:   &a.ChownRestricted,
		AttrFileHandle:        &a.FileHandle,
		AttrFileID:            &a.FileID,
		AttrFilesAvail:        &a.FilesAvail,
		AttrFilesFree:         &a.FilesFree,
		AttrFilesTotal:        &a.FilesTotal,
		AttrHomogeneous:       &a.Homogeneous,
		AttrMaxFileSize:       &a.MaxFileSize,
		AttrMaxLink:           &a.MaxLink,
		AttrMaxName:           &a.MaxName,
		AttrMaxRead:           &a.MaxRead,
		AttrMaxWrite:          &a.MaxWrite,
		AttrMode:              &a.Mode,
		AttrNoTrunc:           &a.NoTrunc,
		AttrNumLinks:          &a.NumLinks,
		AttrOwner:             (*opaque)(&a.Owner),
		AttrOwnerGroup:        (*opaque)(&a.OwnerGroup),
		AttrRawDev:            &a.RawDev,
		AttrSpaceAvail:        &a.SpaceAvail,
		AttrSpaceFree:         &a.SpaceFree,
		AttrSpaceTotal:        &a.SpaceTotal,
		AttrSpaceUsed:         &a.SpaceUsed,
		AttrTimeAccess:        &a.TimeAccess,
		AttrTimeAccessSet:     &a.TimeAccessSet,
		AttrTimeCreate:        &a.TimeCreate,
		AttrTimeDelta:         &a.TimeDelta,
		AttrTimeMetadata:      &a.TimeMetadata,
		AttrTimeModify:        &a.TimeModify,
		AttrTimeModifySet:     &a.TimeModifySet,
		AttrMountedOnFileID:   &a.MountedOnFileID,
		AttrSuppAttrExclCreat: &a.SuppAttrExclCreat,
		AttrChangeAttrType:    &a.ChangeAttrType,
		AttrXattrSupport:      &a.XattrSupport,
	}
	for attr := range a.Mask.All() {
		if fields[attr] == nil {
			return false
		}
		c.Fields(fields[attr])
	}
	return true
}

func (c Codec) setTime(v *nfs.SetTime) {
	given := !v.Now
	if c.scalars(&given); given {
		c.time(&v.Time)
	}
	if c.Decoding() {
		v.Now = !given
	}
}
