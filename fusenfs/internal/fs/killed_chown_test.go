package fs

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/test/model"
)

// Whichever write the kill follows, the holder's next open must agree with a node that has cached nothing.
func TestAKilledChangeOfOwnerLeavesNoDelegation(t *testing.T) {
	for name, c := range map[string]struct {
		mode     uint32
		noRecord bool
		change   func(*machine) error
	}{
		"chown":                  {0o600, false, func(m *machine) error { return m.chown("file", 2000, 2000) }},
		"chmod":                  {0o600, false, func(m *machine) error { return m.chmod("file", 0o200) }},
		"chown of a program":     {0o4700, false, func(m *machine) error { return m.chown("file", 2000, 2000) }},
		"with another real mode": {0o660, true, func(m *machine) error { return m.chown("file", 2000, 2000) }},
		"the first record":       {0o600, true, func(m *machine) error { return m.chown("file", 2000, 2000) }},
	} {
		t.Run(name, func(t *testing.T) {
			var tookEffect bool
			for writes := 1; writes <= 3; writes++ {
				simulate(t, func(t *testing.T) {
					server, holder, changer := twoMachines(t, delegatingServer)
					time.Sleep(2 * time.Minute) // until the new volume's first walk is done
					if c.noRecord {
						check(t, changer.chown("", 1000, 1000)) // a file from outside is its directory's owner's
						local := server.Local()
						root, err := local.Root(t.Context())
						check(t, err)
						made, err := local.Create(t.Context(), root.Handle, "file", nfs.SetAttr{Mode: &c.mode})
						check(t, err)
						local.Close(made.File())
					} else {
						check(t, errors.Join(changer.writeFile("file", "text"), changer.chown("file", 1000, 1000), changer.chmod("file", c.mode)))
					}
					time.Sleep(6 * time.Second)
					user := model.User{UID: 1000, GID: 1000}
					reader, done := holder.as(user)
					defer done()
					if !isDelegated(server, reader, "file") {
						t.Fatal("the file is not delegated")
					}

					left := writes
					server.Intercept(nfstest.OnReply(nfstest.Calls(changer.config.ClientName, nfstest.OpWrite), func(ctx context.Context) error {
						if left--; left > 0 {
							return nil
						}
						return nfstest.Hold(nil)(ctx)
					}))
					go func() { _ = c.change(changer) }()
					time.Sleep(100 * time.Millisecond)
					changer.abort()
					synctest.Wait()

					_, got := reader.readFile("file")
					fresh, done := mount(t, server, "fresh").as(user)
					defer done()
					_, want := fresh.readFile("file")
					if tookEffect = tookEffect || errors.Is(want, syscall.EACCES); !errors.Is(got, want) {
						t.Errorf("after %d writes the holder's open gave %v, and another node's %v", writes, got, want)
					}
				})
			}
			if !tookEffect {
				t.Error("the change never took effect")
			}
		})
	}
}
