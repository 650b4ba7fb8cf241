package wire

import "fusenfs.io/csi/fusenfs/nfs"

// ChangeInfo is change_info4.
type ChangeInfo struct {
	Atomic        bool
	Before, After uint64
}

func (c codec) changeInfo(v *ChangeInfo) {
	c.bool(&v.Atomic)
	c.uint64(&v.Before)
	c.uint64(&v.After)
}

// Create is CREATE, which makes all but regular files.
type Create struct {
	Type   nfs.FileType
	Target string // of a symlink
	Device Device
	Name   string
	Attrs  Attrs
	Res    struct {
		Change  ChangeInfo
		AttrSet Bitmap
	}
}

func (o *Create) args(c codec) {
	c.uint32((*uint32)(&o.Type))
	switch o.Type {
	case nfs.Symlink:
		c.name(&o.Target)
	case nfs.BlockDevice, nfs.CharDevice:
		c.device(&o.Device)
	default:
	}
	c.name(&o.Name)
	c.attrs(&o.Attrs)
}

func (o *Create) result(c codec) {
	c.changeInfo(&o.Res.Change)
	c.bitmap(&o.Res.AttrSet)
}

// Link is LINK: the saved file gets a name in the current directory.
type Link struct {
	Name string
	Res  ChangeInfo
}

func (o *Link) args(c codec)   { c.name(&o.Name) }
func (o *Link) result(c codec) { c.changeInfo(&o.Res) }

// Remove is REMOVE.
type Remove struct {
	Name string
	Res  ChangeInfo
}

func (o *Remove) args(c codec)   { c.name(&o.Name) }
func (o *Remove) result(c codec) { c.changeInfo(&o.Res) }

// Rename is RENAME, from the saved directory to the current one.
type Rename struct {
	From, To string
	Res      struct{ From, To ChangeInfo }
}

func (o *Rename) args(c codec) {
	c.name(&o.From)
	c.name(&o.To)
}

func (o *Rename) result(c codec) {
	c.changeInfo(&o.Res.From)
	c.changeInfo(&o.Res.To)
}

// ReadLink is READLINK.
type ReadLink struct {
	noArgs
	Res string
}

func (o *ReadLink) result(c codec) { c.name(&o.Res) }
