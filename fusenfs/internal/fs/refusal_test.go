package fs

import (
	"context"
	"errors"
	"path"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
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
