package names

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

func TestWritesThatOverlapOrFailLoseNothing(t *testing.T) {
	for seed := range uint64(10) {
		inStore(t, func(s store) {
			j := s.journal()
			s.server.Intercept(nfstest.Jitter(seed, 50*time.Millisecond, 0.1))
			thirdEntry := func(c nfstest.Call) bool { return c.Op == nfstest.OpWrite && c.Offset/EntrySize%3 == seed%3 }
			for range 5 {
				s.server.Intercept(nfstest.OnRequest(nfstest.Match(thirdEntry).Once(), nfstest.Fail(nfs.ErrNoSpc)))
				s.server.Intercept(nfstest.OnReply(nfstest.Match(thirdEntry).Once(), nfstest.Fail(nfs.ErrIO)))
			}
			const count = 40
			var writers sync.WaitGroup
			for i := range uint32(count) {
				time.Sleep(5 * time.Millisecond)
				writers.Go(func() {
					j.Append(about(Named, fmt.Sprint(i), 1+i))
					for j.Flush(s.Context(), s.dir) != nil {
						time.Sleep(time.Millisecond)
					}
					s.expect(fmt.Sprint(i), Named, 1+i)
				})
			}
			writers.Wait()
			if size := s.files(journalPrefix)[0].Attr.Size; size != count*EntrySize || j.Queued() != 0 {
				s.Errorf("the journal has %d bytes for %d entries, and %d are queued", size, count, j.Queued())
			}
		})
	}
}

func TestEntriesOutliveTheirJournal(t *testing.T) {
	inStore(t, func(s store) {
		j := s.journal()
		s.check(remove(s.Context(), s.local, s.dir, j.file.name))
		j.Append(about(Named, "file", 1))
		if err := j.Flush(s.Context(), s.dir); !errors.Is(err, nfs.ErrStale) {
			s.Fatalf("a write to a removed journal gave %v", err)
		}
		s.append(j)
		s.expect("file", Named, 1)
	})
}

func TestWriteThatLandsAfterItsJournalWasFolded(t *testing.T) {
	inStore(t, func(s store) {
		j := s.journal(about(Named, "early", 1))
		s.server.Intercept(nfstest.OnRequest(nfstest.Calls("", nfstest.OpWrite).Once(), func(context.Context) error {
			time.Sleep(2 * abandonedAfter)
			s.walk(about(Named, "early", 1))
			return nil
		}))
		s.append(j, about(Named, "late", 2))
		s.expect("late", Named, 2)
		for range 3 {
			time.Sleep(2 * foldedStay)
			s.walk(about(Named, "early", 1), about(Named, "late", 2))
			s.expect("late", Named, 2)
		}
		if left := s.files(""); len(left) != 2 {
			s.Errorf("%d files are left, want a segment and its witness", len(left))
		}
	})
}
