package client

import (
	"context"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/test/lab"
)

var mutationCalls = named("CREATE", "OPEN", "MKDIR", "SYMLINK", "MKNOD", "LINK", "RENAME", "REMOVE", "RMDIR")

type mutation struct {
	name    string
	run     func(context.Context, *mount) error
	refusal error // when it is run a second time
}

func making(name string, what nfs.Object) mutation {
	return mutation{"making a " + name, func(ctx context.Context, m *mount) error {
		created, err := m.Make(ctx, m.root, name, what)
		if err == nil {
			expect(m.t, "the new "+name, created.Attr.FileID, m.lookup(name).Attr.FileID)
		}
		return err
	}, nfs.ErrExist}
}

// mutations each succeed once, in this order.
var mutations = []mutation{
	{"Create", func(ctx context.Context, m *mount) error {
		created, err := m.Create(ctx, m.root, "file", nfs.SetAttr{Mode: new(uint32(0o644))})
		if err == nil {
			_, _, err = m.Read(m.ctx, created.File(), 0, make([]byte, 1))
		}
		return err
	}, nfs.ErrExist},
	making("directory", directory),
	making("fifo", nfs.Object{Type: nfs.FIFO, Set: directory.Set}),
	{"Link", func(ctx context.Context, m *mount) error {
		attr, _, err := m.Link(ctx, m.lookup("file").Handle, m.root, "link")
		if err == nil {
			expect(m.t, "the link count", attr.Nlink, 2)
		}
		return err
	}, nil},
	making("symlink", nfs.Object{Type: nfs.Symlink, Target: "file"}),
	{"Rename", func(ctx context.Context, m *mount) error {
		_, _, err := m.Rename(ctx, m.root, "link", m.root, "moved")
		return err
	}, nil},
	{"Remove", func(ctx context.Context, m *mount) error {
		_, err := m.Remove(ctx, m.root, "moved")
		return err
	}, nil},
	{"RemoveDir", func(ctx context.Context, m *mount) error {
		_, err := m.RemoveDir(ctx, m.root, "directory")
		return err
	}, nil},
}

func testLostReplies(t *testing.T, s site) {
	s, proxy := s.proxied(t)
	m := s.dial(t)
	for i, mutation := range mutations {
		proxy.DropReply(mutationCalls)
		if err := mutation.run(m.ctx, m); err != nil {
			t.Fatalf("%s: %v", mutation.name, err)
		}
		expect(t, "the number of lost replies", proxy.DroppedReplies(), i+1)
	}
	m.expectMissing("moved")
	m.expectMissing("directory")
}

// testLostRefusals is the race for a lock file: the loser must not take the winner's file for its own.
func testLostRefusals(t *testing.T, s site) {
	winner := s.dial(t)
	s, proxy := s.proxied(t)
	m := s.dial(t)
	for _, mutation := range mutations[:3] {
		lab.Check(t, mutation.run(winner.ctx, winner))
		proxy.DropReply(mutationCalls)
		lab.ExpectError(t, mutation.name, mutation.run(m.ctx, m), mutation.refusal)
	}
	winner.make("symlink", nfs.Object{Type: nfs.Symlink, Target: "winner"})
	proxy.DropReply(mutationCalls)
	_, err := m.Make(m.ctx, m.root, "symlink", nfs.Object{Type: nfs.Symlink, Target: "loser"})
	lab.ExpectError(t, "making a symlink", err, nfs.ErrExist)
	proxy.DropReply(mutationCalls)
	_, _, err = m.Link(m.ctx, m.lookup("file").Handle, m.root, "fifo")
	lab.ExpectError(t, "Link", err, nfs.ErrExist)
	proxy.DropReply(mutationCalls)
	_, _, err = m.Rename(m.ctx, m.root, "missing", m.root, "nowhere")
	lab.ExpectError(t, "Rename", err, nfs.ErrNoEnt)
}

func testKeysAcrossResume(t *testing.T, s site) {
	s, proxy := s.proxied(t)
	m := s.dial(t)
	for i, mutation := range mutations {
		key := uint64(i + 1)
		ctx := nfs.WithKey(m.ctx, key)
		proxy.BlackHoleAtReply(mutationCalls)
		dying := *m
		pending := lab.Go(func() error { return mutation.run(ctx, &dying) })
		lab.Eventually(t, "the reply is lost", proxy.IsBlackHole)
		m.Detach()
		if pending.Wait(t) == nil {
			t.Fatalf("%s succeeded with no reply", mutation.name)
		}
		proxy.Heal()
		// The second successor finds a call that was answered and not settled.
		for range 2 {
			m.resume()
			m.Prune(func(nfs.OpenID) bool { return false }, func(k uint64) bool { return k == key })
			if err := mutation.run(ctx, m); err != nil {
				t.Fatalf("%s: %v", mutation.name, err)
			}
		}
		m.Settle(key)
		if mutation.refusal != nil {
			lab.ExpectError(t, mutation.name+" under a settled key", mutation.run(ctx, m), mutation.refusal)
			m.Settle(key)
		}
	}
}

func testInterrupt(t *testing.T, s site) {
	s, proxy := s.proxied(t)
	m := s.dial(t)
	signal := make(chan struct{})
	close(signal)
	ctx := interrupt.With(m.ctx, signal)
	_, err := m.Make(ctx, m.root, "healthy", directory)
	lab.Check(t, err)

	proxy.BlackHoleAtReply(mutationCalls)
	sent := lab.Go(func() error { return mutations[1].run(ctx, m) })
	lab.Eventually(t, "the reply is lost", proxy.IsBlackHole)
	_, err = m.GetAttr(ctx, m.root)
	lab.ExpectError(t, "a read", err, interrupt.Err)
	expect(t, "there being an outage", m.Outage() != nil, true)
	sent.ExpectBlocked(t, 300*time.Millisecond)
	proxy.Heal()
	lab.Check(t, sent.Wait(t))
	lab.Check(t, m.Outage())
}

func testSoft(t *testing.T, s site) {
	s, proxy := s.proxied(t)
	m := s.dial(t, "soft,timeo=10,retrans=1")
	proxy.BlackHole()
	began := time.Now()
	_, err := m.GetAttr(m.ctx, m.root)
	lab.ExpectError(t, "a call", err, nfs.ErrTimeout)
	if waited := time.Since(began); waited < 3*time.Second {
		t.Errorf("gave up after %v, want 1 s and then 2 s", waited)
	}
	proxy.Heal()
	lab.Eventually(t, "calls work again", func() bool {
		_, err := m.GetAttr(m.ctx, m.root)
		return err == nil
	})
}
