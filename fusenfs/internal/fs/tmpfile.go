package fs

import (
	"errors"
	"fmt"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
)

// Tmpfile makes and opens a file with no name. It starts where an unlinked file ends up, in the trash.
func (fs *FS) Tmpfile(cancel <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	if fs.owners == nil {
		return fuse.ENOSYS // the server would give it the trash's group and ACL, not those of its directory
	}
	c := fs.begin(cancel, &in.InHeader)
	return c.status(c.tmpfile(fs.nodes.get(in.NodeId), in, out))
}

func (c call) tmpfile(dir *node, in *fuse.CreateIn, out *fuse.CreateOut) error {
	fs, askedAt := c.fs, now()
	owner, err := c.newOwner(dir, nfs.Regular, in.Mode&0o7777)
	if err != nil {
		return err
	}
	name := fmt.Sprintf(".tmp%016x%08x", fs.mount.get(mountNonce), c.unique) // the same in a replay
	trash, created, err := c.createInTrash(mainStep, name, owner)
	if errors.Is(err, nfs.ErrStale) {
		fs.trash.directory.Store(nil) // another node cleared it away while it was idle
		trash, created, err = c.createInTrash(hideStep, name, owner)
	}
	if err != nil {
		return err
	}

	c = c.uninterruptible()
	n, err := fs.lendCreated(created.Entry, owner, func() (*node, error) {
		n, err := fs.lend(created.Entry)
		if err == nil {
			fs.learn(n, created.Attr, askedAt, byOurChange)
		}
		return n, err
	})
	if err != nil {
		fs.client.Close(created.File())
		return err
	}
	// The handle comes first: a successor removes a hidden file that has none.
	if err := c.openCreated(n, created.File(), in.Flags, &out.OpenOut); err != nil {
		fs.Forget(n.id, 1)
		return err
	}
	if err = n.openFile().markHidden(trash, name); err != nil {
		fs.Forget(n.id, 1)
	} else {
		err = c.describeChild(dir, n, askedAt, &out.EntryOut)
	}
	if err != nil {
		fs.Release(nil, &fuse.ReleaseIn{Fh: out.Fh})
	}
	return err
}

func (c call) createInTrash(s step, name string, owner owners.Owner) (trash nfs.Handle, created nfs.Created, err error) {
	if trash, err = c.trashDirectory(); err == nil {
		created, err = c.createOnServer(s, func() nfs.Handle { return trash }, name, nfs.Object{Type: nfs.Regular}, owner)
	}
	return trash, created, err
}
