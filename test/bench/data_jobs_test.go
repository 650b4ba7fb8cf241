//go:build bench

package bench

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

const (
	mib, page = 1 << 20, 4096
	bigFile   = "big"
	bigMiB    = 256
	// A stream ends at bigMiB or after streamTime, whichever is first.
	streamTime, randomTime = 3 * time.Second, 1500 * time.Millisecond
)

// dataJob moves bytes, and gives MiB/s or, for random reads, reads a second.
type dataJob struct {
	Kind  string // "write", "read" or "random"
	Block int
	Jobs  int
}

func (j dataJob) file() string {
	if j.Kind == "write" {
		return "out"
	}
	return bigFile
}

type dataFile interface {
	io.ReadWriteCloser
	io.ReaderAt
}

func (j dataJob) run(open func() (dataFile, error)) (float64, error) {
	began := time.Now()
	f, err := open()
	if err != nil {
		return 0, err
	}
	var done float64
	if j.Kind == "random" {
		done, err = j.readAtRandom(f)
	} else {
		done, err = j.stream(f)
	}
	if syncer, ok := f.(interface{ Sync() error }); ok && j.Kind == "write" {
		err = errors.Join(err, syncer.Sync())
	}
	elapsed := time.Since(began)
	return done / elapsed.Seconds(), errors.Join(err, f.Close())
}

func (j dataJob) stream(f dataFile) (mibs float64, err error) {
	block, total := lab.Data(1, j.Block), 0
	for began := time.Now(); err == nil && total < bigMiB*mib && time.Since(began) < streamTime; total += j.Block {
		if j.Kind == "write" {
			_, err = f.Write(block)
		} else {
			_, err = io.ReadFull(f, block)
		}
	}
	return float64(total) / mib, err
}

func (j dataJob) readAtRandom(f dataFile) (float64, error) {
	var reads atomic.Int64
	var jobs errgroup.Group
	began := time.Now()
	for range j.Jobs {
		jobs.Go(func() error {
			aligned, err := unix.Mmap(-1, 0, page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
			for err == nil && time.Since(began) < randomTime {
				if _, err = f.ReadAt(aligned, rand.Int64N(bigMiB*mib/page-1)*page); err == nil {
					reads.Add(1)
				}
			}
			return err
		})
	}
	err := jobs.Wait()
	return float64(reads.Load()), err
}

var runOnMount = lab.NewFunc(dataJob.runHere)

// runHere runs the job in the working directory.
func (j dataJob) runHere() (float64, error) {
	flags := map[string]int{"write": os.O_WRONLY | os.O_CREATE | os.O_EXCL, "random": unix.O_DIRECT}[j.Kind]
	return j.run(func() (dataFile, error) {
		// A blocking descriptor keeps Go's poller out of the measurement.
		fd, err := unix.Open(j.file(), flags, 0o644)
		return os.NewFile(uintptr(fd), j.file()), err
	})
}
