//go:build bench

package bench

import (
	"regexp"
	"strconv"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// workload is one column of the results.
type workload struct {
	name, unit string
	job        *dataJob                                     // one that a client with no mount can run too
	run        func(*testing.T, *mounted, fixtures) float64 // or else this
}

const seconds = "s"

// repeats steadies the workloads that take under a second. The others run once in a round.
var repeats = map[string]int{"write": 3, "read": 3, "cold ls -lR": 5, "re-stat": 5}

// fixtures are the inputs that every client gets.
type fixtures struct{ tree, repository string }

func newFixtures(t *testing.T, ns *lab.Namespace) fixtures {
	t.Helper()
	f := fixtures{tree: writeTree(t), repository: lab.TempDir(t) + "/source"}
	ns.As(user, user).Sh(t, `git init -q "$2"; cd "$2"; tar -xf "$1"; git add .
		git -c user.name=bench -c user.email=bench@localhost commit -qm tree; git gc -q`, f.tree, f.repository)
	return f
}

func workloads() []workload {
	all := []workload{
		{name: "write", unit: "MiB/s", job: &dataJob{Kind: "write", Block: mib, Jobs: 16}},
		{name: "4 KiB writes", unit: "MiB/s", run: func(t *testing.T, m *mounted, _ fixtures) float64 {
			return m.data(t, dataJob{Kind: "write", Block: page})
		}},
		{name: "read", unit: "MiB/s", job: &dataJob{Kind: "read", Block: mib, Jobs: 16}},
		{name: "random 1", unit: "reads/s", job: &dataJob{Kind: "random", Jobs: 1}},
		{name: "random 16", unit: "reads/s", job: &dataJob{Kind: "random", Jobs: 16}},
	}
	step := func(name, script string, cold bool, uid int) {
		all = append(all, workload{name: name, unit: seconds, run: func(t *testing.T, m *mounted, f fixtures) float64 {
			if cold {
				m.remount()
			}
			return timed(t, m.root.As(uid, uid), script, f.tree, f.repository)
		}})
	}
	for _, s := range treeSteps {
		if s.name == "rm -rf" {
			step("chown -R", `chown -R 1000:2000 tree`, false, 0)
		}
		step(s.name, s.script, s.cold, user)
	}
	step("git clone", `git clone -q --no-local "$2" clone`, false, user)
	return append(all, workload{name: "pgbench", unit: "tps", run: pgbench})
}

// timed leaves out the time that entering the namespace takes.
func timed(t *testing.T, u lab.User, script string, args ...string) float64 {
	t.Helper()
	out := u.Sh(t, `began=${EPOCHREALTIME/.}; { `+script+`; } >/dev/null; echo $((${EPOCHREALTIME/.} - began))`, args...)
	micros, err := strconv.Atoi(out)
	lab.Check(t, err)
	return (time.Duration(micros) * time.Microsecond).Seconds()
}

var transactionRate = regexp.MustCompile(`tps = ([0-9.]+)`)

func pgbench(t *testing.T, m *mounted, _ fixtures) float64 {
	t.Helper()
	pg := lab.StartPostgres(t, m.root, m.dir+"/pgdata")
	defer pg.Stop()
	pg.Run("pgbench", "--initialize", "--scale=2", "--quiet")
	rate, err := strconv.ParseFloat(transactionRate.FindStringSubmatch(pg.Run("pgbench", "--client=4", "--time=3"))[1], 64)
	lab.Check(t, err)
	return rate
}
