package fs

import (
	"context"
	"errors"
	"math/rand/v2"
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

func TestChmodThatWasSeenDoesNotFailForALaterRemoval(t *testing.T) {
	for _, version := range []options.Version{options.V3, options.V42} {
		for _, restart := range []bool{false, true} {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: version}, RerunWrites: true, ReuseFileIDs: true})
				check(t, errors.Join(a.writeFile("file", ""), b.writeFile("other", "")))
				time.Sleep(time.Minute)
				written, removed, outcome := make(chan struct{}), make(chan struct{}), make(chan error, 1)
				server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpWrite).Once(), func(ctx context.Context) error {
					close(written)
					_ = nfstest.Hold(removed)(ctx)
					return nfstest.ErrLost
				}))
				go func() { outcome <- a.chmod("file", 0o600) }()
				<-written
				if attr, err := b.stat("file"); err != nil || attr.Mode&0o777 != 0o600 {
					t.Fatalf("the other node sees the mode %o, %v", attr.Mode, err)
				}
				if check(t, b.unlink("file")); restart {
					a.killAndResume()
				} else {
					check(t, b.writeFile("next", "")) // its record takes the place of the one that was changed
				}
				close(removed)
				if err := <-outcome; err != nil {
					t.Errorf("on version %v, with a restart: %v: the chmod returned %v", version, restart, err)
				}
			})
		}
	}
}

func TestRenameDoesNotGiveItsTargetTheFileThatHadTheSourcesName(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "old"), a.chmod("file", 0o600)))
		check(t, errors.Join(b.rename("file", "aside"), b.writeFile("file", "new"), b.writeFile("target", "")))
		// The rename has taken its source from the cache, when another thread checks that name.
		server.Intercept(nfstest.OnRequest(nfstest.Match(func(c nfstest.Call) bool { return c.Name == "target" }).Once(), func(context.Context) error {
			other, done := a.as(model.Users[1])
			defer done()
			other.cached(a.root, "file", true)
			return nil
		}))
		root, done := a.as(model.User{})
		defer done()
		check(t, root.rename("file", "target"))
		if attr, err := a.stat("target"); err != nil || attr.Mode&0o777 != 0o644 {
			t.Errorf("the target shows the mode %o, %v", attr.Mode, err)
		}
	})
}

func TestRenameIsOrderedByTheServersClockWhereRepliesOmitIt(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{OmitAttrs: true, FewOperations: true})
		// Late replies make a's reckoning of the server's time lag.
		prompt := server.Intercept(nfstest.OnReply(nfstest.Calls("a"), func(ctx context.Context) error { return nfstest.Sleep(ctx, 100*time.Millisecond) }))
		check(t, errors.Join(a.writeFile("file", ""), a.chown("file", 1, 1)))
		prompt()
		server.Intercept(func(_ context.Context, call nfstest.Call, execute func() error) error {
			if call.Op == nfstest.OpRename {
				check(t, b.writeFile("target", ""))
				time.Sleep(time.Millisecond)
			}
			return execute()
		})
		check(t, errors.Join(a.rename("file", "target"), a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "target"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

// ownerInCopy returns a file's uid in a file-level copy of the volume.
func ownerInCopy(t *testing.T, server *nfstest.Server, p string) uint32 {
	t.Helper()
	backup := nfstest.NewServer(nfstest.Config{})
	copyVolume(t, server.Local(), backup.Local(), rand.New(rand.NewPCG(1, 1)))
	attr, err := mount(t, backup, "restored").stat(p)
	check(t, err)
	return attr.Uid
}

func TestReplayedCreateDoesNotUndoAChown(t *testing.T) {
	for name, c := range map[string]struct {
		make    func(*machine) error
		regroup bool // the replay then gives the file another group than the first run did
	}{
		"symlink":   {make: func(m *machine) error { return m.symlink("target", "new") }},
		"regrouped": {make: func(m *machine) error { return m.mkdir("new", 0o755) }, regroup: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{})
				check(t, a.writeFile("first", ""))
				time.Sleep(time.Minute)
				recorded, outcome := make(chan struct{}), make(chan error, 1)
				server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpWrite).Once(), func(ctx context.Context) error {
					close(recorded)
					return nfstest.Hold(nil)(ctx)
				}))
				go func() { outcome <- c.make(a) }()
				<-recorded
				if check(t, b.chown("new", 7, 7)); c.regroup {
					check(t, b.plugin.fs.ApplyGroup(t.Context(), 3001))
				}
				time.Sleep(time.Second)
				server.Disconnect("a")
				a.killAndResume()
				server.Reconnect("a")
				check(t, <-outcome)
				time.Sleep(time.Minute)
				if attr, err := mount(t, server, "third").stat("new"); err != nil || attr.Uid != 7 {
					t.Errorf("the owner is %d, %v; want 7", attr.Uid, err)
				}
			})
		})
	}
}

