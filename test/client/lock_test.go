package client

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/lab"
)

func exclusive(owner, start, end uint64) nfs.Lock {
	return nfs.Lock{Owner: owner, Start: start, End: end, Exclusive: true}
}

func shared(owner, start, end uint64) nfs.Lock { return nfs.Lock{Owner: owner, Start: start, End: end} }

// rival is another client with the same file open.
type rival struct {
	*mount
	file nfs.File
}

func (s site) rival(t *testing.T, name string) rival {
	m := s.dial(t)
	return rival{m, m.open(name)}
}

// expectLocks compares the first bytes of the file with a picture of them: X is
// locked exclusively, s is shared and . is free.
func (r rival) expectLocks(want string) {
	r.t.Helper()
	expect(r.t, "the picture of the locks", r.picture(len(want)), want)
}

func (r rival) awaitLocks(want string) {
	r.t.Helper()
	lab.Eventually(r.t, "the locks are "+want, func() bool { return r.picture(len(want)) == want })
}

func (r rival) picture(size int) (picture string) {
	r.t.Helper()
	for at := range uint64(size) {
		conflict, err := r.TestLock(r.ctx, r.file, exclusive(99, at, at))
		lab.Check(r.t, err)
		switch {
		case conflict == nil && r.canLock(at):
			picture += "."
		case conflict == nil:
			picture += "s"
		case conflict.Exclusive:
			picture += "X"
		default:
			picture += "s"
		}
	}
	return picture
}

// canLock finds the shared locks that the lock manager of some Linux releases leaves out of TEST.
func (r rival) canLock(at uint64) bool {
	r.t.Helper()
	if r.Info().Version != options.V3 {
		return true
	}
	err := r.Lock(r.ctx, r.file, exclusive(98, at, at))
	if errors.Is(err, nfs.ErrDenied) {
		return false
	}
	lab.Check(r.t, errors.Join(err, r.Unlock(r.ctx, r.file, shared(98, at, at))))
	return true
}

func testLocksExclude(t *testing.T, s site) {
	m := s.dial(t)
	f := m.create("file")
	r := s.rival(t, "file")
	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 1, 6)))
	lab.ExpectError(t, "a rival's lock", r.Lock(r.ctx, r.file, shared(1, 6, 9)), nfs.ErrDenied)
	conflict, err := r.TestLock(r.ctx, r.file, shared(1, 0, nfs.ToEnd))
	lab.Check(t, err)
	expect(t, "the conflict", *conflict, exclusive(0, 1, 6))

	lab.Check(t, m.Unlock(m.ctx, f, shared(1, 2, 2)))
	lab.Check(t, m.Lock(m.ctx, f, shared(1, 4, 5)))
	r.expectLocks(".X.XssX.")
	lab.Check(t, r.Lock(r.ctx, r.file, shared(1, 5, 5)))
	lab.ExpectError(t, "an upgrade", m.Lock(m.ctx, f, exclusive(1, 0, nfs.ToEnd)), nfs.ErrDenied)
	lab.Check(t, r.Unlock(r.ctx, r.file, shared(1, 0, nfs.ToEnd)))
	r.expectLocks(".X.XssX.")

	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, nfs.ToEnd)))
	lab.ExpectError(t, "a lock far out", r.Lock(r.ctx, r.file, shared(1, 1<<62, 1<<62)), nfs.ErrDenied)
	lab.Check(t, m.Unlock(m.ctx, f, shared(1, 0, nfs.ToEnd)))
	lab.Check(t, m.Unlock(m.ctx, f, shared(2, 0, 5)))
	lab.Check(t, r.Lock(r.ctx, r.file, exclusive(1, 0, nfs.ToEnd)))
}

func testLockOwners(t *testing.T, s site) {
	m := s.dial(t)
	f := m.create("file")
	r := s.rival(t, "file")
	lab.Check(t, m.Lock(m.ctx, f, shared(1, 0, 3)))
	lab.Check(t, m.Lock(m.ctx, f, shared(2, 2, 5)))
	lab.ExpectError(t, "another owner's lock", m.Lock(m.ctx, f, exclusive(1, 3, 3)), nfs.ErrDenied)
	conflict, err := m.TestLock(m.ctx, f, exclusive(1, 0, 9))
	lab.Check(t, err)
	expect(t, "the conflict's range", [2]uint64{conflict.Start, conflict.End}, [2]uint64{2, 5})
	lab.Check(t, m.Lock(m.ctx, f, exclusive(2, 5, 6)))
	r.expectLocks("sssssXX.")
	lab.Check(t, m.Unlock(m.ctx, f, shared(2, 0, nfs.ToEnd)))
	r.expectLocks("ssss....")
}

func testLocksGoWithClose(t *testing.T, s site) {
	m := s.dial(t)
	f, other := m.create("file"), m.create("other")
	r := s.rival(t, "file")
	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 0)))
	lab.Check(t, m.Lock(m.ctx, f, shared(2, 1, 1)))
	lab.Check(t, m.Lock(m.ctx, other, exclusive(1, 0, 0)))
	m.Close(f)
	r.awaitLocks("..")
	r.file = r.open("other")
	r.expectLocks("X.")
	lab.Check(t, m.Shutdown(m.ctx))
	r.expectLocks("..")
}

