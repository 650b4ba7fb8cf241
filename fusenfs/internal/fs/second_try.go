package fs

import (
	"maps"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/state"
)

// On ESTALE the kernel walks the path once more, looks every name up afresh, checks permission and
// repeats the request. A second ESTALE would reach the program. No request says that it belongs to a
// second try, so that is known by its thread.
//
// Nor is the end of one always seen, since the kernel may refuse it. So all that a thread is told
// of a file during its try is fresh, and nobody may keep a name of that file: a later system call
// that is taken for the second try has then been checked just as well. The kernel may still have the
// file's other names from before, so a pass is spent by whatever shows that the try has not ended at it.

// A try ends when its thread has been silent for coherence.Transit, or has asked more than one system call could.
const mostTrySteps, mostTryFiles = 1024, 12

// secondTries follows the threads that have been sent back.
type secondTries struct {
	mu       sync.Mutex
	byThread map[uint32]*secondTry

	lookups lastLookups // of first tries too
}

// secondTry is one thread's. All threads outside our pid namespace share one, which therefore
// lasts after it has been used.
type secondTry struct {
	passes       map[uint64]*pass  // by node id
	targets      map[uint64]string // of the symlinks that it has found
	access       nfs.Access        // of the open that was sent back, if it was one
	owed         int               // requests that have been sent back and not come again
	busy         int               // requests at work
	steps, files int               // requests so far, and those of them that were about a file
	call         systemCall        // that was sent back, and may have ended unnoticed
	missed       place             // that its last LOOKUP found empty
	ends         map[place]*node   // what it has found, and looked up nothing in
	third        bool              // the try may be over unseen: it has met a missing name, or itself seemed to be a second try
	heardAt      coherence.Time
}

// pass is a node that a second try may end at. The zero pass stands for a first try.
type pass struct {
	record  state.Typed[passRecord]
	verdict state.Typed[verdictRecord] // for judged
	second  bool
	spent   bool             // the second tries that were owed seem to have come or been refused, so this may be a first one
	found   bool             // a LOOKUP of this try gave it
	file    *file            // in use, if that LOOKUP opened it
	access  nfs.Access       // what for
	judged  *ownership.Owner // what an open's GETATTR was told since. The kernel has allowed or refused the open by that
}

func (p pass) release() {
	if p.file != nil {
		p.file.unuse()
	}
}

// forOpen settles whether an OPEN is of the try whose GETATTR was judged. If the owner has changed since, the kernel
// may have refused that try and allowed the thread's next open. That must not get by with a name that cannot be checked.
func (p pass) forOpen(r request, n *node, wanted uint32) pass {
	if p.judged == nil {
		return p
	}
	c := n.lock()
	shown, known := c.shownOwner()
	unknownNames := n.hasUnknownNames(c)
	n.mu.Unlock()
	if !known || shown == *p.judged {
		return p
	}
	if surely, _ := r.fs.granted(r.credentials(), *p.judged); surely&wanted == wanted {
		return p
	}
	p.second, p.spent = !unknownNames, !unknownNames
	return p
}

// answer is status for a request about n that the kernel repeats after ESTALE. access is an open's.
func (r request) answer(err error, n *node, access nfs.Access) fuse.Status {
	status := r.status(err)
	if status == fuse.Status(syscall.ESTALE) {
		r.fs.tries.begin(r, n, access)
	}
	return status
}

func (t *secondTries) begin(r request, n *node, access nfs.Access) {
	call := r.fs.callOf(r.thread)
	t.mu.Lock()
	var ended *secondTry
	if r.thread != 0 {
		ended = t.remove(r.thread)
	}
	try := t.owe(r.thread, r.fs.clock.Now())
	try.access |= access
	try.call = call
	try.add(r, n)
	t.mu.Unlock()
	ended.end()
}

// owe and remove need t.mu.
func (t *secondTries) owe(thread uint32, now coherence.Time) *secondTry {
	if t.byThread == nil {
		t.byThread = map[uint32]*secondTry{}
	}
	if t.byThread[thread] == nil {
		t.byThread[thread] = &secondTry{passes: map[uint64]*pass{}, targets: map[uint64]string{}, ends: map[place]*node{}}
	}
	try := t.byThread[thread]
	try.owed++
	try.steps, try.files, try.heardAt = 0, 0, now
	return try
}

func (t *secondTries) remove(thread uint32) *secondTry {
	try := t.byThread[thread]
	delete(t.byThread, thread)
	return try
}

