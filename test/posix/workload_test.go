package posix_test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// workload is what the threads of one node do to the shared files.
type workload struct {
	Ledger              string
	Seed                uint64
	Threads, Operations int  // operations of each thread
	Holes, Locks        bool // whether to punch and to take them
	Shared              bool // another node works too, so all I/O is under a lock
}

// quietFile is changed seldom and synced at once, since buffered writes stop read-ahead.
const quietFile = 1

// sharedFile is a file as all threads of a node have it.
type sharedFile struct {
	*fileLedger
	name    string
	scanned *os.File // read-ahead belongs to a descriptor, so threads meet in this one
	writers [regions]sync.Mutex
}

func eachSharedFile(l *ledger, visit func(f *sharedFile) error) error {
	for i := range l.files {
		f := &sharedFile{fileLedger: &l.files[i], name: fmt.Sprint("file", i)}
		if err := visit(f); err != nil {
			return fmt.Errorf("%s: %w", f.name, err)
		}
	}
	return nil
}

var runWorkload = lab.NewFunc(func(w workload) (lab.None, error) {
	l, err := openLedger(w.Ledger)
	if err != nil {
		return lab.None{}, err
	}
	var files []*sharedFile
	if err := eachSharedFile(l, func(f *sharedFile) (err error) {
		files = append(files, f)
		f.scanned, err = os.Open(f.name)
		return err
	}); err != nil {
		return lab.None{}, err
	}
	var threads errgroup.Group
	for thread := range w.Threads {
		threads.Go(func() error {
			err := w.runThread(l, files, rand.New(rand.NewPCG(w.Seed, uint64(thread))))
			if err != nil {
				l.failed.Store(true)
			}
			return err
		})
	}
	err = threads.Wait()
	for _, f := range files {
		err = errors.Join(err, f.scanned.Close())
	}
	return lab.None{}, err
})

func (w workload) runThread(l *ledger, files []*sharedFile, random *rand.Rand) (err error) {
	var users []*fileUser
	for _, f := range files {
		u := &fileUser{workload: w, sharedFile: f, Rand: random}
		if err := u.open(); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, u.close()) }()
		users = append(users, u)
	}
	for i := 0; i < w.Operations && !l.failed.Load(); i++ {
		u := users[random.IntN(len(users))]
		o := u.draw()
		err := o.run(u)
		if err == nil && o.changes && u.id == quietFile {
			err = u.plain.Sync()
		}
		if err != nil {
			return fmt.Errorf("%s of %s: %w", o.name, u.name, err)
		}
		l.operations.Add(1)
	}
	return nil
}

// fileUser is one thread's descriptors of one file.
type fileUser struct {
	workload
	*sharedFile
	*rand.Rand
	plain, direct, appending *os.File
	mapped                   []byte // all but the tail
}

func (u *fileUser) open() error {
	var errs [4]error
	u.plain, errs[0] = os.OpenFile(u.name, os.O_RDWR, 0)
	u.direct, errs[1] = os.OpenFile(u.name, os.O_RDWR|unix.O_DIRECT, 0)
	u.appending, errs[2] = os.OpenFile(u.name, os.O_WRONLY|os.O_APPEND, 0)
	u.mapped, errs[3] = unix.Mmap(int(u.plain.Fd()), 0, tailStart*blockSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return errors.Join(errs[:]...)
}

func (u *fileUser) close() error {
	return errors.Join(unix.Munmap(u.mapped), u.plain.Close(), u.direct.Close(), u.appending.Close())
}

// locked runs use under a lock of this thread's own on some blocks.
func (u *fileUser) locked(kind int16, run blocks, use func() error) error {
	set := func(kind int16) (err error) {
		lock := unix.Flock_t{Type: kind, Start: run.offset(), Len: int64(run.size())}
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			err = unix.FcntlFlock(u.plain.Fd(), unix.F_OFD_SETLKW, &lock)
		}
		return os.NewSyscallError("fcntl", err)
	}
	if err := set(kind); err != nil {
		return err
	}
	return errors.Join(use(), set(unix.F_UNLCK))
}

// reading keeps out the writers of other nodes, but on one node a reader waits for nobody.
func (u *fileUser) reading(run blocks, use func() error) error {
	if u.Shared {
		return u.locked(unix.F_RDLCK, run, use)
	}
	return use()
}

// writing keeps out all other writers of the region that holds a block.
func (u *fileUser) writing(block int, use func() error) error {
	region := block / regionBlocks
	if u.Shared {
		return u.locked(unix.F_WRLCK, blocks{region * regionBlocks, regionBlocks}, use)
	}
	u.writers[region].Lock()
	defer u.writers[region].Unlock()
	return use()
}

func (l *fileLedger) readFrom(f *os.File, run blocks) error {
	return l.read(run, func(data []byte) (int, error) {
		length, err := f.ReadAt(data, run.offset())
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return length, err
	})
}

func (l *fileLedger) writeTo(f *os.File, run blocks) error {
	return l.write(run, func(data []byte) error {
		_, err := f.WriteAt(data, run.offset())
		return err
	})
}

func (l *fileLedger) checkSize(f *os.File) error {
	info, err := f.Stat()
	if want := l.length.Load() * blockSize; err == nil && info.Size() != want {
		return fmt.Errorf("the size is %d, want %d", info.Size(), want)
	}
	return err
}
