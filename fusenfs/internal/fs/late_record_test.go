package fs

import (
	"context"
	"errors"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/model"
)

func TestCopyHasTheChownOfAFileWhoseRecordWasWithdrawn(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true, HandlesHoldFileID: true})
		check(t, a.writeFile("old", ""))
		time.Sleep(time.Minute)
		// a's chmod lands on the record of the next file with that id, so a withdraws it.
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite).Once(), func(context.Context) error {
			return errors.Join(b.unlink("old"), b.writeFile("file", ""))
		}))
		check(t, a.chmod("old", 0o600))
		time.Sleep(10 * time.Second)
		check(t, b.chown("file", 7, 7))
		b.abort()
		if uid := ownerInCopy(t, server, "file"); uid != 7 {
			t.Errorf("the copy gives the file to %d, want 7", uid)
		}
	})
}

func TestFirstRecordOfAFileFromOutsideIsWithdrawnIfItLandsLate(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true})
		check(t, errors.Join(a.writeFile("a", ""), b.writeFile("b", ""), b.chmod(".", 0o777)))
		putFromOutside(t, server, "file")
		time.Sleep(2 * time.Minute)
		user, _ := b.as(model.Users[1])
		var locked bool
		var writesRecord nfstest.Match = func(call nfstest.Call) bool {
			locked = locked || call.Client == "a" && call.Op == nfstest.OpMake
			return locked && call.Client == "a" && call.Op == nfstest.OpWrite
		}
		server.Intercept(nfstest.OnRequest(writesRecord.Once(), func(context.Context) error {
			return errors.Join(b.unlink("file"), user.writeFile("file", ""))
		}))
		check(t, a.chown("file", 7, 7))
		time.Sleep(30 * time.Second)
		mount(t, server, "third").expectOwner("file", user.user.UID, 0o644)
	})
}

func TestCopyDoesNotFollowARenameThatWasRefusedJustBeforeItsNodeDied(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(b.mkdir("full", 0o777), b.writeFile("full/file", ""), b.chown("full", 7, 7), b.mkdir("dir", 0o777)))
		time.Sleep(time.Minute)
		if err := a.rename("dir", "full"); !errors.Is(err, syscall.ENOTEMPTY) {
			t.Fatalf("the rename returned %v", err)
		}
		a.abort()
		_, err := server.Local().RemoveDir(t.Context(), handleOnServer(t, server, "."), "dir") // which leaves no tombstone
		check(t, err)
		if uid := ownerInCopy(t, server, "full"); uid != 7 {
			t.Errorf("the copy gives the directory to %d, want 7", uid)
		}
	})
}

func TestChownOutlivesARecordThatALateOneReplacesWhileTheIntentIsOpen(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true, HandlesHoldFileID: true})
		c := mount(t, server, "c")
		check(t, errors.Join(a.writeFile("a", ""), b.writeFile("b", ""), c.writeFile("c", "")))
		time.Sleep(time.Minute)
		holdRecord(server, "a", 10*time.Second)
		check(t, errors.Join(a.writeFile("file", ""), b.unlink("file"), b.mkdir("dir", 0o755), c.chown("dir", 7, 7)))
		b.abort()
		time.Sleep(15 * time.Second)
		mount(t, server, "d").expectOwner("dir", 7, 0o755)
	})
}

func TestChownsOfOneSecondKeepTheirOrderAfterALateRecord(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{
			Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true, HandlesHoldFileID: true, ClockGranularity: time.Second,
		})
		check(t, errors.Join(a.writeFile("a", ""), b.writeFile("b", "")))
		time.Sleep(time.Minute)
		holdRecord(server, "a", 20*time.Second)
		check(t, errors.Join(a.writeFile("file", ""), b.unlink("file"), b.mkdir("dir", 0o755)))
		time.Sleep(time.Until(time.Now().Add(10*time.Second).Truncate(time.Second)) + 500*time.Millisecond)
		// A slow answer makes the first chown's reckoned time the later one.
		server.Intercept(nfstest.OnReply(nfstest.Calls("b", nfstest.OpWrite).Once(), func(ctx context.Context) error {
			return nfstest.Sleep(ctx, 100*time.Millisecond)
		}))
		check(t, errors.Join(b.chown("dir", 8, 8), b.chown("dir", 7, 7)))
		time.Sleep(20 * time.Second)
		mount(t, server, "c").expectOwner("dir", 7, 0o755)
	})
}

func TestTieDoesNotGiveANewFileTheRecordOfTheLastOneWithItsID(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, b := recordWithNoTombstone(t)
		holdRecord(server, "b", 20*time.Second)
		user, done := b.as(model.Users[1])
		defer done()
		made := make(chan error)
		go func() { made <- user.writeFile("dir/name", "") }()
		time.Sleep(10 * time.Second)
		mount(t, server, "c").expectOwner("dir/name", user.user.UID, 0o644)
		check(t, <-made)
	})
}

