package fs

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/model"
)

func TestCopyPrefersANewFileToOneWhoseRemovalWasNeverWritten(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("first", ""), b.writeFile("file", ""), b.chown("file", 1, 1)))
		time.Sleep(2 * time.Minute)
		// The create is held up, so its intent is older than all that the other node does to the name.
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpCreate).Once(), func(context.Context) error {
			time.Sleep(time.Millisecond)
			check(t, b.link("file", "name"))
			time.Sleep(time.Second)
			server.Intercept(nfstest.OnRequest(nfstest.Calls("b", nfstest.OpWrite), nfstest.Fail(nfs.ErrNoSpc)))
			return b.unlink("name")
		}))
		check(t, errors.Join(a.writeFile("name", ""), a.unmount()))
		b.abort()
		if uid := ownerInCopy(t, server, "name"); uid != 0 {
			t.Errorf("the copy's owner is %d; want 0", uid)
		}
	})
}

func TestSecondTryOutlastsARestartAndAWaitInTheKernel(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.mkdir("tmp", 0o1777), a.writeFile("dir/file", "new"), a.writeFile("tmp/file", "old")))
		var tmp *inode
		a.locked(func() { tmp = a.root.children["tmp"].inode })
		sentBack, outcome := make(chan struct{}), make(chan error, 1)
		defer server.Intercept(nfstest.OnRequest(nfstest.Match(func(c nfstest.Call) bool { return c.Name == "dir" }).Once(), func(context.Context) error {
			time.AfterFunc(10*time.Second, a.lockInodes(tmp))
			close(sentBack)
			return nil
		}))()
		root, done := a.as(model.User{})
		defer done()
		go func() { outcome <- root.rename("dir/file", "tmp/file") }()
		<-sentBack
		time.Sleep(time.Second)
		a.killAndResume()
		check(t, <-outcome)
		b.expect("tmp/file", "new")
	})
}

func TestSecondTryGoesByAFileThatWentAfterItsLookup(t *testing.T) {
	for mode, want := range map[uint32]error{0o644: nil, 0o600: syscall.EACCES} {
		simulate(t, func(t *testing.T) {
			_, a, b := twoMachines(t, nfstest.Config{HandlesHoldFileID: true, ReuseFileIDs: true})
			// The open is sent back at the GETATTR by which it would be refused, so its LOOKUP opens nothing.
			check(t, errors.Join(a.writeFile("file", "old"), a.chmod("file", 0o600)))
			time.Sleep(100 * time.Millisecond) // for its close
			check(t, errors.Join(b.writeFile("draft", "new"), b.chmod("draft", mode), b.rename("draft", "file")))
			user, done := a.as(model.Users[1])
			defer done()
			defer user.enter(openCall, syscall.O_RDONLY)()
			err := user.call(func(again bool) error {
				i, err := user.resolve("file", again)
				if check(t, err); again {
					check(t, b.unlink("file"))
					time.Sleep(time.Second)                                                                         // for its close
					check(t, errors.Join(b.writeFile("one", ""), b.writeFile("two", ""), b.writeFile("three", ""))) // one gets its id
					time.Sleep(40 * time.Second)
				}
				_, err = user.openExisting(i, syscall.O_RDONLY)
				return err
			})
			if !errors.Is(err, want) {
				t.Errorf("with the mode %o the open returned %v; want %v", mode, err, want)
			}
		})
	}
}

func TestNewFileDoesNotTakeTheRecordOfAnEarlierOneWhoseIntentIsOpen(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true, ClockGranularity: time.Second})
		c, d := mount(t, server, "c"), mount(t, server, "d")
		check(t, errors.Join(a.mkdir("a", 0o755), b.mkdir("b", 0o755), c.mkdir("c", 0o755)))
		time.Sleep(time.Until(time.Now().Add(time.Minute).Truncate(time.Second)))
		check(t, a.mkdir("old", 0o777)) // its intent is closed only with a's next write
		time.Sleep(10 * time.Millisecond)
		old, err := c.stat("old")
		check(t, errors.Join(err, c.rmdir("old"))) // and its tombstone comes after a pause
		made, outcome := make(chan struct{}), make(chan error, 1)
		server.Intercept(nfstest.OnReply(nfstest.Calls("b", nfstest.OpMake).Once(), func(ctx context.Context) error {
			close(made)
			return nfstest.Sleep(ctx, 100*time.Millisecond) // which holds its record back
		}))
		go func() { outcome <- b.mkdir("new", 0o700) }()
		<-made
		if attr, err := d.stat("new"); err != nil || attr.Mode&0o777 != 0o700 || attr.Ino != old.Ino {
			t.Errorf("file %d shows the mode %o, %v; want file %d with 700", attr.Ino, attr.Mode&0o777, err, old.Ino)
		}
		check(t, <-outcome)
	})
}

