package fs

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// exclusiveMove is a rename with RENAME_NOREPLACE. Only a LINK takes a name if it is free, so it is that and
// then the end of the old name. A REMOVE could destroy a file that another node has just given the old
// name. So that is renamed aside, which only one node can do, and removed where nobody else comes.
type exclusiveMove struct {
	source namedFile
	to     place

	aside                nfs.Handle // the directory
	asideName            string
	fromChange, toChange nfs.DirChange
	trip                 coherence.RoundTrip
}

func (c *nameChange) renameExclusively(r request, from, to place) error {
	m := &exclusiveMove{to: to, asideName: fmt.Sprintf(".nfs%016x-%x", r.fs.nodes.mount.Fields().nonce, r.Unique)}
	err := m.chooseSource(r, c, from)
	if err == nil {
		err = m.link(r)
	}
	if err != nil {
		return err
	}
	r = r.uninterruptible()
	defer func() {
		if n := m.source.node; n != nil {
			n.changed()
			n.invalidateAttr() // a stat may have seen both names
		}
	}()
	left, err := m.source.depart(r, asSource)
	if err != nil {
		m.unlink(r)
		return err
	}
	if err := m.moveAside(r); err != nil {
		if didNothing(err) {
			// Another node has taken the file first, or the server will not let it go.
			// A replay must not go on from a link that has been taken back.
			r.Retract()
			m.unlink(r)
		}
		from.dir.expire()
		to.dir.expire()
		return err
	}
	left(m.fromChange)
	if err := m.finish(r); err != nil {
		return err
	}
	if from.dir == to.dir {
		to.dir.withNames(func(names *dircache.Names) { names.Changed(m.toChange, m.trip) })
		m.toChange = m.fromChange
	}
	noteMove(m.source, to, m.fromChange, m.toChange, m.trip)
	return nil
}

// chooseSource records its choice, since the old name may be gone or another file's in a replay.
func (m *exclusiveMove) chooseSource(r request, c *nameChange, from place) (err error) {
	var recalled bool
	if m.source, recalled = recall(r, from, asSource); recalled {
		return nil
	}
	if id, decided := r.Decided(); decided {
		n := r.fs.nodes.get(id)
		attr, err := n.anyAttr(r)
		if err != nil { // the keys still have the outcomes
			attr = nfs.Attr{Type: n.fileType, FileID: n.fileID()}
		}
		m.source = namedFile{at: from, entry: nfs.Entry{Handle: n.handle(), Attr: attr}, node: n}
		return nil
	}
	m.source, err = c.findSource(r, from, m.to)
	switch {
	case err != nil:
		return err
	case m.source.entry.Handle == "":
		return syscall.ENOENT
	case m.source.entry.Attr.Type == nfs.Directory:
		return syscall.EINVAL
	}
	if err := c.admit(r, &m.source); err != nil {
		return err
	}
	n, err := r.fs.nodes.countLookup(m.source.entry) // the kernel may not know it
	if err != nil {
		return err
	}
	r.AfterReply(func() { r.fs.nodes.forget(n.id, 1) })
	return r.Decide(n.id)
}

// link gives EINVAL, on which most programs fall back to a plain rename, for a file that cannot be linked.
func (m *exclusiveMove) link(r request) error {
	source := m.source
	name, err := source.naming(r, m.to.forModel())
	if err != nil && !r.Replayed {
		return err
	} else if err != nil {
		name = ownership.JustName
	}
	var forbidden bool // a plain rename may work then, so EXDEV would be wrong
	err = name(func(first *nfs.FirstWrite) (_ nfs.DirChange, err error) {
		linked := nfs.Entry{Handle: source.entry.Handle}
		m.trip, err = r.change(journal.MainStep, func(ctx context.Context) (err error) {
			ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: source.expect(true), First: first})
			linked.Attr, m.toChange, err = r.fs.client.Link(ctx, source.entry.Handle, m.to.dir.handle(), m.to.name)
			forbidden = forbidden || errors.Is(err, nfs.ErrPerm)
			return err
		}, nodesOf(m.to.dir, source.at.dir, source.node)...)
		return timed(m.toChange, source, linked), err
	})
	if err != nil {
		m.to.dir.expire()
	}
	if errors.Is(err, nfs.ErrNotSupp) || errors.Is(err, nfs.ErrMLink) || errors.Is(err, nfs.ErrPerm) ||
		forbidden && errors.Is(err, syscall.EXDEV) {
		return syscall.EINVAL
	}
	return err
}

