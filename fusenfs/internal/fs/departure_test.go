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
	"fusenfs.io/csi/test/model"
)

// onEachVersion runs a test on servers whose handles cannot be compared, and that give file ids out again.
func onEachVersion(t *testing.T, tick time.Duration, test func(t *testing.T, server *nfstest.Server, a, b *machine)) {
	for _, version := range []options.Version{options.V3, options.V42} {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{
					Info: nfs.Info{Version: version}, ClockGranularity: tick, NoBirthTimes: true, ReuseFileIDs: true,
				})
				check(t, errors.Join(a.mkdir("dir", 0o777), a.writeFile("a", ""), b.writeFile("b", "")))
				time.Sleep(time.Until(time.Now().Add(2 * time.Minute).Truncate(time.Second)))
				test(t, server, a, b)
			})
		})
	}
}

// holdReply starts a call, and returns once the server has done its op on "name". The reply never comes.
func holdReply(server *nfstest.Server, op nfstest.Op, call func() error) (outcome <-chan error) {
	done, result := make(chan struct{}), make(chan error, 1)
	match := nfstest.Match(func(c nfstest.Call) bool { return c.Op == op && (c.Name == "name" || c.ToName == "name") })
	server.Intercept(nfstest.OnReply(match.Once(), func(ctx context.Context) error {
		close(done)
		return nfstest.Hold(nil)(ctx)
	}))
	go func() { result <- call() }()
	<-done
	return result
}

// makeAndDie leaves a file of model.Users[1] that has only its intent.
func makeAndDie(server *nfstest.Server, m *machine, p string) {
	user, _ := m.as(model.Users[1])
	holdReply(server, nfstest.OpCreate, func() error { return user.writeFile(p, "") })
	m.abort()
}

var takingAName = map[nfstest.Op]func(*machine) error{
	nfstest.OpRemove: func(m *machine) error { return m.unlink("dir/name") },
	nfstest.OpRename: func(m *machine) error { return m.rename("dir/name", "dir/other") },
}

func TestReplayWritesDownTheFileThatItsFirstRunTookANameFrom(t *testing.T) {
	for op, take := range takingAName {
		t.Run(string(op), func(t *testing.T) {
			// All happens within one tick, so only that entry tells the two files apart.
			onEachVersion(t, time.Second, func(t *testing.T, server *nfstest.Server, a, _ *machine) {
				check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 7, 7)))
				outcome := holdReply(server, op, func() error { return take(a) })
				a.killAndResume()
				check(t, <-outcome)
				makeAndDie(server, a, "dir/name")
				if uid := ownerInCopy(t, server, "dir/name"); uid != model.Users[1].UID {
					t.Errorf("the copy's owner is %d; want %d", uid, model.Users[1].UID)
				}
			})
		})
	}
}

func TestRemovalThatAnEarlierReleaseBeganIsReplayed(t *testing.T) {
	for op, take := range takingAName {
		t.Run(string(op), func(t *testing.T) {
			onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, _ *machine) {
				check(t, a.writeFile("dir/name", ""))
				outcome := holdReply(server, op, func() error { return take(a) })
				for record := range a.config.State.Records(departureKind) {
					record.Free()
				}
				a.killAndResume()
				check(t, <-outcome)
				if _, err := a.stat("dir/name"); !errors.Is(err, syscall.ENOENT) {
					t.Errorf("a stat of the name returned %v", err)
				}
			})
		})
	}
}

func TestReplayDoesNotGiveTheNewNameToAFileThatHadLeftTheOldOne(t *testing.T) {
	onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 7, 7)))
		check(t, errors.Join(b.rename("dir/name", "aside"), b.writeFile("dir/name", ""), b.chown("dir/name", 8, 8)))
		sent, outcome := make(chan struct{}), make(chan error)
		checksSource := nfstest.Match(func(c nfstest.Call) bool { return c.Client == "a" && c.Name == "name" })
		server.Intercept(nfstest.OnRequest(checksSource.Once(), func(ctx context.Context) error {
			close(sent)
			return nfstest.Hold(nil)(ctx)
		}))
		go func() { outcome <- a.rename("dir/name", "dir/other") }()
		<-sent
		a.killAndResume()
		check(t, <-outcome)
		if attr, err := a.stat("dir/other"); err != nil || attr.Uid != 8 {
			t.Errorf("the new name shows uid %d (%v); want 8", attr.Uid, err)
		}
	})
}

func TestLateReplaySparesTheFileThatHasTheNameSince(t *testing.T) {
	for op, take := range takingAName {
		t.Run(string(op), func(t *testing.T) {
			onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
				check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 7, 7)))
				outcome := holdReply(server, op, func() error { return take(a) })
				check(t, errors.Join(b.writeFile("dir/name", "new"), b.chown("dir/name", 8, 8)))
				time.Sleep(20 * time.Second)
				a.killAndResume()
				check(t, errors.Join(<-outcome, a.unmount(), b.unmount()))
				mount(t, server, "third").expect("dir/name", "new")
				if uid := ownerInCopy(t, server, "dir/name"); uid != 8 {
					t.Errorf("the copy's owner is %d; want 8", uid)
				}
			})
		})
	}
}

