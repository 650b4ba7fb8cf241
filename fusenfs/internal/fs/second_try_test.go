package fs

import (
	"context"
	"errors"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/model"
)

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
