package fs

import (
	"errors"
	"slices"
	"syscall"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
)

// The kernel looks a rename's target up afresh, and takes its source from the cache. If they are one
// file it reports success and sends no request. That is wrong once another node has moved the file from
// the one name to the other, so the LOOKUP is sent back, and the second try looks up both.
//
// Only a rename's or a removal's can be: mkdir, mknod, symlink and link do not try again if their last lookup fails.

// sentBack is a LOOKUP in a directory, until its thread has come again.
type sentBack struct {
	thread uint32
	name   string
	at     coherence.Time
}

// isPending may be called on nil.
func (s *sentBack) isPending(clock *coherence.Clock) bool {
	return s != nil && clock.Within(s.at, coherence.Transit)
}

// errOutdated sends a LOOKUP back.
var errOutdated = errors.New("the kernel would go by an outdated name or owner of the file")

// recheckOtherNames returns errOutdated if a rename's LOOKUP, sent then, has found at a place a file
// that the kernel may also have under a name which it has lost.
func recheckOtherNames(r request, at place, entry nfs.Entry, sent coherence.Time) error {
	n := r.fs.nodes.find(entry)
	if n == nil {
		return nil
	}
	// We may never have seen the source's name, or have let it expire while this LOOKUP was held up.
	unknown := r.fs.nodes.isInherited(n) || !r.fs.clock.Within(sent, coherence.Transit/2)
	var others []givenName
	var again bool
	n.with(func(c *nodeCache) {
		again = c.sentBackFor.isPending(r.fs.clock) && c.sentBackFor.thread == r.thread
		// A directory may be a step of the path, whose walk has a second try of its own.
		unknown = (unknown || c.given.hasOthers(r.fs.clock)) && n.fileType != nfs.Directory
		if n.fileType != nfs.Directory || c.at != at { // the kernel keeps only a directory's latest name
			others = slices.DeleteFunc(slices.Clone(c.given.list), func(name givenName) bool {
				return name.place == at || !name.wasInUse(sent)
			})
		}
	})
	second := r.fs.tries.mayBeRenames(r)
	if len(others) == 0 && (second || !unknown) || second && (again || !r.fs.tries.seemsPastRename(r)) || r.fs.callOf(r.thread).kind != renameCall {
		return nil
	}
	if !unknown || second {
		if err := n.fetchAttrAs(r, others); !errors.Is(err, nfs.ErrUnexpected) {
			return err
		}
	}
	n.with(func(c *nodeCache) { c.sentBackFor = &sentBack{r.thread, at.name, r.fs.clock.Now()} })
	return errOutdated
}

// sendLookupBack returns the error on which the kernel tries again. If it was only checking a cached name,
// it ignores that and asks for the name once more. A second try differs in that it first checks permission
// on the directory, for which it is made to ask.
func sendLookupBack(r request, dir *node, name string) error {
	dir.with(func(c *nodeCache) { c.sentBack = &sentBack{r.thread, name, r.fs.clock.Now()} })
	dir.invalidateAttr()
	return syscall.ESTALE
}

// awaitsSecondTry is for a request that is given a directory's attributes. It reports whether another
// thread has yet to ask for them, which it would not if the kernel kept these.
func (c *nodeCache) awaitsSecondTry(r request) bool {
	if !c.sentBack.isPending(r.fs.clock) || c.sentBack.thread == r.thread {
		c.sentBack = nil
	}
	return c.sentBack != nil
}

// ignoredSendBack reports whether this LOOKUP repeats, within one try, one that was sent back.
func ignoredSendBack(r request, dir *node, name string) (ignored bool) {
	dir.with(func(c *nodeCache) {
		if ignored = c.sentBack.isPending(r.fs.clock) && c.sentBack.thread == r.thread && c.sentBack.name == name; ignored {
			c.sentBack = nil
		}
	})
	return ignored
}
