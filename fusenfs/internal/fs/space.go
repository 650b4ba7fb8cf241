package fs

import (
	"context"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// largestCopy keeps one server-side copy from holding the file for long.
const largestCopy = 64 << 20

// orFallback turns a server's lack of a call into ENOSYS, on which the kernel stops
// asking, and does the work itself or tells programs EOPNOTSUPP.
func orFallback(err error) error {
	if errors.Is(err, nfs.ErrNotSupp) {
		return syscall.ENOSYS
	}
	return err
}

// Fallocate reserves space or punches a hole.
func (fs *FS) Fallocate(cancel <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	c, h := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.Fh)
	switch in.Mode {
	case 0:
		return c.status(c.reshape(h, in, fs.client.Allocate))
	case unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE:
		return c.status(c.reshape(h, in, fs.client.Deallocate))
	}
	return fuse.ENOTSUP
}

func (c call) reshape(h *handle, in *fuse.FallocateIn, op func(context.Context, nfs.File, uint64, uint64) (nfs.Attr, error)) error {
	fs, f := c.fs, h.file
	if fs.info.Version != options.V42 {
		return syscall.ENOSYS
	}
	if err := f.commit(c); err != nil {
		return err
	}
	var end uint64
	if in.Mode == 0 {
		end = in.Offset + in.Length
	}
	return c.growing(f.node, end, func() error {
		return c.onOpenFile(h, func(ctx context.Context, target nfs.File) error {
			// RFC 7862 does not make these stable, so commit, and repeat them if the server restarted.
			before, err := fs.client.Commit(ctx, target)
			for ctx := interrupt.With(ctx, nil); err == nil; {
				var attr nfs.Attr
				var after nfs.Written
				askedAt := now()
				if attr, err = op(ctx, target, in.Offset, in.Length); err != nil {
					break
				}
				fs.learn(f.node, attr, askedAt, byOurChange)
				if after, err = fs.client.Commit(ctx, target); after.Verifier == before.Verifier {
					break
				}
				before = after
			}
			return err
		})
	})
}

// Lseek finds holes and data.
func (fs *FS) Lseek(cancel <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	c, h := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.Fh)
	if err := h.file.commit(c); err != nil {
		return c.status(err)
	}
	attr, err := c.freshAttr(h.file.node)
	if err != nil {
		return c.status(err)
	}
	if in.Offset >= attr.Size {
		return fuse.Status(syscall.ENXIO)
	}
	return c.status(orFallback(c.onOpenFile(h, func(ctx context.Context, target nfs.File) (err error) {
		out.Offset, err = fs.client.Seek(ctx, target, in.Offset, in.Whence == unix.SEEK_HOLE)
		return err
	})))
}

// CopyFileRange copies on the server.
func (fs *FS) CopyFileRange(cancel <-chan struct{}, in *fuse.CopyFileRangeIn) (uint32, fuse.Status) {
	c, from, to := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.FhIn), fs.opens.handle(in.FhOut)
	if from.file == to.file {
		return 0, fuse.ENOTSUP // RFC 7862 15.2.3 forbids it; the kernel copies by itself
	}
	copied, err := c.copyRange(from, to, in)
	return uint32(copied), c.status(orFallback(err))
}

func (c call) copyRange(from, to *handle, in *fuse.CopyFileRangeIn) (copied uint64, err error) {
	if from.lost() {
		return 0, syscall.EIO
	}
	if err := errors.Join(from.file.commit(c), to.file.commit(c)); err != nil {
		return 0, err
	}
	source, err := c.freshAttr(from.file.node)
	if err != nil || in.OffIn >= source.Size {
		return 0, err
	}
	length := min(in.Len, source.Size-in.OffIn, largestCopy)
	err = c.growing(to.file.node, in.OffOut+length, func() error {
		err := c.onOpenFile(to, func(ctx context.Context, target nfs.File) (err error) {
			copied, err = c.fs.client.Copy(ctx, from.file.target(), in.OffIn, target, in.OffOut, length)
			return err
		})
		if err != nil {
			return err
		}
		to.file.version.Add(1)
		to.file.node.mu.Lock()
		defer to.file.node.mu.Unlock()
		c.fs.learnWritten(to.file.node, in.OffOut+copied, nil, 0)
		return nil
	})
	return copied, err
}
