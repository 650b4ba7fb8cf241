package fs

import (
	"bytes"
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

func twoMachines(t *testing.T, config nfstest.Config) (server *nfstest.Server, a, b *machine) {
	server = nfstest.NewServer(config)
	return server, mount(t, server, "a"), mount(t, server, "b")
}

func mustOpen(t *testing.T, m *machine, name string, flags uint32) *descriptor {
	t.Helper()
	d, err := m.open(name, flags)
	check(t, err)
	return d
}

func TestChangeWithinOneTickShowsWhateverTheServersClock(t *testing.T) {
	for _, offset := range []time.Duration{-time.Hour, 0, time.Hour} {
		simulate(t, func(t *testing.T) {
			_, a, b := twoMachines(t, nfstest.Config{ChangeFromCtime: true, ClockGranularity: time.Second, ClockOffset: offset})
			check(t, a.writeFile("file", "old"))
			b.expect("file", "old")
			check(t, a.writeFile("file", "new"))
			b.expect("file", "new")
		})
	}
}

func TestPagesOfAQuietFileAreKeptWhateverTheServersClock(t *testing.T) {
	for _, offset := range []time.Duration{-time.Hour, 0, time.Hour} {
		simulate(t, func(t *testing.T) {
			server, a, b := twoMachines(t, nfstest.Config{ClockOffset: offset})
			check(t, a.writeFile("file", "text"))
			time.Sleep(3 * time.Second)
			b.expect("file", "text")
			time.Sleep(70 * time.Second) // the janitor drops the node's cache
			file := b.plugin.fs.nodes.get(b.root.children["file"].inode.id).handle()
			readsIt := func(c nfstest.Call) bool { return c.Op == nfstest.OpRead && c.Handle == file }
			server.Intercept(nfstest.OnRequest(readsIt, nfstest.Fail(nfs.ErrIO)))
			b.expect("file", "text")
		})
	}
}

func TestOnlyADeadMountsUnlinkedFilesAreSweptWhateverTheServersClock(t *testing.T) {
	for _, offset := range []time.Duration{-48 * time.Hour, 48 * time.Hour} {
		simulate(t, func(t *testing.T) {
			server := nfstest.NewServer(nfstest.Config{ClockOffset: offset})
			a := mount(t, server, "a")
			check(t, a.writeFile("file", "text"))
			d := mustOpen(t, a, "file", syscall.O_RDONLY)
			check(t, a.unlink("file"))
			handle := a.plugin.fs.nodes.get(d.id).handle()
			links := func() uint32 {
				attr, _ := server.Local().GetAttr(t.Context(), handle)
				return attr.Nlink
			}

			check(t, mount(t, server, "b").unmount())
			if links() != 1 {
				t.Errorf("with the clock %v off, a new mount removed a file that another has open", offset)
			}
			a.plugin.kill()
			time.Sleep(trashAbandoned + time.Minute)
			if mount(t, server, "b"); links() != 0 {
				t.Errorf("with the clock %v off, a dead mount's file is still there after a day", offset)
			}
		})
	}
}

func TestFailedLockCallLeavesWhatWasHeldBefore(t *testing.T) {
	const none, shared, exclusive = syscall.F_UNLCK, syscall.F_RDLCK, syscall.F_WRLCK
	for name, c := range map[string]struct {
		before, asked, after uint32
		restart, unlockFails bool
	}{
		"a first lock":          {before: none, asked: exclusive, after: none},
		"an upgrade":            {before: shared, asked: exclusive, after: shared},
		"a downgrade":           {before: exclusive, asked: shared, after: exclusive},
		"an inherited owner":    {before: shared, asked: exclusive, after: none, restart: true},
		"the undoing fails too": {before: none, asked: exclusive, after: none, unlockFails: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{})
				check(t, a.writeFile("file", "old"))
				d, writer := mustOpen(t, a, "file", syscall.O_RDWR), mustOpen(t, a, "file", syscall.O_WRONLY)
				if check(t, d.lock(c.before, false)); c.restart {
					a.killAndResume()
				}
				check(t, writer.write(0, []byte("new")))
				server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpGetAttr).Once(), nfstest.Fail(nfs.ErrIO)))
				if c.unlockFails {
					server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpUnlock).Once(), nfstest.Fail(nfs.ErrIO)))
				}
				if err := d.lock(c.asked, false); !errors.Is(err, syscall.EIO) {
					t.Fatalf("the lock call returned %v", err)
				}

				rival := mustOpen(t, b, "file", syscall.O_RDWR)
				if mayRead, mayWrite := rival.lock(shared, false) == nil, rival.lock(exclusive, false) == nil; mayRead != (c.after != exclusive) || mayWrite != (c.after == none) {
					t.Errorf("another node gets a shared lock: %v, and an exclusive one: %v", mayRead, mayWrite)
				}
				if err := d.close(); (err != nil) != (c.restart || c.unlockFails) {
					t.Errorf("its close returned %v", err)
				}
				check(t, writer.close())
				b.expect("file", "new")
			})
		})
	}
}

