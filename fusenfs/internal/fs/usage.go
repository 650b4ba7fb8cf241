package fs

import (
	"context"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/quota"
)

const statfsBlock = 4096

// StatFs answers df.
func (fs *FS) StatFs(cancel <-chan struct{}, header *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	c := fs.begin(cancel, header)
	usage, err := c.usage()
	*out = fuse.StatfsOut{
		Blocks: usage.TotalBytes / statfsBlock, Bfree: usage.FreeBytes / statfsBlock, Bavail: usage.AvailBytes / statfsBlock,
		Files: usage.TotalFiles, Ffree: usage.FreeFiles,
		Bsize: statfsBlock, Frsize: statfsBlock, NameLen: uint32(fs.info.MaxName),
	}
	return c.status(err)
}

// Usage returns the claim's size and use, or the share's if the volume has no size.
func (fs *FS) Usage(ctx context.Context) (nfs.FSStat, error) { return fs.background(ctx).usage() }

func (c call) usage() (share nfs.FSStat, err error) {
	err = c.ask(func(ctx context.Context) (err error) {
		share, err = c.fs.client.StatFS(ctx, c.fs.root.handle())
		return err
	}, c.fs.root)
	return c.fs.claim.Stat(share), err
}

func (fs *FS) trackClaim() {
	fs.claim = quota.Track(quota.Config{Client: fs.client, Root: fs.findRoot, ReadOnly: fs.options.ReadOnly, Owners: fs.owners, Log: fs.log})
}

func chargedSize(attr nfs.Attr) int64 {
	if attr.Type != nfs.Regular {
		return 0
	}
	return int64(attr.Size)
}

func (fs *FS) grow(bytes, inodes int64) error { return fs.claim.Grow(bytes, inodes) }

func (fs *FS) shrink(bytes, inodes int64) { _ = fs.grow(-bytes, -inodes) }

// growing runs op, which may make the file as long as end, if the claim has room for that.
func (c call) growing(n *node, end uint64, op func() error) error {
	before, err := c.anyAttr(n)
	if err != nil {
		return err
	}
	expected := int64(max(end, before.Size) - before.Size)
	if c.replayed() {
		expected = 0
	}
	if err := c.fs.grow(expected, 0); err != nil {
		return err
	}
	err = op()
	if after, known := n.lastAttr(); known {
		c.fs.shrink(max(expected+int64(before.Size)-int64(after.Size), 0), 0)
	}
	return err
}
