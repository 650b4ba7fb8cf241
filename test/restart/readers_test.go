package restart

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

const (
	rewrittenName              = "rewritten"
	blockSize, rewrittenBlocks = 64 << 10, 96
)

// rewritten is a file in which each write of a block adds one to all its bytes.
// A reader must find no fewer than had returned before its read, and no more than had begun by its end.
type rewritten struct {
	base            []byte
	begun, returned [rewrittenBlocks]atomic.Int64
}

func readWhileRewriting(o *outcome) error {
	r := &rewritten{base: lab.Data(1, rewrittenBlocks*blockSize)}
	file, direct, err := createSized(rewrittenName, 0)
	if err != nil {
		return err
	}
	if _, err := file.Write(r.base); err != nil {
		return err
	}
	var all errgroup.Group
	all.Go(func() error { return o.repeat(func() error { return r.rewrite(file) }) })
	for _, flags := range []int{0, unix.O_DIRECT} {
		all.Go(func() error { return r.keepReading("in sequence", flags, r.readInSequence) })
		all.Go(func() error { return r.keepReading("at random", flags, r.readAtRandom) })
	}
	err = all.Wait()
	want := r.contents(0, rewrittenBlocks)
	o.Sums[rewrittenName] = sha256.Sum256(want)
	return errors.Join(err, expectAt(direct, 0, want), file.Close(), direct.Close())
}

func (r *rewritten) contents(first, count int) []byte {
	data := make([]byte, count*blockSize)
	for i := range data {
		data[i] = r.base[first*blockSize+i] + byte(r.begun[first+i/blockSize].Load())
	}
	return data
}

func (r *rewritten) rewrite(file *os.File) error {
	count := 1 + rand.N(24)
	first := rand.N(rewrittenBlocks - count + 1)
	for block := first; block < first+count; block++ {
		r.begun[block].Add(1)
	}
	if _, err := file.WriteAt(r.contents(first, count), int64(first*blockSize)); err != nil {
		return err
	}
	for block := first; block < first+count; block++ {
		r.returned[block].Add(1)
	}
	if rand.N(4) == 0 {
		return nil
	}
	// The plugin reads ahead only while the file has nothing buffered.
	err := file.Sync()
	time.Sleep(rand.N(40 * time.Millisecond))
	return err
}

func (r *rewritten) keepReading(how string, flags int, read func(*os.File) error) error {
	file, err := os.OpenFile(rewrittenName, os.O_RDONLY|flags, 0)
	if err != nil {
		return err
	}
	err = new(outcome).repeat(func() error {
		time.Sleep(20 * time.Millisecond) // leaves the processors to the other workloads
		return read(file)
	})
	if err != nil {
		err = fmt.Errorf("reading %s, with flags %#x: %w", how, flags, err)
	}
	return errors.Join(err, file.Close())
}

// readInSequence goes back a little now and then, as a database's parallel scan does.
func (r *rewritten) readInSequence(file *os.File) (err error) {
	for at, step := 0, blockSize<<rand.N(4); err == nil && at < len(r.base); at += step {
		if at == 0 || rand.N(8) == 0 {
			at = max(at-rand.N(4)*step, 0)
			err = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED) // or the kernel would answer by itself
		}
		err = errors.Join(err, r.expect(file, at, min(step, len(r.base)-at)))
	}
	return err
}

func (r *rewritten) readAtRandom(file *os.File) error {
	length := 1 + rand.N(4*blockSize)
	return r.expect(file, rand.N(len(r.base)-length), length)
}

func (r *rewritten) expect(file *os.File, offset, length int) error {
	var least [rewrittenBlocks]int64
	for block := range least {
		least[block] = r.returned[block].Load()
	}
	got := make([]byte, length)
	if _, err := file.ReadAt(got, int64(offset)); err != nil {
		return fmt.Errorf("read %d bytes at %d: %w", length, offset, err)
	}
	for at := offset; at < offset+length; {
		block := at / blockSize
		most := r.begun[block].Load()
		for end := min((block+1)*blockSize, offset+length); at < end; at++ {
			if writes := got[at-offset] - r.base[at]; int64(writes-byte(least[block])) > most-least[block] {
				return fmt.Errorf("byte %d is that of write %d (modulo 256), not of %d to %d", at, writes, least[block], most)
			}
		}
	}
	return nil
}
