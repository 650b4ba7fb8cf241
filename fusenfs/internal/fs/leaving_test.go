package fs

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
)

func TestLingeringWritesOnlyToAnUnchangedFile(t *testing.T) {
	const piece = 4096
	head, tail := strings.Repeat("h", piece), strings.Repeat("t", 2*piece)
	// landLate does what a frozen server does, on waking, with a write that had reached it.
	landLate := func(t *testing.T, b *machine) {
		check(t, b.with("file", syscall.O_WRONLY, func(d *descriptor) error { return d.write(piece, []byte(tail[:piece])) }))
	}
	for name, c := range map[string]struct {
		meanwhile func(*testing.T, *machine)
		want      string
	}{
		"nothing happens":     {func(*testing.T, *machine) {}, head + tail},
		"the server crashes":  {func(_ *testing.T, b *machine) { b.server.Crash() }, head + tail},
		"our own write lands": {landLate, head + tail},
		"another node writes": {func(t *testing.T, b *machine) { check(t, b.writeFile("file", "new")) }, "new" + head[3:]},
		"another node truncates": {func(t *testing.T, b *machine) {
			check(t, b.with("file", syscall.O_WRONLY, func(d *descriptor) error { return d.truncate(0) }))
		}, ""},
		"our write lands and another node appends": {func(t *testing.T, b *machine) {
			landLate(t, b)
			check(t, b.with("file", syscall.O_WRONLY|syscall.O_APPEND, func(d *descriptor) error { return d.write(0, []byte("new")) }))
		}, head + tail[:piece] + "new"},
	} {
		for _, restart := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				simulate(t, func(t *testing.T) {
					server, a, b := twoMachines(t, nfstest.Config{ClockOffset: -time.Hour, Info: nfs.Info{MaxWrite: piece}})
					d := mustOpen(t, a, "file", syscall.O_WRONLY|syscall.O_CREAT)
					check(t, d.write(0, []byte(head)))
					time.Sleep(10 * time.Second) // it is committed by then
					server.Disconnect("a")
					check(t, d.write(piece, []byte(tail)))
					time.Sleep(3 * time.Second)

					lingered := make(chan error, 2)
					linger := func(fs *FS) { lingered <- fs.Linger(context.Background(), time.Minute, func() {}) }
					go linger(a.plugin.fs)
					if time.Sleep(time.Second); restart {
						a.killAndResume()
						go linger(a.plugin.fs)
					}
					c.meanwhile(t, b)
					server.Reconnect("a")
					err := errors.Join(<-lingered, a.unmount())
					if saved := c.want == head+tail; saved != (err == nil) {
						t.Errorf("the unmount returned %v", err)
					}
					b.expect("file", c.want)
				})
			})
		}
	}
}

func startLinger(a *machine) (wait func() error) {
	done, fs := make(chan error, 1), a.plugin.fs
	go func() { done <- fs.Linger(context.Background(), time.Hour, func() {}) }()
	time.Sleep(time.Second)
	return func() error { <-done; return a.unmount() }
}

func TestDataThatACrashLostIsNotSentOverANewerWrite(t *testing.T) {
	for _, version := range []options.Version{options.V3, options.V41} {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: version}})
				d := mustOpen(t, a, "file", syscall.O_WRONLY|syscall.O_CREAT)
				check(t, d.write(0, []byte("stale")))
				time.Sleep(3 * time.Second) // sent, not committed
				server.Disconnect("a")
				time.Sleep(10 * time.Second)
				wait := startLinger(a)
				server.Crash()
				time.Sleep(time.Minute)
				check(t, b.writeFile("file", "NEWER"))
				time.Sleep(time.Minute)
				server.Reconnect("a")
				if wait() == nil {
					t.Error("the loss is not reported")
				}
				b.expect("file", "NEWER")
			})
		})
	}
}

func TestRestartHalfwayThroughSavingLosesNothing(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{MaxWrite: 4096}})
		d := mustOpen(t, a, "file", syscall.O_WRONLY|syscall.O_CREAT)
		time.Sleep(10 * time.Second)
		server.Disconnect("a")
		data := strings.Repeat("x", 3*4096)
		check(t, d.write(0, []byte(data)))
		time.Sleep(10 * time.Second)
		startLinger(a)
		// Concurrent writes run in any order: the first is still on its way at the restart.
		remove := server.Intercept(nfstest.OnRequest(func(c nfstest.Call) bool { return c.Op == nfstest.OpWrite && c.Offset == 0 }, nfstest.Hold(nil)))
		server.Reconnect("a")
		time.Sleep(time.Second)
		remove()
		a.killAndResume()
		check(t, startLinger(a)())
		if got, _ := b.readFile("file"); string(got) != data {
			t.Errorf("%d of %d bytes are right, in a file of %d", strings.Count(string(got), "x"), len(data), len(got))
		}
	})
}

func TestDesertedFileIsCheckedWhileTheVolumeStaysMounted(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		d := mustOpen(t, a, "file", syscall.O_WRONLY|syscall.O_CREAT)
		server.Disconnect("a")
		check(t, d.write(0, []byte("stale")))
		time.Sleep(10 * time.Second)
		a.plugin.fs.Release(nil, &fuse.ReleaseIn{Fh: d.fh})
		time.Sleep(time.Minute)
		check(t, b.writeFile("file", "NEWER"))
		server.Reconnect("a")

		next := mustOpen(t, a, "file", syscall.O_WRONLY|syscall.O_APPEND)
		if err := next.write(0, []byte(" and more")); !errors.Is(err, syscall.EIO) {
			t.Errorf("the next writer was told %v of the loss", err)
		}
		check(t, errors.Join(next.write(0, []byte(" and more")), next.close()))
		b.expect("file", "NEWER and more")
	})
}

func TestSlowServerIsNotTakenForAnotherWriter(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, a.writeFile("file", "........"))
		d := mustOpen(t, a, "file", syscall.O_WRONLY)
		thaw := make(chan struct{})
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite).Once(), nfstest.Hold(thaw)))
		check(t, d.write(0, []byte("AA")))
		time.Sleep(3 * time.Second)
		server.Disconnect("a")
		check(t, d.write(4, []byte("BB")))
		time.Sleep(10 * time.Second)
		wait := startLinger(a)
		close(thaw)
		time.Sleep(time.Second)
		server.Reconnect("a")
		check(t, wait())
		b.expect("file", "AA..BB..")
	})
}
