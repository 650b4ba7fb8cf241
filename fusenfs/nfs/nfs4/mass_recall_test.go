package nfs4

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

// The server recalls one delegation in each round trip, so the last recall is sent long after the changes.
func TestAHolderThatKeepsAnsweringIsNotRevoked(t *testing.T) {
	t.Parallel()
	const files, roundTrip = 1000, 4 * time.Millisecond
	for name, change := range map[string]func(path string) error{
		"chmod":  func(path string) error { return os.Chmod(path, 0o600) },
		"remove": os.Remove, // which leaves their handles stale
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := lab.StartBuiltin(t, lab.BuiltinConfig{})
			path := func(i int) string { return filepath.Join(b.Dir, fmt.Sprint(i)) }
			for i := range files + 1 {
				lab.Check(t, os.WriteFile(path(i), nil, 0o644))
			}
			r := newRig(t, b.Endpoint, "/", withCallbacks)
			r.awaitBackChannel()
			var held []nfs.Delegation
			for i := range files + 1 {
				entry, err := r.Lookup(r.ctx, r.root, fmt.Sprint(i))
				lab.Check(t, err)
				held = append(held, r.askFor(nfs.Expectation{Dir: r.root, Name: fmt.Sprint(i), File: entry.Handle, FileID: entry.Attr.FileID}))
			}
			lab.Check(t, r.opens.FlushCloses(r.ctx))
			r.proxy.SetDelay(roundTrip)
			for i := range files {
				lab.Check(t, change(path(i)))
			}
			lab.Eventually(t, "the last is recalled", func() bool { return held[files-1].State() == nfs.Recalled })
			bystander := held[files]
			if lab.Check(t, bystander.Confirm(r.ctx)); bystander.State() >= nfs.Recalled {
				t.Error("the delegation of a file that did not change has ended")
			}
			bystander.Return()
			if r.awaitReturns(); strings.Contains(b.Daemon.Log(), "revoking") || strings.Count(b.Daemon.Log(), "walked the export") > 1 {
				t.Errorf("the server says:\n%s", b.Daemon.Log())
			}
		})
	}
}
