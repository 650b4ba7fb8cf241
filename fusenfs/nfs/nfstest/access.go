package nfstest

import (
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// Squash says whose calls the server runs as Nobody.
type Squash int

// The choices of exports(5).
const (
	NoSquash Squash = iota
	RootSquash
	AllSquash
)

// Nobody is the user and the group of a squashed call.
const Nobody = 65534

const (
	mayExec = 1 << iota
	mayWrite
	mayRead

	groupExec = 0o010
	sticky    = 0o1000
	setGID    = 0o2000
	setUID    = 0o4000
)

// user is who a call runs as, after squashing.
type user auth.Cred

func (s Squash) apply(cred auth.Cred) user {
	if s == AllSquash {
		return user{UID: Nobody, GID: Nobody}
	}
	squash := func(id uint32) uint32 {
		if id == 0 && s == RootSquash {
			return Nobody
		}
		return id
	}
	u := user{UID: squash(cred.UID), GID: squash(cred.GID)}
	for _, gid := range cred.Groups {
		u.Groups = append(u.Groups, squash(gid))
	}
	return u
}

func (u user) isRoot() bool       { return u.UID == 0 }
func (u user) owns(n *inode) bool { return u.isRoot() || u.UID == n.Attr.UID }

func (u user) inGroup(gid uint32) bool { return u.GID == gid || slices.Contains(u.Groups, gid) }

func (u user) may(n *inode, want uint32) bool {
	mode := n.Attr.Mode
	if u.UID == n.Attr.UID {
		mode >>= 6
	} else if u.inGroup(n.Attr.GID) {
		mode >>= 3
	}
	return u.isRoot() || mode&want == want
}

// checkIO lets the owner do anything, since the mode may have changed after the open, and lets
// whoever may execute a file read it (RFC 1813, section 4.4).
func (u user) checkIO(n *inode, access nfs.Access) error {
	switch {
	case n.isDir():
		return nfs.ErrIsDir
	case n.Attr.Type == nfs.Symlink:
		return nfs.ErrSymlink
	case n.Attr.Type != nfs.Regular:
		return nfs.ErrWrongType
	case u.owns(n):
	case access&nfs.WriteAccess != 0 && !u.may(n, mayWrite),
		access&nfs.ReadAccess != 0 && !u.may(n, mayRead) && !u.may(n, mayExec):
		return nfs.ErrAccess
	}
	return nil
}

// checkUnlink applies the rule of sticky directories.
func (u user) checkUnlink(dir, n *inode) error {
	if dir.Attr.Mode&sticky != 0 && !u.owns(dir) && !u.owns(n) {
		return nfs.ErrPerm
	}
	return nil
}

func (u user) checkSetAttr(n *inode, set nfs.SetAttr) error {
	if set.Size != nil {
		if err := u.checkIO(n, nfs.WriteAccess); err != nil {
			return err
		}
	}
	given := func(t *nfs.SetTime) bool { return t != nil && !t.Now }
	switch {
	case u.isRoot():
	case !u.owns(n) && (set.Mode != nil || set.UID != nil || set.GID != nil || given(set.Atime) || given(set.Mtime)),
		set.UID != nil && *set.UID != n.Attr.UID,
		set.GID != nil && *set.GID != n.Attr.GID && !u.inGroup(*set.GID):
		return nfs.ErrPerm
	case !u.owns(n) && (set.Atime != nil || set.Mtime != nil) && !u.may(n, mayWrite):
		return nfs.ErrAccess
	}
	return nil
}

// dropSetID follows a chown, or a write by anyone but root.
func dropSetID(n *inode) {
	if n.Attr.Mode &^= setUID; n.Attr.Mode&groupExec != 0 {
		n.Attr.Mode &^= setGID
	}
}
