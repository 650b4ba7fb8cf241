package fs

import (
	"context"
	"errors"
	"path"
	"strings"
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

func TestOpenIsNotRefusedByAFileThatHasLostOneOfItsNames(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "private"), a.chmod("file", 0o600), a.link("file", "other")))
		check(t, errors.Join(b.unlink("file"), b.writeFile("file", "public")))
		user, done := a.as(model.Users[1])
		defer done()
		user.expect("file", "public")
		if _, err := user.readFile("other"); !errors.Is(err, syscall.EACCES) {
			t.Errorf("an open by the remaining name returned %v", err)
		}
	})
}

func TestOpenIsNotRefusedByANameFromBeforeARestart(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "private"), a.chmod("file", 0o600)))
		a.killAndResume()
		check(t, errors.Join(b.rename("file", "aside"), b.writeFile("file", "public")))
		user, done := a.as(model.Users[1])
		defer done()
		user.expect("file", "public")
	})
}

func TestUnknownCallerIsNotRefusedForAChownThatRacesTheUnlink(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		a.hidesCallers = true
		check(t, errors.Join(b.mkdir("tmp", 0o1777), b.writeFile("tmp/file", "")))
		_, err := a.stat("tmp/file")
		check(t, errors.Join(err, b.chown("tmp/file", 1, 1)))

		// The file has a new owner at each of a's calls.
		uid := uint32(1)
		defer server.Intercept(nfstest.OnRequest(nfstest.Calls("a"), func(context.Context) error {
			uid++
			_ = b.chown("tmp/file", uid, uid) // it fails once the file has gone
			return nil
		}))()
		root, done := a.as(model.User{})
		defer done()
		check(t, root.unlink("tmp/file"))
	})
}

func TestOpenIsNotRefusedByAFileThatWasRemovedUnderItsNewName(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "private"), a.chmod("file", 0o600)))
		time.Sleep(100 * time.Millisecond) // for its close
		check(t, errors.Join(b.mkdir("dir", 0o777), b.rename("file", "dir/aside"), b.writeFile("file", "public")))
		check(t, a.unlink("dir/aside"))
		user, done := a.as(model.Users[1])
		defer done()
		user.expect("file", "public")
	})
}

func TestNameThatWasMovedIntoAStickyDirectoryIsNotKept(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		user, done := a.as(model.Users[1])
		defer done()
		root, done := a.as(model.User{})
		defer done()
		check(t, errors.Join(a.mkdir("dir", 0o777), a.mkdir("tmp", 0o1777), a.writeFile("dir/file", ""), root.rename("dir/file", "tmp/file")))
		check(t, b.chown("tmp/file", user.user.UID, user.user.GID))
		check(t, user.unlink("tmp/file"))

		check(t, errors.Join(a.symlink("file", "dir/link"), root.rename("dir/link", "tmp/link")))
		check(t, b.chown("tmp/link", user.user.UID, user.user.GID))
		check(t, user.unlink("tmp/link"))
	})
}

func TestRefusedSecondTryDoesNotLetTheNextOpenThrough(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "old"), a.link("file", "other")))
		check(t, errors.Join(b.rename("other", "aside"), b.writeFile("other", "new")))
		user, done := a.as(model.Users[1])
		defer done()
		if _, err := user.open("file", syscall.O_WRONLY); !errors.Is(err, syscall.EACCES) {
			t.Errorf("an open for writing returned %v", err)
		}
		user.expect("other", "new")
	})
}

// The kernel ignores the attributes in a LOOKUP's reply if it has taken others since it asked.
func TestSecondTryShowsThePresentOwnerThoughAStatCrossesIt(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
		check(t, errors.Join(b.writeFile("file", "secret"), b.chmod("file", 0o600), b.chown("file", model.Users[1].UID, 1)))
		user, done := a.as(model.Users[1])
		defer done()
		user.expect("file", "secret")
		check(t, b.chown("file", model.Users[1].UID, 2))
		user.expect("file", "secret") // the change has the next open sent back at once
		check(t, b.chown("file", model.Users[1].UID, 3))
		var crossed atomic.Bool
		defer server.Intercept(nfstest.OnRequest(nfstest.Calls(a.config.ClientName, nfstest.OpLookup), func(context.Context) error {
			if a.plugin.fs.tries.with(request{fs: a.plugin.fs, thread: user.thread}, func(*secondTry) {}) && !crossed.Swap(true) {
				_, err := a.stat("file")
				return err
			}
			return nil
		}))()
		file, err := user.open("file", syscall.O_RDONLY)
		check(t, err)
		attr, err := user.getattr(file.inode, 0)
		if check(t, err); attr.Gid != 3 || !crossed.Load() {
			t.Errorf("the open file has the gid %d, want 3; a stat crossed the open: %v", attr.Gid, crossed.Load())
		}
	})
}

