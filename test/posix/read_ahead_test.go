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
