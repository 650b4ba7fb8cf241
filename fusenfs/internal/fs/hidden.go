package fs

import (
	"context"
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
)

// hiddenLink is the name that keeps an unlinked file alive on the server while it is open here.
type hiddenLink struct {
	record record
	dir    nfs.Handle
	name   string
}

func hiddenFrom(r record) *hiddenLink {
	place, split := string(r.tail(hiddenPlace)), r.get(hiddenNameLength)
	return &hiddenLink{record: r, name: place[:split], dir: nfs.Handle(place[split:])}
}

func (c call) mustHide(v victim) bool {
	if v.file == nil {
		return false
	}
	if _, begun := c.decided(); begun {
		return true
	}
	v.node.mu.Lock()
	defer v.node.mu.Unlock()
	return len(v.file.handles) > 0 && v.file.hidden == nil
}

// hide gives f its hidden name by calling place. That is in the mount's trash, so
// that rmdir works, or else beside the old name, as the kernel's client does it.
func (c call) hide(f *file, dir *node, place func(ctx context.Context, to nfs.Handle, name string) error) error {
	fs, n := c.fs, f.node
	if err := c.decide(n.id); err != nil {
		return err
	}
	name := fmt.Sprintf(".nfs%016x%08x", fs.mount.get(mountNonce), n.id)
	try := func(s step, to nfs.Handle) error {
		if err := f.markHidden(to, name); err != nil {
			return err
		}
		err := c.change(s, func(ctx context.Context) error { return place(ctx, to, name) }, dir, n)
		if err != nil {
			f.setHidden(nil)
		}
		return err
	}
	trash, err := c.trashDirectory()
	if err == nil {
		if err = try(hideStep, trash); errors.Is(err, nfs.ErrStale) {
			fs.trash.directory.Store(nil)
		}
	}
	if refused := nfs.Status(0); errors.As(err, &refused) && refused != nfs.ErrNoEnt {
		return try(hideBesideStep, dir.handle())
	}
	return err
}

func (f *file) markHidden(dir nfs.Handle, name string) error {
	r, err := f.fs.put(hiddenRecord, []byte(name+string(dir)), f.node.id, uint64(len(name)))
	if err == nil {
		f.setHidden(hiddenFrom(r))
	}
	return err
}

func (f *file) setHidden(link *hiddenLink) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	if f.hidden != nil {
		f.hidden.record.Free()
	}
	f.hidden = link
}

func (c call) hideByRename(f *file, dir *node, name string) error {
	var change nfs.DirChange
	askedAt := now()
	err := c.hide(f, dir, func(ctx context.Context, to nfs.Handle, hiddenName string) (err error) {
		change, _, err = c.fs.client.Rename(ctx, dir.handle(), name, to, hiddenName)
		return err
	})
	if err != nil {
		dir.expire()
		return err
	}
	c.fs.changedDirectory(dir, change, askedAt, func(m *names) { delete(m.known, name) })
	c.fs.touched(f.node)
	return nil
}

// hideByLink is for a file that a rename will replace: its name must never be missing.
// Where the server has no hard links the rename goes ahead, and descriptors go stale.
func (c call) hideByLink(f *file, dir *node) bool {
	return nil == c.hide(f, dir, func(ctx context.Context, to nfs.Handle, hiddenName string) error {
		_, _, err := c.fs.client.Link(ctx, f.node.handle(), to, hiddenName)
		return err
	})
}

// dropHidden removes f's hidden name, if it has one. It needs f.gate.
func (f *file) dropHidden(c call) {
	f.node.mu.Lock()
	link := f.hidden
	f.node.mu.Unlock()
	if link != nil {
		f.fs.removeHidden(c, f.node, link)
		f.setHidden(nil)
	}
}

func (fs *FS) removeHidden(c call, n *node, link *hiddenLink) {
	attr, err := c.freshAttr(n)
	v := victim{node: n}
	if err == nil {
		v.entry = nfs.Entry{Handle: n.handle(), Attr: attr}
	}
	lostName := c.losingName(v)
	c.caller.Uid = 0
	err = c.ask(func(ctx context.Context) error {
		_, err := fs.client.Remove(ctx, link.dir, link.name)
		return err
	}, n)
	if err == nil {
		lostName(false)
	} else if !errors.Is(err, nfs.ErrNoEnt) {
		fs.log.Warn("could not remove a file that was unlinked while open", "name", link.name, "error", err)
	}
}
