package fs

import (
	"context"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// findRoot follows the share's path again. A server that comes back with another
// fsid has new handles: the root takes its new one, and so paths work again, while
// every other node stays stale and cannot reach a different file.
func (fs *FS) findRoot(ctx context.Context) (nfs.Entry, error) {
	root, err := fs.client.Root(ctx)
	if err != nil {
		return root, err
	}
	fs.mount.set(mountFSIDMajor, root.Attr.FSID.Major)
	fs.mount.set(mountFSIDMinor, root.Attr.FSID.Minor)

	n := fs.root
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.is(root) && n.fileID.Load() == root.Attr.FileID {
		return root, nil
	}
	fs.log.Warn("the server gave the volume's root a new handle; files that are open are stale")
	fs.nodes.mu.Lock()
	defer fs.nodes.mu.Unlock()
	if err := n.record.Replace(nodeLayout(fuse.FUSE_ROOT_ID, root)); err != nil {
		return root, err
	}
	delete(fs.nodes.byFileID, n.fileID.Swap(root.Attr.FileID))
	n.server.Store(&root.Handle)
	fs.nodes.insert(n)
	if n.cache != nil {
		*n.cache = nodeCache{}
	}
	return root, nil
}

// recoverFromStale reports whether a call that used the given root handle is worth
// repeating. For any other node ESTALE makes the kernel look the path up again.
func (c call) recoverFromStale(about []*node, used nfs.Handle) bool {
	for _, n := range about {
		n.expire()
	}
	if !slices.Contains(about, c.fs.root) {
		return false
	}
	root, err := c.fs.findRoot(c.context())
	return err == nil && root.Handle != used
}

func (fs *FS) isOurs(attr nfs.Attr) bool {
	return attr.FSID == nfs.FSID{Major: fs.mount.get(mountFSIDMajor), Minor: fs.mount.get(mountFSIDMinor)}
}

// refuseCrossing keeps out of other filesystems of the server, whose file ids would clash.
func (c call) refuseCrossing(attr nfs.Attr) error {
	if c.fs.isOurs(attr) {
		return nil
	}
	if _, err := c.fs.findRoot(c.context()); err != nil || c.fs.isOurs(attr) {
		return err
	}
	return syscall.EXDEV
}
