package tree

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/test/lab"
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

func TestExportAndImportRepairACopyThatIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.unmount()
		copied := s.backup(namesPath)
		if _, err := ExportOwners(t.Context(), copied.volume(), false, func() {}); !isRestored(err) {
			t.Errorf("the export of a copy that lacks its names gave %v", err)
		}
		known, err := ExportOwners(t.Context(), copied.volume(), true, func() {})
		lab.Check(t, err)
		if _, err := ImportOwners(t.Context(), copied.volume(), known, false, func() {}); err == nil {
			t.Error("a list that leaves out most files was imported")
		}
		copied.expectRefused("no entry")
		whole, err := ExportOwners(t.Context(), s.backup().volume(), false, func() {})
		lab.Check(t, err)
		_, err = ImportOwners(t.Context(), copied.volume(), whole, false, func() {})
		lab.Check(t, err)
		copied.mount().expectOwners()
		copied.backup().mount().expectOwners()
	})
}
