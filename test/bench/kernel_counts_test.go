//go:build bench

package bench

import (
	"strconv"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestMeasureRoundTrips(t *testing.T) {
	var out table
	columns := []string{"RPC calls"}
	for _, step := range treeSteps {
		columns = append(columns, step.name)
	}
	out.head(columns...)
	row := func(name string, counts []lab.Counts) {
		var totals []string
		for _, c := range counts {
			totals = append(totals, strconv.Itoa(c.Total()))
		}
		out.row(name, totals...)
	}
	for _, version := range []string{"4.1", "3"} {
		row("fusenfs v"+version, countRoundTrips(t, version))
		row("Linux client v"+version, countKernelRoundTrips(t, version))
	}
	publish(t, "round-trips.md", out.String())
}

func countKernelRoundTrips(t *testing.T, version string) (counts []lab.Counts) {
	t.Helper()
	guest := lab.StartGuest(t)
	proxy := guest.Reach(t, lab.StartGanesha(t, lab.GaneshaConfig{}).Endpoint)
	archive := guest.Upload(t, writeTree(t))
	options := "actimeo=60,vers=" + version
	if version == "3" {
		options += ",nolock,mountproto=tcp"
	}
	dir := guest.MountNFS(t, proxy.Source(lab.RootSquash), options)
	for _, step := range treeSteps {
		if step.cold {
			guest.Sh(t, `echo 3 >/proc/sys/vm/drop_caches`)
		}
		untilQuiet(proxy)
		guest.Sh(t, `cd "$2"; setpriv --reuid=1000 --regid=1000 --clear-groups bash -c "$3" bash "$1"`, archive, dir, step.script)
		counts = append(counts, untilQuiet(proxy))
	}
	return counts
}