func TestCopyFollowsADeadNodesLinkToAFileWithATombstone(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("dir", 0o755), a.writeFile("dir/file", ""), a.chown("dir/file", 1, 1)))
		check(t, errors.Join(a.writeFile("name", ""), a.chown("name", 2, 2), a.link("name", "other")))
		time.Sleep(2 * time.Minute)
		check(t, b.unlink("name"))
		_, err := b.stat("dir/file") // so b takes that name for the file's last
		check(t, errors.Join(err, a.link("dir/file", "name")))
		a.abort()
		check(t, errors.Join(b.unlink("dir/file"), b.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestCopyKnowsAFileThatCameBackToANameWithinOneSecond(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
		check(t, errors.Join(a.writeFile("one", ""), a.chown("one", 1, 1), a.writeFile("two", ""), a.chown("two", 2, 2)))
		time.Sleep(time.Until(time.Now().Add(2 * time.Minute).Truncate(time.Second)))
		check(t, errors.Join(a.link("one", "name"), b.unlink("name"), b.link("two", "name")))
		// This unlink hits the second file, and is written down as the first one's.
		check(t, errors.Join(a.unlink("name"), a.link("one", "name")))
		check(t, errors.Join(a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestCopyKnowsAFileThatLeftAndCameBackAfterItsFirstMoverDied(t *testing.T) {
	onEachVersion(t, time.Second, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		check(t, errors.Join(b.writeFile("name", ""), b.chown("name", 2, 2), a.chown("a", 1, 1)))
		time.Sleep(2 * time.Second)
		check(t, a.rename("a", "name"))
		a.abort()
		time.Sleep(5 * time.Second)
		check(t, errors.Join(b.rename("name", "dir/aside"), b.rename("dir/aside", "name"), b.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestChmodDoesNotBringBackAnOwnerThatAnOpenHasSeenReplaced(t *testing.T) {
	for _, version := range []options.Version{options.V3, options.V42} {
		for _, overlap := range []bool{false, true} {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{
					Info: nfs.Info{Version: version}, HandlesHoldFileID: true, ChangeFromCtime: true, ClockGranularity: time.Second,
				})
				check(t, b.writeFile("file", ""))
				time.Sleep(time.Until(time.Now().Add(time.Minute).Truncate(time.Second))) // no ctime tells the chowns apart
				check(t, b.chown("file", 1, 1))
				d := mustOpen(t, a, "file", syscall.O_RDONLY)
				time.Sleep(time.Millisecond)
				check(t, b.chown("file", 2, 2))
				open := func(context.Context) error {
					time.Sleep(time.Millisecond)
					other, done := a.as(model.User{})
					defer done()
					if attr, err := other.getattr(mustOpen(t, other, "file", syscall.O_RDONLY).inode, 0); err != nil || attr.Uid != 2 {
						t.Errorf("the open sees the owner %d, %v; want 2", attr.Uid, err)
					}
					return nil
				}
				if overlap {
					server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite).Once(), open))
				} else {
					_ = open(t.Context())
				}
				check(t, a.setattr(d.inode, fuse.SetAttrInCommon{Valid: fuse.FATTR_MODE, Mode: 0o600}))
				if attr, err := a.getattr(d.inode, 0); err != nil || attr.Uid != 2 {
					t.Errorf("on version %v, with an overlap: %v: the owner is %d, %v; want 2", version, overlap, attr.Uid, err)
				}
			})
		}
	}
}

func TestCopyDoesNotFollowARefusedRenameOfAFileThatOnlyItsIntentNames(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(b.mkdir("target", 0o755), b.chown("target", 2, 2), b.writeFile("target/file", "")))
		time.Sleep(2 * time.Minute)
		check(t, a.mkdir("source", 0o755))
		a.abort() // before it has closed the intent
		if err := b.rename("source", "target"); !errors.Is(err, syscall.ENOTEMPTY) {
			t.Fatalf("the rename returned %v", err)
		}
		b.abort() // before it has noted the refusal
		if uid := ownerInCopy(t, server, "target"); uid != 2 {
			t.Errorf("the copy's owner is %d; want 2", uid)
		}
	})
}