func TestDirectoryIsKnownToBeStickyAfterARestart(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(b.mkdir("tmp", 0o1777), b.writeFile("tmp/file", "")))
		_, err := a.stat("tmp")
		check(t, err)
		a.killAndResume()
		user, done := a.as(model.Users[1])
		defer done()
		_, err = user.stat("tmp/file")
		check(t, errors.Join(err, b.chown("tmp/file", user.user.UID, user.user.GID)))
		check(t, user.unlink("tmp/file"))
	})
}

// The kernel counts a lifetime from when the reply arrives, so it keeps a name a little longer than we reckon.
func TestOpenIsNotRefusedByANameThatIsJustExpiring(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(b.writeFile("file", "private"), b.chmod("file", 0o600)))
		_, err := a.stat("file")
		check(t, errors.Join(err, b.rename("file", "aside"), b.writeFile("file", "public")))
		var validUntil time.Time
		a.locked(func() { validUntil = a.root.children["file"].validUntil })
		time.Sleep(time.Until(validUntil) - replyDelay/2)
		a.locked(func() { a.root.validUntil = validUntil }) // or the walk would ask for the root's attributes first
		user, done := a.as(model.Users[1])
		defer done()
		user.expect("file", "public")
	})
}

func TestOpenIsNotTakenForTheSecondTryOfAnotherSystemCall(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("gone", ""), a.writeFile("file", "old")))
		check(t, errors.Join(b.unlink("gone"), b.rename("file", "aside"), b.writeFile("file", "new")))
		root, done := a.as(model.User{})
		defer done()
		// The chown is sent back, and its second try ends unnoticed. The stat then seems part of that.
		if err := root.chown("gone", 1, 1); !errors.Is(err, syscall.ENOENT) {
			t.Fatalf("a chown of a removed file returned %v", err)
		}
		_, err := root.stat("aside")
		check(t, err)
		root.expect("file", "new")
	})
}

// linkedAndLost leaves a with "file" and "other" as cached names of one private file, and has b take "other" away.
func linkedAndLost(t *testing.T, mode uint32) (server *nfstest.Server, a, b *machine) {
	server, a, b = twoMachines(t, nfstest.Config{})
	check(t, errors.Join(a.writeFile("file", "old"), a.chmod("file", mode), a.link("file", "other")))
	time.Sleep(100 * time.Millisecond) // for its close
	check(t, errors.Join(b.rename("other", "aside"), b.writeFile("other", "new")))
	return server, a, b
}

func TestOpenIsNotRefusedAsPartOfASecondTryThatHasEnded(t *testing.T) {
	for name, sentBack := range map[string]func(*machine) error{
		"a like open": func(m *machine) error { _, err := m.readFile("file"); return err },
		"a chown":     func(m *machine) error { return m.chown("file", 1, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				_, a, _ := linkedAndLost(t, 0o600)
				user, done := a.as(model.Users[1])
				defer done()
				if err := sentBack(user); !errors.Is(err, syscall.EACCES) && !errors.Is(err, syscall.EPERM) {
					t.Errorf("the first call returned %v", err)
				}
				user.expect("other", "new")
			})
		})
	}
}

func TestSecondTryThatFoundNothingDoesNotLetTheNextOpenThrough(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := linkedAndLost(t, 0o644)
		check(t, b.unlink("file"))
		user, done := a.as(model.Users[1])
		defer done()
		if _, err := user.readFile("file"); !errors.Is(err, syscall.ENOENT) {
			t.Errorf("an open of the removed name returned %v", err)
		}
		user.expect("other", "new")
	})
}

func TestSecondTryWhoseAttributesAreOvertakenIsNotSentBack(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, _ := linkedAndLost(t, 0o644)
		var file *inode
		a.locked(func() { file = a.root.children["file"].inode })
		// The kernel ignores what the LOOKUP says of the file, and sends a GETATTR as it would before a refusal.
		defer server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpLookup), func(context.Context) error {
			return a.plugin.InvalidateAttr(file.id)
		}))()
		user, done := a.as(model.Users[1])
		defer done()
		user.expect("file", "old")
	})
}

func TestRefusedSecondTryDoesNotLetAnOpenThroughAfterAChmod(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, _ := linkedAndLost(t, 0o600)
		user, done := a.as(model.Users[1])
		defer done()
		if _, err := user.readFile("file"); !errors.Is(err, syscall.EACCES) {
			t.Errorf("an open returned %v", err)
		}
		check(t, a.chmod("file", 0o644))
		user.expect("other", "new")
	})
}

