package names

import (
	"fmt"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

func TestWalkOfALargeDirectoryReadsEachPageOnce(t *testing.T) {
	inStore(t, func(s store) {
		const pages = 2 * pagesKept
		var entries []Entry
		for i := range uint32(pages * pageSize / EntrySize) {
			entries = append(entries, about(Named, fmt.Sprint(i), 1+i))
		}
		s.check(WriteSegment(s.Context(), s.client, s.dir, entries))
		s.server.TakeCounts()
		x := NewIndex(s.client, s.dir, coherence.NewClock(), false)
		for i := range uint32(5000) {
			if got := s.lookIn(x, fmt.Sprint(i)).Holder.UID; got != 1+i {
				s.Fatalf("name %d leads to file %d", i, got)
			}
		}
		if reads := s.server.TakeCounts()[nfstest.OpRead]; reads > 2*pages {
			s.Errorf("%d reads for %d pages, want one of each and one of its start", reads, pages)
		}
	})
}

func TestDamagedPartsCountAsLost(t *testing.T) {
	shorten := func(s store, file nfs.DirEntry, size uint64) {
		_, err := s.local.SetAttr(s.Context(), nfs.File{Handle: file.Handle}, nfs.SetAttr{Size: &size})
		s.check(err)
	}
	for name, damage := range map[string]func(s store, journal, segment nfs.DirEntry){
		"no journal":      func(s store, j, _ nfs.DirEntry) { s.check(remove(s.Context(), s.local, s.dir, j.Name)) },
		"damaged journal": func(s store, j, _ nfs.DirEntry) { s.put(j.Name, 9, []byte("damage")) },
		"no segment":      func(s store, _, g nfs.DirEntry) { s.check(remove(s.Context(), s.local, s.dir, g.Name)) },
		"empty segment":   func(s store, _, g nfs.DirEntry) { shorten(s, g, 0) },
		"damaged segment": func(s store, _, g nfs.DirEntry) { s.put(g.Name, 9, []byte("damage")) },
	} {
		t.Run(name, func(t *testing.T) {
			inStore(t, func(s store) {
				s.journal(about(Named, "a", 1), about(Named, "b", 2))
				s.check(WriteSegment(s.Context(), s.client, s.dir, []Entry{about(Named, "c", 3)}))
				s.check(MarkComplete(s.Context(), s.client, s.dir, Walk{}, nil))
				if !s.look("a").Complete {
					s.Fatal("a whole store is not complete")
				}
				damage(s, s.files(journalPrefix)[0], s.files(segmentPrefix)[0])
				a := s.look("a")
				if a.Complete || len(a.Lost) != 1 {
					s.Fatalf("complete: %t, lost: %v", a.Complete, a.Lost)
				}
				s.check(MarkComplete(s.Context(), s.client, s.dir, Walk{}, a.Lost))
				time.Sleep(time.Hour)
				s.walk()
				if a := s.look("a"); !a.Complete {
					s.Errorf("after a walk, %v is still lost", a.Lost)
				}
			})
		})
	}
}

func TestDamageInAJournalSparesItsOtherEntries(t *testing.T) {
	inStore(t, func(s store) {
		j := s.journal(about(Named, "a", 1), about(Named, "b", 2))
		s.put(j.file.name, 9, []byte("damage"))
		s.check(MarkComplete(s.Context(), s.client, s.dir, Walk{}, s.look("a").Lost))
		s.append(j, about(Named, "c", 3))
		s.expect("b", Named, 2)
		s.expect("c", Named, 3)
	})
}

func TestEntryThatIsHalfWrittenIsReadLater(t *testing.T) {
	inStore(t, func(s store) {
		j, x, stored := s.journal(), s.index(), about(Named, "a", 1).Append(nil)
		s.put(j.file.name, 0, append(stored[:20:20], make([]byte, EntrySize-20)...))
		if a := s.lookIn(x, "a"); a.Held || len(a.Lost) > 0 {
			s.Errorf("held: %t, lost: %v", a.Held, a.Lost)
		}
		s.put(j.file.name, 0, stored)
		time.Sleep(time.Second)
		if a, err := x.Look(s.Context(), Fresh{Since: time.Now()}, testDir, Hash("a"), false); err != nil || !a.Held {
			s.Errorf("held: %t, %v", a.Held, err)
		}
	})
}

func TestFoldDoesNotHideDamageInAJournal(t *testing.T) {
	inStore(t, func(s store) {
		name := s.journal(about(Named, "a", 1), about(Named, "b", 2)).file.name
		s.put(name, 9, []byte("damage"))
		s.check(s.fold(nil, name))
		if lost := s.look("a").Lost; len(lost) != 1 {
			s.Errorf("%v is lost, want the journal", lost)
		}
	})
}

// manySegments deals names out to segments in turn. Each segment also has an entry for the name "all".
func (s store) manySegments(segments, names uint32) {
	for first := range segments {
		entries := []Entry{about(Named, "all", 1+first)}
		for i := first; i < names; i += segments {
			entries = append(entries, about(Named, fmt.Sprint(i), 1+i))
		}
		s.check(WriteSegment(s.Context(), s.client, s.dir, entries))
		time.Sleep(time.Minute)
	}
}

// An import leaves a segment for each 131,072 files. A restore that searched each for every name took quadratic time.
func TestWholeIndexSearchesAllSegmentsAsOne(t *testing.T) {
	inStore(t, func(s store) {
		const segments, names = 20, 1000
		s.manySegments(segments, names)
		x := s.index()
		for i := range uint32(names) {
			if got := s.lookIn(x, fmt.Sprint(i)).Holder.UID; got != 1+i {
				s.Fatalf("name %d leads to file %d", i, got)
			}
		}
		if got := s.lookIn(x, "all").Holder.UID; got != segments || s.lookIn(x, "none").Held {
			s.Errorf("the name that all segments have leads to file %d, or one that none has is held", got)
		}
		for name, segment := range x.view.segments {
			if len(segment.pages) > 0 {
				s.Fatalf("%s was searched by itself", name)
			}
		}
	})
}

func TestAnyNumberOfSegmentsMayBeDamaged(t *testing.T) {
	inStore(t, func(s store) {
		const damaged = 5
		s.manySegments(damaged+1, 100)
		for _, segment := range s.files(segmentPrefix)[:damaged] {
			s.put(segment.Name, 9, []byte("damage"))
		}
		if a := s.look("all"); !a.Held || len(a.Lost) != damaged {
			s.Errorf("held: %t, lost: %v", a.Held, a.Lost)
		}
	})
}
