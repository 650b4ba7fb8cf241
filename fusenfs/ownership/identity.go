package ownership

import (
	"context"
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// Identity is whom a call presents to the server.
type Identity struct {
	Cred *auth.Cred // nil for the server identity
}

// Server is the server identity: serverUID and serverGID, which a client presents by default.
var Server Identity

// User returns the identity with these ids of the server's. An id that the server gave
// as a name cannot be presented.
func User(uid, gid uint32) Identity {
	if uid == nfs.UnknownID {
		return Server
	}
	if gid == nfs.UnknownID {
		gid = uid
	}
	return Identity{&auth.Cred{UID: uid, GID: gid}}
}

// OwnerOf returns the identity that owns a file on the server.
func OwnerOf(attr nfs.Attr) Identity { return User(attr.UID, attr.GID) }

// If returns i if wanted, and else the server identity.
func (i Identity) If(wanted bool) Identity {
	if wanted {
		return i
	}
	return Server
}

// In returns a context whose calls present i. For Server, ctx must name no other identity.
func (i Identity) In(ctx context.Context) context.Context {
	if i.Cred == nil {
		return ctx
	}
	return auth.WithCred(ctx, *i.Cred)
}

// Try runs call as each identity in turn, until the server does not deny it.
// With none, it runs as the server identity.
func Try(ctx context.Context, call func(context.Context) error, identities ...Identity) (err error) {
	if len(identities) == 0 {
		return call(ctx)
	}
	for i, identity := range identities {
		if slices.Contains(identities[:i], identity) {
			continue
		}
		if err = call(identity.In(ctx)); !Denied(err) {
			break
		}
	}
	return err
}

// Denied reports whether another identity might be let in.
func Denied(err error) bool { return errors.Is(err, nfs.ErrAccess) || errors.Is(err, nfs.ErrPerm) }