func TestSecondTryOutlastsAWaitInTheKernel(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.mkdir("tmp", 0o1777), a.writeFile("dir/file", "new"), a.writeFile("tmp/file", "old")))
		var tmp *inode
		a.locked(func() { tmp = a.root.children["tmp"].inode })
		// Once the rename has been sent back, another thread holds the directory's lock for long.
		defer server.Intercept(nfstest.OnRequest(nfstest.Match(func(c nfstest.Call) bool { return c.Name == "dir" }).Once(), func(context.Context) error {
			time.AfterFunc(10*time.Second, a.lockInodes(tmp))
			return nil
		}))()
		root, done := a.as(model.User{})
		defer done()
		check(t, root.rename("dir/file", "tmp/file"))
		b.expect("tmp/file", "new")
	})
}

func TestRenameIsNotRefusedByADirectoryThatHasLostItsName(t *testing.T) {
	for _, restart := range []bool{false, true} {
		simulate(t, func(t *testing.T) {
			_, a, b := twoMachines(t, nfstest.Config{})
			a.hidesCallers = true
			check(t, errors.Join(a.chmod(".", 0o777), a.mkdir("to", 0o777), a.mkdir("dir", 0o755), a.writeFile("dir/file", "")))
			if restart {
				a.killAndResume()
			}
			check(t, errors.Join(b.rename("dir", "aside"), b.mkdir("dir", 0o777)))
			user, done := a.as(model.Users[1])
			defer done()
			check(t, user.rename("dir", "to/dir"))
			if err := user.rename("aside", "to/aside"); !errors.Is(err, syscall.EACCES) {
				t.Errorf("a move of the closed directory returned %v", err)
			}
		})
	}
}

func TestOpenIsNotRefusedByTheNewModeOfAFileThatHasLostTheName(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", ""), a.chmod("file", 0o777)))
		check(t, errors.Join(b.chmod("file", 0o600), b.rename("file", "aside")))
		// The attributes expire before the name does.
		file, err := a.resolve("file", false)
		check(t, err)
		a.plugin.fs.nodes.get(file.id).expire()
		a.locked(func() { expireAttr(file) })
		user, done := a.as(model.Users[1])
		defer done()
		if _, err := user.readFile("file"); !errors.Is(err, syscall.ENOENT) {
			t.Errorf("the open returned %v", err)
		}
	})
}

func TestMoveIsNotRefusedByAFormerDirectoryIfItsParentsAreAskedAboutFirst(t *testing.T) {
	for _, parent := range []string{".", "from", "to"} {
		simulate(t, func(t *testing.T) {
			server, a, b := twoMachines(t, nfstest.Config{})
			source := path.Join(strings.Replace(parent, "to", "from", 1), "dir")
			check(t, errors.Join(a.mkdir("from", 0o777), a.mkdir("to", 0o777), a.mkdir(source, 0o755), a.chmod(".", 0o777)))
			check(t, errors.Join(b.rename(source, "aside"), b.mkdir(source, 0o777)))
			dir, err := a.resolve(parent, false)
			_, statErr := a.stat(source)
			check(t, errors.Join(err, statErr))
			// The parent's attributes expire while the target is looked up.
			server.Intercept(nfstest.OnReply(nfstest.Match(func(c nfstest.Call) bool { return c.Name == "moved" }).Once(), func(context.Context) error {
				a.locked(func() { expireAttr(dir) })
				return nil
			}))
			user, done := a.as(model.Users[1])
			defer done()
			if err := user.rename(source, "to/moved"); err != nil {
				t.Errorf("after a GETATTR of %q, the rename returned %v", parent, err)
			}
		})
	}
}

func TestOpenIsNotRefusedByTheFormerOwnerOfAFileThatIsRemovedMeanwhile(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		user, done := a.as(model.Users[1])
		defer done()
		check(t, errors.Join(a.writeFile("file", ""), a.chmod("file", 0o600), b.chown("file", user.user.UID, user.user.GID)))
		server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpLookup).Once(), func(context.Context) error { return a.unlink("file") }))
		if _, err := user.readFile("file"); !errors.Is(err, syscall.ENOENT) {
			t.Errorf("the open returned %v", err)
		}
	})
}

func TestRefusedSecondTryDoesNotLetAnOpenThroughByANameFromBeforeARestart(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "old"), a.chmod("file", 0o600), a.link("file", "other")))
		a.killAndResume()
		check(t, errors.Join(b.unlink("file"), b.writeFile("file", "new")))
		user, done := a.as(model.Users[1])
		defer done()
		if _, err := user.readFile("other"); !errors.Is(err, syscall.EACCES) {
			t.Errorf("an open of root's file returned %v", err)
		}
		check(t, a.chmod("other", 0o644))
		user.expect("file", "new")
	})
}

