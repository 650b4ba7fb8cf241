package names

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

var someNames = []string{"a", "b", "c", "d"}

// randomEntries returns what pods leave who make, replace, remove and chown files, and what holds in the end.
func randomEntries(random *rand.Rand) (entries []Entry, holders map[string]Entry) {
	holders = map[string]Entry{}
	for file := uint32(1); file < 60; file++ {
		time.Sleep([]time.Duration{time.Millisecond, time.Second, 20 * time.Second}[random.IntN(3)])
		name := someNames[random.IntN(len(someNames))]
		last, held := holders[name]
		if held && random.IntN(4) == 0 {
			last.GID = file
			entries, holders[name] = append(entries, Change(last.File, last.Owner, GID, now())), last
			continue
		}
		if held {
			entries = append(entries, about(Unnamed, name, last.UID))
			delete(holders, name)
		}
		if random.IntN(3) > 0 {
			holders[name] = about(Named, name, file)
			entries = append(entries, about(Intent, name, file), holders[name])
		}
	}
	return entries, holders
}

func TestAnySplitAndOrderOfFoldsGivesTheSameAnswers(t *testing.T) {
	for seed := range uint64(150) {
		inStore(t, func(s store) {
			random := rand.New(rand.NewPCG(seed, 0))
			entries, holders := randomEntries(random)
			split := make([][]Entry, 1+random.IntN(6))
			for _, e := range entries {
				for range 1 + random.IntN(5)/4 {
					i := random.IntN(len(split))
					split[i] = append(split[i], e)
				}
			}
			var journals []string
			for _, part := range split {
				journals = append(journals, s.journal(part...).file.name)
			}
			verify := func() {
				x := s.index()
				for _, name := range someNames {
					a := s.lookIn(x, name)
					owner, err := x.OwnerOf(s.Context(), a.Holder)
					if want, held := holders[name]; err != nil || len(a.Lost) > 0 || a.Held != held || held && owner != want.Owner {
						s.Errorf("seed %d: %s: held %t by %v, lost %v, %v; want %t by %v", seed, name, a.Held, owner, a.Lost, err, held, want.Owner)
					}
				}
			}
			verify()
			s.server.Intercept(nfstest.Jitter(seed, 10*time.Millisecond, 0))
			var folds sync.WaitGroup
			for range 6 {
				own := []string{journals[random.IntN(len(journals))], journals[random.IntN(len(journals))]}
				folds.Go(func() {
					if err := s.fold(nil, own...); err != nil {
						s.Error(err)
					}
					verify()
				})
				time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
			}
			folds.Wait()
			time.Sleep(2 * abandonedAfter)
			var met []Entry
			for _, e := range holders {
				e.File.Nonce = 0 // as if its owner were not the present one, so that its changes stay
				met = append(met, e)
			}
			s.walk(met...)
			verify()
		})
	}
}

func TestFoldThatIsKilledAtAnyCallLosesNothing(t *testing.T) {
	for calls, killed := 0, true; killed; calls++ {
		inStore(t, func(s store) {
			a, b := about(Named, "a", 1), about(Named, "b", 2)
			s.check(s.fold(nil, s.journal(a).file.name))
			time.Sleep(2 * foldedStay)
			own, left := s.journal(b).file.name, calls
			revive := s.server.Intercept(func(_ context.Context, _ nfstest.Call, execute func() error) error {
				if left--; left < 0 {
					return nfs.ErrIO
				}
				return execute()
			})
			killed = s.fold(nil, own) != nil
			revive()
			for range 3 {
				s.expect("a", Named, 1)
				s.expect("b", Named, 2)
				if lost := s.look("a").Lost; len(lost) > 0 {
					s.Errorf("after %d calls, %v is lost", calls, lost)
				}
				time.Sleep(2 * foldedStay)
				s.walk(a, b)
			}
			if left := s.files(""); len(left) > 2 {
				s.Errorf("after %d calls, %d files stay", calls, len(left))
			}
		})
	}
}

func TestGoneNamesAreForgottenAfterAMonth(t *testing.T) {
	inStore(t, func(s store) {
		there := about(Named, "there", 1)
		s.journal(there, about(Named, "unseen", 2), about(Named, "removed", 3), about(Unnamed, "removed", 3))
		walkAfter := func(rest time.Duration) {
			s.journal(about(Unnamed, "other", 4))
			time.Sleep(rest)
			s.walk(there)
			s.expect("there", Named, 1)
		}
		walkAfter(day)
		walkAfter(28 * day)
		s.expect("removed", Unnamed, 3)
		walkAfter(day + time.Hour)
		s.expect("removed", 0, 0)
		s.expect("unseen", Missing, 2)
		walkAfter(day)
		s.expect("unseen", 0, 0)
	})
}

