package fs

import (
	"context"
	"errors"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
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
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second})
		check(t, a.mkdir("dir", 0o777))
		time.Sleep(time.Until(time.Now().Add(2 * time.Minute).Truncate(time.Second)))
		check(t, errors.Join(a.writeFile("dir/name", ""), a.chown("dir/name", 1, 1)))
		// The removal hits a visitor, and is written down for the file that then comes back.
		server.Intercept(nfstest.OnRequest(nfstest.Calls("b", nfstest.OpRemove).Once(), func(context.Context) error {
			return errors.Join(a.rename("dir/name", "dir/aside"), a.writeFile("dir/name", ""), a.chown("dir/name", 2, 2))
		}))
		check(t, errors.Join(b.unlink("dir/name"), a.rename("dir/aside", "dir/name")))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite).Once(), func(ctx context.Context) error {
			return nfstest.Sleep(ctx, 10*time.Second)
		}))
		time.Sleep(20 * time.Second)
		expectOwnerInCopy(t, server, "dir/name", 1)
	})
}
