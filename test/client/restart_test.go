package client

import (
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

// testReclaim takes all versions through one crash, as each costs a grace period. One
// holder stays idle, and the other is replaced by a successor while the server is down.
func testReclaim(t *testing.T, server lab.Endpoint, crash func(), versions ...string) {
	var checks []func()
	var successors []*mount
	for _, version := range versions {
		for _, resumed := range []bool{false, true} {
			s := newSite(t, server, lab.NoSquash, version)
			m := s.dial(t)
			f := m.create("file")
			lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 1)))
			lab.Check(t, m.Lock(m.ctx, f, shared(2, 3, 3)))
			before, err := m.Write(m.ctx, f, nfs.Write{Data: []byte("unstable")})
			lab.Check(t, err)
			if resumed {
				m.Detach()
				successors = append(successors, m)
			}
			checks = append(checks, func() {
				// Dialling falls into the grace period, and asking about locks outlasts it.
				s.rival(t, "file").expectLocks("XX.s")
				after, err := m.Commit(m.ctx, f)
				lab.Check(t, err)
				expect(t, "the verifier having changed", after.Verifier != before.Verifier, true)
				m.resume()
				lab.Check(t, m.write(f, "still mine"))
				expect(t, "the number of lost locks on v"+version, len(m.lost), 0)
			})
		}
	}
	crash()
	for _, m := range successors {
		m.resume()
	}
	for _, check := range checks {
		check()
	}
}

func eachVersion(t *testing.T, test func(*testing.T, string)) {
	t.Parallel()
	for _, version := range []string{"3", "4.1"} {
		t.Run("v"+version, func(t *testing.T) {
			t.Parallel()
			test(t, version)
		})
	}
}

func TestWriteUnderLostLockIsNotSentAgain(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
		s := newSite(t, g.Endpoint, lab.NoSquash, version)
		behind, proxy := s.proxied(t)
		m := behind.dial(t)
		f, read, unlocked := m.create("file"), m.create("read"), m.create("unlocked")
		lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, nfs.ToEnd)))
		lab.Check(t, m.Lock(m.ctx, read, shared(1, 0, nfs.ToEnd)))
		proxy.BlackHoleAtCall(named("WRITE"))
		pending := lab.Go(func() error { return m.write(f, "stale") })
		lab.Eventually(t, "the write is lost", proxy.IsBlackHole)

		// The rival's locks look just like ours to a client that only asks whether the bytes are locked.
		g.Restart()
		r := s.rival(t, "file")
		lab.Check(t, r.Lock(r.ctx, r.file, exclusive(1, 0, nfs.ToEnd)))
		lab.Check(t, r.Lock(r.ctx, r.open("read"), shared(1, 0, nfs.ToEnd)))
		lab.Check(t, r.write(r.file, "newer"))
		proxy.Heal()

		lab.ExpectError(t, "the waiting write", pending.Wait(t), nfs.ErrLockLost)
		r.expectContents(r.file, "newer")
		_, _, err := m.Read(m.ctx, read, 0, make([]byte, 1))
		lab.ExpectError(t, "a read under a shared lock", err, nfs.ErrLockLost)
		lab.Eventually(t, "both losses are reported", func() bool { return len(m.lost) == 2 })
		lab.Check(t, m.write(unlocked, "fine"))

		m.resume()
		m.Prune(func(nfs.OpenID) bool { return true }, func(uint64) bool { return false })
		lab.Eventually(t, "the successor hears of both too", func() bool { return len(m.lost) == 4 })
		lab.ExpectError(t, "a successor's write", m.write(f, "stale"), nfs.ErrLockLost)
		lab.ExpectError(t, "a successor's lock", m.Lock(m.ctx, f, shared(1, 0, 0)), nfs.ErrLockLost)
		m.Close(f)
		lab.Check(t, r.Unlock(r.ctx, r.file, shared(1, 0, nfs.ToEnd)))
		lab.Check(t, m.Lock(m.ctx, m.open("file"), exclusive(1, 0, 0)))
	})
}

func TestMutationsAcrossRestart(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
		s, proxy := newSite(t, g.Endpoint, lab.AllSquash, version).proxied(t)
		m := s.dial(t)
		for _, mutation := range mutations {
			proxy.BlackHoleAtReply(mutationCalls)
			pending := lab.Go(func() error { return mutation.run(m.ctx, m) })
			lab.Eventually(t, "the reply is lost", proxy.IsBlackHole)
			g.Restart()
			proxy.Heal()
			if err := pending.Wait(t); err != nil {
				t.Fatalf("%s: %v", mutation.name, err)
			}
		}
	})
}

func TestNewFSID(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
		m := newSite(t, g.Endpoint, lab.NoSquash, version).dial(t)
		lab.Check(t, m.write(m.create("file"), "kept"))
		g.ChangeFSID()
		_, err := m.GetAttr(m.ctx, m.root)
		lab.ExpectError(t, "the old root", err, nfs.ErrStale)
		root, err := m.Root(m.ctx)
		lab.Check(t, err)
		m.root = root.Handle
		m.expectContents(m.open("file"), "kept")
	})
}

func TestNewAddress(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		g := lab.StartGanesha(t, lab.GaneshaConfig{})
		s := newSite(t, g.Endpoint, lab.NoSquash, version)
		s.Host = "moving-" + version + ".test"
		lab.SetHostName(t, s.Host, g.Host)
		lab.Eventually(t, "the name resolves", func() bool { return resolves(s.Host) })
		m := s.dial(t, "timeo=20")
		f := m.create("file")
		lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 0)))
		g.ChangeAddress()
		lab.SetHostName(t, s.Host, g.Host)
		lab.Check(t, m.write(f, "found you"))
		lab.Check(t, m.Unlock(m.ctx, f, exclusive(1, 0, 0)))
	})
}

func TestResumeNeverWaitsForTheServer(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		s, proxy := newSite(t, lab.StartGanesha(t, lab.GaneshaConfig{}).Endpoint, lab.NoSquash, version).proxied(t)
		m := s.dial(t)
		f, info := m.create("file"), m.Info()
		lab.Check(t, m.Lock(m.ctx, f, exclusive(1, 0, 0)))
		proxy.BlackHole()
		m.resume()
		expect(t, "the facts", m.Info(), info)
		pending := lab.Go(func() error { return m.write(f, "later") })
		pending.ExpectBlocked(t, 200*time.Millisecond)
		proxy.Heal()
		lab.Check(t, pending.Wait(t))
	})
}