func (m *exclusiveMove) moveAside(r request) error {
	from := m.source.at
	try := func(step journal.Step, aside nfs.Handle) error {
		m.aside = aside
		trip, err := r.change(step, func(ctx context.Context) (err error) {
			ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: m.source.expect(r.Replayed)})
			m.fromChange, _, err = r.fs.client.Rename(ctx, from.dir.handle(), from.name, aside, m.asideName)
			return err
		}, nodesOf(from.dir, m.source.node)...)
		m.trip.Received = trip.Received
		return err
	}
	err := r.fs.trash.use(r, func(trash nfs.Handle) error { return try(journal.TrashStep, trash) })
	// A refusal leaves no trace, so a replay that misses the file may have got past one. The fallback's key knows.
	missed := errors.Is(err, nfs.ErrNoEnt) || errors.Is(err, nfs.ErrUnexpected)
	if didNothing(err) && (!missed || r.Replayed) {
		err = try(journal.FallbackStep, from.dir.handle())
	}
	return err
}

// didNothing is false of a call that has had no answer.
func didNothing(err error) bool {
	_, refused := errors.AsType[nfs.Status](err)
	return refused || errors.Is(err, nfs.ErrUnexpected)
}

// finish removes the name that was set aside. If that is another file's, which took the old
// name just before, the call moves that file, as a plain rename would have.
func (m *exclusiveMove) finish(r request) error {
	_, err := m.removeName(r, m.aside, m.asideName)
	if !errors.Is(err, nfs.ErrUnexpected) {
		if err != nil {
			r.fs.log.Warn("could not remove a renamed file's spare name", "name", m.asideName, "error", err)
		}
		return nil
	}
	from, replaced := m.source.at, m.linked().unnaming(r)
	change, err := m.moveFromAside(r, m.to)
	switch {
	case errors.Is(err, nfs.ErrNoEnt): // an earlier process has finished
		return nil
	case err == nil:
		replaced(change)
		m.source, m.toChange, m.fromChange = findMoved(r, from, m.to, change), nfs.DirChange{}, nfs.DirChange{}
		return nil
	}
	// It is a directory, which cannot replace a file.
	m.unlink(r)
	if _, err := m.moveFromAside(r, from); err != nil {
		r.fs.log.Error("could not put back what took a file's name during its rename", "name", from.name, "now", m.asideName, "error", err)
		return err
	}
	return nfs.ErrUnexpected
}

func (m *exclusiveMove) moveFromAside(r request, to place) (change nfs.DirChange, err error) {
	defer to.dir.expire()
	_, err = r.ask(func(ctx context.Context) (err error) {
		_, change, err = r.fs.client.Rename(ctx, m.aside, m.asideName, to.dir.handle(), to.name)
		return err
	}, to.dir)
	return change, err
}

// linked is the source under its new name.
func (m *exclusiveMove) linked() namedFile {
	return namedFile{at: m.to, entry: m.source.entry, node: m.source.node}
}

// unlink takes the new name back.
func (m *exclusiveMove) unlink(r request) {
	unnamed := m.linked().unnaming(r)
	if change, err := m.removeName(r, m.to.dir.handle(), m.to.name); err == nil {
		unnamed(change)
	} else if !errors.Is(err, nfs.ErrUnexpected) {
		r.fs.log.Warn("a rename failed, and left its file with the new name too", "name", m.to.name, "error", err)
	}
}

// removeName needs no key: it expects the source, so a second run does nothing.
func (m *exclusiveMove) removeName(r request, dir nfs.Handle, name string) (change nfs.DirChange, err error) {
	expect := nfs.Expectation{Dir: dir, Name: name, File: m.source.entry.Handle, FileID: m.source.entry.Attr.FileID}
	_, err = r.ask(func(ctx context.Context) (err error) {
		change, err = r.fs.client.Remove(nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: []nfs.Expectation{expect}}), dir, name)
		return err
	}, nodesOf(m.to.dir, m.source.node)...)
	return change, err
}
