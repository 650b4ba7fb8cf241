package wire

import "fusenfs.io/csi/fusenfs/nfs"

// maxXattrNames is more than fit in the 64 KiB that Linux allows a file's names.
const maxXattrNames = 1 << 14

// GetXattr is GETXATTR.
type GetXattr struct {
	Name string
	Res  []byte
}

func (o *GetXattr) args(c codec)   { c.name(&o.Name) }
func (o *GetXattr) result(c codec) { c.bulk(&o.Res) }

// SetXattr is SETXATTR.
type SetXattr struct {
	Mode  nfs.XattrMode
	Name  string
	Value []byte
	Res   ChangeInfo
}

func (o *SetXattr) args(c codec) {
	c.uint32((*uint32)(&o.Mode))
	c.name(&o.Name)
	c.bulk(&o.Value)
}

func (o *SetXattr) result(c codec) { c.changeInfo(&o.Res) }

// ListXattrs is LISTXATTRS.
type ListXattrs struct {
	Cookie   uint64
	MaxCount uint32
	Res      struct {
		Cookie uint64
		Names  []string
		EOF    bool
	}
}

func (o *ListXattrs) args(c codec) {
	c.uint64(&o.Cookie)
	c.uint32(&o.MaxCount)
}

func (o *ListXattrs) result(c codec) {
	c.uint64(&o.Res.Cookie)
	array(c, &o.Res.Names, maxXattrNames, 4, codec.name)
	c.bool(&o.Res.EOF)
}

// RemoveXattr is REMOVEXATTR.
type RemoveXattr struct {
	Name string
	Res  ChangeInfo
}

func (o *RemoveXattr) args(c codec)   { c.name(&o.Name) }
func (o *RemoveXattr) result(c codec) { c.changeInfo(&o.Res) }
