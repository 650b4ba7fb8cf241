package fs

import (
	"context"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Unlink removes a name that is not a directory.
func (fs *FS) Unlink(cancel <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	c := fs.begin(cancel, header)
	return c.status(c.remove(fs.nodes.get(header.NodeId), name, false))
}

// Rmdir removes an empty directory.
func (fs *FS) Rmdir(cancel <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	c := fs.begin(cancel, header)
	return c.status(c.remove(fs.nodes.get(header.NodeId), name, true))
}

// victim is the file that is about to lose a name.
type victim struct {
	entry nfs.Entry // zero if there is no such name
	node  *node     // nil if the kernel does not know it
	file  *file     // set for a regular file; its gate keeps opens out until done
}

func (v victim) done() {
	if v.file != nil {
		v.file.gate.leave()
		v.file.unuse()
	}
}

// findVictim asks the server only if the kernel's own lookup is too long ago.
func (c call) findVictim(dir *node, text string) (v victim, err error) {
	fs := c.fs
	var known name
	fs.withNames(dir, func(m *names) { known = m.known[text] })
	if id, ok := c.decided(); ok {
		known = name{node: id, seenAt: now()}
	}
	if known.seenAt.within(max(fs.options.DirAttrMax, shortestStay)) {
		if known.node == absent {
			return v, nil
		}
		v.node = fs.nodes.get(known.node)
	} else if fs.knownAbsent(dir, text) {
		return v, nil
	}
	if v.node != nil {
		v.entry.Handle = v.node.handle()
		v.entry.Attr, err = c.anyAttr(v.node)
	}
	if v.node == nil || errors.Is(err, nfs.ErrStale) {
		v.entry, err = c.askForName(dir, text)
		v.node = fs.nodes.find(v.entry)
	}
	if errors.Is(err, nfs.ErrNoEnt) {
		return victim{}, nil
	}
	if err != nil || v.node == nil || v.node.kind != nfs.Regular {
		return v, err
	}
	f, err := fs.useFile(v.node)
	if errors.Is(err, syscall.ESTALE) {
		return v, nil // forgotten by the kernel, so not open
	}
	if err != nil {
		return v, err
	}
	if err := f.gate.enter(c); err != nil {
		f.unuse()
		return v, err
	}
	v.file = f
	v.node.mu.Lock()
	closing := len(f.handles) == 0
	v.node.mu.Unlock()
	if closing {
		// Its last mapped pages may be on their way, and would count as lost. The removal reports any failure.
		_ = f.commit(c)
	}
	return v, nil
}

func (c call) remove(dir *node, name string, isDirectory bool) error {
	fs := c.fs
	v, err := c.findVictim(dir, name)
	if err != nil {
		return err
	}
	defer v.done()
	if c.mustHide(v) {
		return c.hideByRename(v.file, dir, name)
	}

	lostName := c.losingName(v)
	var change nfs.DirChange
	askedAt := now()
	err = c.change(mainStep, func(ctx context.Context) (err error) {
		if isDirectory {
			change, err = fs.client.RemoveDir(ctx, dir.handle(), name)
		} else {
			change, err = fs.client.Remove(ctx, dir.handle(), name)
		}
		return err
	}, nodesOf(dir, v.node)...)
	if isDirectory && errors.Is(err, nfs.ErrExist) {
		return syscall.ENOTEMPTY
	}
	if err != nil {
		dir.expire()
		return err
	}
	raced := fs.changedDirectory(dir, change, askedAt, func(m *names) { delete(m.known, name) })
	lostName(raced)
	return nil
}

func nodesOf(nodes ...*node) []*node {
	present := nodes[:0]
	for _, n := range nodes {
		if n != nil {
			present = append(present, n)
		}
	}
	return present
}

// losingName comes before a file loses a name, while its file id is still its own. The
// result does the books afterwards; if unsure, the name may have been another file's by then.
func (c call) losingName(v victim) func(unsure bool) {
	fs, attr := c.fs, v.entry.Attr
	isLast := v.entry.Handle != "" && (attr.Type == nfs.Directory || attr.Nlink <= 1)
	forgetOwner := func() {}
	if isLast && fs.owners != nil {
		forgetOwner = fs.owners.Removing(c.context(), v.entry)
	}
	return func(unsure bool) {
		if v.node != nil {
			fs.lostLink(v.node, isLast && !unsure)
		}
		if isLast && (!unsure || c.isGone(v.entry.Handle)) {
			forgetOwner()
			fs.shrink(chargedSize(attr), 1)
		}
	}
}

// lostLink keeps fstat working on a removed directory or FIFO, which the server no longer knows.
func (fs *FS) lostLink(n *node, wasLast bool) {
	fs.touched(n)
	n.mu.Lock()
	defer n.mu.Unlock()
	if cache := fs.cacheOf(n); wasLast && cache.attr.Type != 0 {
		cache.attr.Nlink, cache.removed = 0, true
	} else if cache.attr.Nlink > 1 {
		cache.attr.Nlink--
	}
}

func (c call) isGone(h nfs.Handle) bool {
	attr, err := c.fs.client.GetAttr(c.ctx, h)
	return errors.Is(err, nfs.ErrStale) || err == nil && attr.Nlink == 0
}
