package tree

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

func TestShortMountsLeaveFewJournals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShare(t, nfstest.Config{}, 0)
		for i := range uint32(120) {
			n := s.mount()
			n.make(1+i, fmt.Sprint(i))
			n.unmount()
			time.Sleep(time.Hour)
		}
		if files := len(s.list(namesPath)); files > 150 {
			t.Errorf("120 mounts that were too short for a walk have left %d files", files)
		}
		s.backup().mount().expectOwners()
	})
}

func TestMissingTableIsNoticedAmongMany(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{PageEntries: 2})
		n.unmount()
		s.erase(storePath + "/000000000000")
		if _, err := s.volume().OpenOwners(t.Context(), true); !isRestored(err) {
			t.Errorf("a store that lacks a table opened with %v", err)
		}
		s.mount().expectOwners()
	})
}
