package fs

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

// The kernel sends a RELEASE after close has returned, so the program's next call can overtake it.
func TestARemovalThatOvertakesTheLastCloseFreesTheFile(t *testing.T) {
	for name, remove := range map[string]func(*machine) error{
		"unlink":      func(m *machine) error { return m.unlink("file") },
		"rename over": func(m *machine) error { return m.rename("other", "file") },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				server := nfstest.NewServer(nfstest.Config{})
				m, local := mount(t, server, "a"), server.Local()
				check(t, errors.Join(m.writeFile("file", "text"), m.writeFile("other", "")))
				root, err := local.Root(t.Context())
				check(t, err)
				file, err := local.Lookup(t.Context(), root.Handle, "file")
				check(t, err)

				d := mustOpen(t, m, "file", syscall.O_RDONLY)
				server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(context.Context) error { return d.close() }))
				server.Intercept(nfstest.OnRequest(nfstest.Calls("a"), sleepFor(time.Millisecond)))
				check(t, remove(m))
				if _, err := local.GetAttr(t.Context(), file.Handle); !errors.Is(err, nfs.ErrStale) {
					t.Errorf("asking for the file gives %v", err)
				}
				check(t, m.unmount())
			})
		})
	}
}
