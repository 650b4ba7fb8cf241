package owners

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/test/lab"
)

var hers = ownership.Owner{UID: 1234, GID: 12, Mode: 0o600}

func delay(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error { return nfstest.Sleep(ctx, d) }
}

func TestFileOfADeadMakerIsHers(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b := simulate(t, server, "a"), simulate(t, server, "b")
		// The new file gets the id of this one, whose tombstone dies with the node.
		a.make("earlier", nfs.Regular, ownership.Owner{UID: 5, Mode: 0o666})
		server.Intercept(nfstest.OnRequest(a.records("a"), delay(time.Hour)))
		a.remove("earlier")
		a.make("file", nfs.Regular, hers)
		a.make("dir", nfs.Directory, hers)
		a.die()
		b.shows("file", 1234, 12, 0o600)
		b.make("dir/inner", nfs.Regular, hers)
		b.rename("file", "moved")
		b.rename("dir", "elsewhere")
		b.change("moved", ownership.Change{GID: new(uint32(7))})
		b.fromOutside("elsewhere/inner", nfs.Regular)
		lab.Check(t, b.Flush(t.Context()))
		c := simulate(t, server, "c")
		c.shows("moved", 1234, 7, 0o600)
		c.shows("elsewhere", 1234, 12, 0o600)
		c.shows("elsewhere/inner", 1234, 12, 0o600)
	})
}

func TestNoLateRecordUndoesAChown(t *testing.T) {
	for name, fault := range map[string]func(nfstest.Match) nfstest.Hook{
		"long in the network": func(m nfstest.Match) nfstest.Hook { return nfstest.OnRequest(m, delay(29*time.Second)) },
		"lost for minutes": func(m nfstest.Match) nfstest.Hook {
			return nfstest.OnRequest(m, func(ctx context.Context) error {
				_ = nfstest.Sleep(ctx, 3*time.Minute)
				return nfstest.ErrLost
			})
		},
		"its reply is lost": func(m nfstest.Match) nfstest.Hook {
			return nfstest.OnReply(m, func(ctx context.Context) error {
				_ = nfstest.Sleep(ctx, time.Second)
				return nfstest.ErrLost
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachServer(t, func(t *testing.T, server *nfstest.Server) {
				a, b := simulate(t, server, "a"), simulate(t, server, "b")
				server.Intercept(fault(a.records("a").Once()))
				a.make("file", nfs.Regular, hers)
				b.change("file", ownership.Change{UID: new(uint32(55))})
				a.shows("file", 55, 12, 0o600)
				lab.Check(t, a.Flush(t.Context()))
				b.shows("file", 55, 12, 0o600)
			})
		})
	}
}

func TestFirstChangesOnSeveralNodesAllHold(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b, c := simulate(t, server, "a"), simulate(t, server, "b"), simulate(t, server, "c")
		for seed := range uint64(20) {
			name := string(rune('a' + seed))
			a.fromOutside(name, nfs.Regular)
			calm := server.Intercept(nfstest.Jitter(seed, 10*time.Millisecond, 0.05))
			var changes sync.WaitGroup
			changes.Go(func() { a.change(name, ownership.Change{UID: new(uint32(1))}) })
			changes.Go(func() { b.change(name, ownership.Change{GID: new(uint32(2))}) })
			changes.Go(func() { c.change(name, ownership.Change{Mode: new(uint32(0o640))}) })
			changes.Wait()
			calm()
			a.shows(name, 1, 2, 0o640)
		}
	})
}

func TestLockOfADeadNodeIsOutwaited(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b := simulate(t, server, "a"), simulate(t, server, "b")
		a.fromOutside("file", nfs.Regular)
		server.Intercept(nfstest.OnRequest(a.records("a"), delay(time.Hour)))
		file := a.file("file")
		time.AfterFunc(10*time.Second, a.client.Detach)
		if _, err := a.Set(t.Context(), file, ownership.Change{UID: new(uint32(1))}); err == nil {
			t.Fatal("the dying node's chown succeeded")
		}
		b.change("file", ownership.Change{GID: new(uint32(2))})
		b.shows("file", 0, 2, 0o755)
	})
}

