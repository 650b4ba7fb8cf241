package fs

import (
	"context"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// Rename moves a name. NFS cannot exchange two.
func (fs *FS) Rename(signal <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	if in.Flags&^unix.RENAME_NOREPLACE != 0 {
		return fuse.EINVAL
	}
	r, from, to := fs.beginChange(signal, &in.InHeader), place{fs.nodes.get(in.NodeId), oldName}, place{fs.nodes.get(in.Newdir), newName}
	second, err := fs.tries.mayBeRenames(r), fs.checkNewName(newName)
	if err == nil && in.Flags != 0 {
		err = changeNames(r, func(c *nameChange) error { return c.renameExclusively(r, from, to) })
	} else if err == nil {
		err = notEmpty(changeNames(r, func(c *nameChange) error { return c.rename(r, from, to) }))
	}
	status := r.answer(err, from.dir, 0)
	if second && status == fuse.Status(unix.ESTALE) {
		fs.tries.with(r, func(s *secondTry) { s.third = true })
	}
	return status
}

func (c *nameChange) findSource(r request, from, to place) (namedFile, error) {
	if source, recalled := recall(r, from, asSource); recalled {
		return source, nil
	}
	source, err := c.find(r, from, dircache.Unknown, false)
	switch {
	case err == nil && c.first && c.lost && source.entry.Handle != "":
		err = syscall.ESTALE // a replay has found that nothing was done, and the kernel may have another file, as below
	case err != nil || c.second:
	case source.askedAt != 0:
		err = nfs.ErrUnexpected // the kernel gives the new name to the file that it has, which may be another
	case source.isKeptByKernel(r) && isSticky(to.dir):
		err = source.node.sendBack() // the new name gets the old one's lifetime, and a second try's has none
	}
	return source, err
}

func (c *nameChange) rename(r request, from, to place) error {
	source, err := c.findSource(r, from, to)
	if err != nil {
		return err
	}
	v, err := c.findVictim(r, to, true)
	if err != nil {
		return err
	}
	defer v.release()
	// Unless its first run had chosen the victim, a replay may find the renamed file itself there.
	_, decided := r.Decided()
	unsure := r.Replayed && !decided && v.recalled.IsZero()
	if unsure && source.entry.Handle == "" {
		v.namedFile = namedFile{at: to}
	}
	for _, f := range []*namedFile{&source, &v.namedFile} {
		if err := c.admit(r, f); err != nil {
			return err
		}
	}
	if source.entry.Handle != "" && v.entry.Handle == "" {
		if err := v.admitVacancy(r); err != nil {
			return err
		}
	}
	// What has the old name in a replay may have been made since the first run, so that names nothing yet.
	name := ownership.Namer(ownership.JustName)
	if source.entry.Handle != "" && source.recalled.IsZero() {
		if named, err := source.naming(r, v.asTarget()); err != nil && !r.Replayed {
			return err
		} else if !r.Replayed {
			name = named
		}
	}
	left, err := source.depart(r, asSource)
	if err != nil {
		return err
	}
	replaced, err := v.depart(r, asVictim)
	if err != nil {
		return err
	}
	hiding := v.node != nil && v.mustHide(r) && v.file.hideByLink(r, to.dir)
	lostName := func(bool) { v.node.changed() }
	if hiding {
		r = r.uninterruptible()
	} else if lostName, err = v.losingName(r, false); err != nil {
		return err
	}

	var fromChange, toChange nfs.DirChange
	var trip coherence.RoundTrip
	var astray bool
	var arrived nfs.Entry
	sourceDir, targetDir := from.dir.asKnown(), to.dir.asKnown()
	err = name(func(first *nfs.FirstWrite) (_ nfs.DirChange, err error) {
		trip, err = r.change(journal.MainStep, func(ctx context.Context) (err error) {
			ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: slices.Concat(source.expect(true), v.expectTarget()), First: first})
			fromChange, toChange, err = r.fs.client.Rename(ctx, from.dir.handle(), from.name, to.dir.handle(), to.name)
			return err
		}, nodesOf(from.dir, to.dir, source.node, v.node)...)
		if err == nil && !r.Replayed {
			arrived = lookUpMoved(r, sourceDir, to, fromChange)
		}
		if astray = arrived.Handle != "" && arrived.Handle != source.entry.Handle; astray {
			return toChange, nfs.ErrUnexpected // so that the name is not noted as the source's
		}
		return timed(toChange, source, arrived), err
	})
	if err != nil && !astray {
		if hiding {
			v.file.dropHidden(r)
		}
		from.dir.expire()
		to.dir.expire()
		return v.blame(r, err)
	}

	if r.Replayed || astray {
		source = findMoved(r.uninterruptible(), from, to, toChange)
	}
	if !astray || arrived.Handle != v.entry.Handle { // or else another node had moved the victim to the old name
		replaced(timed(toChange, source, arrived))
	}
	switch {
	case keptOldName(r, source, arrived, targetDir, toChange):
	case r.fs.clock.Within(trip.Sent, promptAnswer):
		left(timed(fromChange, source, arrived))
	default:
		left(fromChange) // the file may have changed again, after another got its old name
	}
	unsure = noteMove(source, to, fromChange, toChange, trip) || unsure || !toChange.HasBefore
	v.unname(toChange, unsure)
	lostName(unsure)
	return nil
}

