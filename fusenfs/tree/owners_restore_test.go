package tree

import (
	"context"
	"maps"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/test/lab"
)

var servers = map[string]nfstest.Config{
	"plain":  {},
	"behind": {ClockOffset: -9 * time.Hour, ReuseFileIDs: true, HandlesHoldFileID: true},
	"ahead":  {ClockOffset: 9 * time.Hour, ReuseFileIDs: true, NoBirthTimes: true},
	"coarse": {ClockGranularity: time.Second, ReuseFileIDs: true, HandlesHoldFileID: true, Info: nfs.Info{Version: options.V3}},
}

func onEachServer(t *testing.T, test func(*testing.T, nfstest.Config)) {
	t.Helper()
	for name, config := range servers {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, config) }) })
	}
}

func TestCopyOfACopyKeepsItsOwners(t *testing.T) {
	onEachServer(t, func(t *testing.T, config nfstest.Config) {
		s, n := fillShare(t, config)
		for i, next := range []nfstest.Config{servers["behind"], config, servers["coarse"], servers["ahead"]} {
			if i%2 == 1 {
				n.walk()
			}
			time.Sleep(10 * time.Second)
			s = s.syncTo(newShare(t, next, 1+i))
			n = s.mount()
			n.expectOwners()
			n.remove("top")
			n.make(400+uint32(i), "top")
			n.chown("db/wal", 500+uint32(i))
		}
	})
}

func TestPartialCopyIsCompletedLater(t *testing.T) {
	for _, skipped := range [][]string{nil, {".fusenfs"}} {
		onEachServer(t, func(t *testing.T, config nfstest.Config) {
			s, n := fillShare(t, nfstest.Config{})
			n.unmount()
			copied := s.syncTo(newShare(t, config, 1), "db/wal", "top")
			n = copied.mount()
			n.walk()
			n.unmount()
			s.syncTo(copied, skipped...)
			time.Sleep(time.Minute)
			n = copied.mount()
			n.expectOwners()
			n.walk()
			copied.backup().mount().expectOwners()
		})
	}
}

func TestTreeThatAPodRemovedIsPutBack(t *testing.T) {
	onEachServer(t, func(t *testing.T, config nfstest.Config) {
		s, n := fillShare(t, config)
		n.chown("db/wal/1", 600)
		backup := s.backup()
		n.remove("db/wal/1", "db/wal")
		n.make(700, "other/", "other/1")
		n.walk()
		backup.syncTo(s, ".fusenfs")
		time.Sleep(time.Minute)
		s.backup().mount().expectOwners()
		for range 2 {
			s.mount().expectOwners()
			n.walk()
		}
		s.backup().mount().expectOwners()
	})
}

func TestNewFileInACopyTakesItsDirectorysOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.unmount()
		copied := s.backup()
		copied.put("db/dropped", nil)
		copied.want["db/dropped"] = ownership.Owner{UID: 100, GID: 3001, Mode: 0o664}
		copied.mount().expectOwners()
	})
}

func TestRestoreIsKilledAtEachCall(t *testing.T) {
	for calls, killed := 0, true; killed; calls++ {
		synctest.Test(t, func(t *testing.T) {
			s, n := fillShare(t, nfstest.Config{})
			n.unmount()
			copied := s.backup()
			v, left := copied.volume(), make(chan bool, calls)
			revive := copied.server.Intercept(func(_ context.Context, _ nfstest.Call, execute func() error) error {
				select {
				case left <- true:
					return execute()
				default:
					return nfs.ErrIO
				}
			})
			_, err := RestoreOwners(t.Context(), v, false, func() {})
			killed = err != nil
			v.Client.Detach()
			revive()
			second := copied.backup()
			copied.mount().expectOwners()
			second.mount().expectOwners()
		})
	}
}

func TestNodesRestoreAtOnce(t *testing.T) {
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			s, n := fillShare(t, nfstest.Config{})
			n.unmount()
			copied := s.backup()
			copied.server.Intercept(nfstest.Jitter(seed, 100*time.Millisecond, 0.02))
			var mounts sync.WaitGroup
			for i := range uint32(3) {
				own := *copied
				own.want = maps.Clone(copied.want)
				copied.dialed++
				name := strings.Repeat("x", 1+int(i))
				mounts.Go(func() {
					n := own.mount()
					n.make(800+i, name)
					n.unmount()
				})
				copied.want[name] = ownership.Owner{UID: 800 + i, GID: 800 + i, Mode: 0o640}
				time.Sleep(time.Duration(seed) * 200 * time.Millisecond)
			}
			mounts.Wait()
			copied.mount().expectOwners()
		})
	}
}

func TestCopyWithPartsMissing(t *testing.T) {
	const table = storePath + "/0000"
	for refusal, cases := range map[string][][]string{
		"":            {{table}, {storePath + "/anchor"}, {namesPath + "/has."}, {namesPath + "/complete"}, {namesPath + "/v1.journal."}},
		"no entry":    {{namesPath}, {namesPath + "/v1."}},
		"cannot make": {{storePath + "/header"}, {table, namesPath + "/v1."}},
	} {
		for _, skipped := range cases {
			t.Run(strings.Join(skipped, "+"), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s, n := fillShare(t, nfstest.Config{})
					n.walk()
					copied := s.backup(skipped...)
					if refusal != "" {
						copied.expectRefused(refusal)
						s.syncTo(copied)
					}
					copied.mount().expectOwners()
				})
			})
		}
	}
}

func TestWalkMakesUpForLostEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.unmount()
		for _, part := range s.list(namesPath) {
			if strings.HasPrefix(part.Name, "v1.") {
				s.erase(namesPath + "/" + part.Name)
			}
		}
		if n = s.mount(); !n.table.NeedsSurvey() {
			t.Error("a store with no journal passes as complete")
		}
		n.walk()
		lost, err := n.table.LostNames(t.Context())
		lab.Check(t, err)
		if len(lost) > 0 || n.table.NeedsSurvey() {
			t.Errorf("after a walk the store is incomplete, and has lost %v", lost)
		}
		s.backup().mount().expectOwners()
	})
}

func TestCopyWhileTheLastCreateIsNotClosed(t *testing.T) {
	onEachServer(t, func(t *testing.T, config nfstest.Config) {
		config.ReuseFileIDs = false
		s, n := fillShare(t, config)
		time.Sleep(time.Minute)
		s.erase("top")
		n.make(900, "top")
		n.kill()
		s.backup().mount().expectOwners()
	})
}

func TestCopyOfDirectoriesThatAFullShareLeftWithNoRecord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		lab.Check(t, n.table.Flush(t.Context()))
		table := s.entry(storePath + "/000000000000").Handle
		s.server.Intercept(nfstest.OnRequest(func(c nfstest.Call) bool { return c.Op == nfstest.OpWrite && c.Handle == table }, nfstest.Fail(nfs.ErrNoSpc)))
		n.make(900, "new/", "new/deep/", "new/deep/file", "new/file")
		n.kill()
		s.mount().expectOwners()
		s.backup().mount().expectOwners()
		partial := s.backup("new")
		partial.mount().unmount()
		s.syncTo(partial, ".fusenfs").mount().expectOwners()
	})
}

func TestCopyOfAFileWhoseIDWentToAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, servers["behind"])
		first := s.put("outside", nil)
		s.want["outside"] = ownership.Owner{UID: 0, GID: 3001, Mode: 0o664}
		n.chown(".", 0)
		n.walk()
		n.make(900, "spare")
		s.put("outside.new", nil)
		s.move("outside.new", "outside")
		if n.make(901, "db/wal/secret"); s.entry("db/wal/secret").Attr.FileID != first.Attr.FileID {
			t.Fatal("the file id was not used again")
		}
		n.unmount()
		s.backup().mount().expectOwners()
	})
}

func TestSecondCopyOverARestoredOne(t *testing.T) {
	onEachServer(t, func(t *testing.T, config nfstest.Config) {
		s, n := fillShare(t, nfstest.Config{})
		time.Sleep(10 * time.Second)
		copied := s.syncTo(newShare(t, config, 1))
		trial := copied.mount()
		trial.make(800, "db/trial/", "db/trial/file")
		trial.unmount()
		n.chown("db/wal/1", 900)
		n.make(901, "db/later")
		n.unmount()
		s.syncTo(copied).mount().expectOwners()
	})
}

func TestCopyAfterTheOldReleaseWrote(t *testing.T) {
	for name, work := range map[string]func(node){
		"a new file":       func(n node) { n.make(900, "new") },
		"a rename":         func(n node) { n.move("top", "new") },
		"a file made anew": func(n node) { n.remove("top"); n.make(900, "top") },
		"a rename over":    func(n node) { n.remove("top"); n.move("gone", "top") },
		"a former name":    func(n node) { n.make(900, "removed") },
	} {
		t.Run(name, func(t *testing.T) {
			onEachServer(t, func(t *testing.T, config nfstest.Config) {
				s, n := fillShare(t, config)
				n.make(800, "removed")
				n.remove("removed")
				n.walk()
				n.unmount()
				s.asOldRelease(work)
				s.backup().expectRefused("no entry")
				s.mount().walk()
				s.backup().mount().expectOwners()
			})
		})
	}
}

func TestCopyWithADamagedSegment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, n := fillShare(t, nfstest.Config{})
		n.walk()
		clear(s.want)
		n.make(900, "later")
		n.unmount()
		copied := s.backup()
		for _, part := range copied.list(namesPath) {
			if strings.HasPrefix(part.Name, "v1.segment.") {
				lab.Check(t, metadir.WriteAt(t.Context(), copied.local, part.Handle, 70, []byte("damage")))
			}
		}
		copied.expectRefused("lacks v1.segment.")
		_, err := RestoreOwners(t.Context(), copied.volume(), true, func() {})
		lab.Check(t, err)
		copied.mount().expectOwners()
	})
}

func TestCopyBeforeTheFirstWalk(t *testing.T) {
	onEachServer(t, func(t *testing.T, config nfstest.Config) {
		s := newShare(t, config, 0)
		s.put("from outside", nil) // so that only a walk can complete the entries
		n := s.mount()
		n.make(900, "top")
		n.unmount()
		s.backup().mount().expectOwners()
	})
}
