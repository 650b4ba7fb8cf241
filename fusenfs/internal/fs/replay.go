package fs

import "github.com/hanwen/go-fuse/v2/fuse"

// mayHaveBeenDone reports whether a request changes something, and an earlier process
// may have done so already. EINTR would then deny a change that took effect.
func (fs *FS) mayHaveBeenDone(header *fuse.InHeader) bool {
	// From linux/fuse.h.
	const (
		setattr, symlink, mknod, mkdir, unlink, rmdir, rename, link = 4, 6, 8, 9, 10, 11, 12, 13
		write, setxattr, removexattr, create, fallocate, copyRange  = 16, 21, 24, 35, 43, 47
	)
	switch header.Opcode {
	case setattr, symlink, mknod, mkdir, unlink, rmdir, rename, link, write, setxattr, removexattr, create, fallocate, copyRange:
		return fs.kernel.Replayed(header.Unique)
	}
	return false
}
