package fs

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
)

// reserved reports whether pods may not see or make this name. Some servers ignore letter case.
func reserved(name string) bool { return strings.EqualFold(name, owners.MetaDir) }

func (fs *FS) checkNewName(name string) error {
	switch {
	case reserved(name):
		return syscall.EPERM
	case len(name) > fs.info.MaxName:
		return syscall.ENAMETOOLONG
	}
	return nil
}

// Lookup finds a name in a directory.
func (fs *FS) Lookup(cancel <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	c, dir := fs.begin(cancel, header), fs.nodes.get(header.NodeId)
	if len(name) > fs.info.MaxName {
		return fuse.Status(syscall.ENAMETOOLONG)
	}
	if reserved(name) || fs.knownAbsent(dir, name) {
		return fuse.ENOENT
	}
	askedAt := now()
	entry, err := c.askForName(dir, name)
	if errors.Is(err, nfs.ErrNoEnt) {
		fs.withNames(dir, func(m *names) { m.observe(name, absent, askedAt) })
	}
	if err == nil {
		err = c.refuseCrossing(entry.Attr)
	}
	if err != nil {
		return c.status(err)
	}
	n, err := fs.lendChild(dir, name, entry, answeredNow(askedAt), byName)
	if err != nil {
		return c.status(err)
	}
	return c.status(c.describeChild(dir, n, askedAt, out))
}

func (c call) askForName(dir *node, name string) (entry nfs.Entry, err error) {
	err = c.ask(func(ctx context.Context) (err error) {
		entry, err = c.fs.client.Lookup(ctx, dir.handle(), name)
		return err
	}, dir)
	return entry, err
}

// lendChild counts a lookup of the entry, and takes in its name and attributes.
func (fs *FS) lendChild(dir *node, name string, entry nfs.Entry, when exchange, how origin) (*node, error) {
	n, err := fs.lend(entry)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	fs.learnLocked(n, entry.Attr, when, how)
	n.mu.Unlock()
	fs.withNames(dir, func(m *names) {
		if how == byName {
			m.observe(name, n.id, when.askedAt)
		} else {
			m.note(name, n.id, when.askedAt)
		}
	})
	if n.kind == nfs.Directory {
		fs.withNames(n, func(m *names) { m.parent = dir.fileID.Load() })
	}
	return n, nil
}

// describeChild fills in the reply for a node from lendChild, or takes the lookup back.
func (c call) describeChild(dir, n *node, askedAt instant, out *fuse.EntryOut) error {
	attr, err := c.anyAttr(n)
	if err == nil {
		lifetime, describeErr := c.describe(n, attr, &out.Attr)
		out.SetAttrTimeout(lifetime)
		err = describeErr
	}
	if err != nil {
		c.fs.Forget(n.id, 1)
		return err
	}
	out.NodeId = n.id
	out.SetEntryTimeout(max(c.fs.nameLifetime(dir)-askedAt.age(), 0))
	return nil
}

// Readlink returns a symlink's target, which the kernel then keeps.
func (fs *FS) Readlink(cancel <-chan struct{}, header *fuse.InHeader) ([]byte, fuse.Status) {
	c, n := fs.begin(cancel, header), fs.nodes.get(header.NodeId)
	var target string
	err := c.ask(func(ctx context.Context) (err error) {
		target, err = fs.client.ReadLink(ctx, n.handle())
		return err
	}, n)
	return []byte(target), c.status(err)
}
