package tree

import (
	"context"
	"errors"
	"path"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/test/lab"
)

func TestCopyOfALinkedFileFromOutside(t *testing.T) {
	onEachServer(t, func(t *testing.T, config nfstest.Config) {
		s := newShare(t, config, 0)
		s.put("a", nil)
		s.put("c", nil)
		n := s.mount()
		n.walk()
		time.Sleep(time.Minute)
		n.link("a", "b")
		n.link("c", "d")
		n.chown("b", 900)
		n.chown("c", 901)
		s.want["a"], s.want["d"] = s.want["b"], s.want["c"]
		n.remove("b")
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

// removeLate removes a name whose file another node renames away, and replaces, after the lookup.
func (n node) removeLate(at, movedTo string) {
	file := n.file(at)
	_, unnamed, _ := n.table.Unnaming(n.t.Context(), file)
	removed, _ := n.table.Removing(n.t.Context(), file)
	n.rename(at, movedTo)
	n.make(950, at)
	unnamed(n.erase(at))
	removed()
	delete(n.want, at)
}

func TestCopyAfterARemovalHitAnotherFile(t *testing.T) {
	for _, walked := range []bool{false, true} {
		onEachServer(t, func(t *testing.T, config nfstest.Config) {
			config.ReuseFileIDs = false
			s, n := fillShare(t, config)
			n.removeLate("top", "spared")
			if walked {
				n.walk()
				n.walk()
				n.make(900, "short-lived")
				s.erase("short-lived")
				delete(s.want, "short-lived")
			}
			n.unmount()
			s.backup().mount().expectOwners()
		})
	}
}

// renameLate is a rename by a node that found the target free just before another took it.
func (n node) renameLate(from, to string) {
	owner := n.want[from]
	n.rename(from, to)
	n.want[to] = owner
}

func TestCopyAfterTwoFilesGotOneNameInOneTick(t *testing.T) {
	for name, race := range map[string]func(node) (refusal string){
		"a create": func(n node) string {
			n.make(900, "target")
			n.renameLate("top", "target")
			return ""
		},
		"another mode": func(n node) string {
			file := n.file("top")
			stored, err := n.table.Set(n.t.Context(), file, ownership.Change{Mode: new(uint32(0o644))})
			lab.Check(n.t, err)
			_, err = n.Client.SetAttr(n.t.Context(), nfs.File{Handle: file.Handle}, nfs.SetAttr{Mode: new(uint32(0o644))})
			lab.Check(n.t, err)
			n.want["top"] = stored.Owner
			n.rename("gone", "target")
			n.renameLate("top", "target")
			return ""
		},
		"the first change of the tick": func(n node) string {
			n.rename("gone", "target")
			n.renameLate("db/new", "target")
			return ""
		},
		"nothing to tell them by": func(n node) string {
			n.make(900, "first")
			n.rename("gone", "target")
			n.renameLate("db/new", "target")
			return "at the same moment"
		},
	} {
		t.Run(name, func(t *testing.T) {
			for range 8 { // the order of entries goes by random numbers
				synctest.Test(t, func(t *testing.T) {
					s, n := fillShare(t, servers["coarse"])
					time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)))
					refusal := race(n)
					if n.dieSoon(); refusal != "" {
						s.backup().expectRefused(refusal)
						s.mount().walk()
					}
					s.backup().mount().expectOwners()
				})
			}
		})
	}
}

func TestCopyAfterARenameReplacedAFileWithNoRecord(t *testing.T) {
	for _, reused := range []bool{false, true} {
		for range 8 { // the order of entries goes by random numbers
			synctest.Test(t, func(t *testing.T) {
				config := servers["coarse"]
				config.ReuseFileIDs = true
				s := newShare(t, config, 0)
				bare := s.put("bare", nil)
				_, err := s.local.SetAttr(t.Context(), nfs.File{Handle: bare.Handle}, nfs.SetAttr{Mode: new(uint32(0o600))})
				lab.Check(t, err)
				n := s.mount()
				n.walk()
				n.make(900, "winner")
				time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)))
				n.make(900, "first") // or else the entries would show which rename began the tick
				n.rename("bare", "target")
				n.renameLate("winner", "target")
				if !reused {
					n.dieSoon()
					s.backup().expectRefused("at the same moment")
					return
				}
				if n.make(901, "next"); s.entry("next").Attr.FileID != bare.Attr.FileID {
					t.Fatal("the file id was not used again")
				}
				n.dieSoon()
				s.backup().mount().expectOwners()
			})
		}
	}
}

func TestCopyOfALinkWhoseEntryIsOfARemovedFile(t *testing.T) {
	for _, name := range []string{"a", "z"} { // met before and after the other names
		onEachServer(t, func(t *testing.T, config nfstest.Config) {
			s, n := fillShare(t, config)
			n.make(900, name)
			removed, _ := n.table.Removing(t.Context(), ownership.File{Entry: s.entry(name)})
			s.erase(name)
			removed()
			_, _, err := s.local.Link(t.Context(), s.entry("top").Handle, s.root.Handle, name)
			lab.Check(t, err)
			s.want[name] = s.want["top"]
			n.unmount()
			s.backup().mount().expectOwners()
		})
	}
}

