package fs

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// No process lives as long as a record's lock must be left alone, so each has to learn its age from the server.
func TestLockOfARecordIsTakenOverByShortLivedProcesses(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, _ := twoMachines(t, nfstest.Config{})
		check(t, a.writeFile("first", ""))
		time.Sleep(time.Minute)
		var made, locked, takenOver atomic.Bool
		server.Intercept(func(ctx context.Context, call nfstest.Call, execute func() error) error {
			isLock := call.Op == nfstest.OpMake && strings.HasPrefix(call.Name, names.LockPrefix)
			switch {
			case call.Op == nfstest.OpCreate && call.Name == "file":
				made.Store(true)
			case call.Op == nfstest.OpWrite && made.Load() && !locked.Load():
				return nfstest.Hold(nil)(ctx) // the maker's one write without the lock
			case isLock && !locked.Swap(true):
				_ = execute()
				return nfstest.Hold(nil)(ctx)
			case isLock && strings.HasSuffix(call.Name, ".1"):
				takenOver.Store(true)
			}
			return execute()
		})
		outcome := make(chan error, 1)
		go func() { outcome <- a.writeFile("file", "") }()
		for range 60 {
			time.Sleep(time.Second)
			a.killAndResume()
		}
		if !locked.Load() || !takenOver.Load() {
			t.Errorf("the lock was made: %v, and taken over: %v", locked.Load(), takenOver.Load())
		}
		check(t, <-outcome)
	})
}
