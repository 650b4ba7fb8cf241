package fs

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// mostAttempts is how often a second try may lose a race with other nodes before it gives up.
const mostAttempts = 32

// admissionLife is how old the lookup may be by which a removal in a sticky directory was allowed. NFSv3 cannot
// tie the two together, so whoever's file takes the name in between is removed. After a wait, it is checked again.
const admissionLife = 100 * time.Millisecond

// nameChange is an unlink, rmdir or rename. Its request names no file, and the server acts on whichever
// has the name. So the call expects the file that the kernel was given under it, and has checked.
type nameChange struct {
	second   bool             // the kernel will not try again, or an earlier process may have done the change
	first    bool             // the kernel would try again
	lost     bool             // an attempt met another file
	approved map[place]uint32 // the uid that the kernel checked, of each file in a sticky directory
}

// changeNames runs attempt, and again if it meets another file where the kernel will not try again.
func changeNames(r request, attempt func(*nameChange) error) error {
	_, second := r.fs.tries.use(r, nil)
	c := &nameChange{second: second || r.Replayed, first: !second}
	for range mostAttempts {
		if err := attempt(c); !errors.Is(err, nfs.ErrUnexpected) {
			return err
		}
		if !c.second {
			break
		}
		r.Retract()
		c.lost = true
	}
	return syscall.ESTALE
}

// find returns the file that has a name, or none. It asks the server only if it does not know what the
// kernel was given. id is the node that a replay has decided on, or else dircache.Unknown.
func (c *nameChange) find(r request, at place, id uint64, mayBeAbsent bool) (f namedFile, err error) {
	f.at = at
	var displaced bool
	if at.dir.with(func(cache *nodeCache) { displaced = cache.given.isDisplaced(at.name) }); displaced && !c.second {
		return f, nfs.ErrUnexpected
	}
	if id == dircache.Unknown && !c.lost {
		at.dir.withNames(func(names *dircache.Names) {
			known := names.Get(at.name)
			if r.fs.clock.Within(known.SeenAt, r.fs.nameStay()) {
				id, f.doubted = known.Node, names.Doubts(at.name)
			} else if mayBeAbsent && names.IsAbsent(at.name, r.thread) {
				id = dircache.Absent
			}
		})
	}
	if id == dircache.Absent && mayBeAbsent && !f.doubted {
		return f, nil
	}
	if f.node = r.fs.nodes.get(id); f.node != nil {
		f.entry.Handle = f.node.handle()
		if f.entry.Attr, err = f.node.anyAttr(r); !errors.Is(err, nfs.ErrStale) {
			return f, err
		}
	}
	entry, trip, err := askForName(r, at.dir, at.name)
	if errors.Is(err, nfs.ErrNoEnt) && (mayBeAbsent || r.Replayed) {
		return namedFile{at: at, askedAt: trip.Sent}, nil
	}
	return namedFile{at: at, entry: entry, node: r.fs.nodes.find(entry), askedAt: trip.Sent}, err
}

// admit applies the rule of a sticky directory to a file that may not be as the kernel saw it. The
// kernel never asks for an owner before it checks that rule.
func (c *nameChange) admit(r request, f *namedFile) error {
	if f.entry.Handle == "" || !f.recalled.IsZero() {
		return nil
	}
	caller, restricted, err := stickyRule(r, f.at.dir)
	if !restricted {
		return err
	}
	owns := func(owner ownership.Owner) bool { return caller.uid == r.fs.namespace.ShowUID(owner.UID) }
	var doubt, cached bool
	if f.admittedAt = f.askedAt; f.askedAt == 0 {
		f.node.with(func(cache *nodeCache) {
			if shown, known := cache.shownOwner(); known {
				c.approve(f.at, shown.UID)
			}
			doubt, cached = f.node.inDoubt(cache), cache.given.get(f.at).inUse(r.fs.clock)
		})
		if !doubt && !cached {
			f.admittedAt = f.at.seenAt()
			return nil // this system call has looked it up
		}
		f.admittedAt = r.fs.clock.Now()
	}
	owner, err := f.presentOwner(r)
	approved, known := c.approved[f.at]
	switch {
	case errors.Is(err, nfs.ErrStale):
		return nfs.ErrUnexpected
	case err != nil, owns(owner.Owner), known && approved == owner.UID && (c.second || !doubt):
		return err
	case !c.second && f.node != nil:
		return f.node.sendBack()
	case !c.second:
		return syscall.ESTALE
	case caller.uid != unknownID:
		return syscall.EPERM
	case known && c.lost:
		return syscall.ESTALE // nobody has checked this file, and the caller may be root
	}
	return nil // the caller cannot be told, and the kernel has checked this file during this system call
}

