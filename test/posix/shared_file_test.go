package posix_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/test/lab"
)

// shareBlocks works on one file as a database's backends do: each opens it again and
// again, scans runs of blocks and rewrites some, agreeing on them in memory only.
var shareBlocks = lab.NewFunc(func(opens int) (lab.None, error) {
	const blocks, size, workers, run = 1024, 8192, 6, 96
	var state [blocks]struct {
		sync.Mutex
		version byte
	}
	content := func(block int) []byte { return bytes.Repeat([]byte{state[block].version, byte(block)}, size/2) }
	visit := func(f *os.File, block int, rewrite bool) error {
		state[block].Lock()
		defer state[block].Unlock()
		if rewrite {
			state[block].version++
			_, err := f.WriteAt(content(block), int64(block*size))
			return err
		}
		got := make([]byte, size)
		if _, err := f.ReadAt(got, int64(block*size)); err != nil || !bytes.Equal(got, content(block)) {
			return fmt.Errorf("block %d starts with %v, want version %d: %w", block, got[:2], state[block].version, err)
		}
		return nil
	}
	session := func(first, count int, rewrite func() bool) error {
		f, err := os.OpenFile("file", os.O_RDWR|os.O_CREATE, 0o644)
		for block := first; err == nil && block < first+count; block++ {
			err = visit(f, block, rewrite())
		}
		if err != nil {
			return err
		}
		return f.Close()
	}
	if err := session(0, blocks, func() bool { return true }); err != nil {
		return lab.None{}, err
	}
	var all errgroup.Group
	for worker := range workers {
		all.Go(func() (err error) {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			for i := 0; err == nil && i < opens; i++ {
				err = session(random.IntN(blocks-run), run, func() bool { return worker < 2 && random.IntN(8) == 0 })
			}
			return err
		})
	}
	return lab.None{}, all.Wait()
})

func TestDescriptorsOfOneNodeAlwaysSeeEachOthersWrites(t *testing.T) {
	t.Parallel()
	m := lab.NewNamespace(t).Mount(t, lab.StartGanesha(t, lab.GaneshaConfig{}).Source(lab.AllSquash), "")
	shareBlocks.Run(t, m.User, 100)
}
