package fs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/test/model"
)

func TestRepeatedRenameIsNotLostWhileOthersUseTheDirectory(t *testing.T) {
	for _, source := range []string{"file", "file.1"} {
		simulate(t, func(t *testing.T) {
			_, a, b := twoMachines(t, nfstest.Config{})
			check(t, errors.Join(a.writeFile("file", "old"), a.writeFile("file.1", "older")))
			check(t, errors.Join(b.rename("file", "file.1"), b.writeFile("file", "new")))

			var renamed atomic.Bool
			var others sync.WaitGroup
			for range 4 {
				time.Sleep(replyDelay / 4)
				others.Go(func() {
					other, done := a.as(model.Users[1])
					defer done()
					for ; !renamed.Load(); time.Sleep(replyDelay / 10) {
						_, _ = other.refresh(a.root, 0)
					}
				})
			}
			root, done := a.as(model.User{})
			defer done()
			target, want := "file.1", "new"
			if source == target { // its lookup is sent back too, and must not be once too often
				target, want = "file.2", "old"
			}
			err := root.rename(source, target)
			renamed.Store(true)
			others.Wait()
			check(t, err)
			b.expect(target, want)
		})
	}
}

func TestRepeatedRenameIsNotLostWhereItsSourceIsUnknown(t *testing.T) {
	for name, befall := range map[string]func(*nfstest.Server, *machine){
		"after a restart": func(_ *nfstest.Server, a *machine) { a.killAndResume() },
		"in an outage": func(server *nfstest.Server, _ *machine) {
			server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpLookup).Once(), func(ctx context.Context) error {
				return nfstest.Sleep(ctx, 10*time.Second)
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{})
				check(t, a.writeFile("file", "old"))
				check(t, errors.Join(b.rename("file", "file.1"), b.writeFile("file", "new")))
				befall(server, a)
				root, done := a.as(model.User{})
				defer done()
				check(t, root.rename("file", "file.1"))
				b.expect("file.1", "new")
			})
		})
	}
}

func TestRepeatedRenameIsNotLostAfterOneWhoseSecondTryFoundNoSource(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("gone", ""), a.writeFile("file", "old")))
		check(t, errors.Join(b.rename("gone", "aside"), b.rename("file", "file.1"), b.writeFile("file", "new")))
		root, done := a.as(model.User{})
		defer done()
		if err := root.rename("gone", "aside"); !errors.Is(err, syscall.ENOENT) {
			t.Fatalf("a rename of a missing name returned %v", err)
		}
		check(t, root.rename("file", "file.1"))
		b.expect("file.1", "new")
	})
}

func TestRenameIsNotTakenForTheSecondTryOfOneThatWasRefused(t *testing.T) {
	renameAfterARefusal(t, func(m *machine, p string) error { return m.writeFile(p, "") })
	renameAfterARefusal(t, func(m *machine, p string) error { return m.mkdir(p, 0o777) })
	renameAfterARefusal(t, func(m *machine, p string) error { return m.symlink("target", p) })
}

func renameAfterARefusal(t *testing.T, create func(*machine, string) error) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.mkdir("tmp", 0o1777), a.writeFile("dir/from", "")))
		check(t, create(a, "tmp/theirs"))
		user, done := a.as(model.Users[1])
		defer done()
		check(t, create(user, "tmp/mine"))
		a.dropCaches() // a second try takes nothing from there
		_, err := a.stat("dir/from")
		check(t, err)
		// This rename has been sent back, and the kernel refuses its second try.
		a.plugin.fs.tries.begin(request{fs: a.plugin.fs, thread: user.thread}, a.plugin.fs.nodes.root, 0)
		a.plugin.fs.tries.byThread[user.thread].call = systemCall{kind: renameCall, registers: "0"}
		if err := user.rename("tmp/mine", "tmp/theirs"); !errors.Is(err, syscall.EPERM) {
			t.Fatalf("the first rename returned %v", err)
		}
		check(t, b.rename("dir/from", "dir/to"))
		if err := user.rename("dir/from", "dir/to"); !errors.Is(err, syscall.ENOENT) {
			t.Errorf("the second rename returned %v", err)
		}
	})
}

func TestRenameIsSentBackOnlyOnceForOneTargetWhateverItsPath(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("from", 0o777), a.mkdir("to", 0o777), a.mkdir("detour", 0o777), a.writeFile("from/file", ""), a.writeFile("theirs", "")))
		check(t, b.rename("theirs", "to/file"))
		user, done := a.as(model.Users[1])
		defer done()
		// The second try also goes into a directory and out again, as a path with ".." does.
		server.Intercept(nfstest.OnRequest(nfstest.Match(func(c nfstest.Call) bool { return c.Name == "from" }).Once(), func(context.Context) error {
			_, err := user.askFor(a.root, "detour")
			return err
		}))
		check(t, user.rename("from/file", "to/file"))
	})
}

