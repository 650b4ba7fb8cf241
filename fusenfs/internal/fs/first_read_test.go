package fs

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
)

// withQuietFile runs a test on each version, with a "file" that b has not opened yet.
func withQuietFile(t *testing.T, text string, test func(t *testing.T, server *nfstest.Server, a, b *machine)) {
	for _, version := range []options.Version{options.V3, options.V42} {
		simulate(t, func(t *testing.T) {
			server, a, b := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: version}})
			check(t, a.writeFile("file", text))
			time.Sleep(time.Minute)
			check(t, b.writeFile("other", "")) // shows it the server's time
			test(t, server, a, b)
		})
	}
}

func expectRead(t *testing.T, d *descriptor, want string) {
	t.Helper()
	if got, err := d.readAll(); string(got) != want || err != nil {
		t.Errorf("it read %q, %v; want %q", got, err, want)
	}
	check(t, d.close())
}

func TestASmallFileComesWithItsOpen(t *testing.T) {
	text := strings.Repeat("text", 3000)
	withQuietFile(t, text, func(t *testing.T, server *nfstest.Server, _, b *machine) {
		d := mustOpen(t, b, "file", syscall.O_RDONLY)
		server.TakeCounts()
		if expectRead(t, d, text); server.TakeCounts()[nfstest.OpRead] > 0 {
			t.Error("the file was read after its open")
		}
		if b.plugin.fs.Account().Take(32<<20) != nil {
			t.Error("the data is still charged to the budget")
		}
	})
}

func TestWhatCameWithAnOpenYieldsToLaterChanges(t *testing.T) {
	for name, change := range map[string]func(a, b *machine, d *descriptor) error{
		"a write on this node": func(_, b *machine, _ *descriptor) error { return b.writeFile("file", "new") },
		"a lock": func(a, _ *machine, d *descriptor) error {
			return errors.Join(a.writeFile("file", "new"), d.lock(syscall.F_RDLCK, false))
		},
		"another open": func(a, b *machine, _ *descriptor) error {
			return errors.Join(a.writeFile("file", "new"), b.with("file", syscall.O_RDONLY, func(*descriptor) error { return nil }))
		},
		"the cache time": func(a, _ *machine, _ *descriptor) error {
			defer time.Sleep(firstReadStay)
			return a.writeFile("file", "new")
		},
	} {
		t.Run(name, func(t *testing.T) {
			withQuietFile(t, "old", func(t *testing.T, _ *nfstest.Server, a, b *machine) {
				d := mustOpen(t, b, "file", syscall.O_RDONLY)
				check(t, change(a, b, d))
				expectRead(t, d, "new")
			})
		})
	}
}

func TestAFileThatHasGrownIsReadWhole(t *testing.T) {
	withQuietFile(t, "old", func(t *testing.T, _ *nfstest.Server, a, b *machine) {
		_, err := b.stat("file")
		text := strings.Repeat("new", 3000)
		check(t, errors.Join(err, a.writeFile("file", text)))
		b.expect("file", text)
	})
}

// On NFSv3 the read and the check are two calls, and a write can come between them.
func TestDataThatIsOlderThanTheOpensAttributesIsNotUsed(t *testing.T) {
	withQuietFile(t, "old", func(t *testing.T, server *nfstest.Server, a, b *machine) {
		_, err := b.stat("file")
		check(t, err)
		defer server.Intercept(nfstest.OnRequest(nfstest.Calls("b", nfstest.OpOpen).Once(), func(context.Context) error {
			time.Sleep(time.Millisecond)
			return a.writeFile("file", "new")
		}))()
		b.expect("file", "new")
	})
}

func TestAnOpenJustAfterAWriteReadsTheOwnerAndNotTheData(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a, _ := twoMachines(t, nfstest.Config{Info: nfs.Info{Version: options.V42}})
		check(t, errors.Join(a.writeFile("first", "text"), a.writeFile("file", "text")))
		server.TakeCounts()
		d := mustOpen(t, a, "file", syscall.O_RDONLY)
		if counts := server.TakeCounts(); counts[nfstest.OpRead] > 0 {
			t.Errorf("the open made the calls %v", counts)
		}
		expectRead(t, d, "text")
	})
}
