package wire

import "fusenfs.io/csi/fusenfs/nfs"

// ChangeInfo is change_info4.
type ChangeInfo struct {
	Atomic        bool
	Before, After uint64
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

func (o *Create) args(c Codec) {
	c.Fields((*uint32)(&o.Type))
	switch o.Type {
	case nfs.Symlink:
		c.Fields(&o.Target)
	case nfs.BlockDevice, nfs.CharDevice:
		c.Fields(&o.Device)
	default:
	}
	c.Fields(&o.Name, &o.Attrs)
}

func (o *Create) result(c Codec) { c.Fields(&o.Res.Change, &o.Res.AttrSet) }

// Link is LINK: the saved file gets a name in the current directory.
type Link struct {
	Name string
	Res  ChangeInfo
}

func (o *Link) args(c Codec)   { c.Fields(&o.Name) }
func (o *Link) result(c Codec) { c.Fields(&o.Res) }

// Remove is REMOVE.
type Remove struct {
	Name string
	Res  ChangeInfo
}

func (o *Remove) args(c Codec)   { c.Fields(&o.Name) }
func (o *Remove) result(c Codec) { c.Fields(&o.Res) }

// Rename is RENAME, from the saved directory to the current one.
type Rename struct {
	From, To string
	Res      struct{ From, To ChangeInfo }
}

func (o *Rename) args(c Codec)   { c.Fields(&o.From, &o.To) }
func (o *Rename) result(c Codec) { c.Fields(&o.Res.From, &o.Res.To) }

// ReadLink is READLINK.
type ReadLink struct {
	noArgs
	Res string
}

func (o *ReadLink) result(c Codec) { c.Fields(&o.Res) }