func TestStickyDirectoryGuardsAFullOneThatTookTheNameAfterTheCheck(t *testing.T) {
	removeOvertaken(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
	removeOvertaken(t, nfstest.Config{FewOperations: true})
}

func removeOvertaken(t *testing.T, config nfstest.Config) {
	for op, remove := range map[nfstest.Op]func(*machine) error{
		nfstest.OpRemoveDir: func(m *machine) error { return m.rmdir("tmp/dir") },
		nfstest.OpRename:    func(m *machine) error { return m.rename("tmp/source", "tmp/dir") },
	} {
		simulate(t, func(t *testing.T) {
			server, a, b := twoMachines(t, config)
			user, done := a.as(model.Users[1])
			defer done()
			check(t, errors.Join(a.mkdir("tmp", 0o1777), user.mkdir("tmp/dir", 0o755), user.mkdir("tmp/source", 0o755)))
			check(t, errors.Join(b.mkdir("tmp/other", 0o755), b.writeFile("tmp/other/file", "")))
			server.Intercept(nfstest.OnRequest(nfstest.Calls("a", op).Once(), func(context.Context) error { return b.rename("tmp/other", "tmp/dir") }))
			if err := remove(user); !errors.Is(err, syscall.EPERM) {
				t.Errorf("%v returned %v", op, err)
			}
		})
	}
}

func TestSecondTryOfARemovalOutlastsAWaitInTheKernel(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		a.hidesCallers = true
		check(t, errors.Join(a.mkdir("tmp", 0o1777), a.mkdir("tmp/dir", 0o777), b.chown("tmp/dir", 7, 7)))
		tmp, err := a.resolve("tmp", false)
		check(t, err)
		var walksAgain nfstest.Match = func(c nfstest.Call) bool { return c.Name == "tmp" }
		server.Intercept(nfstest.OnRequest(walksAgain.Once(), func(context.Context) error {
			time.AfterFunc(10*time.Second, a.lockInodes(tmp))
			return nil
		}))
		var checks nfstest.Match = func(c nfstest.Call) bool { return c.Client == "a" && c.Name == "dir" }
		uid := uint32(7)
		server.Intercept(nfstest.OnReply(checks, func(context.Context) error {
			uid++
			_ = b.chown("tmp/dir", uid, uid) // it fails once the directory has gone
			return nil
		}))
		root, done := a.as(model.User{})
		defer done()
		check(t, root.rmdir("tmp/dir"))
	})
}

func TestRemovalThatHitAnotherFileDoesNotLetAnOpenThroughByThatName(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
		check(t, a.writeFile("file", "old"))
		time.Sleep(100 * time.Millisecond) // for its close
		check(t, errors.Join(b.rename("file", "aside"), b.writeFile("file", "new")))
		user, done := a.as(model.Users[1])
		defer done()
		err := user.existing("file", func(file *inode) error {
			check(t, a.unlink("file"))
			_, err := user.openExisting(file, syscall.O_RDONLY)
			return err
		})
		if !errors.Is(err, syscall.ENOENT) {
			t.Errorf("the open returned %v", err)
		}
	})
}

func TestCoarseClockDoesNotLetALinkedFileBeOpenedByANameThatItHadLost(t *testing.T) {
	for op, take := range map[nfstest.Op]func(*machine) error{
		nfstest.OpRemove: func(m *machine) error { return m.unlink("dir/name") },
		nfstest.OpRename: func(m *machine) error { return m.rename("a", "dir/name") },
	} {
		t.Run(string(op), func(t *testing.T) {
			onEachVersion(t, time.Second, func(t *testing.T, server *nfstest.Server, a, b *machine) {
				check(t, errors.Join(a.writeFile("dir/name", "old"), a.link("dir/name", "second")))
				server.Intercept(nfstest.OnRequest(nfstest.Calls("a", op).Once(), func(context.Context) error {
					return b.rename("b", "dir/name")
				}))
				user, done := a.as(model.Users[1])
				defer done()
				var former, opened *inode
				err := user.existing("dir/name", func(file *inode) (err error) {
					if former == nil {
						former = file
						check(t, take(a))
					}
					if _, err = user.openExisting(file, syscall.O_RDONLY); err == nil {
						opened = file
					}
					return err
				})
				if opened == former || err != nil && !errors.Is(err, syscall.ENOENT) {
					t.Errorf("the open returned %v; it reached the former file: %t", err, opened == former)
				}
			})
		})
	}
}

func TestRemovalOfOneNameDoesNotSendBackAStatByAnother(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a"), func(ctx context.Context) error { return nfstest.Sleep(ctx, time.Millisecond) }))
		user, done := a.as(model.Users[1])
		defer done()
		check(t, errors.Join(a.mkdir("dir", 0o777), user.writeFile("dir/draft", "x"), user.chmod("dir/draft", 0o444), user.link("dir/draft", "dir/final")))
		time.Sleep(100 * time.Millisecond) // for its close
		check(t, errors.Join(b.writeFile("dir/unrelated", ""), user.unlink("dir/draft")))
		file, err := user.resolve("dir/final", false)
		check(t, err)
		_, err = user.getattr(file, 0) // as an fstat of an O_PATH descriptor, which the kernel does not repeat
		check(t, err)
	})
}

func TestRemovalThatHitAnotherFileDoesNotLetALinkedFileBeOpenedByThatName(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.writeFile("file", "old"), b.link("file", "dir/second")))
		time.Sleep(2 * time.Minute)
		_, err := a.stat("file")
		check(t, errors.Join(err, b.rename("file", "aside"), b.writeFile("file", "new")))
		user, done := a.as(model.Users[1])
		defer done()
		err = user.existing("file", func(file *inode) error {
			check(t, a.unlink("file"))
			_, err := user.openExisting(file, syscall.O_RDONLY)
			return err
		})
		if !errors.Is(err, syscall.ENOENT) {
			t.Errorf("the open returned %v", err)
		}
	})
}
