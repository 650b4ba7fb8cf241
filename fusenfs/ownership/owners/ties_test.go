package owners

import (
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/test/lab"
)

// tieRig is a table with a state, and a tie to give it.
type tieRig struct {
	*simulated
	server  *nfstest.Server
	store   *state.Store
	suspect tie
}

func withTie(t *testing.T, test func(tieRig)) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) })
		store, err := state.New("test")
		lab.Check(t, err)
		defer store.Close()
		server := nfstest.NewServer(nfstest.Config{})
		s := simulate(t, server, "a")
		s.make("name", nfs.Regular, ownership.Owner{})
		time.Sleep(time.Minute)
		s.config.State, s.config.Log = store, slog.New(slog.DiscardHandler)
		test(tieRig{s, server, store, tie{dir: s.root.Handle, name: "name", at: place{s.file(".").Cached, names.Hash("name")}}})
	})
}

// fillState leaves no room for the tie until free is called.
func (r tieRig) fillState() (free func()) {
	var fillers []state.Record
	for {
		filler, err := r.store.Alloc(pendingKind, tieSize+len(r.suspect.name)+len(r.suspect.dir))
		if err != nil {
			return fillers[0].Free
		}
		if fillers = append(fillers, filler); len(fillers) == 1 {
			_, err = unix.FcntlInt(r.store.File().Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW)
			lab.Check(r.t, err)
		}
	}
}

func (r tieRig) expectSaved(after time.Duration, want int) {
	r.t.Helper()
	time.Sleep(after)
	synctest.Wait()
	if got := len(slices.Collect(r.store.Records(tieKind))); got != want {
		r.t.Errorf("the state has %d ties, want %d", got, want)
	}
}

func TestTieIsSavedOnceTheStateHasRoom(t *testing.T) {
	withTie(t, func(r tieRig) {
		free := r.fillState()
		r.queueTie(r.suspect)
		r.expectSaved(100*time.Millisecond, 0)
		free()
		r.expectSaved(100*time.Millisecond, 1)
		r.expectSaved(time.Minute, 0)
	})
}

func TestTieKeepsItsRecordWhileTheStateIsFull(t *testing.T) {
	for name, again := range map[string]func(tieRig){
		"suspected again": func(r tieRig) { r.queueTie(r.suspect) },
		"resumed": func(r tieRig) {
			r.die()
			successor := simulate(r.t, r.server, "b")
			successor.mu.Lock()
			defer successor.mu.Unlock()
			successor.config.State = r.store
			successor.resumeTies()
		},
	} {
		t.Run(name, func(t *testing.T) {
			withTie(t, func(r tieRig) {
				r.queueTie(r.suspect)
				r.fillState()
				again(r)
				r.expectSaved(0, 1)
				r.expectSaved(time.Minute, 0)
			})
		})
	}
}

func TestTieOutlastsAFailureToSettleIt(t *testing.T) {
	withTie(t, func(r tieRig) {
		r.server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpReadDir).Once(), nfstest.Fail(nfs.ErrIO)))
		r.queueTie(r.suspect)
		r.expectSaved(coarsestTick+namesDelay, 1)
		r.expectSaved(time.Minute, 0)
	})
}
