package fs

import (
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

// Outside a run, each of these files costs two lookups.
func TestARunOfCreatesBeginsAgainSoonAfterAStall(t *testing.T) {
	const files, stallEvery = 100, 10
	simulate(t, func(t *testing.T) {
		server, node, _ := twoMachines(t, nfstest.Config{})
		a, done := node.as(node.user)
		defer done()
		check(t, a.mkdir("dir", 0o755))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a"), sleepFor(5*time.Millisecond)))
		server.TakeCounts()
		for i := range files {
			if i%stallEvery == 0 {
				server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), sleepFor(200*time.Millisecond)))
			}
			name := fmt.Sprint("dir/", i)
			check(t, errors.Join(a.writeFile(name+".tmp", "text"), a.chmod(name+".tmp", 0o600), a.chown(name+".tmp", 1, 1), a.rename(name+".tmp", name)))
		}
		if counts := server.TakeCounts(); counts[nfstest.OpLookup] > files*2/3 {
			t.Errorf("%d files took the calls %v", files, counts)
		}
	})
}

func TestAWaitForTheServerEndsARunOfCreates(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, node, b := twoMachines(t, nfstest.Config{})
		a, done := node.as(node.user)
		defer done()
		check(t, errors.Join(a.mkdir("dir", 0o777), b.writeFile("b", "")))
		for i := range 20 {
			check(t, a.writeFile(fmt.Sprint("dir/", i), "text"))
		}
		last := mustOpen(t, a, "dir/last", syscall.O_CREAT|syscall.O_WRONLY)
		check(t, errors.Join(last.write(0, []byte("text")), b.writeFile("dir/other", "")))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite), sleepFor(60*time.Millisecond)))
		check(t, last.close())
		if _, err := a.stat("dir/other"); err != nil {
			t.Errorf("a stat of another node's file returned %v", err)
		}
	})
}