func TestOnlyTheLatestRemovedNamesAreRemembered(t *testing.T) {
	inStore(t, func(s store) {
		const extra = 10
		var entries []Entry
		for i := range uint32(leastRemembered + extra) {
			e := about(Unnamed, fmt.Sprint(i), 1+i)
			e.Time += int64(i)
			entries = append(entries, e)
		}
		s.check(WriteSegment(s.Context(), s.client, s.dir, entries))
		s.journal(about(Named, "unseen", 1))
		time.Sleep(time.Hour)
		s.walk()
		s.expect(fmt.Sprint(extra-1), 0, 0)
		s.expect(fmt.Sprint(extra), Unnamed, 1+extra)
		s.expect("unseen", Missing, 1)
	})
}

func TestListingThatAFoldOvertakes(t *testing.T) {
	inStore(t, func(s store) {
		var journals []string
		for i := range uint32(20) {
			journals = append(journals, s.journal(about(Named, fmt.Sprint(i), 1+i)).file.name)
		}
		// A server lists by the hash of a name, so a new one can fall into a page that is past.
		s.server.Intercept(nfstest.OnReply(nfstest.Calls("", nfstest.OpReadDir).Once(), func(context.Context) error {
			return s.fold(nil, journals...)
		}))
		reader := s
		reader.client = &missingNewSegments{Client: s.client}
		reader.expect("0", Named, 1)
	})
}

// missingNewSegments leaves segments and their witnesses out of its first listing.
type missingNewSegments struct {
	nfs.Client
	listings int
}

func (c *missingNewSegments) ReadDir(ctx context.Context, dir nfs.Handle, from nfs.Cursor) (nfs.DirPage, error) {
	if from.Cookie == 0 {
		c.listings++
	}
	first := c.listings == 1
	page, err := c.Client.ReadDir(ctx, dir, from)
	page.Entries = slices.DeleteFunc(page.Entries, func(e nfs.DirEntry) bool { return first && strings.Contains(e.Name, segmentPrefix) })
	return page, err
}

func TestEntriesFromBeforeTheClockWasSetBack(t *testing.T) {
	inStore(t, func(s store) {
		earlier := about(Named, "kept", 9)
		time.Sleep(time.Minute)
		later, present := about(Named, "kept", 1), about(Named, "replaced", 3)
		s.journal(earlier, later, about(Named, "replaced", 2))
		present.Time -= int64(day)
		s.check(WriteSegment(s.Context(), s.client, s.dir, []Entry{present}))
		seen := &Seen{Began: present.Time}
		seen.Add(later)
		seen.Add(present)
		s.check(Fold{Client: s.client, Dir: s.dir, Now: present.Time, Seen: seen}.Run(s.Context()))
		s.expect("kept", Named, 1)
		s.expect("replaced", Named, 3)
	})
}

func TestRefusedCreatesOfABusyNameAreForgotten(t *testing.T) {
	inStore(t, func(s store) {
		lock := about(Named, "lock", 1)
		j := s.journal(lock)
		for file := range uint32(100) {
			time.Sleep(time.Second)
			s.append(j, about(Intent, "lock", 2+file), about(Withdrawn, "lock", 2+file))
		}
		seen := &Seen{Began: now()}
		seen.Add(lock)
		s.check(s.fold(seen, j.file.name))
		s.expect("lock", Named, 1)
		if kept := len(s.look("lock").Intents); kept != int(window/int64(time.Second)) {
			s.Errorf("%d refused creates are kept, want those within the window", kept)
		}
	})
}

func TestOldIntentDoesNotOutliveALaterHolder(t *testing.T) {
	inStore(t, func(s store) {
		s.journal(about(Intent, "file", 1))
		time.Sleep(time.Minute)
		s.journal(about(Named, "file", 2), about(Unnamed, "file", 2))
		time.Sleep(time.Hour)
		s.walk()
		if e, _ := s.look("file").Match(nfs.Attr{Type: nfs.Regular, Ctime: nfs.TimeOf(time.Now())}, false); e.UID != 2 {
			s.Errorf("a file that is put back gets the owner of file %d, want that of file 2", e.UID)
		}
	})
}
