package fs

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
)

// onLinuxsClock runs a test on servers that stamp all changes within a jiffy alike. Its race comes just before a's next rename.
func onLinuxsClock(t *testing.T, test func(t *testing.T, server *nfstest.Server, a, b *machine, race func(func() error))) {
	const jiffy = 10 * time.Millisecond
	for _, version := range []options.Version{options.V3, options.V41} {
		for _, counts := range []bool{false, true} {
			t.Run(fmt.Sprint(version, "/", counts), func(t *testing.T) {
				simulate(t, func(t *testing.T) {
					server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: version}, ClockGranularity: jiffy, ChangeFromCtime: !counts})
					time.Sleep(time.Minute + 5*jiffy)
					test(t, server, a, b, func(other func() error) {
						server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(context.Context) error {
							time.Sleep(time.Until(time.Now().Add(2 * jiffy).Truncate(jiffy)))
							return other()
						}))
					})
				})
			})
		}
	}
}

func TestTwoRenamesToOneNameWithinAJiffyAreSettled(t *testing.T) {
	onLinuxsClock(t, func(t *testing.T, server *nfstest.Server, a, b *machine, race func(func() error)) {
		check(t, errors.Join(a.writeFile("one", ""), a.chown("one", 1, 1), b.writeFile("two", ""), b.chown("two", 2, 2)))
		race(func() error { return b.rename("two", "name") })
		check(t, a.rename("one", "name"))
		a.killAndResume()
		check(t, errors.Join(b.unmount(), a.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestRenameOntoAnotherNameOfItsFileLeavesTheOldName(t *testing.T) {
	onLinuxsClock(t, func(t *testing.T, server *nfstest.Server, a, b *machine, race func(func() error)) {
		check(t, errors.Join(a.writeFile("file", ""), a.chown("file", 1, 1), a.writeFile("former", ""), a.chown("former", 2, 2)))
		// The file that had the name is replaced unawares, and so would pass for its holder.
		race(func() error { return b.rename("former", "source") })
		check(t, a.rename("file", "source"))
		time.Sleep(time.Second)
		race(func() error { return b.link("source", "name") })
		check(t, errors.Join(a.rename("source", "name"), b.unlink("name"), b.unmount(), a.unmount()))
		if uid := ownerInCopy(t, server, "source"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestCopyOrdersTwoRenamesOfOneJiffyWhoseNodesDied(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{ClockGranularity: 10 * time.Millisecond, ChangeFromCtime: true})
		check(t, errors.Join(a.writeFile("one", ""), a.chown("one", 1, 1), b.writeFile("two", ""), b.chown("two", 2, 2)))
		time.Sleep(time.Until(time.Now().Add(time.Minute).Truncate(time.Second).Add(20 * time.Millisecond)))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(context.Context) error { return b.rename("two", "name") }))
		check(t, a.rename("one", "name"))
		time.Sleep(time.Second) // for the entries, and too short to settle the tie
		a.abort()
		b.abort()
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestCopyPrefersANewFileToOneThatADeadNodeWasMovingAway(t *testing.T) {
	onEachVersion(t, time.Second, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		check(t, errors.Join(a.chown("a", 2, 2), a.rename("a", "dir/name")))
		holdReply(server, nfstest.OpRename, func() error { return a.rename("dir/name", "dir/other") })
		a.abort()
		check(t, errors.Join(b.writeFile("dir/name", ""), b.chown("dir/name", 1, 1), b.unmount()))
		for name, want := range map[string]uint32{"dir/name": 1, "dir/other": 2} {
			if uid := ownerInCopy(t, server, name); uid != want {
				t.Errorf("the owner of the copy of %s is %d; want %d", name, uid, want)
			}
		}
	})
}

func TestCopyFollowsAReplayedRenameWhoseNodeThenDied(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", ""), a.chown("file", 1, 1), b.writeFile("name", ""), b.chown("name", 2, 2), b.unmount()))
		time.Sleep(time.Minute)
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite, nfstest.OpRename).Once(), func(ctx context.Context) error {
			go a.killAndResume()
			return nfstest.Sleep(ctx, time.Hour)
		}))
		check(t, a.rename("file", "name"))
		a.abort()
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestChownShowsACopyThatADeadNodesRenameCameLast(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
		putFromOutside(t, server, "file")
		check(t, errors.Join(a.writeFile("a", ""), b.writeFile("two", ""), b.chown("two", 2, 2)))
		time.Sleep(2 * time.Minute)
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(ctx context.Context) error {
			return errors.Join(nfstest.Sleep(ctx, 100*time.Millisecond), b.rename("two", "name"))
		}))
		check(t, a.rename("file", "name"))
		a.abort()
		time.Sleep(10 * time.Second)
		check(t, errors.Join(b.chown("name", 1, 1), b.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestCopyDoesNotGoBackToAReplacedFileForAMistakenTombstone(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
		check(t, errors.Join(a.writeFile("file", ""), a.chown("file", 1, 1), b.writeFile("former", ""), b.chown("former", 2, 2)))
		// A file is replaced unawares, by a node that dies before it can settle the tie.
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(context.Context) error { return b.rename("former", "name") }))
		check(t, a.rename("file", "name"))
		time.Sleep(time.Second)
		a.abort()
		time.Sleep(3 * time.Second)
		// The file leaves the name, and comes back just before its other name is taken for its last.
		c := mount(t, server, "c")
		check(t, errors.Join(b.mkdir("dir", 0o777), b.rename("name", "dir/aside")))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("c", nfstest.OpRemove).Once(), func(context.Context) error { return b.link("dir/aside", "name") }))
		check(t, errors.Join(c.unlink("dir/aside"), b.unmount(), c.unmount()))
		if uid := ownerInCopy(t, server, "name"); uid != 1 {
			t.Errorf("the copy's owner is %d; want 1", uid)
		}
	})
}