// The kernel ignores a GETATTR's reply if a notice has come since it asked, as for another thread's open.
func TestOpenIsNotRefusedByAnOwnerWhoseUpdateANoticeOvertakes(t *testing.T) {
	openOvertaken(t, false)
	openOvertaken(t, true)
}

func openOvertaken(t *testing.T, afterARefusal bool) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "public"), a.chmod("file", 0o600)))
		time.Sleep(5 * time.Second) // for its close, and its entries
		file, err := a.resolve("file", false)
		check(t, err)
		user, done := a.as(model.Users[1])
		defer done()
		if afterARefusal { // of a second try, whose end the plugin does not see
			check(t, errors.Join(a.writeFile("private", ""), b.chmod("private", 0o600)))
			if _, err := user.readFile("private"); !errors.Is(err, syscall.EACCES) {
				t.Fatalf("an open of root's file returned %v", err)
			}
		}
		check(t, b.chmod("file", 0o644))
		var checksName nfstest.Match = func(call nfstest.Call) bool { return call.Name == "file" }
		server.Intercept(nfstest.OnRequest(checksName.Once(), func(ctx context.Context) error {
			return errors.Join(nfstest.Sleep(ctx, time.Millisecond), a.plugin.InvalidateAttr(file.id))
		}))
		user.expect("file", "public")
	})
}

func TestSecondTryThatWasAllowedIsNotSentBackForAChownAfterItsCheck(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "public"), a.link("file", "other")))
		check(t, errors.Join(b.unlink("other"), b.chmod("file", 0o666)))
		user, done := a.as(model.Users[1])
		defer done()
		defer user.enter(openCall, syscall.O_RDONLY)()
		check(t, user.call(func(again bool) error {
			file, err := user.resolve("file", again)
			check(t, err)
			if again {
				_, err = user.refresh(file, 0)
				check(t, errors.Join(err, a.chown("file", 7, 7)))
			}
			_, err = user.openExisting(file, syscall.O_RDONLY)
			return err
		}))
	})
}

func TestChmodThatOvertakesAnOpenDoesNotHideThatItsCheckWasOutdated(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "secret"), b.chmod("file", 0o600)))
		user, done := a.as(model.Users[1])
		defer done()
		file, err := user.resolve("file", false)
		check(t, errors.Join(err, user.permission(file, mayRead), a.chmod("file", 0o640)))
		err = tell(user, file.id, func(fs *FS, header fuse.InHeader) fuse.Status {
			return fs.Open(nil, &fuse.OpenIn{InHeader: header}, &fuse.OpenOut{})
		})
		if !errors.Is(err, syscall.ESTALE) {
			t.Errorf("an open that neither mode allows returned %v", err)
		}
	})
}

func TestLinkThatIsHeldUpAfterARestartIsNotKeptInAStickyDirectory(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("tmp", 0o1777), a.writeFile("file", "")))
		_, err := a.stat("tmp")
		check(t, err)
		a.killAndResume()
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpCreate).Once(), func(ctx context.Context) error {
			return nfstest.Sleep(ctx, 10*time.Second) // that of its journal
		}))
		check(t, a.link("file", "tmp/link"))
		check(t, b.chown("tmp/link", model.Users[1].UID, 1))
		user, done := a.as(model.Users[1])
		defer done()
		check(t, user.unlink("tmp/link"))
	})
}

func TestSecondTryThatWasRefusedBeforeARestartDoesNotLetTheNextOpenThrough(t *testing.T) {
	for _, waits := range []bool{false, true} {
		simulate(t, func(t *testing.T) {
			_, a, b := twoMachines(t, nfstest.Config{})
			check(t, errors.Join(a.writeFile("file", "old"), a.link("file", "other"), a.link("file", "gone"), a.chmod("file", 0o600), b.unlink("gone")))
			user, done := a.as(model.Users[1])
			defer done()
			if _, err := user.readFile("other"); !errors.Is(err, syscall.EACCES) {
				t.Errorf("an open of root's file returned %v", err)
			}
			if waits { // its next open has begun when the plugin resumes
				user.enter(openCall, syscall.O_RDONLY)
			}
			a.killAndResume()
			check(t, errors.Join(b.chmod("file", 0o644), b.unlink("file"), b.writeFile("file", "new")))
			user.expect("file", "new")
		})
	}
}

func TestOpenIsNotRefusedByAFileThatItsNodeHasJustRemoved(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", ""), a.chmod("file", 0o600), b.chmod("file", 0o644)))
		time.Sleep(100 * time.Millisecond) // for its close
		user, done := a.as(model.Users[1])
		defer done()
		defer user.enter(openCall, syscall.O_RDONLY)()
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