// lookUpMoved shows whether the old name had passed to another file between the check and the
// rename, where those are two calls. It looks only if the directory may have changed meanwhile.
func lookUpMoved(r request, sourceDir knownDir, to place, change nfs.DirChange) nfs.Entry {
	if change.HasBefore && (!r.fs.client.Info().StepsApart() || !sourceDir.missed(change) && sourceDir.attr.Ctime.Nsec != 0) {
		return nfs.Entry{}
	}
	entry, _, _ := askForName(r.uninterruptible(), to.dir, to.name)
	return entry
}

// keptOldName is for a rename that has succeeded. It has done nothing if another node had just linked the file to
// the new name. The old name is looked up only where there is a sign of that.
func keptOldName(r request, source namedFile, arrived nfs.Entry, targetDir knownDir, change nfs.DirChange) bool {
	suspect := arrived.Attr.Nlink > 1 || arrived.Handle == "" && isUnmoved(change) && targetDir.missed(change)
	if !suspect || source.entry.Handle == "" || source.entry.Attr.Type == nfs.Directory {
		return false
	}
	entry, _, _ := askForName(r.uninterruptible(), source.at.dir, source.at.name)
	return entry.Handle == source.entry.Handle
}

// isUnmoved is true of a call that did nothing, and may be of one in the same tick as the change before it.
func isUnmoved(change nfs.DirChange) bool {
	return change.HasBefore && change.After != nil && change.After.Change == change.Before
}

// knownDir is a directory as this node knew it before a call. What a stat learns during the call does not count,
// since the call's own checks may have come earlier.
type knownDir struct {
	attr  nfs.Attr
	known bool
}

func (n *node) asKnown() knownDir {
	attr, err := n.lastAttr()
	return knownDir{attr, err == nil}
}

// missed reports whether another node's change of the directory came before the call's.
func (d knownDir) missed(change nfs.DirChange) bool {
	return change.HasBefore && (!d.known || d.attr.Change != change.Before)
}

// timed is for the ownership model, which orders changes of a name by the directory's ctime. Where the server
// has left that out, the moved or linked file's new ctime is closer than any reckoning.
func timed(change nfs.DirChange, source namedFile, arrived nfs.Entry) nfs.DirChange {
	if change.After == nil && arrived.Handle != "" && arrived.Attr.Ctime != source.entry.Attr.Ctime {
		change.After = &nfs.Attr{Ctime: arrived.Attr.Ctime}
	}
	return change
}

// findMoved tells the ownership model of a rename that has been done. That stands even if this fails.
func findMoved(r request, from, to place, change nfs.DirChange) (moved namedFile) {
	moved.at = from
	entry, _, err := askForName(r, to.dir, to.name)
	if err != nil {
		return moved
	}
	moved.entry, moved.node = entry, r.fs.nodes.find(entry)
	target := to.forModel()
	target.Raced = func(nfs.DirChange) bool { return true }
	if name, err := moved.naming(r, target); err == nil {
		_ = name(func(*nfs.FirstWrite) (nfs.DirChange, error) { return change, nil })
	}
	return moved
}

// noteMove brings the caches up to a rename. It reports whether another node's change came first at to.
func noteMove(source namedFile, to place, fromChange, toChange nfs.DirChange, trip coherence.RoundTrip) (raced bool) {
	fs, from, moved, id := to.dir.fs, source.at, source.node, dircache.Unknown
	if moved != nil {
		id = moved.id
	}
	to.dir.withNames(func(names *dircache.Names) {
		raced = names.Changed(toChange, trip)
		names.Set(to.name, dircache.Name{Node: id, SeenAt: trip.Sent})
	})
	from.dir.withNames(func(names *dircache.Names) {
		if from.dir != to.dir {
			names.Changed(fromChange, trip)
		}
		names.Delete(from.name)
	})
	fs.dentries.set(to.dir, to.name, fs.dentries.set(from.dir, from.name, 0))
	if moved == nil {
		return raced
	}
	moved.with(func(c *nodeCache) {
		c.Changed()
		moved.setPlace(c, to)
		c.given.give(fs.clock, to, c.given.take(from))
	})
	if moved.fileType == nfs.Directory {
		moved.withNames(func(names *dircache.Names) { names.Parent = to.dir.fileID() })
	}
	return raced
}