func TestRenameIsNotTakenForAThirdTry(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.writeFile("dir/from", ""), a.writeFile("dir/file", "")))
		user, done := a.as(model.Users[1])
		defer done()
		recovered := server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename), nfstest.Fail(syscall.ESTALE)))
		if err := user.rename("dir/file", "dir/other"); !errors.Is(err, syscall.ESTALE) {
			t.Fatalf("the first rename returned %v", err)
		}
		recovered()
		check(t, b.rename("dir/from", "dir/to"))
		if err := user.rename("dir/from", "dir/to"); !errors.Is(err, syscall.ENOENT) {
			t.Errorf("the second rename returned %v", err)
		}
	})
}

// The kernel checks a cached name under no lock, so two threads can do that while a rename has the old file in hand.
func TestRenameIsSentBackAfterTwoChecksOfItsSourceFoundANewFile(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(b.writeFile("file", "old"), b.writeFile("next", "the next")))
		_, err := a.stat("file")
		check(t, err)
		server.Intercept(func(ctx context.Context, call nfstest.Call, execute func() error) error {
			err := execute()
			if call.Client == "a" && call.Op == nfstest.OpLookup {
				_ = nfstest.Sleep(ctx, map[string]time.Duration{"target": 500 * time.Millisecond, "file": 10 * time.Millisecond}[call.Name])
			}
			return err
		})
		var calls sync.WaitGroup
		start := func(call func(*machine) error) {
			thread, done := a.as(model.Users[0])
			calls.Go(func() {
				defer done()
				if err := call(thread); err != nil {
					t.Error(err)
				}
			})
		}
		start(func(m *machine) error { return m.rename("file", "target") })
		time.Sleep(200 * time.Millisecond)
		check(t, b.rename("next", "file"))
		for range 2 {
			start(func(m *machine) error { // as the second try of any call does
				return m.existing(".", func(dir *inode) error { m.cached(dir, "file", true); return nil })
			})
		}
		calls.Wait()
		var kernelsSize uint64
		check(t, a.existing("target", func(i *inode) error { kernelsSize = i.attr.Size; return nil }))
		if kernelsSize != uint64(len("the next")) {
			t.Errorf("the new name leads to a file of %d bytes", kernelsSize)
		}
	})
}

// The second try of the first rename ends at its missing source, which is the target of the next.
func TestRenameBackIsNotTakenForTheSecondTryBeforeIt(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		thread, done := a.as(model.Users[0])
		defer done()
		check(t, b.writeFile("one", ""))
		_, err := a.stat("one")
		check(t, errors.Join(err, b.rename("one", "two")))
		if err := thread.rename("one", "three"); !errors.Is(err, syscall.ENOENT) {
			t.Fatalf("the first rename returned %v", err)
		}
		other, done := a.as(model.Users[1])
		defer done()
		_, err = other.stat("two")
		check(t, errors.Join(err, b.rename("two", "one")))
		if err := thread.rename("two", "one"); !errors.Is(err, syscall.ENOENT) {
			t.Errorf("the second rename returned %v", err)
		}
	})
}

func TestRepeatedRenameOfADirectoryIsNotLostInAnOutage(t *testing.T) {
	renameDirectoryAfter(t, func(server *nfstest.Server) {
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpLookup).Once(), func(ctx context.Context) error {
			return nfstest.Sleep(ctx, 10*time.Second)
		}))
	})
	renameDirectoryAfter(t, func(server *nfstest.Server) {
		server.Disconnect("a")
		time.AfterFunc(2*longestStay, func() { server.Reconnect("a") })
	})
}

func renameDirectoryAfter(t *testing.T, fault func(*nfstest.Server)) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, a.mkdir("dir", 0o777))
		_, err := a.stat("dir")
		check(t, errors.Join(err, b.rename("dir", "dir.1"), b.mkdir("dir", 0o777), b.writeFile("dir/file", "new")))
		fault(server)
		root, done := a.as(model.User{})
		defer done()
		check(t, root.rename("dir", "dir.1"))
		b.expect("dir.1/file", "new")
	})
}

func TestRenameAfterARestartDoesNotGiveItsTargetAFileThatHasLostTheName(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, a.writeFile("file", "old"))
		a.killAndResume()
		check(t, errors.Join(b.rename("file", "aside"), b.writeFile("file", "new")))
		root, done := a.as(model.User{})
		defer done()
		check(t, errors.Join(root.rename("file", "moved"), root.chown("moved", 7, 7)))
		time.Sleep(model.CacheTime)
		b.expectOwner("moved", 7, 0o644)
		b.expectOwner("aside", 0, 0o644)
	})
}
