package fs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// Write buffers the data and returns. It reaches the server in the background.
func (fs *FS) Write(cancel <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	c, h := fs.begin(cancel, &in.InHeader), fs.opens.handle(in.Fh)
	if err := c.write(h, in, data); err != nil {
		return 0, c.status(err)
	}
	return uint32(len(data)), fuse.OK
}

func (c call) write(h *handle, in *fuse.WriteIn, data []byte) error {
	fs, f := c.fs, h.file
	fromMapping := in.WriteFlags&fuse.WRITE_CACHE != 0
	if fromMapping {
		c = c.uninterruptible() // nobody could write the page again
	}
	if _, err := c.anyAttr(f.node); err != nil {
		return err
	}
	offset, extends, err := c.admit(h, in, fromMapping)
	if err != nil {
		return err
	}
	for len(data) > 0 {
		taken, err := f.enqueue(c, h, offset, data)
		if err != nil {
			return err
		}
		data, offset, c = data[taken:], offset+uint64(taken), c.uninterruptible()
	}
	if !fromMapping {
		c.buffered(h, span{offset - uint64(in.Size), offset}, extends, in.WriteFlags&fuse.WRITE_LOCKOWNER != 0)
	}
	// For O_SYNC the kernel follows the write with an fsync by itself.
	if fs.options.Sync || in.Flags&syscall.O_DIRECT != 0 && !fromMapping {
		return c.sync(h)
	}
	return nil
}

// admit returns where a write goes and whether it extends the file, or why it cannot.
func (c call) admit(h *handle, in *fuse.WriteIn, fromMapping bool) (offset uint64, extends bool, err error) {
	fs, f := c.fs, h.file
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	if !fromMapping {
		if err := c.takeFailure(h); err != nil {
			return 0, false, err
		}
	}
	cache := fs.cacheOf(f.node)
	offset, size := in.Offset, max(cache.attr.Size, f.queue.end)

	appending := in.Flags&syscall.O_APPEND != 0 && !fromMapping
	if appending {
		// It is not moved: a write with RWF_NOAPPEND looks the same, and means its offset.
		if f.formerEnd != nil && offset == *f.formerEnd && offset < size && !c.replayed() {
			fs.log.Warn("an append overwrites another node's data: it raced with that node, or this kernel did not take the file's new size",
				"inode", f.node.fileID.Load(), "offset", offset, "size", size)
		}
		f.formerEnd = nil
	}

	// The kernel cannot be told of a smaller size, so an append after another
	// node's truncate would leave a hole.
	if decided, ok := c.decided(); ok {
		offset = decided
	} else if cache.shrunk && appending {
		if cache.shrunk = offset > size; cache.shrunk {
			if err := c.decide(size); err != nil {
				return 0, false, err
			}
			offset = size
			c.afterReply(func() { go fs.invalidateData(f) })
		}
	}
	end := offset + uint64(in.Size)
	if end > fs.info.MaxFileSize {
		return 0, false, syscall.EFBIG
	}
	if c.replayed() {
		return offset, end >= size, nil // its first run has been counted
	}
	if end > size {
		return offset, true, fs.grow(int64(end-size), 0)
	}
	return offset, false, nil
}
