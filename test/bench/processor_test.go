//go:build bench

package bench

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// streamCost is one stream's speed, and the processor seconds of each party to it.
type streamCost struct{ Rate, Program, Plugin, Server, Proxy float64 }

// usedSeconds returns the processor time of this process, or of its children that have ended.
func usedSeconds(who int) float64 {
	var usage unix.Rusage
	_ = unix.Getrusage(who, &usage) // it fails only for an unknown who
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

var costOnMount = lab.NewFunc(func(j dataJob) (streamCost, error) {
	before := usedSeconds(unix.RUSAGE_SELF)
	rate, err := j.runHere()
	return streamCost{Rate: rate, Program: usedSeconds(unix.RUSAGE_SELF) - before}, err
})

// TestMeasureProcessor shows where the time of a stream at 2 ms goes. Each is on a new mount.
func TestMeasureProcessor(t *testing.T) {
	const samples = 9
	ns, ganesha := lab.NewNamespace(t), lab.StartGanesha(t, lab.GaneshaConfig{})
	proxy := lab.StartProxy(t, ganesha.Endpoint)
	proxy.SetDelay(2 * time.Millisecond)
	onGanesha := sharesOn(t, ganesha.Path(lab.NoSquash), lab.NoSquash, 0)
	libnfs := wireLimitClient(t, func() share { return onGanesha(proxy.Endpoint) })
	options := map[string]string{v41: "vers=4.1", v3: "vers=3"}

	behindClient := func(job dataJob, stream func() streamCost) streamCost {
		job.warmMemory(t)
		server, own := cpuSeconds(t, ganesha.Daemon), usedSeconds(unix.RUSAGE_SELF)
		cost := stream()
		cost.Server, cost.Proxy = cpuSeconds(t, ganesha.Daemon)-server, usedSeconds(unix.RUSAGE_SELF)-own
		return cost
	}
	measure := func(name string, job dataJob) streamCost {
		if name == wireLimit {
			return behindClient(job, func() streamCost {
				before := usedSeconds(unix.RUSAGE_CHILDREN)
				return streamCost{Rate: libnfs.library(t, job), Program: usedSeconds(unix.RUSAGE_CHILDREN) - before}
			})
		}
		m := ns.MountHeld(t, proxy.Source(onGanesha(proxy.Endpoint).path), options[name])
		defer m.Unmount()
		defer m.Sh(t, `rm -f out`)
		program := m.As(user, user).Process(t)
		defer program.Kill()
		return behindClient(job, func() streamCost {
			before := cpuSeconds(t, m.Plugin)
			cost, err := costOnMount.Call(program, job)
			lab.Check(t, err)
			cost.Plugin = cpuSeconds(t, m.Plugin) - before
			return cost
		})
	}

	var report table
	report.head("stream", "MiB/s", "program, s/GiB", "plugin", "server", "proxy", "all four")
	for _, kind := range []string{"read", "write"} {
		clients, columns := []string{wireLimit, v41, v3}, map[string]*[6][]float64{wireLimit: {}, v41: {}, v3: {}}
		for range samples {
			for _, name := range clients {
				c := measure(name, dataJob{Kind: kind, Block: mib, Jobs: 16})
				gib := min(bigMiB, c.Rate*streamTime.Seconds()) / 1024
				all := c.Program + c.Plugin + c.Server + c.Proxy
				for i, value := range []float64{c.Rate, c.Program / gib, c.Plugin / gib, c.Server / gib, c.Proxy / gib, all / gib} {
					columns[name][i] = append(columns[name][i], value)
				}
			}
		}
		for _, name := range clients {
			var row []string
			for _, column := range columns[name] {
				row = append(row, figure(median(column)))
			}
			report.row(kind+", "+name, row...)
		}
	}
	publish(t, "processor.md", report.String())
}
