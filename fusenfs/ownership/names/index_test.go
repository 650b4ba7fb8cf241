package names

import (
	"fmt"
	"testing"

	"fusenfs.io/csi/fusenfs/internal/coherence"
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