func TestLoserOfARaceTakesNoOwner(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b, c := simulate(t, server, "a"), simulate(t, server, "b"), simulate(t, server, "c")
		server.Intercept(nfstest.OnRequest(a.records("a"), delay(time.Hour)))
		a.make("file", nfs.Regular, hers)
		lab.ExpectError(t, "the second create", b.tryMake("file", nfs.Regular, ownership.Owner{UID: 5678, Mode: 0o666}), nfs.ErrExist)
		a.die()
		b.die()
		c.shows("file", 1234, 12, 0o600)

		// Without the birthmark, nothing shows who won.
		_, err := c.client.SetAttr(t.Context(), nfs.File{Handle: c.file("file").Handle}, nfs.SetAttr{Atime: &nfs.SetTime{}})
		lab.Check(t, err)
		lab.Check(t, c.ApplyGroup(t.Context(), 3001))
		c.shows("file", 0, 0, 0)
	})
}

func TestChownOfARemovedFileLeavesTheNextWithItsIDAlone(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b := simulate(t, server, "a"), simulate(t, server, "b")
		a.make("old", nfs.Regular, ownership.Owner{UID: 5})
		old, change := b.file("old"), ownership.Change{UID: new(uint32(55))}
		server.Intercept(nfstest.OnRequest(a.records("b").Once(), delay(time.Second)))
		var chown sync.WaitGroup
		chown.Go(func() {
			if stored, err := b.Set(t.Context(), old, change); err == nil {
				b.Missed(t.Context(), stored, change)
			}
		})
		time.Sleep(10 * time.Millisecond)
		a.remove("old")
		a.make("new", nfs.Regular, hers)
		a.change("new", ownership.Change{GID: new(uint32(7))})
		chown.Wait()
		if id := a.file("new").Attr.FileID; id != old.Attr.FileID {
			t.Fatalf("the new file has the id %d", id)
		}
		b.shows("new", 1234, 7, 0o600)
	})
}

// Its intent then looks old enough to take over at once.
func TestMakerWhoseClockIsBehindDoesNotUndoAChown(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b := simulate(t, server, "a"), simulate(t, server, "b")
		a.make("earlier", nfs.Directory, hers)
		lab.Check(t, a.Flush(t.Context()))
		a.clock.SawFresh(nfs.TimeOf(time.Unix(0, a.clock.ServerTime()).Add(-time.Minute)), a.clock.Answered(a.clock.Now()))
		server.Intercept(nfstest.OnRequest(a.records("a").Once(), delay(20*time.Second)))
		a.make("dir", nfs.Directory, hers)
		b.change("dir", ownership.Change{UID: new(uint32(55))})
		lab.Check(t, a.Flush(t.Context()))
		simulate(t, server, "c").shows("dir", 55, 12, 0o600)
	})
}

func TestWalkDoesNotLetAChownGoAheadOfTheMakersRecord(t *testing.T) {
	for _, walker := range []int{0, 1} {
		eachServer(t, func(t *testing.T, server *nfstest.Server) {
			nodes := []*simulated{simulate(t, server, "a"), simulate(t, server, "b")}
			a, b, ctx := nodes[0], nodes[1], t.Context()
			server.Intercept(nfstest.OnRequest(a.records("a").Once(), delay(29*time.Second)))
			a.make("dir", nfs.Directory, hers)
			time.Sleep(15 * time.Second)
			survey, err := nodes[walker].Survey(ctx)
			lab.Check(t, err)
			_, err = survey.Visit(ctx, nodes[walker].file("dir"), time.Now(), func() (none ownership.Owner, _ bool) { return none, false })
			lab.Check(t, errors.Join(err, survey.Finish(ctx)))
			b.change("dir", ownership.Change{UID: new(uint32(55))})
			lab.Check(t, a.Flush(ctx))
			simulate(t, server, "c").shows("dir", 55, 12, 0o600)
		})
	}
}

func TestWalkLeavesTheIntentOfAFileThatWasMadeAfterItBegan(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b, ctx := simulate(t, server, "a"), simulate(t, server, "b"), t.Context()
		b.change(".", ownership.Change{UID: new(uint32(55))}) // so that looking at the root reads no entries
		time.Sleep(time.Minute)
		survey, err := b.Survey(ctx)
		lab.Check(t, err)
		time.Sleep(3 * time.Second) // too short for the entries that it has read to be let go
		a.make("dir", nfs.Directory, hers)
		a.die() // before it has closed the intent
		_, err = survey.Visit(ctx, b.file("dir"), time.Now(), func() (none ownership.Owner, _ bool) { return none, false })
		lab.Check(t, errors.Join(err, b.Flush(ctx)))
		at := place{b.file(".").Cached, names.Hash("dir")}
		if entries, err := b.look(ctx, names.Fresh{Since: time.Now()}, at, false); err != nil || len(entries.Unfinished()) != 1 {
			t.Errorf("the intent gave way to %+v, which is older than the file: %v", entries.Holder, err)
		}
	})
}
