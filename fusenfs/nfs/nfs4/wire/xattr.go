package wire

import "fusenfs.io/csi/fusenfs/nfs"

// maxXattrNames is more than fit in the 64 KiB that Linux allows a file's names.
const maxXattrNames = 1 << 14

// GetXattr is GETXATTR.
type GetXattr struct {
	Name string
	Res  []byte
}

func (o *GetXattr) args(c Codec)   { c.Fields(&o.Name) }
func (o *GetXattr) result(c Codec) { c.Fields(&o.Res) }

// SetXattr is SETXATTR.
type SetXattr struct {
	Mode  nfs.XattrMode
	Name  string
	Value []byte
	Res   ChangeInfo
}

func (o *SetXattr) args(c Codec)   { c.Fields((*uint32)(&o.Mode), &o.Name, &o.Value) }
func (o *SetXattr) result(c Codec) { c.Fields(&o.Res) }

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

func (o *ListXattrs) args(c Codec) { c.Fields(&o.Cookie, &o.MaxCount) }

func (o *ListXattrs) result(c Codec) {
	c.Fields(&o.Res.Cookie)
	Array(c, &o.Res.Names, maxXattrNames, 4, field)
	c.Fields(&o.Res.EOF)
}

// RemoveXattr is REMOVEXATTR.
type RemoveXattr struct {
	Name string
	Res  ChangeInfo
}

func (o *RemoveXattr) args(c Codec)   { c.Fields(&o.Name) }
func (o *RemoveXattr) result(c Codec) { c.Fields(&o.Res) }
