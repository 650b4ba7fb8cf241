package fs

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

// Outside a run, each of these files costs two lookups.
func TestARunOfCreatesLastsOnASlowServer(t *testing.T) {
	const files = 100
	simulate(t, func(t *testing.T) {
		server, node, _ := twoMachines(t, nfstest.Config{})
		a, done := node.as(node.user)
		defer done()
		check(t, a.mkdir("dir", 0o755))
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a"), func(ctx context.Context) error { return nfstest.Sleep(ctx, 15*time.Millisecond) }))
		server.TakeCounts()
		for i := range files {
			name := fmt.Sprint("dir/", i)
			check(t, errors.Join(a.writeFile(name+".tmp", "text"), a.chmod(name+".tmp", 0o600), a.chown(name+".tmp", 1, 1), a.rename(name+".tmp", name)))
		}
		if counts := server.TakeCounts(); counts[nfstest.OpLookup] > files {
			t.Errorf("%d files took the calls %v", files, counts)
		}
	})
}
