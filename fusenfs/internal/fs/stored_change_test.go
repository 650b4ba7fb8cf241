package fs

import (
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

// On NFSv3 an open learns of a change by the ctime alone.
func TestAStoredChangeHoldsWhateverTheServerRefuses(t *testing.T) {
	for name, c := range map[string]struct {
		config  nfstest.Config
		failure error
	}{
		"no chmod":          {config: nfstest.Config{NoChmod: true}},
		"no SETATTR at all": {failure: nfs.ErrAccess},
		"an I/O error":      {failure: nfs.ErrIO},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				c.config.Info.Version = options.V3
				server, a, b := twoMachines(t, c.config)
				check(t, errors.Join(a.writeFile("file", "text"), a.chown("file", 1, 1)))
				time.Sleep(time.Minute)
				user, done := b.as(model.Users[1])
				defer done()
				user.expect("file", "text")

				if c.failure != nil {
					defer server.Intercept(nfstest.OnRequest(nfstest.Calls("", nfstest.OpSetAttr), nfstest.Fail(c.failure)))()
				}
				began := time.Now()
				check(t, a.chmod("file", 0o600))
				if _, err := user.readFile("file"); !errors.Is(err, syscall.EACCES) {
					t.Errorf("after a chmod, another node's open returned %v", err)
				}
				check(t, a.chown("file", model.Users[1].UID, 1))
				user.expect("file", "text")
				if took := time.Since(began); c.failure == nil && took > time.Second {
					t.Errorf("the changes waited %v for caches to expire", took)
				}
			})
		})
	}
}

func TestOwnersOnThreeNodesWithScatteredFileIDs(t *testing.T) {
	calls, kinds := 0, uint64(len(ownerServers))
	for run := range *seeds * kinds {
		// The name has the -sim.seed that repeats the run.
		server, seed := ownerServers[run%kinds], *firstSeed+run
		t.Run(fmt.Sprint(server.name, "/", seed-run%kinds), func(t *testing.T) {
			server.config.ScatterFileIDs = true
			simulate(t, func(t *testing.T) { calls += model.Tally{}.Add(runOwners(t, server.config, seed)) })
		})
	}
	t.Log(calls, "calls")
}
