package tree

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/test/lab"
)

// oldShare returns a volume as release 0.1.0 leaves it. Its walk saves the list after meanwhile has run.
func oldShare(t *testing.T, meanwhile func(node)) *share {
	t.Helper()
	s, n := fillShare(t, nfstest.Config{})
	exported, err := ExportOwners(t.Context(), s.volume(), false, func() {})
	var text bytes.Buffer
	lab.Check(t, err)
	lab.Check(t, exported.Print(&text))
	meanwhile(n)
	n.unmount()
	s.erase(namesPath)
	s.erase(metadir.Name + "/has.owners")
	_, err = s.local.SetAttr(t.Context(), nfs.File{Handle: s.entry(storePath + "/header").Handle}, nfs.SetAttr{Size: new(uint64(80))})
	lab.Check(t, err)
	s.put(metadir.Name+"/"+owners.ListName, text.Bytes())
	time.Sleep(time.Hour)
	return s
}

func TestCopyOfAnOldVolume(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := oldShare(t, func(node) {})
		s.backup().mount().expectOwners()
		s.backup(metadir.Name + "/" + owners.ListName).expectRefused("no entry")
		n := s.mount()
		n.expectOwners()
		n.walk()
		s.backup(metadir.Name + "/" + owners.ListName).mount().expectOwners()
	})
}

func TestOldVolumeIsCopiedIntoANewClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := oldShare(t, func(node) {})
		newClaim := func() *share {
			claim := newShare(t, nfstest.Config{}, 1)
			n := claim.mount()
			n.chown(".", 7)
			n.unmount()
			// On a real server its file ids would mostly lie in another table.
			claim.move(storePath+"/000000000000", storePath+"/000000000400")
			return claim
		}
		s.syncTo(newClaim()).mount().expectOwners()
		s.syncTo(newClaim(), metadir.Name+"/"+owners.ListName).expectRefused("no entry")
	})
}

func TestOldListThatItsWalkLeftBehind(t *testing.T) {
	for name, meanwhile := range map[string]func(node){
		"chown":   func(n node) { n.chown("top", 900) },
		"fsGroup": func(n node) { lab.Check(n.t, n.table.ApplyGroup(n.t.Context(), 3002)) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { oldShare(t, meanwhile).backup().expectRefused(owners.ListName) })
		})
	}
}

func TestFirstWalkTakesFromTheOldListOnlyWhatStillHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := oldShare(t, func(node) {})
		for at, mode := range map[string]uint32{"top": 0o600, "gone": 0o400} {
			_, err := s.local.SetAttr(t.Context(), nfs.File{Handle: s.put(at, nil).Handle}, nfs.SetAttr{Mode: &mode})
			lab.Check(t, err)
		}
		n := s.mount()
		lab.Check(t, n.table.ApplyGroup(t.Context(), 3002))
		s.want = map[string]ownership.Owner{"top": {UID: 107, GID: 3002, Mode: 0o660}, "gone": {GID: 3002, Mode: 0o660}}
		n.walk()
		n.expectOwners()
	})
}

func TestOldListHasAnOwnerThatOnlyTheFormerServerHad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := oldShare(t, func(node) {})
		outside, listed := s.put("outside", nil), s.entry(metadir.Name+"/"+owners.ListName)
		text, err := metadir.ReadAt(t.Context(), s.local, listed.Handle, 0, int(listed.Attr.Size))
		lab.Check(t, err)
		s.put(metadir.Name+"/"+owners.ListName, bytes.Replace(text, []byte("end\n"), []byte("f 1000 3001 0664 \"outside\"\nend\n"), 1))
		s.want["outside"] = ownership.Owner{UID: 1000, GID: 3001, Mode: outside.Attr.Mode | 0o660}
		s.backup().mount().expectOwners()
	})
}

func TestMountWhileACopyLacksBothFilesAndTheirNames(t *testing.T) {
	files := []string{"db", "top", "gone"}
	t.Run("old", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := oldShare(t, func(node) {})
			copied := s.backup(files...)
			copied.expectRefused("no file")
			s.syncTo(copied).mount().expectOwners()
		})
	})
	t.Run("new", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s, n := fillShare(t, nfstest.Config{})
			n.walk()
			copied := s.backup(append(files, namesPath+"/v1.")...)
			copied.expectRefused("no file")
			s.syncTo(copied).mount().expectOwners()
		})
	})
}

func TestCopyOfAnOldVolumeWithARecordLeftOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		oldShare(t, func(n node) {
			n.make(900, "removed outside")
			n.erase("removed outside")
			delete(n.want, "removed outside")
		}).backup().mount().expectOwners()
	})
}