func TestRecordThatLandsOnTheNextFiles(t *testing.T) {
	for _, byHandle := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			config := servers["coarse"]
			config.HandlesHoldFileID = byHandle
			s, n := fillShare(t, config)
			other := s.mount()
			other.make(800, "other")
			lab.Check(t, n.table.Flush(t.Context()))
			time.Sleep(time.Minute)
			table, first := s.entry(storePath+"/000000000000").Handle, atomic.Bool{}
			s.server.Intercept(nfstest.OnRequest(func(c nfstest.Call) bool {
				return c.Op == nfstest.OpWrite && c.Handle == table && first.CompareAndSwap(false, true)
			}, func(ctx context.Context) error { return nfstest.Sleep(ctx, 5*time.Second) }))
			n.make(900, "early")
			id := s.entry("early").Attr.FileID
			s.erase("early")
			delete(s.want, "early")
			if other.make(901, "next"); s.entry("next").Attr.FileID != id {
				t.Fatal("the file id was not used again")
			}
			time.Sleep(time.Minute)
			n.unmount()
			other.unmount()
			s.mount().expectOwners()
			s.backup().mount().expectOwners()
		})
	}
}

func TestCopyAfterAChownThroughANameThatWasLost(t *testing.T) {
	onEachServer(t, func(t *testing.T, config nfstest.Config) {
		s := newShare(t, config, 0)
		s.put("a", nil)
		n := s.mount()
		n.walk()
		n.make(900, "b")
		time.Sleep(time.Minute)
		opened := n.file("a")
		n.rename("a", "c")
		n.rename("b", "a")
		stored, err := n.table.Set(t.Context(), opened, ownership.Change{UID: new(uint32(901))})
		lab.Check(t, err)
		s.want["c"] = stored.Owner
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestCopyOfAFileThatCameBackToItsFirstName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		time.Sleep(time.Minute)
		n.make(900, "a")
		n.kill()
		time.Sleep(time.Minute)
		n = s.mount()
		n.rename("a", "b")
		n.make(901, "a")
		_, replaced, _ := n.table.Unnaming(t.Context(), n.file("a"))
		n.renameLate("b", "a")
		dir, err := s.local.GetAttr(t.Context(), s.root.Handle)
		lab.Check(t, err)
		replaced(nfs.DirChange{After: &dir})
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestChownOfARemovedFileLeavesItsNameToTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{FewOperations: true})
		opened := n.file("top")
		n.remove("top")
		n.make(900, "top")
		_, _ = n.table.Set(t.Context(), opened, ownership.Change{UID: new(uint32(901))})
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestChownOfARemovedFileWithAnEmptySlotLeavesItsNameToTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{FewOperations: true})
		n.make(800, "dir/")
		opened := n.file("dir")
		n.remove("dir")
		n.make(900, "dir/")
		time.Sleep(time.Minute)
		n.table.Missed(t.Context(), ownership.Cached{Key: ownership.Key{FileID: opened.Attr.FileID}}, ownership.Change{}) // empties the slot
		if _, err := n.table.Set(t.Context(), opened, ownership.Change{UID: new(uint32(901))}); !errors.Is(err, nfs.ErrStale) {
			t.Errorf("the chown gave %v, want %v", err, nfs.ErrStale)
		}
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestEmptyMarkIsNotComplete(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.unmount()
		s.put(namesPath+"/complete", nil)
		if !s.mount().table.NeedsSurvey() {
			t.Error("a mark that a restore does not trust passes as complete")
		}
	})
}

func TestNamesWithNothingLeftButTheirMark(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.walk()
		n.unmount()
		for _, part := range s.list(namesPath) {
			if part.Name != "complete" {
				s.erase(path.Join(namesPath, part.Name))
			}
		}
		for range 2 {
			s.backup().expectRefused("lacks entries")
			if n = s.mount(); !n.table.NeedsSurvey() {
				t.Error("a store with no entries passes as complete")
			}
			n.unmount()
		}
		s.erase(namesPath + "/has.entries")
		s.backup().expectRefused("lacks entries")
		s.mount().walk()
		s.backup().mount().expectOwners()
	})
}

func TestMountRemovesOwnersThatWereReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.unmount()
		_, err := metadir.EnsureDirectory(t.Context(), s.local, s.entry(metadir.Name).Handle, "owners.old")
		lab.Check(t, err)
		s.put(storePath+".old/header", []byte("outdated"))
		s.mount().expectOwners()
		for _, entry := range s.list(metadir.Name) {
			if entry.Name == "owners.old" {
				t.Error("the outdated owners are still there")
			}
		}
	})
}
