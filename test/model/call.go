// Package model is the model test of owners: several users on three nodes take turns and race on a
// few names, through faults. Run makes the calls on a Cluster, simulated or real, and records them.
// Check then judges that history by these rules, knowing nothing of how owners are stored:
//
//  1. A file shows only an owner and mode that it had, and gives only access that it allowed.
//  2. An acknowledged chown or chmod stays, field by field.
//  3. Open, unlink and rename go by the file that has the name now, and by its present owner and mode.
//
// Calls that overlap may go either way, and one that a kill cut short may or may not have happened.
// These may lag by CacheTime: the permissions of directories, names higher in the path, a symlink
// that an open would follow, missing names, stat, link, chmod, chown and a new fsGroup. So may the
// refusals that docs/semantics.md leaves to the cache: to open a file that is open on the node, and to
// remove from a sticky directory a directory, or a file whose name is older than the sticky bit.
// And just after a restart, a rename may do nothing if the directory that lately had its old name has the new one.
package model

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// CacheTime is the longest that a mount with default options keeps names and attributes.
const CacheTime = 3 * time.Second

// Op is a kind of call. None but Chmod follows a symlink.
type Op string

// The calls that a Cluster makes.
const (
	Create       Op = "create"         // open with O_EXCL, fstat, write Tag, wait for Hold, close
	Open         Op = "open"           // open, fstat, read unless it is to Write, wait for Hold, close
	OpenOrCreate Op = "open-or-create" // Open with O_CREAT
	Mkdir        Op = "mkdir"
	Symlink      Op = "symlink" // to Tag, which names nothing
	Link         Op = "link"
	Rename       Op = "rename"
	Unlink       Op = "unlink"
	Rmdir        Op = "rmdir"
	Chmod        Op = "chmod"
	Chown        Op = "chown"
	Stat         Op = "stat"
	List         Op = "list"
	ApplyGroup   Op = "fsgroup" // of GID
)

// What else a history holds.
const (
	mounted Op = "mounted" // the node has cached nothing from before Start
	event   Op = "--"      // a fault, for whoever reads the history
)

// Keep as a chown's UID or GID leaves that alone.
const Keep = ^uint32(0)

// User is who makes a call.
type User struct {
	UID, GID uint32
	Groups   []uint32
}

// In reports whether the user is a member of a group.
func (u User) In(gid uint32) bool { return gid == u.GID || slices.Contains(u.Groups, gid) }

// May reports whether a file's mode gives the user all of access, which is made of R_OK, W_OK and X_OK.
func (u User) May(o Owner, access uint32) bool {
	switch {
	case u.UID == 0:
		return true
	case u.UID == o.UID:
		o.Mode >>= 6
	case u.In(o.GID):
		o.Mode >>= 3
	}
	return o.Mode&access == access
}

// Owner is a file's ids, and the low twelve bits of its mode.
type Owner struct{ UID, GID, Mode uint32 }

func (o Owner) String() string { return fmt.Sprintf("%d:%d/%04o", o.UID, o.GID, o.Mode) }

// Attr is what a stat shows.
type Attr struct {
	Owner
	Type uint32 // the S_IFMT bits
	Ino  uint64
}

// NewAttr splits st_mode.
func NewAttr(ino uint64, uid, gid, mode uint32) *Attr {
	return &Attr{Owner{uid, gid, mode &^ syscall.S_IFMT}, mode & syscall.S_IFMT, ino}
}

var typeNames = map[uint32]string{syscall.S_IFREG: "file", syscall.S_IFDIR: "directory", syscall.S_IFLNK: "symlink"}

func (a Attr) String() string { return fmt.Sprintf("%s %d %v", typeNames[a.Type], a.Ino, a.Owner) }

// Request is what to do. Paths start at the volume's root, and the umask is zero.
type Request struct {
	Node     int
	User     User
	Op       Op
	Path, To string
	Owner           // the Mode of a new file or a chmod, and the ids of a chown
	Write    bool   // an open is for writing, not reading
	Tag      string // unique to a new file
	Hold     time.Duration
}

// Flags returns the flags of an open.
func (r Request) Flags() int {
	flags := syscall.O_NOFOLLOW
	if r.Write {
		flags |= syscall.O_WRONLY
	}
	switch r.Op {
	case Create:
		return flags | syscall.O_CREAT | syscall.O_EXCL
	case OpenOrCreate:
		return flags | syscall.O_CREAT
	}
	return flags
}

// Result is how a call ended. If it has several system calls, Errno is that of the first.
type Result struct {
	Errno   syscall.Errno
	Attr    *Attr // nil if the fstat failed, as it may once another node has removed the file
	Content string
	Moved   bool     // Content was read, or Tag was written and the file closed, with no error
	Names   []string // of a listing
}

// Call is one entry of a history. No two times in a history are the same.
type Call struct {
	Request
	Result
	Start, End time.Duration
	Closing    time.Duration // how long after End the plugin may hear that the file is closed
	Cut        bool          // it failed because its mount died, and End is when it can no longer take effect
	Full       bool          // the share was full
	// Resent says that it may have been sent again to a server that had forgotten it. It may then
	// take its own first effect for another node's, and fail.
	Resent bool
}

func (c *Call) String() string {
	var b strings.Builder
	add := func(when bool, format string, args ...any) {
		if when {
			fmt.Fprintf(&b, " "+format, args...)
		}
	}
	fmt.Fprintf(&b, "%11.6f %11.6f node %d", c.Start.Seconds(), c.End.Seconds(), c.Node)
	if c.Op == event || c.Op == mounted {
		add(true, "%s %s", c.Op, c.Tag)
		return b.String()
	}
	add(true, "uid %-4d %s", c.User.UID, c.Op)
	add(c.Path != "", "%s", c.Path)
	add(c.To != "", "%s", c.To)
	add(c.Write && c.Op == Open, "to write")
	add(c.makes() || c.Op == Chmod, "%04o", c.Mode)
	add(c.Op == Chown, "%d:%d", int32(c.UID), int32(c.GID))
	add(c.Op == ApplyGroup, "%d", c.GID)
	add(c.Op == Create, "%q", c.Tag)
	add(c.Errno == 0, "= ok")
	add(c.Errno != 0, "= %s", unix.ErrnoName(c.Errno))
	add(c.Attr != nil, "%v", c.Attr)
	add(c.Moved && c.Op != Create, "%q", c.Content)
	add(c.Op == List, "%v", c.Names)
	add(c.Cut, "(cut short)")
	add(c.Full, "(share full)")
	return b.String()
}

func (c *Call) makes() bool {
	return c.Op == Create || c.Op == OpenOrCreate || c.Op == Mkdir || c.Op == Symlink
}

// uncertain reports whether a call that failed may have taken effect all the same.
func (c *Call) uncertain() bool {
	return c.Cut || c.Resent && (c.Errno == syscall.EEXIST || c.Errno == syscall.ENOENT)
}
