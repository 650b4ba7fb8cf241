package model_test

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/model"
)

var (
	firstSeed = flag.Uint64("model.seed", 1, "the first seed")
	seeds     = flag.Uint64("model.seeds", 1, "how many runs each server gets")
)

func TestMain(m *testing.M) { lab.Main(m) }

const diskSize = 32 << 20

func verify(t *testing.T, runner *model.Runner) {
	t.Helper()
	tally := model.Tally{}
	t.Logf("%d calls: %v", tally.Add(runner.History()), tally)
	tally.ExpectVariety(t)
	model.Verify(t, runner.History())
}

// Linux's own filesystem breaks no rule, so this finds what the checker has wrong about it.
func TestCheckerAcceptsALocalDisk(t *testing.T) {
	t.Parallel()
	disk, ns := lab.NewDisk(t, diskSize), lab.NewNamespace(t)
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			c, dir := &users{t: t}, filepath.Join(disk.Dir, fmt.Sprint(seed))
			plant(t, dir, func(id uint32) uint32 { return lab.FirstHostID + id })
			for node := range model.Nodes {
				c.enter(node, ns, dir)
			}
			verify(t, model.Run(t, c, model.Config{Seed: seed, Calls: 3000, Tick: 200 * time.Microsecond, Pauses: []time.Duration{0}}))
		})
	}
}

// plant makes the volume that a model.Cluster starts with.
func plant(t *testing.T, dir string, onDisk func(id uint32) uint32) {
	own := func(p string, o model.Owner) {
		p = filepath.Join(dir, p)
		lab.Check(t, errors.Join(os.Chown(p, int(onDisk(o.UID)), int(onDisk(o.GID))), syscall.Chmod(p, o.Mode)))
	}
	lab.Check(t, os.MkdirAll(filepath.Join(dir, model.Outside), 0o777))
	own(".", model.Owner{Mode: 0o777})
	own(model.Outside, model.Owner{Mode: 0o777})
	for _, p := range model.PlantedFiles() {
		lab.Check(t, os.WriteFile(filepath.Join(dir, p.Path), []byte(p.Path), 0o600))
		own(p.Path, p.Owner)
	}
	lab.Run(t, "sync", "--file-system", dir)
}