func TestLostLockFailsItsDescriptorAndSendsNothing(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, a.writeFile("file", "old"))
		d := mustOpen(t, a, "file", syscall.O_RDWR)
		check(t, errors.Join(d.lock(syscall.F_WRLCK, false), d.write(0, []byte("aaa"))))
		server.ExpireLease("a")
		check(t, b.writeFile("file", "bbb"))
		a.killAndResume()
		if _, err := d.readAll(); !errors.Is(err, syscall.EIO) || !errors.Is(d.close(), syscall.EIO) {
			t.Errorf("the descriptor still works: %v", err)
		}
		a.expect("file", "bbb")
	})
}

func TestRefusedWriteIsReportedByAClose(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, _ := twoMachines(t, nfstest.Config{})
		check(t, a.writeFile("file", ""))
		server.SetCapacity(0)
		d := mustOpen(t, a, "file", syscall.O_WRONLY)
		check(t, d.write(0, []byte("text")))
		time.Sleep(3 * time.Second)
		a.killAndResume()
		if err := d.close(); !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("close returned %v, want ENOSPC", err)
		}
		a.expect("file", "")
	})
}

func TestReadAheadIsDroppedWithThePages(t *testing.T) {
	simulate(t, func(t *testing.T) {
		const size = 3 << 20
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, b.writeFile("file", string(bytes.Repeat([]byte("o"), size))))
		d := mustOpen(t, a, "file", syscall.O_RDONLY)
		for page := range uint64(100) {
			_, err := d.readPage(page)
			check(t, err)
		}
		check(t, b.writeFile("file", string(bytes.Repeat([]byte("n"), size))))
		check(t, d.lock(syscall.F_RDLCK, false))
		server.TakeCounts()
		if data, err := d.readAll(); err != nil || bytes.Count(data, []byte("n")) != size {
			t.Errorf("read %d old bytes under the lock, %v", bytes.Count(data, []byte("o")), err)
		}
		if reads := server.TakeCounts()[nfstest.OpRead]; reads > size/simPage/10 {
			t.Errorf("%d pages took %d READs", size/simPage, reads)
		}
	})
}

// futureStamp shows one file as stamped before the server's clock was set back by an hour.
type futureStamp struct{ nfs.Client }

func (c futureStamp) Lookup(ctx context.Context, dir nfs.Handle, name string) (nfs.Entry, error) {
	entry, err := c.Client.Lookup(ctx, dir, name)
	if name == "future" {
		entry.Attr.Ctime.Sec += 3600
	}
	return entry, err
}

func TestStampFromTheFutureSettlesNoOtherFile(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{ChangeFromCtime: true, ClockGranularity: time.Second})
		synctest.Wait()
		b.plugin.fs.client = futureStamp{b.plugin.fs.client}
		check(t, a.writeFile("future", ""))
		_, err := b.stat("future")
		check(t, errors.Join(err, a.writeFile("file", "old")))
		b.expect("file", "old")
		check(t, a.writeFile("file", "new"))
		b.expect("file", "new")
	})
}

func TestEmulatedFSGroupLeavesTheAttributesCached(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, _ := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.plugin.fs.ApplyGroup(t.Context(), 5), a.writeFile("file", "text")))
		_, err := a.stat("file")
		check(t, errors.Join(err, a.plugin.fs.ApplyGroup(t.Context(), 5)))
		server.TakeCounts()
		_, err = a.stat("file")
		if counts := server.TakeCounts(); err != nil || counts[nfstest.OpGetAttr] != 0 {
			t.Errorf("a stat after the same fsGroup again took %v, %v", counts, err)
		}
	})
}

func TestSweepSparesAFileThatAnIdleMountHasJustUnlinked(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server := nfstest.NewServer(nfstest.Config{})
		a := mount(t, server, "a")
		check(t, errors.Join(a.writeFile("first", "text"), a.writeFile("file", "text")))
		d := mustOpen(t, a, "first", syscall.O_RDONLY)
		check(t, errors.Join(a.unlink("first"), d.close()))
		time.Sleep(trashAbandoned + time.Minute)
		d = mustOpen(t, a, "file", syscall.O_RDONLY)
		handle, trash := a.plugin.fs.nodes.get(d.id).handle(), *a.plugin.fs.trash.dir.Load()
		listsIt := nfstest.Match(func(c nfstest.Call) bool { return c.Client == "b" && c.Op == nfstest.OpReadDir && c.Handle == trash })
		server.Intercept(nfstest.OnRequest(listsIt.Once(), func(context.Context) error { return a.unlink("file") }))
		mount(t, server, "b")
		if attr, err := server.Local().GetAttr(t.Context(), handle); attr.Nlink != 1 {
			t.Errorf("a file that a live mount has open was swept: %d links, %v", attr.Nlink, err)
		}
	})
}
