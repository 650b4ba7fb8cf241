package tree

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/test/lab"
)

// dieSoon kills a mount once it has written its entries, and before it has settled a tie.
func (n node) dieSoon() {
	time.Sleep(1500 * time.Millisecond)
	n.kill()
}

// renameUnanswered is a rename whose mount never learns the outcome, as if it had died.
func (n node) renameUnanswered(from, to string) {
	_, named, err := n.table.Naming(n.t.Context(), n.file(from), n.place(to))
	lab.Check(n.t, err)
	_ = named(func(*nfs.FirstWrite) (nfs.DirChange, error) { return nfs.DirChange{}, context.Canceled })
	owner := n.want[from]
	n.move(from, to)
	n.want[to] = owner
}

func (n node) chmod(at string, mode uint32) {
	file := n.file(at)
	stored, err := n.table.Set(n.t.Context(), file, ownership.Change{Mode: &mode})
	lab.Check(n.t, err)
	_, err = n.Client.SetAttr(n.t.Context(), nfs.File{Handle: file.Handle}, nfs.SetAttr{Mode: &mode})
	lab.Check(n.t, err)
	n.want[at] = stored.Owner
}

// reusing has no opens, which would keep a removed file and its id.
var reusing = nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true}

// useUpFreeIDs makes the next file that is removed the first whose id is used again.
func (n node) useUpFreeIDs() { n.make(700, "1", "2", "3", "4", "5", "6", "7", "8") }

func TestMountSettlesWhichOfTwoRenamesKeptAName(t *testing.T) {
	for _, unmounts := range []bool{false, true} {
		for range 8 { // the order of entries goes by random numbers
			synctest.Test(t, func(t *testing.T) {
				s, n := fillShare(t, servers["coarse"])
				other := s.mount()
				time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)))
				other.rename("gone", "target")
				n.renameLate("db/new", "target")
				if other.dieSoon(); unmounts {
					n.unmount()
				} else {
					time.Sleep(3 * time.Second)
				}
				s.backup().mount().expectOwners()
			})
		}
	}
}

func TestMountSettlesWhichOfTwoNewFilesARemovalHit(t *testing.T) {
	for range 8 { // the order of entries goes by random numbers
		synctest.Test(t, func(t *testing.T) {
			config := servers["coarse"]
			config.ReuseFileIDs = false
			s, n := fillShare(t, config)
			other := s.mount()
			time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)))
			_, unnamed, _ := n.table.Unnaming(t.Context(), n.file("top"))
			other.remove("top")
			other.make(900, "top")
			unnamed(s.erase("top"))
			third := s.mount()
			third.make(901, "top")
			for _, m := range []node{n, other, third} {
				m.unmount()
			}
			s.backup().mount().expectOwners()
		})
	}
}

func TestMakerSettlesANameThatADeadMountHadFreed(t *testing.T) {
	for _, newFiles := range []int{0, 3} {
		for range 8 { // the order of entries goes by random numbers
			synctest.Test(t, func(t *testing.T) {
				config := servers["coarse"]
				config.ReuseFileIDs = false
				s, n := fillShare(t, config)
				other := s.mount()
				time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)))
				other.make(900, "target")
				s.erase("target") // by a mount that died before it could say so
				n.make(901, "target")
				for i := range newFiles { // which carry the entries that close the intents
					other.make(910, fmt.Sprint("a", i))
					n.make(920, fmt.Sprint("b", i))
				}
				other.unmount()
				n.unmount()
				s.backup().mount().expectOwners()
			})
		}
	}
}

func TestCopyAfterARenameMetThatOfADeadMount(t *testing.T) {
	for _, modesDiffer := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			s, n := fillShare(t, nfstest.Config{})
			if modesDiffer {
				n.chmod("top", 0o644)
			}
			n.renameUnanswered("gone", "target")
			n.renameLate("top", "target")
			if n.unmount(); !modesDiffer {
				s.backup().expectRefused("at the same moment")
				s.mount().walk()
			}
			s.backup().mount().expectOwners()
		})
	}
}

func TestCopyAfterAnotherMountTookOverFromOneThatDiedInARename(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.renameUnanswered("gone", "target")
		n.renameLate("top", "target")
		n.renameLate("db/new", "target")
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestCopyAfterADeadMountMovedAFileTwice(t *testing.T) {
	for _, names := range [][2]string{{"a", "db/z"}, {"db/z", "a"}} { // met in either order
		synctest.Test(t, func(t *testing.T) {
			s, n := fillShare(t, nfstest.Config{})
			n.renameUnanswered("top", names[0])
			n.renameUnanswered(names[0], names[1])
			n.make(900, names[0])
			n.unmount()
			s.backup().mount().expectOwners()
		})
	}
}

func TestCopyOfAFileThatWasLinkedJustAsItsLastNameWent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		file := n.file("top")
		_, unnamed, _ := n.table.Unnaming(t.Context(), file)
		removed, _ := n.table.Removing(t.Context(), file)
		n.link("top", "spared")
		unnamed(s.erase("top"))
		removed()
		s.erase("gone") // by a mount that died before it could say so
		delete(s.want, "top")
		delete(s.want, "gone")
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestCopyGoesByTheTablesWhereTheTimesAreOutOfOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, reusing)
		n.useUpFreeIDs()
		early := s.entry(".").Attr
		early.Ctime = nfs.TimeOf(time.Now())
		time.Sleep(100 * time.Millisecond)
		n.make(900, "target")
		_, named, err := n.table.Naming(t.Context(), n.file("top"), n.place("target"))
		lab.Check(t, err)
		s.move("top", "target")
		lab.Check(t, named(func(*nfs.FirstWrite) (nfs.DirChange, error) { return nfs.DirChange{After: &early}, nil }))
		n.make(901, "next") // with the id of the file that was replaced
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestChownOfARemovedFileLeavesItsNameToOneOfAnotherType(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, reusing)
		n.walk()
		n.useUpFreeIDs()
		opened := n.file("top")
		n.remove("top")
		n.make(900, "top/")
		if s.entry("top").Attr.FileID != opened.Attr.FileID {
			t.Fatal("the file id was not used again")
		}
		n.table.Missed(t.Context(), opened.Cached, ownership.Change{}) // empties the slot
		time.Sleep(time.Minute)
		if _, err := n.table.Set(t.Context(), opened, ownership.Change{UID: new(uint32(901))}); !errors.Is(err, nfs.ErrStale) {
			t.Errorf("the chown gave %v, want %v", err, nfs.ErrStale)
		}
		n.unmount()
		s.mount().expectOwners()
	})
}

// A counter moves with every rename, so that does not show which of two came first.
func TestCopyTakesNoOrderFromAChangeCounter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := servers["coarse"]
		config.Info.Version, config.ChangeFromCtime = options.V42, false
		s, n := fillShare(t, config)
		time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)))
		file := n.file("gone")
		_, named, err := n.table.Naming(t.Context(), file, n.place("target"))
		lab.Check(t, err)
		file.Attr.Nlink++
		_, unnamed, _ := n.table.Unnaming(t.Context(), file)
		left, entered := n.move("gone", "target")
		entered.HasBefore = false // the other rename came before this COMPOUND's GETATTR
		unnamed(left)
		lab.Check(t, named(func(*nfs.FirstWrite) (nfs.DirChange, error) { return entered, nil }))
		n.renameLate("db/new", "target")
		n.dieSoon()
		s.backup().expectRefused("at the same moment")
		s.mount().walk()
		s.backup().mount().expectOwners()
	})
}