func TestRefusedRenameIsNotedWithinASecondOfTheShareHavingRoom(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("target", 0o755), a.chown("target", 2, 2), a.writeFile("target/file", ""), b.mkdir("source", 0o755)))
		time.Sleep(2 * time.Minute)
		if err := a.rename("source", "target"); !errors.Is(err, syscall.ENOTEMPTY) {
			t.Fatalf("the rename returned %v", err)
		}
		roomy := server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite), nfstest.Fail(nfs.ErrNoSpc)))
		time.Sleep(500 * time.Millisecond)
		roomy()
		time.Sleep(time.Second)
		a.abort()
		check(t, b.rmdir("source"))
		b.abort() // so only the first node's entry shows that the source was not moved
		if uid := ownerInCopy(t, server, "target"); uid != 2 {
			t.Errorf("the copy's owner is %d; want 2", uid)
		}
	})
}

func TestTieIsSettledAfterFilesThatCameAndWentSince(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
		c := mount(t, server, "c")
		check(t, errors.Join(a.writeFile("one", ""), a.chown("one", 1, 1), a.writeFile("two", ""), a.chown("two", 2, 2)))
		time.Sleep(time.Until(time.Now().Add(2 * time.Minute).Truncate(time.Second)))
		// The last unlink hits the second file, which so keeps the name by the entries.
		check(t, errors.Join(a.link("one", "name"), c.unlink("name"), c.link("two", "name"), a.unlink("name")))
		time.Sleep(time.Second)
		check(t, errors.Join(b.symlink("target", "name"), b.unlink("name"), b.writeFile("name", "")))
		b.abort() // before it has closed the intent
		check(t, errors.Join(a.unmount(), c.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 0 {
			t.Errorf("the copy's owner is %d; want 0", uid)
		}
	})
}

func TestFileThatIsTakenOverDoesNotTakeItsNameBack(t *testing.T) {
	onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		check(t, errors.Join(a.symlink("target", "link"), a.chown("link", 2, 2)))
		makeAndDie(server, mount(t, server, "maker"), "dir/name")
		d := mustOpen(t, a, "dir/name", syscall.O_RDONLY)
		outcome := make(chan error, 1)
		go func() { outcome <- b.chown("dir/name", 1, 1) }() // it waits until the maker can no longer write
		time.Sleep(15 * time.Second)
		check(t, errors.Join(a.rename("link", "dir/name"), <-outcome, d.close(), a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "dir/name"); uid != 2 {
			t.Errorf("the copy's owner is %d; want 2", uid)
		}
	})
}

