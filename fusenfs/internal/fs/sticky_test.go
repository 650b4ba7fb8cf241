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

func TestRenameToAFreeNameInAStickyDirectoryChecksItAgainAfterAWait(t *testing.T) {
	stuck := func(server *nfstest.Server, on func(nfstest.Match, func(context.Context) error) nfstest.Hook, match nfstest.Match) <-chan struct{} {
		reached := make(chan struct{})
		server.Intercept(on(match.Once(), func(ctx context.Context) error {
			close(reached)
			return nfstest.Hold(nil)(ctx)
		}))
		return reached
	}
	// Each makes tmp/mine, and has its rename wait. The result ends that wait.
	for name, hinder := range map[string]func(*testing.T, *nfstest.Server, *machine) (end func()){
		"for a restart": func(t *testing.T, server *nfstest.Server, a *machine) func() {
			caller, _ := a.as(model.Users[1])
			check(t, caller.writeFile("tmp/mine", "mine"))
			stuck(server, nfstest.OnRequest, nfstest.Calls("a", nfstest.OpRename))
			return a.killAndResume
		},
		"for a dead maker": func(t *testing.T, server *nfstest.Server, _ *machine) func() {
			c := mount(t, server, "c")
			check(t, c.writeFile("c", ""))
			maker, _ := c.as(model.Users[1])
			made := stuck(server, nfstest.OnReply, func(c nfstest.Call) bool { return c.Op == nfstest.OpCreate && c.Name == "mine" })
			go func() { _ = maker.writeFile("tmp/mine", "") }()
			<-made
			c.abort()
			return func() {}
		},
	} {
		for _, version := range []options.Version{options.V3, options.V42} {
			t.Run(fmt.Sprint(name, " on ", version), func(t *testing.T) {
				simulate(t, func(t *testing.T) {
					server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: version}})
					check(t, a.mkdir("tmp", 0o1777))
					time.Sleep(2 * time.Minute)
					end, outcome := hinder(t, server, a), make(chan error, 1)
					caller, _ := a.as(model.Users[1])
					go func() { outcome <- caller.rename("tmp/mine", "tmp/name") }()
					time.Sleep(20 * time.Second)
					other, _ := b.as(model.Users[2])
					check(t, other.writeFile("tmp/name", "theirs"))
					end()
					if err := <-outcome; !errors.Is(err, syscall.EPERM) {
						t.Errorf("the rename returned %v", err)
					}
					mount(t, server, "third").expect("tmp/name", "theirs")
				})
			})
		}
	}
}

// The first try is sent back, so the kernel applies the rule to what the second one's lookups show it.
func TestSecondTryInAStickyDirectoryGoesByThePresentOwner(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		caller, _ := a.as(model.Users[1])
		check(t, errors.Join(a.mkdir("tmp", 0o1777), caller.writeFile("file", "given away")))
		time.Sleep(time.Minute)
		_, err := caller.stat("file")
		check(t, errors.Join(err, b.chown("file", model.Users[2].UID, 0), b.rename("file", "tmp/name"), b.writeFile("file", "")))
		if err := caller.rename("file", "tmp/name"); !errors.Is(err, syscall.EPERM) {
			t.Errorf("the rename returned %v", err)
		}
		mount(t, server, "third").expect("tmp/name", "given away")
	})
}

func TestRemovalIsNotRefusedByAnOwnerWhoseUpdateANoticeOvertakes(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.mkdir("tmp", 0o1777), a.writeFile("tmp/file", "")))
		file, err := a.resolve("tmp/file", false)
		check(t, errors.Join(err, b.chown("tmp/file", model.Users[1].UID, 1)))
		var looksUp nfstest.Match = func(call nfstest.Call) bool { return call.Name == "file" }
		server.Intercept(nfstest.OnRequest(looksUp.Once(), func(ctx context.Context) error {
			a.plugin.fs.nodes.get(file.id).invalidateAttr() // as for another thread's open
			return nfstest.Sleep(ctx, time.Millisecond)
		}))
		user, done := a.as(model.Users[1])
		defer done()
		check(t, user.unlink("tmp/file"))
	})
}
