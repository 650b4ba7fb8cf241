package fs

import (
	"context"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Read returns the server's data, with this mount's buffered writes laid over it.
func (fs *FS) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	c, h := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.Fh)
	// Only a read that bypasses the page cache names an owner. O_DIRECT is set for a mapping's too.
	length, err := c.read(h, in.Offset, buf[:in.Size], in.ReadFlags&fuse.READ_LOCKOWNER != 0)
	if err != nil {
		return nil, c.status(err)
	}
	return fuse.ReadResultData(buf[:length]), fuse.OK
}

func (c call) read(h *handle, offset uint64, buf []byte, direct bool) (int, error) {
	if h.lost() {
		return 0, syscall.EIO
	}
	f, n, end := h.file, h.file.node, offset+uint64(len(buf))
	n.mu.Lock()
	f.mayHavePages = true
	if !direct {
		f.recentReads.begin(servedRead{span: span{offset, end}, thread: c.caller.Pid, at: now()})
		defer f.withReads(func(r *recentReads) { r.end(span{offset, end}) })
	}
	patches, bufferedEnd := f.queue.patchesFor(offset, end), f.queue.end
	view := fileView{version: f.version.Load()}
	if n.cache != nil && len(f.queue.extents) == 0 && !direct {
		view.size = n.cache.attr.Size
	}
	n.mu.Unlock()

	if length, served, err := h.ahead.read(c, h, view, offset, buf); served || err != nil {
		return length, err
	}
	length, err := c.readFromServer(h, offset, buf)
	if err != nil {
		return 0, err
	}
	if reach := min(bufferedEnd, end); reach > offset+uint64(length) {
		clear(buf[length : reach-offset])
		length = int(reach - offset)
	}
	for _, p := range patches {
		copy(buf[p.offset-offset:], p.data)
	}
	return length, nil
}

// readFromServer fills buf, and is short only at the end of the file.
func (c call) readFromServer(h *handle, offset uint64, buf []byte) (int, error) {
	most := c.fs.info.MaxRead
	if len(buf) <= most {
		return c.readOnce(h, offset, buf)
	}
	var parts errgroup.Group
	lengths := make([]int, (len(buf)+most-1)/most)
	for i := range lengths {
		parts.Go(func() (err error) {
			lengths[i], err = c.readOnce(h, offset+uint64(i*most), buf[i*most:min((i+1)*most, len(buf))])
			return err
		})
	}
	err, total := parts.Wait(), 0
	for _, length := range lengths {
		if total += length; length < most {
			break
		}
	}
	return total, err
}

func (c call) readOnce(h *handle, offset uint64, buf []byte) (length int, err error) {
	err = c.onOpenFile(h, func(ctx context.Context, target nfs.File) (err error) {
		length, _, err = c.fs.client.Read(ctx, target, offset, buf)
		return err
	})
	return length, err
}

// onOpenFile runs a data call for a descriptor. A lock that some other descriptor lost does not fail it.
func (c call) onOpenFile(h *handle, op func(context.Context, nfs.File) error) error {
	f, ctx := h.file, c.fs.as(c.context(), h.writer)
	for {
		target := f.target()
		if h.lost() {
			return syscall.EIO
		}
		err := op(ctx, target)
		c.fs.parkIfDetached()
		if errors.Is(err, nfs.ErrLockLost) {
			f.loseLocks(target.Open)
		}
		if err == nil || f.openID() == target.Open {
			return err
		}
	}
}