// add needs secondTries.mu. A pass that cannot be recorded only goes unknown to a successor.
func (s *secondTry) add(r request, n *node) *pass {
	if s.passes[n.id] == nil {
		record, _ := state.Put(r.fs.store, passKind, &passRecord{thread: uint64(r.thread), node: n.id, givenBy: r.Unique}, "")
		s.passes[n.id] = &pass{record: record, second: true}
	}
	return s.passes[n.id]
}

// end follows remove. It may be called on nil.
func (s *secondTry) end() {
	if s == nil {
		return
	}
	for _, p := range s.passes {
		p.record.Free()
		p.verdict.Free()
		p.release()
	}
}

func (s *secondTry) isOver(clock *coherence.Clock) bool {
	return s.steps > mostTrySteps || s.files > mostTryFiles || s.busy == 0 && !clock.Within(s.heardAt, coherence.Transit)
}

// with runs use under the lock if the caller is on a second try, and reports whether it is.
func (t *secondTries) with(r request, use func(*secondTry)) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	try := t.byThread[r.thread]
	if try == nil || try.isOver(r.fs.clock) {
		return false
	}
	use(try)
	return true
}

// step keeps the caller's try, if it has one, alive while a request of its walk is at work.
func (t *secondTries) step(r request) (second bool, done func()) {
	t.endIfAnothers(r)
	var try *secondTry
	if !t.with(r, func(s *secondTry) { try, s.busy, s.steps = s, s.busy+1, s.steps+1 }) {
		return false, func() {}
	}
	return true, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		try.busy, try.heardAt = try.busy-1, r.fs.clock.Now()
	}
}

// mayBeRenames reports whether the caller may be on the second try of a rename.
func (t *secondTries) mayBeRenames(r request) (may bool) {
	t.with(r, func(s *secondTry) { may = s.call.kind == renameCall || s.call.kind == unseenCall })
	return may
}

// reached notes what a LOOKUP of the caller's try has found.
func (t *secondTries) reached(r request, at place, n *node) {
	t.with(r, func(s *secondTry) {
		if s.call.kind == renameCall {
			s.ends[at] = n
		}
	})
}

// seemsPastRename is for a LOOKUP. It reports whether the caller's try had come to the ends of two paths before
// it, so that the kernel has refused that rename and this is the next. A path with ".." or a symlink can look the same.
func (t *secondTries) seemsPastRename(r request) (past bool) {
	t.with(r, func(s *secondTry) { past = s.third || len(s.ends) >= 2 })
	return past
}

// countFile needs secondTries.mu.
func (s *secondTry) countFile(r request) {
	if r.thread != 0 {
		s.files++
	}
}

// spendAll needs secondTries.mu.
func (s *secondTry) spendAll(r request) {
	for _, p := range s.passes {
		p.spent = p.spent || r.thread != 0
	}
}

// foundOther notes that the caller's walk has led to a symlink or a special file. A regular file shows no such
// end, since it may be a mount point that the walk goes through.
func (t *secondTries) foundOther(r request, n *node) {
	t.with(r, func(s *secondTry) {
		s.add(r, n)
		s.spendAll(r)
	})
}

// foundNothing notes that the caller's walk has ended at a missing name, so no OPEN will follow.
func (t *secondTries) foundNothing(r request, at place) {
	t.with(r, func(s *secondTry) {
		s.missed = at
		s.spendAll(r)
		if s.countFile(r); r.thread != 0 {
			s.access = 0
		}
	})
}

// found notes that the caller's walk has led to a regular file, and returns what it is yet to be opened for.
func (t *secondTries) found(r request, n *node) (access nfs.Access) {
	t.with(r, func(s *secondTry) {
		p := s.add(r, n)
		p.verdict.Free()
		if p.found, p.spent, p.judged = true, false, nil; p.file == nil {
			access = s.access
		}
		s.countFile(r)
	})
	return access
}

// opened keeps f in use for the OPEN that is to follow.
func (t *secondTries) opened(r request, f *file, access nfs.Access) {
	var kept bool
	t.with(r, func(s *secondTry) {
		if p := s.passes[f.node.id]; p != nil && p.file == nil {
			p.file, p.access, kept = f, access, true
		}
	})
	if !kept {
		f.unuse()
	}
}

// peek is for a GETATTR. It returns the caller's pass for a regular file, without its open, and leaves it to be used.
func (t *secondTries) peek(r request, n *node) (seen pass) {
	t.with(r, func(s *secondTry) {
		p := s.passes[n.id]
		if p == nil || n.fileType != nfs.Regular {
			return
		}
		// An open asks only once, so if it seems to ask again it was refused.
		if p.spent = p.spent || p.judged != nil; !p.spent {
			seen = pass{second: true, found: p.found}
		}
		s.countFile(r)
	})
	return seen
}

