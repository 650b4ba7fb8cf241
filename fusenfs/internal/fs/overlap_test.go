package fs

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/test/model"
)

// These tests have one node act on a file that it has cached, just after another node has changed it.

func TestChownKeepsAnotherNodesChmod(t *testing.T) {
	for _, before := range []uint32{0o4755, 0o644} {
		simulate(t, func(t *testing.T) {
			server, a, b := twoMachines(t, nfstest.Config{})
			check(t, errors.Join(a.writeFile("file", "secret"), a.chmod("file", before)))
			time.Sleep(time.Minute)
			_, err := b.stat("file")
			check(t, errors.Join(err, a.chmod("file", 0o600), b.chown("file", 5, 5)))
			time.Sleep(time.Minute)

			shown, err := a.stat("file")
			check(t, err)
			root, err := server.Local().Root(t.Context())
			check(t, err)
			stored, err := server.Local().Lookup(t.Context(), root.Handle, "file")
			check(t, err)
			if shown.Uid != 5 || shown.Mode&0o7777 != 0o600 || stored.Attr.Mode != 0o600 {
				t.Errorf("a file that was %o has uid %d and mode %o, and %o on the server", before, shown.Uid, shown.Mode, stored.Attr.Mode)
			}
		})
	}
}

func TestOpenIsRefusedByAnotherNodesChmodWhileThisNodeChowns(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "secret"), b.writeFile("other", "")))
		time.Sleep(time.Minute)
		_, err := b.stat("file")
		check(t, errors.Join(err, a.chmod("file", 0o600)))

		defer server.Intercept(nfstest.OnReply(nfstest.Calls("b", nfstest.OpOpen).Once(), func(context.Context) error {
			return b.chown("file", model.Keep, 0)
		}))()
		user, done := b.as(model.Users[1])
		defer done()
		if text, err := user.readFile("file"); !errors.Is(err, syscall.EACCES) {
			t.Errorf("another user read %q, %v", text, err)
		}
	})
}

func TestFailedRenameLeavesAnOpenTargetItsLink(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("target", ""), a.writeFile("source", "")))
		d := mustOpen(t, a, "target", syscall.O_RDONLY)
		check(t, b.rename("source", "aside"))
		if err := a.rename("source", "target"); !errors.Is(err, syscall.ENOENT) {
			t.Errorf("a rename of a name that has gone returned %v", err)
		}
		time.Sleep(time.Minute)
		if attr, err := a.getattr(d.inode, 0); err != nil || attr.Nlink != 1 {
			t.Errorf("the target has %d links, %v", attr.Nlink, err)
		}
		check(t, d.close())
	})
}
