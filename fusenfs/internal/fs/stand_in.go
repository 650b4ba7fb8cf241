package fs

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// Under emulated ownership, a call that the server refuses to the server identity is made again with
// the caller's own ids and groups, as the kernel's client would have made it. Nobody is presented as
// a user that they are not, so neither root nor an fsGroup gains any right on the server.

// mostGroups is as many as AUTH_SYS carries.
const mostGroups = 16

// credOf returns the caller in the server's ids, with the groups of files first. It is nil for root, for a caller
// who cannot be known, and with serverUID or Kerberos, which say as whom all calls are to be made.
func (fs *FS) credOf(caller ownership.Caller, files ...nfs.Attr) *auth.Cred {
	if fs.options.HasOneIdentity() {
		return nil
	}
	c := request{caller: caller, thread: caller.Process.Thread}.credentials()
	uid, mapped := fs.options.UIDMap.ToServer(c.uid)
	if !mapped || c.uid == 0 || uid == 0 || c.uid == unknownID {
		return nil
	}
	cred := &auth.Cred{UID: uid, GID: ownership.Nobody}
	for i, group := range c.groups {
		gid, mapped := fs.options.GIDMap.ToServer(group)
		switch {
		case !mapped:
		case i == len(c.groups)-1: // the primary one
			cred.GID = gid
		case slices.ContainsFunc(files, func(file nfs.Attr) bool { return file.GID == gid }):
			cred.Groups = slices.Insert(cred.Groups, 0, gid)
		default:
			cred.Groups = append(cred.Groups, gid)
		}
	}
	cred.Groups = cred.Groups[:min(len(cred.Groups), mostGroups)]
	return cred
}

func (r request) isBackground() bool { return r.Unique == 0 }

// mayBeDenial also covers the check of a name in a directory that the server identity may not search.
func (fs *FS) mayBeDenial(err error, about []*node) bool {
	return ownership.Denied(err) || errors.Is(err, nfs.ErrUnexpected) && slices.ContainsFunc(about, func(n *node) bool {
		attr, err := n.lastAttr()
		return err == nil && attr.Type == nfs.Directory && attr.Mode&mayExecute == 0 && fs.isForeign(attr)
	})
}

// askAgain follows a call that was refused with denial.
func (r request) askAgain(denial error, ask func(ownership.Identity) error, about []*node) error {
	files := make([]nfs.Attr, 0, len(about))
	for _, n := range about {
		if attr, err := n.anyAttr(r); err == nil {
			files = append(files, attr)
		}
	}
	standIn := ownership.Identity{Cred: r.fs.credOf(r.caller, files...)}
	if r.isBackground() && len(files) > 0 && files[0].UID != 0 && !r.fs.options.HasOneIdentity() {
		standIn = ownership.OwnerOf(files[0]) // to remove the hidden name that a stand-in gave it
	}
	if standIn.Cred == nil {
		return denial
	}
	err := ask(standIn)
	// Between a directory of the server identity's and one of the caller's, neither may rename. mv then copies.
	denied := ownership.Denied(err) || errors.Is(err, nfs.ErrUnexpected) && slices.ContainsFunc(files, func(file nfs.Attr) bool {
		return file.Type == nfs.Directory && realAccess(standIn.Cred, file)&mayExecute == 0 // so its check of a name was refused
	}) && (ownership.Denied(denial) || slices.ContainsFunc(about, r.keepsServerIdentityOut))
	if table := r.fs.keeping.table.Load(); denied && table != nil && len(files) > 1 &&
		files[0].Type == nfs.Directory && files[1].Type == nfs.Directory && table.Owns(files[0]) != table.Owns(files[1]) {
		return syscall.EXDEV
	}
	return err
}

// keepsServerIdentityOut tells a check of a name that was refused from one that met another file.
// It asks, since the mode does not tell of ACLs, or of the server identity's groups.
func (r request) keepsServerIdentityOut(dir *node) bool {
	return r.fs.mayBeDenial(nfs.ErrUnexpected, []*node{dir}) && ownership.Denied(r.run(func(ctx context.Context) error {
		_, err := r.fs.client.Lookup(ctx, dir.handle(), metadir.Name) // any name would do
		return err
	}))
}

