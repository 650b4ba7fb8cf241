package fs

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/model"
)

func TestRemovalInAStickyDirectoryChecksTheNameAgainAfterAWait(t *testing.T) {
	for name, remove := range map[string]func(*machine) error{
		"rmdir":  func(m *machine) error { return m.rmdir("tmp/name") },
		"rename": func(m *machine) error { return m.rename("tmp/mine", "tmp/name") },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
				owner, _ := b.as(model.Users[1])
				other, _ := b.as(model.Users[2])
				check(t, errors.Join(b.mkdir("tmp", 0o1777), owner.mkdir("tmp/mine", 0o755), other.mkdir("tmp/theirs", 0o755), owner.mkdir("tmp/name", 0o755)))
				// The first lookup is the kernel's, and the second the check. A wait for the owner has the effect of its late answer.
				lookups, swapped := 0, false
				server.Intercept(func(_ context.Context, call nfstest.Call, execute func() error) error {
					err := execute()
					if call.Client != "a" || call.Name != "name" {
						return err
					}
					if lookups++; lookups == 2 {
						time.Sleep(time.Second)
						swapped = errors.Join(b.rename("tmp/name", "tmp/aside"), b.rename("tmp/theirs", "tmp/name")) == nil
					}
					return err
				})
				caller, _ := a.as(model.Users[1])
				if err := remove(caller); !swapped || !errors.Is(err, syscall.EPERM) {
					t.Errorf("the names were swapped: %v; the call returned %v", swapped, err)
				}
				if attr, err := mount(t, server, "third").stat("tmp/name"); err != nil || attr.Uid != model.Users[2].UID {
					t.Errorf("the directory's owner is %d, %v; want %d", attr.Uid, err, model.Users[2].UID)
				}
			})
		})
	}
}
