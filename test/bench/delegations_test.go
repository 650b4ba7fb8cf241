package bench

import (
	"os"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// delegatedLimits are the most calls, with those that confirm delegations, on a server that grants them.
// Like those of everydayCases, the limits of the jobs that write leave room for a busy machine.
var delegatedLimits = map[string]int{
	"untar": 1400, "cold read": 560, "read again": 40, "stat by path": 80, "chown -R": 650, "cp -a": 2550, "rsync -a": 4050, "rm -rf": 650,
}

func TestDelegatedJobsStayWithinLimits(t *testing.T) {
	t.Parallel()
	expect := func(t *testing.T, server lab.Endpoint, export string) {
		counts := countEverydayJobs(t, server, export, "")
		for _, j := range everydayJobs {
			total := counts[j.name].Total() + counts[j.name][lab.Renewal]
			if t.Logf("%s: %d %v", j.name, total, counts[j.name]); total > delegatedLimits[j.name] {
				t.Errorf("%s took %d calls, and the limit is %d", j.name, total, delegatedLimits[j.name])
			}
		}
	}
	t.Run("builtin", func(t *testing.T) {
		b := lab.StartBuiltin(t, lab.BuiltinConfig{})
		lab.Check(t, os.Chmod(b.Dir, 0o777))
		expect(t, b.Endpoint, "/")
	})
	for name, start := range map[string]func(testing.TB) *lab.Knfsd{"knfsd": lab.StartKnfsd, "knfsd-6.12": lab.StartNewerKnfsd} {
		t.Run(name, func(t *testing.T) {
			lab.NeedLong(t)
			k := start(t)
			expect(t, k.Endpoint, k.NewDirectory(t, lab.AllSquash))
		})
	}
}