// mayEndAt reports whether the caller is on a second try that has a pass for n.
func (t *secondTries) mayEndAt(r request, n *node) (may bool) {
	t.with(r, func(s *secondTry) { may = s.passes[n.id] != nil })
	return may
}

// hasFound reports whether a LOOKUP of the caller's try gave n, and the try has not been seen to go on.
func (t *secondTries) hasFound(r request, n *node) (found bool) {
	t.with(r, func(s *secondTry) {
		p := s.passes[n.id]
		found = p != nil && p.found && !p.spent
	})
	return found
}

// judge notes the answer to the GETATTR of a second try. If the kernel refuses an open by that, it
// refuses every later one with the same flags too, for as long as the owner stays.
func (t *secondTries) judge(r request, n *node, owner ownership.Owner) {
	t.with(r, func(s *secondTry) {
		if p := s.passes[n.id]; p != nil && s.call.kind == openCall {
			s.spendAll(r)
			p.spent, p.judged = false, &owner
			p.saveVerdict(r, n, s.call)
		}
	})
}

// mayBeOf needs secondTries.mu. A try whose call is not known, as after a restart, takes the first that is seen.
func (s *secondTry) mayBeOf(call systemCall) bool {
	if s.call.kind == unseenCall {
		s.call = call
	}
	return call.kind == s.call.kind && call.registers == s.call.registers || call.kind == unseenCall
}

// endIfAnothers ends the caller's try if that is seen to have been an earlier system call's.
func (t *secondTries) endIfAnothers(r request) {
	if !t.with(r, func(*secondTry) {}) {
		return
	}
	call := r.fs.callOf(r.thread)
	var ended *secondTry
	t.with(r, func(s *secondTry) {
		if !s.mayBeOf(call) {
			ended = t.remove(r.thread)
		}
	})
	ended.end()
}

// endIfPastMissing is for a LOOKUP. A rename that has found a name missing looks up no other: it fails, or has
// reached its target. So this is the thread's next rename, whose arguments can be in the same buffers.
func (t *secondTries) endIfPastMissing(r request, at place) {
	var ended *secondTry
	t.with(r, func(s *secondTry) {
		if s.call.kind == renameCall && s.missed != (place{}) && s.missed != at {
			ended = t.remove(r.thread)
		}
		// The same name again is the kernel's lookup after its check, or else the next rename's target.
		s.third = s.third || s.call.kind == renameCall && s.missed == at
		s.missed = place{}
		maps.DeleteFunc(s.ends, func(end place, n *node) bool { return end == at || n == at.dir })
	})
	ended.end()
}

// use is for the request that ends a system call. It reports whether that is a second try, and returns
// the pass for n, if n is not nil and has one. The caller must release it.
func (t *secondTries) use(r request, n *node) (used pass, second bool) {
	t.endIfAnothers(r)
	t.lookups.forget(r)
	var ended *secondTry
	second = t.with(r, func(s *secondTry) {
		if n != nil && s.passes[n.id] != nil {
			p := s.passes[n.id]
			used, p.file = *p, nil
			used.spent = p.spent || s.owed == 0
		}
		if r.thread != 0 {
			ended = t.remove(r.thread)
		} else if n == nil || used.second {
			s.owed = max(s.owed-1, 0)
		}
	})
	if ended != nil {
		for _, p := range ended.passes {
			if !p.record.IsZero() {
				p.record.Fields().usedBy.Store(r.Unique)
			}
		}
		r.AfterReply(ended.end) // a replay is the second try too
	}
	return used, second
}

// reaches reports whether any second try may end at n.
func (t *secondTries) reaches(n *node) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, try := range t.byThread {
		if try.passes[n.id] != nil {
			return n.fileType != nfs.Directory
		}
	}
	return false
}

// expire lets go of the tries that are over. A thread that is still seen in its system call is not
// silent: it waits in the kernel, as for an inode's lock. An io_uring's worker always shows one call, so other kinds do not count.
func (t *secondTries) expire(fs *FS) {
	t.mu.Lock()
	tries := maps.Clone(t.byThread)
	t.mu.Unlock()
	for thread, try := range tries {
		call := fs.callOf(thread)
		var ended *secondTry
		t.mu.Lock()
		if call.kind != unseenCall && call.kind != otherCall && try.mayBeOf(call) {
			try.heardAt = fs.clock.Now()
		}
		if t.byThread[thread] == try && try.isOver(fs.clock) {
			ended = t.remove(thread)
		}
		t.mu.Unlock()
		ended.end()
	}
}
