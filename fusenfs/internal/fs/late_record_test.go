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

func TestCopyHasTheChownOfAFileWhoseRecordWasWithdrawn(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true, HandlesHoldFileID: true})
		check(t, a.writeFile("old", ""))
		time.Sleep(time.Minute)
		// a's chmod lands on the record of the next file with that id, so a withdraws it.
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite).Once(), func(context.Context) error {
			return errors.Join(b.unlink("old"), b.writeFile("file", ""))
		}))
		check(t, a.chmod("old", 0o600))
		time.Sleep(10 * time.Second)
		check(t, b.chown("file", 7, 7))
		b.abort()
		if uid := ownerInCopy(t, server, "file"); uid != 7 {
			t.Errorf("the copy gives the file to %d, want 7", uid)
		}
	})
}

func TestFirstRecordOfAFileFromOutsideIsWithdrawnIfItLandsLate(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V3}, ReuseFileIDs: true})
		check(t, errors.Join(a.writeFile("a", ""), b.writeFile("b", ""), b.chmod(".", 0o777)))
		local := server.Local()
		made, err := local.Create(t.Context(), handleOnServer(t, server, "."), "file", nfs.SetAttr{Mode: new(uint32(0o644))})
		check(t, err)
		local.Close(made.File())
		time.Sleep(2 * time.Minute)
		user, _ := b.as(model.Users[1])
		var locked bool
		var writesRecord nfstest.Match = func(call nfstest.Call) bool {
			locked = locked || call.Client == "a" && call.Op == nfstest.OpMake
			return locked && call.Client == "a" && call.Op == nfstest.OpWrite
		}
		server.Intercept(nfstest.OnRequest(writesRecord.Once(), func(context.Context) error {
			return errors.Join(b.unlink("file"), user.writeFile("file", ""))
		}))
		check(t, a.chown("file", 7, 7))
		time.Sleep(30 * time.Second)
		mount(t, server, "third").expectOwner("file", user.user.UID, 0o644)
	})
}

func TestCopyDoesNotFollowARenameThatWasRefusedJustBeforeItsNodeDied(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(b.mkdir("full", 0o777), b.writeFile("full/file", ""), b.chown("full", 7, 7), b.mkdir("dir", 0o777)))
		time.Sleep(time.Minute)
		if err := a.rename("dir", "full"); !errors.Is(err, syscall.ENOTEMPTY) {
			t.Fatalf("the rename returned %v", err)
		}
		a.abort()
		_, err := server.Local().RemoveDir(t.Context(), handleOnServer(t, server, "."), "dir") // which leaves no tombstone
		check(t, err)
		if uid := ownerInCopy(t, server, "full"); uid != 7 {
			t.Errorf("the copy gives the directory to %d, want 7", uid)
		}
	})
}
