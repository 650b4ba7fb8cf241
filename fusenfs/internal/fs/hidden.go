package fs

import (
	"context"
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

// A file that is unlinked while it is open here gets a hidden name, which keeps it alive on the server.

// placeHidden gives a file the name hiddenName in the directory to.
type placeHidden func(ctx context.Context, to nfs.Handle, hiddenName string) error

// hide gives f its hidden name. That is in the mount's trash, so that rmdir works, or else
// beside the old name, as the kernel's client does it. It needs f.gate.
func (f *file) hide(r request, dir *node, place placeHidden) (trip coherence.RoundTrip, err error) {
	if err := r.Decide(f.node.id); err != nil {
		return trip, err
	}
	name := fmt.Sprintf(".nfs%016x%08x", f.fs.nodes.mount.Fields().nonce, f.node.id)
	try := func(step journal.Step, to nfs.Handle) (err error) {
		if err := f.markHidden(to, name); err != nil {
			return err
		}
		if trip, err = r.change(step, func(ctx context.Context) error { return place(ctx, to, name) }, dir, f.node); err != nil {
			f.setHidden(state.Typed[hiddenRecord]{})
		}
		return err
	}
	err = f.fs.trash.use(r, func(trash nfs.Handle) error { return try(journal.TrashStep, trash) })
	if refusal, refused := errors.AsType[nfs.Status](err); refused && refusal != nfs.ErrNoEnt {
		err = try(journal.FallbackStep, dir.handle())
	}
	return trip, err
}

// hideByLink is for a file that a rename will replace: its name must never be missing.
// Where the server has no hard links the rename goes ahead, and descriptors go stale.
func (f *file) hideByLink(r request, dir *node) bool {
	_, err := f.hide(r, dir, func(ctx context.Context, to nfs.Handle, hiddenName string) error {
		_, _, err := f.fs.client.Link(ctx, f.node.handle(), to, hiddenName)
		return err
	})
	f.node.changed() // or the removal of that link would seem to take its last name
	return err == nil
}

func (f *file) markHidden(dir nfs.Handle, name string) error {
	r, err := state.Put(f.fs.store, hiddenKind, &hiddenRecord{f.node.id, uint64(len(name))}, name+string(dir))
	if err == nil {
		f.setHidden(r)
	}
	return err
}

func (f *file) setHidden(link state.Typed[hiddenRecord]) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	f.hidden.Free()
	f.hidden = link
	f.unhidden.Raise()
}

// dropHidden removes f's hidden name, if it has one. It needs f.gate.
func (f *file) dropHidden(r request) {
	f.removeHidden(r)
	f.setHidden(state.Typed[hiddenRecord]{})
}

// hiddenPlace returns an empty name if the file is not hidden.
func (f *file) hiddenPlace() (dir nfs.Handle, name string) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	if f.hidden.IsZero() {
		return "", ""
	}
	place, split := string(f.hidden.Tail()), f.hidden.Fields().nameLength
	return nfs.Handle(place[split:]), place[:split]
}

func (f *file) removeHidden(r request) {
	dir, name := f.hiddenPlace()
	if name == "" {
		return
	}
	v := victim{namedFile: namedFile{node: f.node}}
	if attr, err := f.node.freshAttr(r); err == nil {
		v.entry = nfs.Entry{Handle: f.node.handle(), Attr: attr}
	}
	lostName, _ := v.losingName(r, true)
	r.caller.UID = 0
	_, err := r.ask(func(ctx context.Context) error {
		_, err := f.fs.client.Remove(ctx, dir, name)
		return err
	}, f.node)
	if err == nil {
		lostName(false)
	} else if !errors.Is(err, nfs.ErrNoEnt) {
		f.fs.log.Warn("could not remove a file that was unlinked while open", "name", name, "error", err)
	}
}