func TestTieIsNotSettledByARecordThatANewFilesIsAboutToReplace(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, b := recordWithNoTombstone(t)
		holdRecord(server, "b", 4*time.Second)
		user, done := b.as(model.Users[1])
		defer done()
		check(t, user.writeFile("dir/name", ""))
		time.Sleep(2100 * time.Millisecond)
		check(t, b.chown("dir/name", 8, 8))
		b.abort()
		time.Sleep(10 * time.Second)
		expectOwnerInCopy(t, server, "dir/name", 8)
	})
}

// recordWithNoTombstone leaves one for uid 7 at the id that the next file gets, and a tie over dir/name.
func recordWithNoTombstone(t *testing.T) (*nfstest.Server, *machine) {
	server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true, ClockGranularity: time.Second})
	check(t, errors.Join(a.mkdir("dir", 0o777), a.writeFile("dir/former", ""), a.chown("dir/former", 7, 7), b.writeFile("b", "")))
	time.Sleep(time.Until(time.Now().Add(time.Minute).Truncate(time.Second)))
	// This unlink hits the former file, which so gets no tombstone.
	check(t, errors.Join(b.writeFile("dir/name", ""), a.rename("dir/former", "dir/name"), b.unlink("dir/name")))
	return server, b
}

// holdRecord delays the record of a client's next file, which is its first write after the create.
func holdRecord(server *nfstest.Server, client string, delay time.Duration) {
	var made atomic.Bool
	var writesRecord nfstest.Match = func(call nfstest.Call) bool {
		if call.Client == client && call.Op == nfstest.OpCreate {
			made.Store(true)
		}
		return made.Load() && call.Client == client && call.Op == nfstest.OpWrite
	}
	server.Intercept(nfstest.OnRequest(writesRecord.Once(), func(ctx context.Context) error { return nfstest.Sleep(ctx, delay) }))
}

func TestSettledTieDoesNotLetAChownGoAheadOfTheMakersRecord(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
		check(t, errors.Join(a.writeFile("a", ""), b.writeFile("b", "")))
		time.Sleep(time.Minute)
		check(t, b.writeFile("file", ""))
		check(t, b.writeFile("next", "")) // takes the entry of the first along
		_, err := server.Local().Remove(t.Context(), handleOnServer(t, server, "."), "file")
		check(t, err)
		holdRecord(server, "a", 25*time.Second)
		check(t, a.writeFile("file", ""))
		time.Sleep(6 * time.Second)
		check(t, b.chown("file", 7, 7))
		time.Sleep(30 * time.Second)
		mount(t, server, "c").expectOwner("file", 7, 0o644)
	})
}

func TestNewRealModeIsNotShownWithoutItsRecord(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{OmitAttrs: true})
		putFromOutside(t, server, "file")
		check(t, errors.Join(a.plugin.fs.ApplyGroup(t.Context(), model.FirstGroup), a.writeFile("other", "")))
		time.Sleep(2 * time.Minute)
		check(t, a.rename("file", "moved")) // so a takes the next change for its own
		time.Sleep(10 * time.Second)
		_, err := a.stat("other")
		check(t, errors.Join(err, b.chmod("moved", 0o600)))
		a.expectOwner("moved", 0, 0o600)
	})
}

func putFromOutside(t *testing.T, server *nfstest.Server, name string) {
	local := server.Local()
	made, err := local.Create(t.Context(), handleOnServer(t, server, "."), name, nfs.SetAttr{Mode: new(uint32(0o644))})
	check(t, err)
	local.Close(made.File())
}

func TestCopyHasTheFirstChownOfAFileWhoseNodeThenDied(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		putFromOutside(t, server, "file")
		time.Sleep(2 * time.Minute) // for the walk
		check(t, errors.Join(a.writeFile("file", "newer than its entry"), a.chown("file", 7, 7)))
		a.abort()
		check(t, errors.Join(b.link("file", "other"), b.unlink("other"), b.unmount()))
		if uid := ownerInCopy(t, server, "file"); uid != 7 {
			t.Errorf("the copy gives the file to %d, want 7", uid)
		}
	})
}

func TestCopyHasTheFirstChownOfAFileThatWasLinkedJustBeforeItsRemoval(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		putFromOutside(t, server, "file")
		check(t, b.mkdir("dir", 0o777))
		time.Sleep(2 * time.Minute) // for the walk
		_, err := b.stat("file")
		check(t, errors.Join(err, a.chown("file", 7, 7)))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRemove).Once(), func(context.Context) error { return b.link("file", "dir/name") }))
		check(t, errors.Join(a.unlink("file"), a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "dir/name"); uid != 7 {
			t.Errorf("the copy gives the file to %d, want 7", uid)
		}
	})
}

