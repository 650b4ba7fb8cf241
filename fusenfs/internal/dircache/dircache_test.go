package dircache

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
)

// rig is a directory whose server gives two entries in a page.
type rig struct {
	*Names
	attr     nfs.Attr
	entries  uint64
	verifier nfs.Verifier
	reads    int
}

func withDirectory(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		lifetime := coherence.Lifetime{Min: time.Second, Max: 3 * time.Second}
		m := &Mount{Mount: &coherence.Mount{Clock: coherence.NewClock(), Files: lifetime, Directories: lifetime}, LookupCache: options.CacheAll}
		r := &rig{Names: m.NewNames(new(m.NewInode(0))), attr: nfs.Attr{Type: nfs.Directory, Change: 1, Ctime: nfs.Time{Sec: 1, Nsec: 1}}}
		r.dir.Learn(r.attr, r.trip(), coherence.ByName)
		test(t, r)
	})
}

func (r *rig) trip() coherence.RoundTrip {
	return coherence.RoundTrip{Sent: r.mount.Now(), Received: r.mount.Now()}
}

// change is a create or remove of ours, after some of other nodes'.
func (r *rig) change(foreign uint64) (raced bool) {
	before := r.attr.Change + foreign
	r.attr.Change = before + 1
	return r.Changed(nfs.DirChange{Before: before, HasBefore: true, After: &r.attr}, r.trip())
}

func (r *rig) read(from nfs.Cursor) (nfs.DirPage, coherence.RoundTrip, error) {
	if r.reads++; from.Cookie != 0 && from.Verifier != r.verifier {
		return nfs.DirPage{}, r.trip(), nfs.ErrBadCookie
	}
	page := nfs.DirPage{Next: nfs.Cursor{Cookie: from.Cookie + 2, Verifier: r.verifier}, EOF: from.Cookie+2 >= r.entries}
	for cookie := from.Cookie + 1; cookie <= min(from.Cookie+2, r.entries); cookie++ {
		if cookie != 3 && cookie != 4 { // one page is empty
			page.Entries = append(page.Entries, nfs.DirEntry{Name: fmt.Sprint(cookie), Cookie: cookie})
		}
	}
	return page, r.trip(), nil
}

// list takes one entry at a time, as a small buffer would.
func (r *rig) list(t *testing.T, l *Listing, cookie uint64) (cookies []uint64) {
	for {
		entries, err := l.After(cookie, r.IsCurrent(l.Trip.Sent), r.read)
		if err != nil {
			t.Fatal(err)
		}
		if len(entries) == 0 {
			r.Listed(l)
			return cookies
		}
		cookie = entries[0].Cookie
		cookies = append(cookies, cookie)
	}
}

func TestAbsentNameExpires(t *testing.T) {
	withDirectory(t, func(t *testing.T, r *rig) {
		r.Found("name", Name{Absent, r.mount.Now()})
		if !r.IsAbsent("name", 0) || r.IsAbsent("other", 0) {
			t.Error("only the name that was looked up should be absent")
		}
		if time.Sleep(1100 * time.Millisecond); r.IsAbsent("name", 0) {
			t.Error("it is still absent after its lifetime")
		}
	})
}

func TestLookupThatOurCreateOvertookIsNotKept(t *testing.T) {
	withDirectory(t, func(t *testing.T, r *rig) {
		sent := r.mount.Now()
		r.change(0)
		r.Set("name", Name{7, r.mount.Now()})
		if r.Found("name", Name{Absent, sent}); r.IsAbsent("name", 0) {
			t.Error("a name that we have just made is absent")
		}
	})
}

func TestOwnDirectoryAnswersOnlyInARunOfCreates(t *testing.T) {
	for name, disturb := range map[string]func(*rig){
		"a pause":               func(*rig) { time.Sleep(100 * time.Millisecond) },
		"other lookups":         func(r *rig) { r.IsAbsent("x", 0); r.IsAbsent("y", 0) },
		"another node's change": func(r *rig) { r.change(1) },
	} {
		withDirectory(t, func(t *testing.T, r *rig) {
			r.Made(r.mount.Now())
			for i := range bulkStreak + 1 {
				if got := r.IsAbsent(fmt.Sprint(i), 0); got != (i == bulkStreak) {
					t.Errorf("before create %d, a new name's absence is known: %v", i, got)
				}
				r.change(0)
				r.mount.Created(0)
			}
			if disturb(r); r.IsAbsent("next", 0) {
				t.Errorf("the run goes on after %s", name)
			}
		})
	}
}

func TestLookupsOfAPathsDirectoriesDoNotEndARun(t *testing.T) {
	withDirectory(t, func(t *testing.T, r *rig) {
		r.Made(r.mount.Now())
		for range bulkStreak {
			r.mount.Created(1)
		}
		for range threadLookups {
			r.IsAbsent("directory", 1)
			r.mount.FoundDirectory(1)
		}
		for lookup := range threadLookups + 1 {
			if got := r.IsAbsent("name", 1); got != (lookup < threadLookups) {
				t.Errorf("lookup %d after them was answered: %v", lookup, got)
			}
		}
	})
}

