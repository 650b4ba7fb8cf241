package nfstest

import (
	"cmp"
	"context"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
)

func (c *client) Read(ctx context.Context, f nfs.File, offset uint64, buf []byte) (int, bool, error) {
	loan, err := c.Borrow(ctx, f, offset, len(buf))
	return copy(buf, loan.Data), loan.EOF, err
}

func (c *client) Borrow(ctx context.Context, f nfs.File, offset uint64, length int) (nfs.Loan, error) {
	return do(ctx, c, callAt(OpRead, f, offset), func(r *request) (nfs.Loan, error) {
		if length > c.info.MaxRead {
			return nfs.Loan{}, nfs.ErrInval
		}
		data := r.inode.contents.read(offset, uint64(length))
		return nfs.Loan{Data: data, EOF: offset+uint64(len(data)) >= r.inode.Attr.Size}, r.user.checkIO(r.inode, nfs.ReadAccess)
	})
}

func (c *client) Write(ctx context.Context, f nfs.File, w nfs.Write) (nfs.Written, error) {
	// The call may reach the server after its caller has given up and reused the buffer.
	s, data := c.server, slices.Clone(w.Data)
	return do(ctx, c, callAt(OpWrite, f, w.Offset), func(r *request) (nfs.Written, error) {
		if len(data) > c.info.MaxWrite {
			return nfs.Written{}, nfs.ErrInval
		}
		err := s.write(r.user, r.inode, w.Offset, data, w.Stable)
		written := nfs.Written{Stable: w.Stable, Verifier: s.verifier(), Attr: s.optionalAttr(r.inode)}
		if err == nil && w.Then != nil {
			err = s.setAttr(r.user, r.inode, *w.Then)
			written.Attr = new(r.inode.Attr)
		}
		return written, err
	})
}

func (c *client) Commit(ctx context.Context, f nfs.File) (nfs.Written, error) {
	s := c.server
	return do(ctx, c, callOn(OpCommit, f), func(r *request) (nfs.Written, error) {
		if err := r.user.checkIO(r.inode, nfs.WriteAccess); err != nil {
			return nfs.Written{}, err
		}
		r.inode.stable = nil
		return nfs.Written{Stable: true, Verifier: s.verifier(), Attr: s.optionalAttr(r.inode)}, nil
	})
}

func (c *client) Seek(ctx context.Context, f nfs.File, offset uint64, hole bool) (uint64, error) {
	return do(ctx, c, callAt(OpSeek, f, offset), func(r *request) (uint64, error) {
		err := r.user.checkIO(r.inode, nfs.ReadAccess)
		at, found := r.inode.contents.seek(offset, hole)
		if err == nil && !found {
			err = nfs.ErrNXIO
		}
		return at, err
	})
}

func (c *client) Allocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	return do(ctx, c, callAt(OpAllocate, f, offset), func(r *request) (nfs.Attr, error) {
		if err := c.server.checkWrite(r.user, r.inode, offset, length); err != nil {
			return nfs.Attr{}, err
		}
		c.server.edit(r.user, r.inode, true, func(c *contents) { c.allocate(offset, length) })
		return r.inode.Attr, nil
	})
}

func (c *client) Deallocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	return do(ctx, c, callAt(OpDeallocate, f, offset), func(r *request) (nfs.Attr, error) {
		if err := r.user.checkIO(r.inode, nfs.WriteAccess); err != nil {
			return nfs.Attr{}, err
		}
		c.server.edit(r.user, r.inode, true, func(c *contents) { c.punch(offset, offset+min(length, ^offset)) })
		return r.inode.Attr, nil
	})
}

// Copy copies at most MaxWrite bytes, so that callers meet short copies.
func (c *client) Copy(ctx context.Context, from nfs.File, fromOffset uint64, to nfs.File, toOffset, length uint64) (uint64, error) {
	s := c.server
	return do(ctx, c, callAt(OpCopy, to, toOffset), func(r *request) (uint64, error) {
		source, err := s.find(from.Handle)
		if err = cmp.Or(c.mount.checkOpen(from.Open), err); err != nil {
			return 0, err
		}
		if err := r.user.checkIO(source, nfs.ReadAccess); err != nil {
			return 0, err
		}
		data := source.contents.read(fromOffset, min(length, uint64(c.info.MaxWrite)))
		return uint64(len(data)), s.write(r.user, r.inode, toOffset, data, true)
	})
}

func (s *Server) write(u user, n *inode, offset uint64, data []byte, stable bool) error {
	if err := s.checkWrite(u, n, offset, uint64(len(data))); err != nil || len(data) == 0 {
		return err
	}
	s.edit(u, n, stable, func(c *contents) { c.write(offset, data) })
	return nil
}

func (s *Server) checkWrite(u user, n *inode, offset, length uint64) error {
	if err := u.checkIO(n, nfs.WriteAccess); err != nil {
		return err
	}
	if limit := s.config.Info.MaxFileSize; offset > limit || length > limit-offset {
		return nfs.ErrFBig
	}
	var needed uint64
	for i, end := blockRange(offset, length); i < end; i++ {
		if n.contents.blocks[i] == nil {
			if needed++; needed > s.freeBlocks() {
				return nfs.ErrNoSpc
			}
		}
	}
	return nil
}

// edit changes a file's contents. A stable change saves no unstable write that came before it.
func (s *Server) edit(u user, n *inode, stable bool, change func(*contents)) {
	if stable && n.stable != nil {
		change(n.stable)
	} else if !stable && n.stable == nil {
		n.stable = n.contents.clone()
	}
	change(&n.contents)
	s.setContents(n, n.contents)
	if !u.isRoot() {
		dropSetID(n)
	}
	s.modified(n)
}

func (s *Server) setContents(n *inode, c contents) {
	s.usedBlocks += uint64(len(c.blocks)) - n.Attr.Used/blockSize
	n.contents, n.Attr.Size, n.Attr.Used = c, c.size, uint64(len(c.blocks))*blockSize
}

func (s *Server) freeBlocks() uint64 {
	return max(s.config.Capacity/blockSize, s.usedBlocks) - s.usedBlocks
}