func TestCopyHasTheFirstChownOfALinkedFileUnderALongCacheTime(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server := nfstest.NewServer(nfstest.Config{})
		a, b := mount(t, server, "a", "actimeo=60"), mount(t, server, "b", "actimeo=60")
		putFromOutside(t, server, "file")
		check(t, b.mkdir("dir", 0o777))
		for range 3 { // until the walk is over, and b has the file as one with no record
			time.Sleep(61 * time.Second)
			_, err := b.stat("file")
			check(t, err)
		}
		check(t, a.chown("file", 7, 7))
		time.Sleep(25 * time.Second)
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRemove).Once(), func(context.Context) error { return b.link("file", "dir/name") }))
		check(t, errors.Join(a.unlink("file"), a.unmount(), b.unmount()))
		expectOwnerInCopy(t, server, "dir/name", 7)
	})
}

func TestCopyDoesNotGiveARewrittenFileTheOwnerOfOneThatGotItsFormerID(t *testing.T) {
	for name, then := range map[string]func(*machine) error{
		"which stays":      func(*machine) error { return nil },
		"which is renamed": func(m *machine) error { return m.rename("upload", "archive") },
		"which is removed": func(m *machine) error { return m.unlink("upload") },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{ReuseFileIDs: true, HandlesHoldFileID: true})
				putFromOutside(t, server, "draft")
				time.Sleep(2 * time.Minute)
				check(t, a.rename("draft", "config"))
				time.Sleep(2 * time.Minute)
				putFromOutside(t, server, "config.new")
				root := handleOnServer(t, server, ".")
				_, _, err := server.Local().Rename(t.Context(), root, "config.new", root, "config")
				check(t, err)
				putFromOutside(t, server, "upload")
				time.Sleep(2 * time.Minute)
				check(t, errors.Join(a.chown("upload", 7, 7), then(a), a.unmount(), b.unmount()))
				expectOwnerInCopy(t, server, "config", 0)
			})
		})
	}
}

func TestCopyHasTheFirstChownOfAFileWhoseFormerNameIsUsedFromOutside(t *testing.T) {
	for name, work := range map[string]func(a, b *machine, draft *inode) error{
		"linked just after": func(a, b *machine, _ *inode) error {
			return errors.Join(a.chown("draft", 7, 7), b.link("draft", "config"))
		},
		"renamed while open": func(a, b *machine, draft *inode) error {
			err := b.rename("draft", "config")
			time.Sleep(time.Minute)
			return errors.Join(err, a.setattr(draft, fuse.SetAttrInCommon{Valid: fuse.FATTR_UID, Owner: fuse.Owner{Uid: 7}}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{HandlesHoldFileID: true})
				putFromOutside(t, server, "draft")
				time.Sleep(2 * time.Minute)
				draft := mustOpen(t, a, "draft", syscall.O_RDONLY)
				_, err := b.stat("draft")
				check(t, errors.Join(err, work(a, b, draft.inode), draft.close()))
				time.Sleep(2 * time.Minute)
				putFromOutside(t, server, "draft.new")
				root := handleOnServer(t, server, ".")
				_, _, err = server.Local().Rename(t.Context(), root, "draft.new", root, "draft")
				check(t, errors.Join(err, a.unmount(), b.unmount()))
				expectOwnerInCopy(t, server, "config", 7)
			})
		})
	}
}

func TestCopyDoesNotGiveARewrittenFileTheOwnerOfOneThatGotItsFormerIDAndName(t *testing.T) {
	for _, tick := range []time.Duration{0, time.Second} {
		simulate(t, func(t *testing.T) {
			server, a, b := twoMachines(t, nfstest.Config{ReuseFileIDs: true, HandlesHoldFileID: true, ClockGranularity: tick})
			putFromOutside(t, server, "draft")
			time.Sleep(2 * time.Minute)
			check(t, a.rename("draft", "config"))
			time.Sleep(2 * time.Minute)
			putFromOutside(t, server, "config.new")
			root := handleOnServer(t, server, ".")
			_, _, err := server.Local().Rename(t.Context(), root, "config.new", root, "config")
			check(t, err)
			putFromOutside(t, server, "draft")
			time.Sleep(2 * time.Minute)
			check(t, errors.Join(a.chown("draft", 7, 7), a.unmount(), b.unmount()))
			expectOwnerInCopy(t, server, "config", 0)
			expectOwnerInCopy(t, server, "draft", 7)
		})
	}
}
