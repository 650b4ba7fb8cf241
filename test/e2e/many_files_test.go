//go:build e2e

package e2e

import (
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// testGroupOnManyFiles runs alone, so that the times in its log mean something.
func testGroupOnManyFiles(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	n.bind(claim{name: "empty"})
	directory := c.nas.Path(lab.RootSquash, n.bind(claim{name: "full"}))
	onServer := func(script string) string { return lab.Run(t, "bash", "-ec", `cd "$0"; `+script, directory) }
	onServer(`setpriv --reuid 65534 --regid 65534 --clear-groups bash -ec '
		umask 077; mkdir -p tree/{1..100}; for dir in tree/*; do (cd $dir; touch {1..1000}); done'`)
	const fingerprint = `find tree -printf '%p %C@ %G %m\n' | sort | cksum; cat .fusenfs/owners/0* | cksum`
	before := onServer(fingerprint)

	var p pod
	for _, name := range []string{"empty", "full"} {
		created := time.Now()
		p = n.start(podSpec{name: name, volume: claimed(name), security: "runAsUser: 3001, runAsGroup: 3002, fsGroup: 3003"})
		t.Logf("the pod on the %s volume was ready after %.1f s", name, time.Since(created).Seconds())
	}
	// A walk would have changed each file, or written a record for it.
	equal(t, "the files and their records", onServer(fingerprint), before)
	p.expect("echo text >tree/100/1000; stat -c '%g %a' tree/1 tree/1/1 tree/100/1000", "3003 2770\n3003 660\n3003 660")
	equal(t, "the number of files", onServer("find tree -type f | wc -l"), "100000")
}
