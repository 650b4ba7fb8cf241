package fs

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

// lockManagerAway is an outage in which files can still be made.
type lockManagerAway struct{ nfs.Client }

func (lockManagerAway) Outage() error { return errors.New("the lock manager does not answer") }

func TestOutageKeepsNoCachesOfForgottenFiles(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, _ := twoMachines(t, nfstest.Config{})
		fs := a.plugin.fs
		synctest.Wait() // so that nothing reads the client meanwhile
		fs.client = lockManagerAway{fs.client}
		for i := range 200 {
			check(t, errors.Join(a.writeFile(fmt.Sprint(i), ""), a.unlink(fmt.Sprint(i))))
		}
		time.Sleep(time.Hour)
		if left := len(fs.janitor.watched()); left > 10 {
			t.Errorf("%d caches are left an hour after their files were removed", left)
		}
	})
}
