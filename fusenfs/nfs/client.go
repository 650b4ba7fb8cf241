// Package nfs is the version-neutral, handle-based face of an NFS server.
// NFSv3 and NFSv4 differ only below it, in nfs3 and nfs4.
//
// A client rides out lost connections, server reboots, grace periods, DELAY and
// JUKEBOX by itself. A call ends only with the server's answer, with its context,
// with ErrTimeout on a soft mount, or with interrupt.Err if the call changes nothing or was never sent.
// A mutation that had to be sent again reports its true outcome, never an EEXIST
// or ENOENT that its own first attempt caused.
package nfs

import "context"

// Client is one mount's connection to one server. It is safe for concurrent use.
// A call that the server or the protocol version lacks returns ErrNotSupp.
type Client interface {
	Namespace
	Data
	Locks
	Xattrs

	// Root finds the share's directory by its path, afresh on every call.
	Root(ctx context.Context) (Entry, error)
	// Info is valid once the client is dialled or resumed.
	Info() Info
	StatFS(ctx context.Context, h Handle) (FSStat, error)
	// Outage says why the server is not answering, or is nil while it is.
	Outage() error

	// Settle drops what was kept for a key of WithKey, once its outcome is delivered.
	Settle(key uint64)
	// Prune drops the opens and keys of an earlier process that are no longer claimed.
	Prune(keepOpen func(OpenID) bool, keepKey func(uint64) bool)
	// Shutdown gives all state back to the server, for as long as ctx allows, and disconnects.
	Shutdown(ctx context.Context) error
	// Detach disconnects and leaves the state on the server and in Config.State to a successor.
	Detach()
}

// Parent is the name under which Lookup finds the directory above, which may lie outside the share.
// It is not "..", which Lookup refuses, so that no part of a path can lead there.
const Parent = "/.."

// Namespace holds the calls on names and attributes.
type Namespace interface {
	GetAttr(ctx context.Context, h Handle) (Attr, error)
	SetAttr(ctx context.Context, f File, set SetAttr) (Attr, error)
	// Lookup never follows a symlink.
	Lookup(ctx context.Context, dir Handle, name string) (Entry, error)
	// ReadDir returns the next entries after from; the zero Cursor is the start.
	ReadDir(ctx context.Context, dir Handle, from Cursor) (DirPage, error)
	ReadLink(ctx context.Context, h Handle) (string, error)

	// Create makes and opens a regular file for reading and writing. It fails with
	// ErrExist if the name is taken.
	Create(ctx context.Context, dir Handle, name string, set SetAttr) (Created, error)
	// Make makes a directory, symlink, FIFO or socket.
	Make(ctx context.Context, dir Handle, name string, what Object) (Created, error)
	// Link returns the linked file's new attributes.
	Link(ctx context.Context, h, dir Handle, name string) (Attr, DirChange, error)
	// Remove removes a name that is not a directory. NFSv4 cannot tell the two kinds apart.
	Remove(ctx context.Context, dir Handle, name string) (DirChange, error)
	RemoveDir(ctx context.Context, dir Handle, name string) (DirChange, error)
	Rename(ctx context.Context, fromDir Handle, fromName string, toDir Handle, toName string) (from, to DirChange, err error)
}

// Data holds the calls on the contents of regular files.
type Data interface {
	// Open returns fresh attributes with the open file. If f is already open, its
	// access is widened and its OpenID stays the same.
	Open(ctx context.Context, f File, access Access) (File, Attr, error)
	// Close releases an open file and its locks. It never blocks: the server hears of it soon after.
	Close(f File)
	// Read fills buf, of at most Info.MaxRead bytes. It is short only at the end of the file.
	Read(ctx context.Context, f File, offset uint64, buf []byte) (n int, eof bool, err error)
	// Borrow is one READ, with no copy. It brings at least a byte or the end of the file, and may be short anywhere.
	Borrow(ctx context.Context, f File, offset uint64, length int) (Loan, error)
	// Write writes all of w.Data, of at most Info.MaxWrite bytes.
	Write(ctx context.Context, f File, w Write) (Written, error)
	// Commit makes the whole file stable.
	Commit(ctx context.Context, f File) (Written, error)

	// Seek finds the next hole, or the next data, at or after offset. Past the last it returns ErrNXIO.
	// Where the server cannot tell, all of the file is data. With no open for reading it costs a call more.
	Seek(ctx context.Context, f File, offset uint64, hole bool) (uint64, error)
	Allocate(ctx context.Context, f File, offset, length uint64) (Attr, error)
	Deallocate(ctx context.Context, f File, offset, length uint64) (Attr, error)
	// Copy copies on the server, perhaps less than length. What it reports is stable.
	Copy(ctx context.Context, from File, fromOffset uint64, to File, toOffset, length uint64) (uint64, error)
}

// Locks holds the byte-range lock calls. They have POSIX semantics for each
// Lock.Owner, need an open file, and never wait for a conflicting lock to go.
//
// Locks are reclaimed after a server reboot. When one cannot be, or the lease ran
// out, Config.OnLockLost is called, and from then on every call that names that
// OpenID fails with ErrLockLost, also one that was waiting to be sent again.
type Locks interface {
	// Lock fails with ErrDenied on a conflict, and with ErrNoLocks if the server cannot lock safely.
	Lock(ctx context.Context, f File, lock Lock) error
	// Unlock ignores lock.Exclusive.
	Unlock(ctx context.Context, f File, lock Lock) error
	// TestLock returns a lock that conflicts, or nil.
	TestLock(ctx context.Context, f File, lock Lock) (*Lock, error)
}

// Xattrs holds the calls of RFC 8276. Names have no "user." prefix.
type Xattrs interface {
	GetXattr(ctx context.Context, h Handle, name string) ([]byte, error)
	SetXattr(ctx context.Context, h Handle, name string, value []byte, mode XattrMode) error
	ListXattrs(ctx context.Context, h Handle) ([]string, error)
	RemoveXattr(ctx context.Context, h Handle, name string) error
}