// admitVacancy is admit for a rename's new name, if that is free.
func (f *namedFile) admitVacancy(r request) error {
	_, restricted, err := stickyRule(r, f.at.dir)
	if restricted {
		f.admittedAt = cmp.Or(f.askedAt, f.at.seenAt())
	}
	return err
}

// stickyRule reports whether the caller may take only its own files' names in a directory.
func stickyRule(r request, dir *node) (caller credentials, restricted bool, err error) {
	owner, err := dir.anyOwner(r)
	if err != nil || owner.Mode&syscall.S_ISVTX == 0 {
		return caller, false, err
	}
	caller = r.credentials()
	return caller, !caller.has(unix.CAP_FOWNER) && caller.uid != r.fs.namespace.ShowUID(owner.UID), nil
}

// seenAt returns when the name's latest lookup was sent.
func (p place) seenAt() (sent coherence.Time) {
	p.dir.withNames(func(names *dircache.Names) { sent = max(names.Get(p.name).SeenAt, coherence.LongAgo) })
	return sent
}

func (c *nameChange) approve(at place, uid uint32) {
	if c.approved == nil {
		c.approved = map[place]uint32{}
	}
	c.approved[at] = uid
}

func (f namedFile) presentOwner(r request) (owner ownership.Cached, err error) {
	since := f.askedAt
	if since == 0 {
		since = r.fs.clock.Now()
		if err = f.node.fetchAttrAs(r, []givenName{{place: f.at}}); err == nil {
			f.entry.Attr, err = f.node.anyAttr(r)
		}
		if err != nil {
			return owner, err
		}
	}
	err = r.run(func(ctx context.Context) (err error) {
		owner, err = r.fs.owners.Owner(ctx, f.forModel(), r.fs.clock.Std(since))
		return err
	})
	return owner, err
}

// expect returns the step which checks that the file still has its name, if there is a file. Unless
// firm, that is left out where it costs a call, as long as the directory has shown no other node's change.
func (f namedFile) expect(firm bool) []nfs.Expectation {
	if f.entry.Handle == "" {
		return nil
	}
	return []nfs.Expectation{{
		Dir: f.at.dir.handle(), Name: f.at.name, File: f.entry.Handle, FileID: f.entry.Attr.FileID,
		IfFree: !f.isOverdue() && (f.askedAt != 0 || !firm && !f.doubted),
	}}
}

// expectTarget is expect for a rename's new name. One that was free is checked only after a restart or a wait.
func (f namedFile) expectTarget() []nfs.Expectation {
	if f.entry.Handle == "" && (!f.recalled.IsZero() || f.isOverdue()) {
		return []nfs.Expectation{{Dir: f.at.dir.handle(), Name: f.at.name}}
	}
	return f.expect(false)
}

func (f namedFile) isOverdue() bool {
	return f.admittedAt != 0 && !f.at.dir.fs.clock.Within(f.admittedAt, admissionLife)
}

// isKeptByKernel reports whether f is no directory, and one whose name the kernel may go on using without asking.
func (f namedFile) isKeptByKernel(r request) (kept bool) {
	if f.node != nil && f.node.fileType != nfs.Directory {
		f.node.with(func(c *nodeCache) { kept = c.given.get(f.at).validUntil > r.fs.clock.Now() })
	}
	return kept
}

// unname notes that the kernel drops the file's name. If unsure, the file may have left it earlier, so an
// open that is on its way by that name must still be checked. So it must if the server stamps whole
// seconds, since the directory then shows no change that another node has made within one.
func (f namedFile) unname(change nfs.DirChange, unsure bool) {
	if f.node == nil {
		return
	}
	unsure = unsure || change.After != nil && change.After.Ctime.Nsec == 0
	clock := f.node.fs.clock
	f.node.with(func(c *nodeCache) {
		if validUntil := c.given.take(f.at); unsure {
			c.given.give(clock, f.at, min(validUntil, clock.Now()))
		}
	})
}