func TestLinkIsOrderedByTheServersClockWhereRepliesOmitIt(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{OmitAttrs: true, FewOperations: true})
		// Late replies make a's reckoning of the server's time lag.
		prompt := server.Intercept(nfstest.OnReply(nfstest.Calls("a"), func(ctx context.Context) error { return nfstest.Sleep(ctx, time.Second) }))
		check(t, errors.Join(a.writeFile("one", ""), a.chown("one", 1, 1)))
		prompt()
		check(t, errors.Join(b.writeFile("two", ""), b.chown("two", 2, 2), b.link("two", "name")))
		check(t, errors.Join(a.unlink("name"), a.link("one", "name"), a.unlink("one"), a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestRenameThatMovesItsVictimBackDoesNotWriteItOff(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
		check(t, errors.Join(a.writeFile("one", ""), a.chown("one", 1, 1), a.writeFile("source", "")))
		time.Sleep(time.Until(time.Now().Add(2 * time.Minute).Truncate(time.Second)))
		for range 8 { // any of these could pass for the last to have had the name
			check(t, errors.Join(a.writeFile("name", ""), a.unlink("name")))
		}
		check(t, a.rename("one", "name"))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(context.Context) error { return b.rename("name", "source") }))
		check(t, errors.Join(a.rename("source", "name"), a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestCopyHasTheChownOfAFileThatWasTakenOverJustBeforeARestart(t *testing.T) {
	for op, create := range map[nfstest.Op]func(*machine) error{
		nfstest.OpCreate: func(m *machine) error { return m.writeFile("dir/name", "") },
		nfstest.OpMake:   func(m *machine) error { return m.mkdir("dir/name", 0o755) },
	} {
		t.Run(string(op), func(t *testing.T) {
			onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
				holdReply(server, op, func() error { return create(b) })
				b.abort()
				recorded, outcome := make(chan struct{}), make(chan error, 1)
				server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpRemoveDir).Once(), func(ctx context.Context) error {
					close(recorded) // this gives the record's lock back
					return nfstest.Hold(nil)(ctx)
				}))
				go func() { outcome <- a.chown("dir/name", 7, 7) }()
				<-recorded
				a.killAndResume()
				check(t, errors.Join(<-outcome, a.unmount()))
				if uid := ownerInCopy(t, server, "dir/name"); uid != 7 {
					t.Errorf("the copy's owner is %d; want 7", uid)
				}
			})
		})
	}
}

func TestLateRecordIsWithdrawnAlthoughItsReplyIsLost(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true})
		check(t, errors.Join(a.writeFile("a", ""), b.writeFile("b", ""), b.chmod(".", 0o777)))
		time.Sleep(2 * time.Minute)
		var made, held bool
		server.Intercept(func(ctx context.Context, call nfstest.Call, execute func() error) error {
			if call.Client != "a" || held {
				return execute()
			}
			if made = made || call.Op == nfstest.OpCreate; !made || call.Op != nfstest.OpWrite {
				return execute()
			}
			held = true // the record
			_, _ = nfstest.Sleep(ctx, 20*time.Second), execute()
			return nfstest.ErrLost
		})
		user, _ := b.as(model.Users[1])
		check(t, errors.Join(a.writeFile("name", ""), b.unlink("name"), user.writeFile("next", "")))
		time.Sleep(30 * time.Second)
		if attr, err := mount(t, server, "third").stat("next"); err != nil || attr.Uid != user.user.UID {
			t.Errorf("the owner is %d, %v; want %d", attr.Uid, err, user.user.UID)
		}
	})
}

func TestCopyBelievesASettledTieOverATombstone(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
		check(t, errors.Join(b.writeFile("two", ""), b.chown("two", 2, 2)))
		time.Sleep(time.Until(time.Now().Add(2 * time.Minute).Truncate(time.Second)))
		check(t, errors.Join(a.writeFile("name", ""), a.chown("name", 1, 1), b.rename("name", "one"), b.link("two", "name")))
		// This unlink hits the second file, and gives the first a tombstone.
		check(t, errors.Join(a.unlink("name"), a.link("one", "name"), a.unlink("one"), a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestCopyFollowsAMakerWhoseRecordAnotherNodeHasJustWritten(t *testing.T) {
	onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		var made atomic.Bool
		roomy := server.Intercept(nfstest.OnRequest(func(c nfstest.Call) bool {
			return c.Client == "a" && (c.Op == nfstest.OpCreate && made.Swap(true) || c.Op == nfstest.OpWrite && made.Load())
		}, nfstest.Fail(nfs.ErrNoSpc)))
		check(t, a.writeFile("dir/name", ""))
		time.Sleep(52 * time.Second)
		roomy()
		// The rename first waits for the file's record, for which it takes a lock.
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpMake).Once(), func(context.Context) error { return b.chown("dir/name", 7, 7) }))
		check(t, errors.Join(a.rename("dir/name", "dir/other"), a.unmount(), b.unmount()))
		if uid := ownerInCopy(t, server, "dir/other"); uid != 7 {
			t.Errorf("the copy's owner is %d; want 7", uid)
		}
	})
}