func TestReplayEndsTheRecordOfTheFileThatItsFirstRunRemoved(t *testing.T) {
	for op, remove := range map[nfstest.Op]func(*machine) error{
		nfstest.OpRemove: func(m *machine) error { return m.unlink("dir/name") },
		nfstest.OpRename: func(m *machine) error { return m.rename("a", "dir/name") },
	} {
		t.Run(string(op), func(t *testing.T) {
			onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
				check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 7, 7)))
				former, err := a.stat("dir/name")
				check(t, err)
				outcome := holdReply(server, op, func() error { return remove(a) })
				root, err := server.Local().Root(t.Context())
				check(t, err)
				made, err := server.Local().Create(t.Context(), root.Handle, "outside", nfs.SetAttr{})
				if check(t, err); made.Attr.FileID != former.Ino {
					t.Fatalf("the new file has the id %d, not %d", made.Attr.FileID, former.Ino)
				}
				a.killAndResume()
				check(t, <-outcome)
				time.Sleep(time.Minute)
				if attr, err := b.stat("outside"); err != nil || attr.Uid != 0 {
					t.Errorf("the owner of a file from another client is %d, %v; want 0", attr.Uid, err)
				}
			})
		})
	}
}

func TestCopyPrefersAnIntentThatFoundTheNameFree(t *testing.T) {
	for op, take := range takingAName {
		for tick, age := range map[time.Duration]time.Duration{0: time.Second, time.Second: 4 * time.Second} {
			t.Run(fmt.Sprint(op, "/", tick), func(t *testing.T) {
				onEachVersion(t, tick, func(t *testing.T, server *nfstest.Server, a, b *machine) {
					check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 7, 7), a.writeFile("carrier", "")))
					time.Sleep(age)
					holdReply(server, op, func() error { return take(a) })
					a.abort()
					makeAndDie(server, b, "dir/name")
					if uid := ownerInCopy(t, server, "dir/name"); uid != model.Users[1].UID {
						t.Errorf("the copy's owner is %d; want %d", uid, model.Users[1].UID)
					}
				})
			})
		}
	}
}

func TestCopyIgnoresALateIntentThatLostTheName(t *testing.T) {
	onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		// The answer that the name is free is long on its way.
		free := make(chan struct{})
		server.Intercept(nfstest.OnReply(nfstest.Match(func(c nfstest.Call) bool { return c.Name == "name" }).Once(), nfstest.Hold(free)))
		user, _ := b.as(model.Users[1])
		go func() { _ = user.writeFile("dir/name", "") }()
		time.Sleep(time.Second)
		check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 7, 7)))
		time.Sleep(20 * time.Second)
		server.Intercept(nfstest.OnReply(nfstest.Calls("b", nfstest.OpCreate), nfstest.Hold(nil)))
		close(free)
		time.Sleep(time.Second)
		b.abort()
		if uid := ownerInCopy(t, server, "dir/name"); uid != 7 {
			t.Errorf("the copy's owner is %d; want 7", uid)
		}
	})
}

func TestNewSymlinkDoesNotTakeTheRecordOfOneWhoseIntentIsOpen(t *testing.T) {
	for _, name := range []string{"dir/name", "dir/other"} {
		for _, tick := range []time.Duration{0, time.Second} {
			t.Run(fmt.Sprint(name, "/", tick), func(t *testing.T) {
				onEachVersion(t, tick, func(t *testing.T, server *nfstest.Server, a, b *machine) {
					c := mount(t, server, "c")
					check(t, c.writeFile("c", ""))
					check(t, a.symlink("first", "dir/name"))
					former, err := a.stat("dir/name")
					check(t, errors.Join(err, b.unlink("dir/name")))
					time.Sleep(time.Millisecond)
					// The record follows the reply.
					made := make(chan struct{})
					server.Intercept(nfstest.OnReply(nfstest.Calls("c", nfstest.OpMake), func(ctx context.Context) error {
						close(made)
						return nfstest.Sleep(ctx, 200*time.Millisecond)
					}))
					user, _ := c.as(model.Users[1])
					outcome := make(chan error, 1)
					go func() { outcome <- user.symlink("second", name) }()
					<-made
					attr, err := mount(t, server, "reader").stat(name)
					if check(t, errors.Join(err, <-outcome)); attr.Ino != former.Ino || attr.Uid != model.Users[1].UID {
						t.Errorf("file %d has the owner %d; want file %d and %d", attr.Ino, attr.Uid, former.Ino, model.Users[1].UID)
					}
				})
			})
		}
	}
}
