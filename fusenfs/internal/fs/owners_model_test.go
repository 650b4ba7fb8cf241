package fs

import (
	"errors"
	"flag"
	"fmt"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/model"
)

var ownerCalls = flag.Int("sim.calls", 16000, "how many calls the model test of owners makes in all")

const callsPerSeed = 500

// ownerServers take turns, by seed. Their number is odd, so that each meets every other choice.
var ownerServers = []struct {
	name   string
	config nfstest.Config
}{
	{"exact", nfstest.Config{HandlesHoldFileID: true}},
	{"v3", nfstest.Config{
		Info: nfs.Info{Version: options.V3}, HandlesHoldFileID: true, RerunWrites: true, ClockGranularity: 4 * time.Millisecond,
	}},
	{"v4.1-no-birth", nfstest.Config{
		Info: nfs.Info{Version: options.V41}, HandlesHoldFileID: true, NoBirthTimes: true, RerunWrites: true,
		ChangeFromCtime: true, ClockGranularity: 4 * time.Millisecond,
	}},
	{"v3-coarse-opaque", nfstest.Config{Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second, ClockOffset: -time.Hour}},
	{"terse-and-ahead", nfstest.Config{OmitAttrs: true, FewOperations: true, ClockOffset: time.Hour, PageEntries: 2}},
}

func TestOwnersOnThreeNodes(t *testing.T) {
	tally, calls, last := model.Tally{}, 0, *firstSeed+uint64((*ownerCalls-1)/callsPerSeed)
	for seed := *firstSeed; seed <= last; seed++ {
		server := ownerServers[seed%uint64(len(ownerServers))]
		t.Run(fmt.Sprint(server.name, "/", seed), func(t *testing.T) {
			simulate(t, func(t *testing.T) { calls += tally.Add(runOwners(t, server.config, seed)) })
		})
	}
	if t.Logf("%d calls: %v", calls, tally); calls >= 10*callsPerSeed {
		tally.ExpectVariety(t)
	}
}

func runOwners(t *testing.T, config nfstest.Config, seed uint64) []*model.Call {
	config.ReuseFileIDs, config.Squash = true, nfstest.AllSquash
	c := newCluster(t, config, seed)
	grouped := seed%2 == 0
	if grouped {
		first := mount(t, c.server, "first")
		check(t, errors.Join(first.plugin.fs.ApplyGroup(t.Context(), model.FirstGroup), first.unmount()))
	}
	for node := range model.Nodes {
		c.use(node, mount(t, c.server, fmt.Sprint("node", node)))
	}

	faults := []model.Fault{model.Restart, model.Unmount, model.CutOff, model.Slow, model.Slow, model.Evict, model.Crash, model.Fill}
	if c.random.IntN(2) == 0 {
		faults = append(faults, model.Abort, model.Abort)
	}
	c.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	runner := model.Run(t, c, model.Config{
		Seed: seed, Calls: callsPerSeed, Tick: 5 * time.Millisecond, Faults: faults, Gap: 25, Grouped: grouped, Regroup: seed%4 == 0,
		Pauses: []time.Duration{0, 0, 50 * time.Millisecond, time.Second, 2500 * time.Millisecond, 4 * time.Second, 40 * time.Second, 2 * time.Minute},
	})

	// One node stays mounted, one may unmount, and one may die for good.
	if c.random.IntN(2) == 0 {
		check(t, c.machine(1).unmount())
	}
	if time.Sleep(2 * time.Second); c.random.IntN(2) == 0 {
		c.machine(2).abort()
	}
	time.Sleep(3 * time.Second)
	backup := &cluster{t: t, server: nfstest.NewServer(config)}
	copyVolume(t, c.server.Local(), backup.server.Local(), c.random)

	runner.Survey(0)
	runner.Remount(0)
	want := runner.Survey(0)
	model.Verify(t, runner.History())
	backup.use(0, mount(t, backup.server, "restored"))
	runner.ExpectCopy(model.Survey(backup.Do, 0), want)
	return runner.History()
}
