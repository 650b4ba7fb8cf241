package posix_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// rereadInSequence scans a file as PostgreSQL's parallel workers do: forwards, from several
// threads, going back now and then over pages that the kernel has dropped.
var rereadInSequence = lab.NewFunc(func(readers int) (lab.None, error) {
	const size, block = 24 << 20, 128 << 10
	want := lab.Data(1, size)
	if err := os.WriteFile("file", want, 0o644); err != nil {
		return lab.None{}, err
	}
	f, err := os.Open("file")
	if err != nil {
		return lab.None{}, err
	}
	defer f.Close()
	var all errgroup.Group
	for reader := range readers {
		all.Go(func() error {
			random, got := rand.New(rand.NewPCG(1, uint64(reader))), make([]byte, block)
			for offset := 0; offset < size; offset += block {
				if random.IntN(8) == 0 {
					offset = max(offset-random.IntN(6)*block, 0)
					if err := unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
						return err
					}
				}
				if _, err := f.ReadAt(got, int64(offset)); err != nil {
					return err
				}
				if !bytes.Equal(got, want[offset:offset+block]) {
					return fmt.Errorf("wrong data in the block at %d", offset)
				}
			}
			return nil
		})
	}
	return lab.None{}, all.Wait()
})

func TestRereadingWhatWasReadAheadGivesTheSameData(t *testing.T) {
	t.Parallel()
	m := lab.NewNamespace(t).Mount(t, lab.StartGanesha(t, lab.GaneshaConfig{}).Source(lab.AllSquash), "")
	for _, readers := range []int{1, 3} {
		rereadInSequence.Run(t, m.User, readers)
	}
}

// A reply is passed on as it came if it is a whole chunk. Otherwise a chunk is put together from several.
func TestStreamIsTheSameWhateverAReadBrings(t *testing.T) {
	t.Parallel()
	g, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	lab.Check(t, os.WriteFile(g.Path(lab.AllSquash, "file"), lab.Data(1, 12<<20+12_345), 0o644))
	want := lab.Run(t, "sh", "-c", `cksum <"$1"`, "sh", g.Path(lab.AllSquash, "file"))
	for _, c := range []struct {
		server  lab.Endpoint
		options string
	}{
		{g.Endpoint, "vers=4.1"},
		{g.Endpoint, "vers=3"},
		{g.Endpoint, "vers=4.1,rsize=200704"},
		{g.Endpoint, "vers=3,rsize=65536"},
		{g.Endpoint, "vers=3,rsize=12288"},
		{lab.StartImitation(t, g.Endpoint, lab.ShortReads).Endpoint, "vers=4.1"},
	} {
		m := ns.Mount(t, c.server.Source(lab.AllSquash), c.options)
		if got := m.Sh(t, `cksum <file`); got != want {
			t.Errorf("from %s with %s: checksum and size %s, want %s", c.server.Host, c.options, got, want)
		}
		m.Unmount()
	}
}
