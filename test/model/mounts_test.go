package model_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/model"
)

// share is a volume on a running server.
type share struct {
	source, dir string
	identity    uint32 // the server identity's uid and gid on the disk
	crash       func()
}

func onGanesha(t *testing.T) share {
	// With no grace period a crash takes no time.
	g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true, DiskSize: diskSize})
	return share{g.Source(lab.AllSquash + "/volume"), g.Path(lab.AllSquash, "volume"), 65534, g.Crash}
}

func onBuiltin(t *testing.T) share {
	b := lab.StartBuiltin(t, lab.BuiltinConfig{DiskSize: diskSize, Flags: []string{"--lease", "5s"}})
	return share{b.Source("/volume"), filepath.Join(b.Dir, "volume"), lab.BuiltinUID, b.Crash}
}

func TestOwnersOnThreeMounts(t *testing.T) {
	for i, server := range []struct {
		name, options string
		start         func(*testing.T) share
	}{
		{"ganesha-3", "vers=3", onGanesha},
		{"ganesha-4.1", "vers=4.1", onGanesha},
		{"builtin", "vers=4.2", onBuiltin},
	} {
		t.Run(server.name, func(t *testing.T) {
			t.Parallel()
			for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
				t.Run(fmt.Sprint(seed), func(t *testing.T) {
					runOnMounts(t, server.start(t), server.options, model.Config{
						Seed: 3*seed + uint64(i), Calls: 1500, Tick: 2 * time.Millisecond, Grouped: (seed+uint64(i))%2 == 0,
						Faults: []model.Fault{model.Restart, model.Abort, model.Fill, model.Restart, model.Crash, model.Abort, model.Unmount},
						Gap:    120, Pauses: []time.Duration{0, 0, 0, 100 * time.Millisecond}, Late: time.Second, Forgetful: true,
					})
				})
			}
		})
	}
}

func runOnMounts(t *testing.T, s share, options string, config model.Config) {
	plant(t, s.dir, func(id uint32) uint32 { return cmp.Or(id, s.identity) })
	c := &cluster{users: users{t: t}, share: s}
	for node := range model.Nodes {
		ns := lab.NewNamespace(t)
		if node == 0 && config.Grouped {
			// Only the node plugin applies an fsGroup to a mounted volume.
			ns.Sh(t, `printf 'fusenfs owners 1\nfsgroup %s\nend\n' "$4" | "$1" owners import --partial -o "$2" "$3"`,
				lab.Binary(t), options, s.source, fmt.Sprint(model.FirstGroup))
		}
		c.mounts[node] = ns.MountHeld(t, s.source, options)
		c.enter(node, ns, c.mounts[node].Dir)
	}
	runner := model.Run(t, c, config)
	runner.Survey(0)
	runner.Remount(1)
	runner.Survey(1)
	verify(t, runner)
}

// cluster is a model.Cluster of real mounts.
type cluster struct {
	users
	share
	mounts [model.Nodes]*lab.Mount
}

func (c *cluster) Inject(fault model.Fault, node int) (end func()) {
	m := c.mounts[node]
	mount := func() {
		m.Resume()
		m.Plugin.AwaitLog("msg=mounted")
	}
	switch fault {
	case model.Restart:
		m.KillAndResume()
		return func() { m.Plugin.AwaitLog("resumed") }
	case model.Abort:
		m.Plugin.Kill()
		m.Holder.Kill()
		return func() {
			m.StartHolder()
			mount()
		}
	case model.Unmount:
		m.Unmount()
		return mount
	case model.Crash:
		c.crash()
		return func() {}
	case model.Fill:
		return c.fill()
	}
	c.t.Fatalf("the lab cannot arrange that %s", fault)
	return nil
}

// fill takes every free block of the server's disk.
func (c *cluster) fill() (free func()) {
	filler, err := os.Create(c.dir + ".filler")
	lab.Check(c.t, err)
	defer filler.Close()
	lab.Run(c.t, "sync", "--file-system", c.dir) // ext4 holds blocks back for data that it has not placed yet
	for offset, size := int64(0), int64(diskSize); size >= 4096; {
		if err := syscall.Fallocate(int(filler.Fd()), 0, offset, size); errors.Is(err, syscall.ENOSPC) {
			size /= 2
		} else {
			lab.Check(c.t, err)
			offset += size
		}
	}
	return func() {
		lab.Check(c.t, os.Remove(filler.Name()))
		lab.Run(c.t, "sync", "--file-system", c.dir) // freed blocks count once the journal has them
	}
}
