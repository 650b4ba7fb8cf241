package coherence

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// rig is one file on a server whose clock is decades from ours.
type rig struct {
	*testing.T
	Inode
	server   nfs.Attr
	end      uint64
	inFlight bool
}

func (r *rig) End() uint64    { return r.end }
func (r *rig) InFlight() bool { return r.inFlight }
func (r *rig) Answered() bool { return r.end == 0 }

func serverNow() nfs.Time { return nfs.TimeOf(time.Now().AddDate(-20, 0, 0).Add(time.Nanosecond)) }

// withFile runs test on a file of 100 bytes that is open, and was looked up a moment ago.
func withFile(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		lifetime := Lifetime{time.Second, 3 * time.Second}
		m := &Mount{Clock: NewClock(), Files: lifetime, Directories: lifetime, PageSize: pageSize}
		r := &rig{T: t, Inode: m.NewInode(0), server: nfs.Attr{Type: nfs.Regular, Nlink: 1}}
		r.write(100)
		r.Learn(r.server, r.trip(), ByName)
		r.Attach(r, false)
		test(r)
	})
}

func (r *rig) trip() RoundTrip { return RoundTrip{Sent: r.mount.Now(), Received: r.mount.Now()} }

// write changes the file on the server.
func (r *rig) write(size uint64) {
	time.Sleep(time.Millisecond)
	r.server.Size, r.server.Change, r.server.Ctime, r.server.Mtime = size, r.server.Change+1, serverNow(), serverNow()
}

func (r *rig) fetch() (foreign bool) { return r.Learn(r.server, r.trip(), ByHandle) }

// reopen opens and closes the file, and returns what the kernel was told.
func (r *rig) reopen() (notice Notice, keepPages bool) {
	var d Descriptor
	r.fetch()
	notice = r.Opening()
	r.Notified(notice, nil)
	keepPages = r.Opened(&d)
	r.Reading(Span{0, 1}, 1, false)
	r.Released(&d)
	return notice, keepPages
}

func (r *rig) expect(what string, ok bool) {
	if r.Helper(); !ok {
		r.Error("expected that", what)
	}
}

func (r *rig) appendsAt(kernelSize uint64) uint64 {
	at, _ := r.Append(kernelSize)
	return at
}

func TestAttributesOfAQuietFileLastLonger(t *testing.T) {
	withFile(t, func(r *rig) {
		time.Sleep(1100 * time.Millisecond)
		r.expect("a new file's attributes expire after the least lifetime", !r.Fresh())
		time.Sleep(time.Minute)
		r.fetch()
		time.Sleep(2900 * time.Millisecond)
		r.expect("an old file's last longer", r.Fresh())
		time.Sleep(200 * time.Millisecond)
		r.expect("they expire after the longest lifetime", !r.Fresh())
	})
}

func TestAnOvertakenAnswerIsIgnored(t *testing.T) {
	withFile(t, func(r *rig) {
		old, sent := r.server, r.mount.Now()
		r.write(200)
		r.expect("the change is another node's", r.fetch())
		foreign := r.Learn(old, RoundTrip{sent, r.mount.Now()}, ByHandle)
		r.expect("the late answer changes nothing", !foreign && r.Size() == 200 && r.Fresh())
	})
}

func TestAnswersFromBeforeOurWriteDoNotShrinkTheFile(t *testing.T) {
	withFile(t, func(r *rig) {
		first, sent := r.server, r.mount.Now()
		r.write(300)
		r.Written(300, nil, r.trip())
		r.Written(200, &first, RoundTrip{sent, r.mount.Now()})
		r.expect("a write's answer leaves the size", r.Size() == 300)
		r.Learn(first, RoundTrip{sent, r.mount.Now()}, OwnChange)
		r.expect("a chmod's answer leaves it too, and is not trusted", r.Size() == 300 && !r.Fresh())
		r.expect("the change is still taken for ours", !r.fetch() && r.Fresh())
	})
}

