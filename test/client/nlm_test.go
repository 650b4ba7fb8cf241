package client

import (
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/test/lab"
)

// testReadersLock has a client that may not COMMIT, and so on NFSv3 cannot tell a restart from a reconnect.
func testReadersLock(t *testing.T, s site) {
	owner := s.dial(t)
	_, err := owner.SetAttr(owner.ctx, owner.create("file"), nfs.SetAttr{Mode: new(uint32(0o644))})
	lab.Check(t, err)
	config := s.config(t)
	config.Cred = auth.Cred{UID: 7, GID: 7}
	m := s.dialWith(t, config)
	f, _, err := m.Open(m.ctx, nfs.File{Handle: m.lookup("file").Handle}, nfs.ReadAccess)
	lab.Check(t, err)
	lab.Check(t, m.Lock(m.ctx, f, shared(1, 0, 0)))
	m.resume()
	m.expectContents(f, "")
	s.rival(t, "file").expectLocks("s.")
}

// testLockOnReadOnlyExport uses knfsd's root, where its lock manager refuses even to test an exclusive lock.
func testLockOnReadOnlyExport(t *testing.T, k *lab.Knfsd) {
	k.Sh(t, `printf text >"$1"`, k.Path("read-only"))
	m := site{Endpoint: k.Endpoint, path: "/", version: "3"}.dial(t)
	f, _, err := m.Open(m.ctx, nfs.File{Handle: m.lookup("read-only").Handle}, nfs.ReadAccess)
	lab.Check(t, err)
	lab.Check(t, m.Lock(m.ctx, f, shared(1, 0, nfs.ToEnd)))
	m.resume()
	m.expectContents(f, "text")
}

func TestUnlockDuringGraceIsFinishedLater(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{Lease: 10 * time.Second})
	s := newSite(t, g.Endpoint, lab.NoSquash, "3")
	m := s.dial(t)
	f := m.create("file")
	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 2)))
	g.Restart()
	lab.Check(t, m.write(f, "after the reclaim"))
	lab.Check(t, m.Unlock(m.ctx, f, shared(1, 1, 1)))
	s.rival(t, "file").awaitLocks("X.X")
}

// TestLockDroppedWithNoSignIsNoticed frees a lock behind its holder's back, through a client of the same name.
func TestLockDroppedWithNoSignIsNoticed(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.StartGanesha(t, lab.GaneshaConfig{}).Endpoint, lab.NoSquash, "3")
	m := s.dial(t)
	f := m.create("file")
	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 0)))

	config := s.config(t)
	config.ClientName = m.config.ClientName
	twin := s.dialWith(t, config)
	lab.Check(t, twin.Lock(twin.ctx, twin.open("file"), exclusive(1, 0, 0)))
	lab.Check(t, twin.Shutdown(twin.ctx))

	lab.Eventually(t, "the loss is reported", func() bool { return len(m.lost) == 1 })
	expect(t, "the file", <-m.lost, f)
	lab.ExpectError(t, "a write", m.write(f, "stale"), nfs.ErrLockLost)
}

func TestUnansweredDowngradeLosesTheLock(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.StartGanesha(t, lab.GaneshaConfig{}).Endpoint, lab.NoSquash, "3")
	behind, proxy := s.proxied(t)
	m := behind.dial(t, "soft,timeo=10,retrans=1")
	f := m.create("file")
	lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 0)))
	proxy.BlackHoleAtReply(named("NLM 2"))
	lab.ExpectError(t, "the downgrade", m.Lock(m.ctx, f, shared(1, 0, 0)), nfs.ErrTimeout)
	proxy.Heal()
	lab.ExpectError(t, "a write", m.write(f, "stale"), nfs.ErrLockLost)
	s.rival(t, "file").awaitLocks(".")
}