func TestRefusedRenameDoesNotWaitOutAnOutage(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, _ := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.mkdir("full", 0o777), a.writeFile("full/file", "")))
		server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpRename).Once(), func(context.Context) error {
			server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite).Once(), func(ctx context.Context) error { return nfstest.Sleep(ctx, time.Hour) }))
			return nil
		}))
		began := time.Now()
		if err := a.rename("dir", "full"); !errors.Is(err, syscall.ENOTEMPTY) || time.Since(began) > time.Minute {
			t.Errorf("the rename returned %v after %v", err, time.Since(began))
		}
	})
}

func TestFileThatIsLinkedBackToItsSupposedLastNameDoesNotStopARestore(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.writeFile("name", ""), a.chown("name", 1, 1), a.writeFile("absent", "")))
		time.Sleep(2 * time.Minute)
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRemove).Once(), func(context.Context) error { return b.link("name", "dir/aside") }))
		check(t, errors.Join(a.unlink("name"), b.link("dir/aside", "name"), a.unmount(), b.unmount()))
		root, err := server.Local().Root(t.Context())
		check(t, err)
		_, err = server.Local().Remove(t.Context(), root.Handle, "absent")
		check(t, err)
		expectOwnerInCopy(t, server, "name", 1)
	})
}

func TestCopyTellsByItsModeThatADeadNodesRenameReplacedADeadNodesNewFile(t *testing.T) {
	onEachVersion(t, time.Second, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		check(t, errors.Join(a.chown("a", 1, 1), a.chmod("a", 0o700)))
		made, release := make(chan struct{}), make(chan struct{})
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(ctx context.Context) error {
			close(made)
			return nfstest.Hold(release)(ctx)
		}))
		outcome := make(chan error, 1)
		go func() { outcome <- a.rename("a", "dir/name") }()
		<-made
		time.Sleep(time.Second)
		makeAndDie(server, b, "dir/name")
		close(release)
		check(t, <-outcome)
		a.abort()
		expectOwnerInCopy(t, server, "dir/name", 1)
	})
}