func TestAThreadsRunOutlastsTheLookupsOfOthersAndAnswersNone(t *testing.T) {
	const maker, other = 1, 2
	withDirectory(t, func(t *testing.T, r *rig) {
		r.Made(r.mount.Now())
		for range bulkStreak {
			r.mount.Created(maker)
			for range 10 {
				if r.IsAbsent("name", other) {
					t.Fatal("a thread that makes nothing was answered")
				}
			}
			r.mount.Created(other)
		}
		for lookup := range threadLookups + 1 {
			if got := r.IsAbsent("name", maker); got != (lookup < threadLookups) {
				t.Errorf("the maker's lookup %d was answered: %v", lookup, got)
			}
		}
	})
}

// rsync makes its directories, and looks for their files, long before it fills them.
func TestOwnDirectoryAnswersAgainOnceACreateShowsItUnchanged(t *testing.T) {
	for name, c := range map[string]struct {
		found   Name
		foreign uint64
		absent  bool
	}{
		"untouched":                     {absent: true},
		"with a name that is forgotten": {found: Name{Node: 7}},
		"changed by another node":       {foreign: 1},
	} {
		withDirectory(t, func(t *testing.T, r *rig) {
			r.Made(r.mount.Now())
			c.found.SeenAt = r.mount.Now()
			r.Found("early", c.found)
			time.Sleep(10 * time.Second)
			r.DropOlderThan(5 * time.Second)
			for range bulkStreak {
				r.mount.Created(0)
			}
			if r.IsAbsent("early", 0) {
				t.Errorf("a directory that is %s answers long after the server was asked", name)
			}
			if r.change(c.foreign); r.IsAbsent("early", 0) != c.absent {
				t.Errorf("a directory that is %s answers: %v", name, !c.absent)
			}
		})
	}
}

func TestListingGoesOnWithoutItsVerifier(t *testing.T) {
	withDirectory(t, func(t *testing.T, r *rig) {
		r.entries, r.verifier = 7, nfs.Verifier{1}
		if got := r.list(t, &Listing{}, 0); !slices.Equal(got, []uint64{1, 2, 5, 6, 7}) || r.reads != 4 {
			t.Errorf("got %v in %d calls", got, r.reads)
		}
		for from, want := range map[uint64][]uint64{2: {5, 6, 7}, 5: {6, 7}, 7: nil} {
			if got := r.list(t, &Listing{}, from); !slices.Equal(got, want) {
				t.Errorf("a successor lists %v after %d, want %v", got, from, want)
			}
		}
	})
}

func TestListingIsRepeatedOnlyWhileNothingCanHaveChanged(t *testing.T) {
	withDirectory(t, func(t *testing.T, r *rig) {
		r.entries = 2
		if r.list(t, &Listing{}, 0); r.CanRepeat() {
			t.Error("a listing from the same tick as the directory's stamp was kept")
		}
		time.Sleep(50 * time.Millisecond)
		r.list(t, &Listing{}, 0)
		reads, again := r.reads, Listing{}
		r.Repeat(&again)
		if got := r.list(t, &again, 0); !r.CanRepeat() || len(got) != 2 || r.reads != reads {
			t.Errorf("the repeat listed %v with %d calls", got, r.reads-reads)
		}
		r.attr.Change++
		r.dir.Learn(r.attr, r.trip(), coherence.ByHandle)
		again = Listing{}
		if r.Repeat(&again); again.Repeated {
			t.Error("it is repeated after a change")
		}
		if time.Sleep(600 * time.Millisecond); r.CanRepeat() {
			t.Error("it is repeated when the kernel's attributes are about to expire")
		}
	})
}

func TestAnotherNodesChangeLeavesNamesInDoubt(t *testing.T) {
	withDirectory(t, func(t *testing.T, r *rig) {
		r.Set("file", Name{Node: 7, SeenAt: r.mount.Now()})
		r.Set("missing", Name{Node: Absent, SeenAt: r.mount.Now()})
		if r.change(0); r.Doubts("file") || !r.IsAbsent("missing", 0) {
			t.Error("a change of ours has cast doubt on other names")
		}
		if r.change(1); !r.Doubts("file") || r.IsAbsent("missing", 0) || r.Get("file").Node != 7 {
			t.Error("after another node's change a name must be in doubt, and its node still known")
		}
	})
}

func TestASweepThatAChangeOvertookIsNotKept(t *testing.T) {
	for _, changes := range []uint64{0, 1} {
		withDirectory(t, func(t *testing.T, r *rig) {
			before, trip := r.attr, r.trip()
			r.attr.Change += changes // by another node, between two pages
			r.dir.Learn(r.attr, r.trip(), coherence.ByHandle)
			r.Swept([]nfs.DirEntry{{Name: "name"}}, true, &before, trip)
			if kept := r.WasSwept("name"); kept != (changes == 0) {
				t.Errorf("after %d changes, the sweep is kept: %v", changes, kept)
			}
		})
	}
}
