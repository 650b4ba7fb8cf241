package fusenfs

import (
	"context"
	"fmt"
	"os"

	"fusenfs.io/csi/fusenfs/internal/fs"
	"fusenfs.io/csi/fusenfs/internal/fusedev"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/connect"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// ordinaryUser returns whom this process mounts for, or nil if it is privileged.
func ordinaryUser() *fs.User {
	if !fusedev.ThroughHelper() {
		return nil
	}
	return &fs.User{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
}

// chooseOwnership makes an ordinary user's own mount native, unless the volume has stored owners or
// her options say how it is to be. She cannot chown, so emulation would gain her nothing. It would leave a
// store among her files, and on an export that does not squash, her new files would be the server's root's.
func (m *Mount) chooseOwnership(ctx context.Context) error {
	spec := &m.saved.Spec
	if o := spec.Options; ordinaryUser() == nil || o.OwnershipGiven || o.HasOneIdentity() || o.AllowOther {
		return nil
	}
	client, root, err := connect.Dial(ctx, nfs.Config{Source: spec.Source, Options: spec.Options, Log: m.log})
	if err != nil {
		return err
	}
	stored, err := fs.HasStoredOwners(ctx, client, root.Handle, herIdentity(spec.Options))
	farewell, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewellTime)
	defer cancel()
	_ = client.Shutdown(farewell) // the server holds nothing of ours but the session
	switch {
	case ownership.Denied(err):
		// A native mount never looks again, and would show the server's owners in place of any stored ones.
		return fmt.Errorf("cannot tell whether %s has stored owners: %w; on the server, let this user into the directory and "+
			"its %s, or mount with ownership=native to see the server's owners", spec.Source, err, metadir.Name)
	case err != nil:
		return fmt.Errorf("looking for stored owners in %s: %w", spec.Source, err)
	case stored:
		spec.Options.OwnershipGiven = true // so that it is refused if the server identity cannot reach them
	default:
		spec.Options.Ownership = options.Native
	}
	return nil
}

// herIdentity returns whom a native mount would present for the user of this process.
func herIdentity(o options.Mount) ownership.Identity {
	uid, mapped := o.UIDMap.ToServer(uint32(os.Geteuid()))
	if !mapped {
		return ownership.Server
	}
	cred := &auth.Cred{UID: uid, GID: ownership.Nobody}
	if gid, mapped := o.GIDMap.ToServer(uint32(os.Getegid())); mapped {
		cred.GID = gid
	}
	groups, _ := os.Getgroups() // without them she is at worst refused
	for _, group := range groups {
		if gid, mapped := o.GIDMap.ToServer(uint32(group)); mapped {
			cred.Groups = append(cred.Groups, gid)
		}
	}
	return ownership.Identity{Cred: cred}
}