// onlyWriter returns the caller if a change is about one directory, which only they may write. Asking as
// the server identity first would cost each new file an intent, a refusal and a withdrawal.
func (r request) onlyWriter(about []*node) ownership.Identity {
	if len(about) != 1 || r.fs.owners.ActsAsCallers() {
		return ownership.Server
	}
	attr, err := about[0].lastAttr()
	if err != nil || attr.Type != nfs.Directory || attr.Mode&owners.OthersWrite != 0 || !r.fs.isForeign(attr) {
		return ownership.Server
	}
	cred := r.fs.credOf(r.caller, attr)
	return ownership.Identity{Cred: cred}.If(cred != nil && cred.UID == attr.UID)
}

// isForeign reports whether the server identity may lack rights to a file that others have.
func (fs *FS) isForeign(attr nfs.Attr) bool {
	table := fs.keeping.table.Load()
	if table == nil {
		return true
	}
	unsquashed := table.Stores() && table.Owns(nfs.Attr{UID: 0})
	return !table.Owns(attr) && !unsquashed
}

// mayNeedStandIn reports whether a directory's last listing may have been a stand-in's, which is not for other callers.
func (fs *FS) mayNeedStandIn(dir nfs.Attr) bool {
	return !fs.owners.ActsAsCallers() && !fs.options.HasOneIdentity() && fs.isForeign(dir) && dir.Mode&mayRead == 0
}

// realAccess returns what a file's mode on the server gives to cred, which may be nil.
func realAccess(cred *auth.Cred, attr nfs.Attr) uint32 {
	switch {
	case cred == nil:
	case cred.UID == attr.UID:
		return mayAll // servers let an owner do any I/O, and leave the mode to the client
	case cred.GID == attr.GID || slices.Contains(cred.Groups, attr.GID):
		return attr.Mode >> 3 & mayAll
	}
	return attr.Mode & mayAll
}

// standInForData returns the caller if the server gives them more of n than it gives to others.
// That is decided ahead, since a buffered write cannot be tried again.
func (r request) standInForData(n *node) []ownership.Identity {
	attr, err := n.lastAttr()
	if err != nil || attr.Type != nfs.Regular || r.isBackground() || !r.fs.isForeign(attr) {
		return nil
	}
	cred := r.fs.credOf(r.caller, attr)
	if realAccess(cred, attr)&^attr.Mode&(mayRead|mayWrite) == 0 && (cred == nil || cred.UID != attr.UID) {
		return nil
	}
	r.fs.keeping.stoodIn.Store(true)
	return []ownership.Identity{{Cred: cred}}
}

// refuseOpen stops what the server would refuse, where the kernel has not checked against the real mode.
// The server may never be asked: NFSv3 has no opens, and the pages may be cached from another pod's read.
func (n *node) refuseOpen(r request, access nfs.Access) error {
	fs := r.fs
	if access&nfs.WriteAccess != 0 && fs.readOnly() {
		return nfs.ErrROFS
	}
	attr, err := n.lastAttr()
	if err != nil {
		return nil //nolint:nilerr // the server has to be asked then
	}
	var wanted uint32
	if access&nfs.ReadAccess != 0 && (fs.ServerChecks() || fs.keeping.stoodIn.Load()) {
		wanted |= mayRead
	}
	if access&nfs.WriteAccess != 0 {
		wanted |= mayWrite
	}
	switch {
	case fs.ServerChecks():
		wanted &^= fs.squashedAccess(attr)
	case fs.owners.ActsAsCallers() || !fs.isForeign(attr) || wanted&^attr.Mode == 0:
		return nil
	default:
		wanted &^= realAccess(fs.credOf(r.caller, attr), attr)
	}
	if wanted == 0 {
		return nil
	}
	// The mode does not tell of ACLs, or of the server identity's groups. An empty WRITE changes nothing (RFC 1813, section 3.3.7).
	_, err = r.ask(func(ctx context.Context) (err error) {
		file := nfs.File{Handle: n.handle()}
		if wanted&mayRead != 0 {
			_, _, err = fs.client.Read(ctx, file, 0, make([]byte, 1))
		}
		if wanted&mayWrite != 0 && err == nil {
			_, err = fs.client.Write(ctx, file, nfs.Write{})
		}
		return err
	}, n)
	if ownership.Denied(err) {
		return syscall.EACCES
	}
	return nil
}
