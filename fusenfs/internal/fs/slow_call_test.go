package fs

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/model"
)

// In these tests one call is slow, and others pass it. A copy must still give the name's file its owner.

func expectOwnerInCopy(t *testing.T, server *nfstest.Server, p string, want uint32) {
	t.Helper()
	if uid := ownerInCopy(t, server, p); uid != want {
		t.Errorf("the owner of the copy of %s is %d; want %d", p, uid, want)
	}
}

func TestLateAnswerToARemovalDoesNotHideTheNextFile(t *testing.T) {
	for op, take := range takingAName {
		t.Run(string(op), func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{OmitAttrs: true})
				check(t, errors.Join(a.mkdir("dir", 0o777), a.writeFile("dir/name", ""), a.chown("dir/name", 2, 2)))
				time.Sleep(2 * time.Minute)
				server.Intercept(nfstest.OnReply(nfstest.Calls("a", op).Once(), func(ctx context.Context) error {
					err := errors.Join(b.writeFile("dir/name", ""), b.chown("dir/name", 1, 1), nfstest.Sleep(ctx, time.Minute))
					if op == nfstest.OpRename {
						err = errors.Join(err, b.chmod("dir/other", 0o600)) // so that its ctime does not tell when it moved
					}
					return err
				}))
				check(t, errors.Join(take(a), a.unmount(), b.unmount()))
				expectOwnerInCopy(t, server, "dir/name", 1)
			})
		})
	}
}

func TestRenameNoticesAnotherSourceThoughAStatHasSeenTheDirectoryChange(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}})
		check(t, errors.Join(a.mkdir("dir", 0o777), a.writeFile("dir/source", ""), a.chown("dir/source", 2, 2)))
		check(t, errors.Join(b.writeFile("other", ""), b.chown("other", 1, 1)))
		time.Sleep(2*time.Minute + time.Millisecond)
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(ctx context.Context) error {
			err := errors.Join(b.rename("other", "dir/source"), nfstest.Sleep(ctx, 5*time.Second))
			_, statErr := a.stat("dir")
			return errors.Join(err, statErr)
		}))
		check(t, errors.Join(a.rename("dir/source", "dir/name"), a.unmount(), b.unmount()))
		expectOwnerInCopy(t, server, "dir/name", 1)
	})
}

func TestTieWaitsForTheNodesOwnEntries(t *testing.T) {
	for name, trouble := range map[string]func(context.Context, time.Time) error{
		"slow": func(ctx context.Context, until time.Time) error { return nfstest.Sleep(ctx, time.Until(until)) },
		"full": func(context.Context, time.Time) error { return nfs.ErrNoSpc },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, _ := tieOverAVisitor(t)
				until := time.Now().Add(10 * time.Second)
				writes := func(c nfstest.Call) bool { return nfstest.Calls("a", nfstest.OpWrite)(c) && time.Now().Before(until) }
				server.Intercept(nfstest.OnRequest(writes, func(ctx context.Context) error { return trouble(ctx, until) }))
				time.Sleep(20 * time.Second)
				expectOwnerInCopy(t, server, "dir/name", 1)
			})
		})
	}
}

func TestTieDoesNotHoldUpAnUnmountOfAFullShare(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a := tieOverAVisitor(t)
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite), nfstest.Fail(nfs.ErrNoSpc)))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := a.plugin.fs.Shutdown(ctx); ctx.Err() != nil {
			t.Errorf("the unmount took a minute, and returned %v", err)
		}
	})
}

// tieOverAVisitor has a removal hit a visitor to dir/name, and be written down for user 1's file, which then comes back.
func tieOverAVisitor(t *testing.T) (*nfstest.Server, *machine) {
	server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
	check(t, a.mkdir("dir", 0o777))
	time.Sleep(time.Until(time.Now().Add(2 * time.Minute).Truncate(time.Second)))
	check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 1, 1)))
	server.Intercept(nfstest.OnRequest(nfstest.Calls("b", nfstest.OpRemove).Once(), func(context.Context) error {
		return errors.Join(a.rename("dir/name", "dir/aside"), a.writeFile("dir/name", ""), a.chown("dir/name", 2, 2))
	}))
	check(t, errors.Join(b.unlink("dir/name"), a.rename("dir/aside", "dir/name")))
	return server, a
}

func TestCopyKnowsAFileWhoseCreateWasHeldUpWhileAnotherHadItsName(t *testing.T) {
	onEachVersion(t, 0, func(t *testing.T, server *nfstest.Server, a, b *machine) {
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpCreate).Once(), func(ctx context.Context) error {
			err := errors.Join(nfstest.Sleep(ctx, 20*time.Second), b.rename("b", "dir/name"), nfstest.Sleep(ctx, 2*time.Second), b.rename("dir/name", "b"))
			b.abort() // before it has written that the file left
			return err
		}))
		user, done := a.as(model.Users[1])
		defer done()
		check(t, user.writeFile("dir/name", ""))
		time.Sleep(5 * time.Second)
		expectOwnerInCopy(t, server, "dir/name", user.user.UID)
	})
}

func TestLateAnswerToAnExclusiveRenameDoesNotHideTheNextFile(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{OmitAttrs: true})
		check(t, errors.Join(a.writeFile("source", ""), a.chown("source", 2, 2)))
		time.Sleep(2 * time.Minute)
		server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpLink).Once(), func(ctx context.Context) error {
			return errors.Join(b.rename("name", "taken"), b.writeFile("name", ""), b.chown("name", 1, 1), nfstest.Sleep(ctx, 20*time.Second))
		}))
		_, err := a.stat("source")
		check(t, errors.Join(err, tell(a, fuse.FUSE_ROOT_ID, func(fs *FS, header fuse.InHeader) fuse.Status {
			return fs.Rename(nil, &fuse.RenameIn{InHeader: header, Newdir: fuse.FUSE_ROOT_ID, Flags: unix.RENAME_NOREPLACE}, "source", "name")
		})))
		check(t, errors.Join(a.unmount(), b.unmount()))
		expectOwnerInCopy(t, server, "name", 1)
	})
}
