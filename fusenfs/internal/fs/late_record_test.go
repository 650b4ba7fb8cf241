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
