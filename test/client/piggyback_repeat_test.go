package client

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

// These tests repeat a call with steps, after a lost reply or a kill.

// carrying matches the call of a keyed carrier. A proxy may name a COMPOUND after a step in it.
func (s site) carrying(call lab.Call) bool {
	return mutationCalls(call) || s.version != "3" && named("LOOKUP", "VERIFY", "WRITE")(call)
}

func testStepsWithLostReplies(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	m := site.dial(t)
	for i, c := range carriers[:4] {
		s := m.newScene(c.name)
		p := s.allSteps("entry")
		proxy.DropReply(site.carrying)
		lab.Check(t, c.run(nfs.WithPiggyback(m.ctx, p), s))
		expect(t, "the number of lost replies", proxy.DroppedReplies(), i+1)
		expect(t, "Done", p.First.Done, true)
		c.expectRan(s, true)
	}
}

// kill ends the client while it waits for the answer to a call that trap has cut off.
func (s *scene) kill(ctx context.Context, c carrier, proxy proxy) {
	s.t.Helper()
	dying, m := *s, *s.mount
	dying.mount = &m
	pending := lab.Go(func() error { return c.run(ctx, &dying) })
	lab.Eventually(s.t, "the call is cut off", proxy.IsBlackHole)
	s.Detach()
	if pending.Wait(s.t) == nil {
		s.t.Fatalf("%s succeeded with no reply", c.name)
	}
	proxy.Heal()
}

func testStepsAcrossResume(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	m := site.dial(t)
	for i, c := range carriers[:4] {
		s, ctx := m.newScene(c.name), nfs.WithKey(m.ctx, uint64(i+1))
		proxy.BlackHoleAtReply(site.carrying)
		s.kill(nfs.WithPiggyback(ctx, s.allSteps("entry")), c, proxy)
		// NFSv3 knows no outcome yet, so the first repeat is stopped by its expectation.
		unmet := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("missing", s.old)}, First: s.first("again")}
		for _, p := range []nfs.Piggyback{unmet, {First: s.first("again")}, {}} {
			m.resume()
			if err := c.run(nfs.WithPiggyback(ctx, p), s); err != nil {
				t.Fatalf("the repeat of %s: %v", c.name, err)
			}
		}
		s.expectJournal("entry")
		c.expectRan(s, true)
	}
}

func testRepeatSparesAnotherFile(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	m := site.dial(t)
	for i, c := range carriers[2:4] {
		s, ctx := m.newScene(c.name), nfs.WithKey(m.ctx, uint64(i+1))
		p := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("old", s.old)}}
		p.Expect[0].IfFree = true
		proxy.BlackHoleAtReply(site.carrying)
		s.kill(nfs.WithPiggyback(ctx, p), c, proxy)
		m.resume()
		other := s.add("old")
		lab.Check(t, c.run(nfs.WithPiggyback(ctx, p), s))
		expect(t, "the file with the name", s.idOf("old"), other.Attr.FileID)
	}
}

// The new name is there, which must not pass for the effect of a first copy that never ran.
func testRepeatOfUnsentRename(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	s, rename := site.dial(t).newScene("rename"), carriers[3]
	ctx := nfs.WithKey(s.ctx, 1)
	p := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("old", s.old), s.expecting("new", s.add("new"))}}
	proxy.BlackHoleAtCall(site.carrying)
	s.kill(nfs.WithPiggyback(ctx, p), rename, proxy)
	s.resume()
	_, _, err := s.Rename(s.ctx, s.dir, "journal", s.dir, "new")
	lab.Check(t, err)
	lab.ExpectError(t, "the repeat", rename.run(nfs.WithPiggyback(ctx, p), s), nfs.ErrUnexpected)
	expect(t, "the file with the old name", s.idOf("old"), s.old.Attr.FileID)
}

// A repeat finds the name taken either way: by its own first copy, or by another file.
func testRepeatOfRenameToAFreeName(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	m, rename := site.dial(t), carriers[3]
	for i, ran := range []bool{true, false} {
		s, ctx := m.newScene(fmt.Sprint(ran)), nfs.WithKey(m.ctx, uint64(i+1))
		ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("old", s.old), {Dir: s.dir, Name: "new"}}})
		if ran {
			proxy.BlackHoleAtReply(mutationCalls)
		} else {
			proxy.BlackHoleAtCall(mutationCalls)
		}
		s.kill(ctx, rename, proxy)
		m.resume()
		holder, want := s.old, error(nil)
		if !ran {
			holder, want = s.add("new"), nfs.ErrUnexpected
		}
		if err := rename.run(ctx, s); !errors.Is(err, want) {
			t.Errorf("the first copy ran: %v; the repeat gave %v", ran, err)
		}
		expect(t, "the file with the new name", s.idOf("new"), holder.Attr.FileID)
	}
}
