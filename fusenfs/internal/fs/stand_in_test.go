package fs

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/model"
)

// withInbox has two directories that show as the user's: "inbox" really is, and "done" is the server identity's alone.
func withInbox(t *testing.T, gid, mode uint32, test func(t *testing.T, server *nfstest.Server, user, b *machine)) {
	for _, version := range []options.Version{options.V3, options.V42} {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: version}, Squash: nfstest.RootSquash})
				uid := model.Users[1].UID
				inbox := nfs.Object{Type: nfs.Directory, Set: nfs.SetAttr{UID: &uid, GID: &gid, Mode: &mode}}
				_, err := server.Local().Make(t.Context(), handleOnServer(t, server, "."), "inbox", inbox)
				user, done := a.as(model.Users[1])
				defer done()
				check(t, errors.Join(err, a.mkdir("done", 0o700), a.chown("done", uid, uid), user.writeFile("inbox/job", "")))
				time.Sleep(time.Minute)
				test(t, server, user, b)
			})
		})
	}
}

func TestRenameOfAReplacedFileWorksWhereAGroupLetsTheServerIdentityIn(t *testing.T) {
	withInbox(t, nfstest.Nobody, 0o770, func(t *testing.T, _ *nfstest.Server, user, b *machine) {
		_, err := user.stat("inbox/job")
		check(t, errors.Join(err, b.writeFile("inbox/new", ""), b.rename("inbox/new", "inbox/job")))
		check(t, user.rename("inbox/job", "done/job"))
	})
}

func TestRenameGivesEXDEVIfNeitherIdentityMayCheckBothNames(t *testing.T) {
	withInbox(t, 0, 0o700, func(t *testing.T, _ *nfstest.Server, user, _ *machine) {
		check(t, user.writeFile("done/job", ""))
		for _, move := range [][2]string{{"inbox/job", "done/job"}, {"done/job", "inbox/job"}} {
			if err := user.rename(move[0], move[1]); !errors.Is(err, syscall.EXDEV) {
				t.Errorf("the rename %q returned %v; want EXDEV", move, err)
			}
		}
	})
}

func TestExclusiveRenameOfAFileThatMayNotBeLinkedFallsBackToAPlainOne(t *testing.T) {
	withInbox(t, 0, 0o777, func(t *testing.T, server *nfstest.Server, user, _ *machine) {
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpLink), func(context.Context) error { return nfs.ErrPerm }))
		from, fromErr := user.resolve("inbox", false)
		to, toErr := user.resolve("done", false)
		_, err := user.stat("inbox/job")
		check(t, errors.Join(fromErr, toErr, err))
		err = tell(user, from.id, func(fs *FS, header fuse.InHeader) fuse.Status {
			return fs.Rename(nil, &fuse.RenameIn{InHeader: header, Newdir: to.id, Flags: unix.RENAME_NOREPLACE}, "job", "job")
		})
		if !errors.Is(err, syscall.EINVAL) {
			t.Errorf("the exclusive rename returned %v; want EINVAL", err)
		}
		check(t, user.rename("inbox/job", "done/job"))
	})
}
