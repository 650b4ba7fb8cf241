package fs

import (
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// blockSize is st_blksize, from which programs size their buffers.
const blockSize = 128 << 10

var typeBits = map[nfs.FileType]uint32{
	nfs.Regular:     syscall.S_IFREG,
	nfs.Directory:   syscall.S_IFDIR,
	nfs.BlockDevice: syscall.S_IFBLK,
	nfs.CharDevice:  syscall.S_IFCHR,
	nfs.Symlink:     syscall.S_IFLNK,
	nfs.Socket:      syscall.S_IFSOCK,
	nfs.FIFO:        syscall.S_IFIFO,
}

// GetAttr answers stat.
func (fs *FS) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	c, n := fs.begin(cancel, &in.InHeader), fs.nodes.get(in.NodeId)
	// Only the server can give buffered writes their mtime. The kernel names a
	// descriptor when it asks for a read or a seek, which want just the size.
	if f := n.openFile(); f != nil && in.Flags()&fuse.FUSE_GETATTR_FH == 0 {
		if err := f.send(c); err != nil {
			return c.status(err)
		}
	}
	attr, err := c.freshAttr(n)
	if err != nil {
		return c.status(err)
	}
	lifetime, err := c.describe(n, attr, &out.Attr)
	out.SetTimeout(lifetime)
	return c.status(err)
}

// describe fills in what the kernel is told of a node, and returns how long it may keep that.
func (c call) describe(n *node, attr nfs.Attr, out *fuse.Attr) (time.Duration, error) {
	fs := c.fs
	owner, err := c.ownerOf(n, attr)
	if err != nil {
		return 0, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	cache := fs.cacheOf(n)
	if cache.attr.Type != 0 {
		attr = cache.attr // a write may have been committed while the owner was read
	}
	lifetime := fs.lifetime(&attr) - cache.askedAt.age()
	if f := n.file; f != nil {
		attr.Size = max(attr.Size, f.queue.end)
		if f.hidden != nil && attr.Nlink > 0 {
			attr.Nlink--
		}
		if f.queue.sent < len(f.queue.extents) || len(f.queue.inFlight) > 0 {
			lifetime = 0
		}
		if f.pagesOutdated {
			f.pagesOutdated = false
			c.afterReply(func() { go fs.invalidateData(f) })
		}
	}
	*out = fuse.Attr{
		Ino:     attr.FileID,
		Size:    attr.Size,
		Blocks:  (attr.Used + 511) / 512,
		Mode:    typeBits[attr.Type] | owner.Mode,
		Nlink:   attr.Nlink,
		Owner:   fuse.Owner{Uid: fs.namespace.ShowUID(owner.UID), Gid: fs.namespace.ShowGID(owner.GID)},
		Rdev:    attr.RdevMinor&0xff | attr.RdevMajor<<8 | attr.RdevMinor&^0xff<<12,
		Blksize: blockSize,
		Atime:   uint64(attr.Atime.Sec), Atimensec: attr.Atime.Nsec,
		Mtime: uint64(attr.Mtime.Sec), Mtimensec: attr.Mtime.Nsec,
		Ctime: uint64(attr.Ctime.Sec), Ctimensec: attr.Ctime.Nsec,
	}
	if attr.Type == nfs.Symlink {
		out.Mode |= 0o777
	}
	if cache.askedAt == 0 {
		return 0, nil
	}
	return max(lifetime, 0), nil
}
