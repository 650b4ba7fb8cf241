package fs

import (
	"bytes"
	"errors"
	"syscall"
	"testing"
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
			file := b.plugin.fs.nodes.get(b.dentries["file"].node).handle()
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

func TestLockWhoseAttributesCannotBeFetched(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, a.writeFile("log", "1"))
		d := mustOpen(t, a, "log", syscall.O_RDWR|syscall.O_APPEND)
		_, err := d.readAll()
		check(t, errors.Join(err, b.writeFile("log", "one two ")))

		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpGetAttr).Once(), nfstest.Fail(nfs.ErrIO)))
		err = d.lock(syscall.F_WRLCK, false)
		other := mustOpen(t, b, "log", syscall.O_RDWR)
		if held := errors.Is(other.lock(syscall.F_WRLCK, false), syscall.EAGAIN); held != (err == nil) {
			t.Fatalf("the lock call returned %v, and whether it holds the lock is %v", err, held)
		}
		check(t, errors.Join(d.write(0, []byte("three ")), d.write(0, []byte("four")), d.close()))
		a.expect("log", "one two three four")
	})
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