func testLocksSurviveReconnect(t *testing.T, s site) {
	behind, proxy := s.proxied(t)
	m := behind.dial(t)
	f := m.create("file")
	r := s.rival(t, "file")
	lab.Check(t, r.Lock(r.ctx, r.file, shared(99, 2, 2)))
	lab.Check(t, m.Lock(m.ctx, f, shared(1, 2, 2)))
	proxy.DropReply(named("NLM 2", "LOCK"))
	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 0)))
	proxy.DropConnections()
	lab.Check(t, m.write(f, "still mine"))
	lab.Check(t, r.Unlock(r.ctx, r.file, shared(99, 2, 2)))
	r.expectLocks("X.s")
	proxy.DropReply(named("NLM 4", "LOCKU"))
	lab.Check(t, m.Unlock(m.ctx, f, shared(1, 0, 1)))
	r.expectLocks("..s")
	expect(t, "the number of lost replies", proxy.DroppedReplies(), 2)
	expect(t, "the number of lost locks", len(m.lost), 0)
}

func testLocksSurviveResume(t *testing.T, s site) {
	m := s.dial(t)
	f, forgotten := m.create("file"), m.create("forgotten")
	r := s.rival(t, "file")
	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 1)))
	lab.Check(t, m.Lock(m.ctx, f, shared(2, 3, 3)))
	lab.Check(t, m.Lock(m.ctx, forgotten, exclusive(1, 0, 0)))
	m.resume()
	m.Prune(func(id nfs.OpenID) bool { return id == f.Open }, func(uint64) bool { return false })
	lab.Check(t, m.write(f, "still mine"))
	r.expectLocks("XX.s")
	lab.ExpectError(t, "another owner's lock", m.Lock(m.ctx, f, shared(2, 0, 0)), nfs.ErrDenied)
	lab.Check(t, m.Unlock(m.ctx, f, shared(1, 1, 3)))
	r.expectLocks("X..s")
	r.file = r.open("forgotten")
	r.awaitLocks(".")
	expect(t, "the number of lost locks", len(m.lost), 0)
}

func testLocksOfDeadPredecessor(t *testing.T, s site) {
	dead := s.dial(t)
	lab.Check(t, dead.Lock(dead.ctx, dead.create("file"), exclusive(1, 0, 3)))
	dead.Detach()
	config := s.config(t)
	config.ClientName = dead.config.ClientName
	m := s.dialWith(t, config)
	f := m.open("file")
	lab.Check(t, m.Lock(m.ctx, f, exclusive(2, 1, 1)))
	lab.Check(t, m.Unlock(m.ctx, f, shared(2, 1, 1)))
	s.rival(t, "file").expectLocks("....")
}

// testLocksGuardACounter has several owners on two clients add to one byte while connections drop.
func testLocksGuardACounter(t *testing.T, s site) {
	const clients, owners, rounds = 2, 2, 8
	first := s.dial(t)
	counter := first.create("file")
	lab.Check(t, first.write(counter, "\x00"))
	s, proxy := s.proxied(t)
	var group errgroup.Group
	for _, r := range [clients]rival{s.rival(t, "file"), s.rival(t, "file")} {
		for owner := range uint64(owners) {
			lock := exclusive(owner+1, 0, nfs.ToEnd)
			group.Go(func() error {
				for round := range rounds {
					err := r.Lock(r.ctx, r.file, lock)
					for ; errors.Is(err, nfs.ErrDenied); err = r.Lock(r.ctx, r.file, lock) {
						time.Sleep(20 * time.Millisecond)
					}
					if round == rounds/2 {
						proxy.DropConnections()
					}
					value := []byte{0}
					_, _, readErr := r.Read(r.ctx, r.file, 0, value)
					value[0]++
					if err := errors.Join(err, readErr, r.write(r.file, string(value)), r.Unlock(r.ctx, r.file, lock)); err != nil {
						return err
					}
				}
				return nil
			})
		}
	}
	lab.Check(t, group.Wait())
	first.expectContents(counter, string([]byte{clients * owners * rounds}))
}

func TestNoLockManager(t *testing.T) {
	t.Parallel()
	m := newSite(t, lab.StartGanesha(t, lab.GaneshaConfig{NoNLM: true}).Endpoint, lab.NoSquash, "3").dial(t)
	f := m.create("file")
	lab.ExpectError(t, "Lock", m.Lock(m.ctx, f, exclusive(1, 0, 0)), nfs.ErrNoLocks)
	_, err := m.TestLock(m.ctx, f, exclusive(1, 0, 0))
	lab.ExpectError(t, "TestLock", err, nfs.ErrNoLocks)
	lab.Check(t, errors.Join(m.Unlock(m.ctx, f, exclusive(1, 0, 0)), m.write(f, "works"), m.Outage()))
}