func TestPagesAreKeptOnlyOnceTheStampHasSettled(t *testing.T) {
	withFile(t, func(r *rig) {
		r.reopen()
		_, kept := r.reopen()
		r.expect("pages that were read just after a change go", !kept)
		time.Sleep(3 * time.Second)
		r.reopen()
		notice, kept := r.reopen()
		r.expect("pages that were read later stay", kept && notice == Notice{})

		r.Inode = r.mount.NewInode(r.Retire())
		r.Learn(r.server, r.trip(), ByName)
		r.Attach(r, false)
		_, kept = r.reopen()
		r.expect("they stay when the cache has been dropped", kept)

		r.write(150)
		notice, kept = r.reopen()
		r.expect("another node's write drops them and extends the file", !kept && notice.DropPages && notice.Extend && notice.Size == 150)
	})
}

func TestOtherFilesStampsShowThatOneHasSettled(t *testing.T) {
	withFile(t, func(r *rig) {
		r.expect("one sight of a stamp proves nothing", !r.Settled(r.mount.Now(), coarsestTick))
		other, later := r.mount.NewInode(0), r.server
		later.Ctime.Sec += 3
		other.Learn(later, r.trip(), ByName)
		r.expect("a later stamp shows that the tick is over", r.Settled(r.mount.Now(), coarsestTick))
		other.Learn(r.server, r.trip(), OwnChange)
		r.expect("our own stamp shows that the clock was set back", !r.Settled(r.mount.Now(), coarsestTick))
		other = r.mount.NewInode(0)
		other.Learn(later, r.trip(), ByName)
		r.expect("old stamps count no more", !r.Settled(r.mount.Now(), coarsestTick))
	})
}

func TestWhereAnAppendGoes(t *testing.T) {
	withFile(t, func(r *rig) {
		r.expect("an offset past the end stays for no known reason", r.appendsAt(500) == 500)
		r.write(40)
		r.fetch()
		r.expect("it moves after another node's truncate", r.appendsAt(100) == 40)
		r.end = 50
		r.expect("it moves until the kernel has the size", r.appendsAt(110) == 50 && r.appendsAt(50) == 50 && r.appendsAt(500) == 500)

		r.write(80)
		r.fetch()
		at, overwrites := r.Append(50)
		r.expect("one at the former end is reported", at == 50 && overwrites)
	})
}

func TestANoticeThatFailsIsDueAgain(t *testing.T) {
	withFile(t, func(r *rig) {
		r.write(200)
		r.fetch()
		r.Notified(r.Opening(), errors.New("no descriptors left"))
		notice := r.Opening()
		r.expect("the next open repeats it", notice.DropPages && notice.Extend)
		r.Notified(notice, nil)
		r.expect("a lock has no pages left to drop", !r.Locked().DropPages)
		r.Buffered()
		r.expect("it has after a write", r.Locked().DropPages)
	})
}

func TestReplacedOwnerIsInDoubtUntilTheKernelHasLostIt(t *testing.T) {
	withFile(t, func(r *rig) {
		public, private := Owner{Mode: 0o644}, Owner{Mode: 0o600}
		r.expect("nothing is known at first", r.ShownInDoubt())
		r.showed(public, time.Minute)
		r.expect("one owner is no reason", !r.ShownInDoubt())
		r.OwnerChanged(private, 0)
		r.showed(private, time.Minute)
		r.expect("nor is our own chmod", !r.ShownInDoubt())

		r.showed(public, time.Minute)
		time.Sleep(time.Minute / 2)
		r.expect("the kernel may have ignored the reply", r.ShownInDoubt())
		r.Withdrawing()
		r.expect("a request may be on its way", r.ShownInDoubt())
		time.Sleep(Transit + time.Millisecond)
		r.expect("but not for ever", !r.ShownInDoubt())
	})
}

func TestDeletedFileKeepsItsAttributes(t *testing.T) {
	withFile(t, func(r *rig) {
		r.Unlinked(true)
		time.Sleep(time.Hour)
		attr, lifetime, _ := r.Describe(nfs.Attr{}, Owner{}, false)
		r.expect("they need no server, and the kernel may not keep them", r.Fresh() && attr.Nlink == 0 && attr.Size == 100 && lifetime == 0)
	})
}
