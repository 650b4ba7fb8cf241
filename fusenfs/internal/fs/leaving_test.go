package fs

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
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
