package fs

import (
	"context"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
)

// userPrefix is the only namespace that NFS carries (RFC 8276).
const userPrefix = "user."

// mostXattrBytes bounds the names that are kept of one file, since they are charged to no budget.
const mostXattrBytes = 256

// xattrName returns the name on the server. The kernel asks for security.capability
// before every write, until it hears ENOSYS, so all others are answered here.
func (fs *FS) xattrName(name string) (string, fuse.Status) {
	if !fs.info.Xattrs {
		return "", fuse.ENOSYS
	}
	if short, ok := strings.CutPrefix(name, userPrefix); ok {
		return short, fuse.OK
	}
	return "", fuse.ENOTSUP
}

func copyOut(dest, value []byte) (uint32, fuse.Status) {
	if copy(dest, value) < len(value) {
		return uint32(len(value)), fuse.ERANGE
	}
	return uint32(len(value)), fuse.OK
}

// GetXAttr reads an extended attribute.
func (fs *FS) GetXAttr(signal <-chan struct{}, header *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	short, status := fs.xattrName(name)
	if !status.Ok() {
		return 0, status
	}
	r, n := fs.begin(signal, header), fs.nodes.get(header.NodeId)
	var value []byte
	if _, err := r.ask(func(ctx context.Context) (err error) {
		value, err = fs.client.GetXattr(ctx, n.handle(), short)
		return err
	}, n); err != nil {
		return 0, r.status(err)
	}
	return copyOut(dest, value)
}

// ListXAttr lists the names of extended attributes.
func (fs *FS) ListXAttr(signal <-chan struct{}, header *fuse.InHeader, dest []byte) (uint32, fuse.Status) {
	r, n := fs.begin(signal, header), fs.nodes.get(header.NodeId)
	if !fs.info.Xattrs || n.fileType != nfs.Regular && n.fileType != nfs.Directory {
		return 0, fuse.OK
	}
	fs.caches.ListingXattrs()
	names, known := n.xattrsSinceOpen(r.thread)
	if !known {
		trip, err := r.ask(func(ctx context.Context) (err error) {
			names, err = fs.client.ListXattrs(ctx, n.handle())
			return err
		}, n)
		if err != nil {
			return 0, r.status(err)
		}
		n.with(func(c *nodeCache) { c.keepXattrs(names, trip) })
	}
	return copyOut(dest, xattrList(names))
}

func xattrList(names []string) (list []byte) {
	for _, name := range names {
		list = append(list, userPrefix+name+"\x00"...)
	}
	return list
}

// xattrsSinceOpen answers a thread that has only just opened the file, with names that were asked for in that
// open or after it. That is close-to-open, and spares cp -a two calls for each file. Any other asks the server.
func (n *node) xattrsSinceOpen(thread uint32) (names []string, known bool) {
	c := n.lock()
	defer n.mu.Unlock()
	if n.file == nil || thread == 0 {
		return nil, false
	}
	for _, h := range n.file.handles {
		if h.opener == thread && h.flushedAt == 0 && n.fs.clock.Within(h.openedAt, min(c.Lifetime(), firstReadStay)) {
			return c.Xattrs()
		}
	}
	return nil, false
}

func (c *nodeCache) keepXattrs(names []string, trip coherence.RoundTrip) {
	if len(xattrList(names)) <= mostXattrBytes {
		c.LearnXattrs(names, trip.Sent)
	} else {
		c.ForgetXattrs()
	}
}

// xattrsWithOpen returns the listing that should go with an open, or nil.
func (fs *FS) xattrsWithOpen(access nfs.Access) *nfs.XattrNames {
	if access != nfs.ReadAccess || !fs.caches.WantsXattrs() {
		return nil
	}
	return &nfs.XattrNames{Limit: mostXattrBytes}
}

// SetXAttr writes an extended attribute.
func (fs *FS) SetXAttr(signal <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	mode := nfs.XattrEither
	if in.Flags&unix.XATTR_CREATE != 0 {
		mode = nfs.XattrCreate
	} else if in.Flags&unix.XATTR_REPLACE != 0 {
		mode = nfs.XattrReplace
	}
	return fs.changeXattr(signal, &in.InHeader, name, func(ctx context.Context, h nfs.Handle, short string) error {
		return fs.client.SetXattr(ctx, h, short, value, mode)
	})
}

// RemoveXAttr removes an extended attribute.
func (fs *FS) RemoveXAttr(signal <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	return fs.changeXattr(signal, header, name, fs.client.RemoveXattr)
}

func (fs *FS) changeXattr(signal <-chan struct{}, header *fuse.InHeader, name string, op func(context.Context, nfs.Handle, string) error) fuse.Status {
	short, status := fs.xattrName(name)
	if !status.Ok() {
		return status
	}
	r, n := fs.beginChange(signal, header), fs.nodes.get(header.NodeId)
	_, err := r.change(journal.MainStep, func(ctx context.Context) error { return op(ctx, n.handle(), short) }, n)
	n.with((*nodeCache).XattrsChanged)
	return r.status(err)
}
