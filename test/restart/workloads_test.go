package restart

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// outcome is what a workload did, and what the volume must hold as a result.
type outcome struct {
	Rounds int
	Sums   map[string][sha256.Size]byte // of files
	Owners map[string]int               // of files and directories
}

// workloads each run in a process of their own, in the volume's root, until stopWorkload.
// They check all that they read, and any error is a failure.
var workloads = map[string]func(*outcome) error{
	"large writes": func(o *outcome) error { return writeAtRandom(o, "large", 8<<20, func() int { return 1 << 20 }) },
	"small writes": func(o *outcome) error {
		return writeAtRandom(o, "small", 256<<10, func() int { return 1 + rand.N(6000) })
	},
	"appends":  appendLines,
	"mmap":     writeMapped,
	"names":    changeNames,
	"readdir":  listDir,
	"unlinked": useUnlinked,
	"counter":  countUnderLock,
	"readers":  readWhileRewriting,
}

var (
	stopped atomic.Bool
	// underWay is closed once the workload has made a round, or failed.
	underWay      = make(chan struct{})
	markUnderWay  = sync.OnceFunc(func() { close(underWay) })
	awaitWorkload = lab.NewFunc(func(lab.None) (lab.None, error) {
		<-underWay
		return lab.None{}, nil
	})
	runWorkload = lab.NewFunc(func(name string) (outcome, error) {
		o := outcome{Sums: map[string][sha256.Size]byte{}, Owners: map[string]int{}}
		defer markUnderWay()
		err := workloads[name](&o)
		return o, err
	})
	stopWorkload = lab.NewFunc(func(lab.None) (lab.None, error) {
		stopped.Store(true)
		return lab.None{}, nil
	})
)

func (o *outcome) repeat(round func() error) error {
	for ; !stopped.Load(); o.Rounds++ {
		if err := round(); err != nil {
			stopped.Store(true) // for the other loops of this workload
			return fmt.Errorf("round %d: %w", o.Rounds, err)
		}
		markUnderWay()
	}
	return nil
}

func fill(data []byte) []byte {
	word := rand.Uint64()
	for i := range data {
		data[i] = byte(word>>(i%8*8)) + byte(i>>8)
	}
	return data
}

// expectAt reads past the kernel's cache, which would hide what the plugin lost.
func expectAt(direct *os.File, offset int, want []byte) error {
	got := make([]byte, len(want))
	if _, err := direct.ReadAt(got, int64(offset)); err != nil {
		return fmt.Errorf("read %d bytes at %d: %w", len(want), offset, err)
	}
	for i := range got {
		if got[i] != want[i] {
			return fmt.Errorf("%s differs at byte %d", direct.Name(), offset+i)
		}
	}
	return nil
}

func createSized(name string, size int) (file, direct *os.File, err error) {
	if file, err = os.Create(name); err != nil {
		return nil, nil, err
	}
	direct, err = os.OpenFile(name, os.O_RDONLY|unix.O_DIRECT, 0)
	return file, direct, errors.Join(err, file.Truncate(int64(size)))
}

func writeAtRandom(o *outcome, name string, size int, length func() int) error {
	file, direct, err := createSized(name, size)
	if err != nil {
		return err
	}
	model := make([]byte, size)
	err = o.repeat(func() error {
		n := length()
		at := rand.N(size - n)
		if _, err := file.WriteAt(fill(model[at:at+n]), int64(at)); err != nil {
			return err
		}
		switch at = rand.N(size - n); rand.N(16) {
		case 0:
			return file.Sync()
		case 1, 2:
			return expectAt(direct, at, model[at:at+n])
		case 3:
			clear(model[size-n:])
			return errors.Join(file.Truncate(int64(size-n)), file.Truncate(int64(size)))
		}
		return nil
	})
	o.Sums[name] = sha256.Sum256(model)
	return errors.Join(err, expectAt(direct, 0, model), file.Close(), direct.Close())
}

func appendLines(o *outcome) error {
	const name = "log"
	open := func() (*os.File, error) { return os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644) }
	file, err := open()
	if err != nil {
		return err
	}
	sum := sha256.New()
	err = o.repeat(func() error {
		_, err := fmt.Fprintln(io.MultiWriter(file, sum), "line", o.Rounds)
		if err == nil && rand.N(20) == 0 {
			if err = file.Close(); err == nil {
				file, err = open()
			}
		}
		return err
	})
	o.Sums[name] = [sha256.Size]byte(sum.Sum(nil))
	return errors.Join(err, file.Close())
}

func setLock(file *os.File, kind int16) error {
	for {
		// Go's own signals interrupt a wait for a lock.
		if err := unix.FcntlFlock(file.Fd(), unix.F_SETLKW, &unix.Flock_t{Type: kind}); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fcntl", err)
		}
	}
}

func writeMapped(o *outcome) error {
	const name, size, length = "mapped", 512 << 10, 10000
	file, direct, err := createSized(name, size)
	if err != nil {
		return err
	}
	mapped, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	model := make([]byte, size)
	err = o.repeat(func() error {
		at := rand.N(size - length)
		if !bytes.Equal(mapped[at:at+length], model[at:at+length]) {
			return fmt.Errorf("the mapping differs after byte %d", at)
		}
		copy(mapped[at:], fill(model[at:at+length]))
		if rand.N(2) == 0 {
			// A lock drops the cached pages, and so waits for the dirty ones to be written.
			return errors.Join(setLock(file, unix.F_WRLCK), setLock(file, unix.F_UNLCK))
		}
		return errors.Join(unix.Msync(mapped, unix.MS_SYNC), expectAt(direct, at, model[at:at+length]))
	})
	o.Sums[name] = sha256.Sum256(model)
	return errors.Join(err, unix.Msync(mapped, unix.MS_SYNC), unix.Munmap(mapped), file.Close(), direct.Close())
}

func expectOwner(path string, id int) error {
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	if stat := info.Sys().(*syscall.Stat_t); int(stat.Uid) != id || int(stat.Gid) != id {
		return fmt.Errorf("%s belongs to %d:%d, not %d", path, stat.Uid, stat.Gid, id)
	}
	return nil
}

func expectNames(dir *os.File, batch int, want []string) error {
	var got []string
	_, err := dir.Seek(0, io.SeekStart)
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(batch)
		got = append(got, names...)
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		return fmt.Errorf("%s lists %d names, not %d: %.8q", dir.Name(), len(got), len(want), got)
	}
	return nil
}

// changeNames makes calls that would fail if they were applied twice.
func changeNames(o *outcome) error {
	home := "names" + strconv.Itoa(os.Getpid()) // the kernel lets only one call at a time change a directory
	if err := os.Mkdir(home, 0o755); err != nil {
		return err
	}
	newFile, newDir := home+"/file", home+"/dir"
	return o.repeat(func() error {
		dir, id := home+"/"+strconv.Itoa(o.Rounds), 1+o.Rounds%60000
		file, err := os.OpenFile(newFile, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if err != nil {
			return err
		}
		_, err = file.WriteString(dir)
		err = errors.Join(err, file.Chown(id, id), file.Close(),
			os.Mkdir(newDir, 0o755), os.Chown(newDir, id, id), unix.Rename(newDir, dir),
			unix.Rename(newFile, dir+"/a"), os.Link(dir+"/a", dir+"/b"), os.Symlink("a", dir+"/c"), unix.Unlink(dir+"/a"),
			expectOwner(dir, id), expectOwner(dir+"/b", id))
		opened, openErr := os.Open(dir)
		if err = errors.Join(err, openErr); err != nil {
			return err
		}
		if err := errors.Join(expectNames(opened, 10, []string{"b", "c"}), opened.Close()); err != nil {
			return err
		}
		if o.Rounds%2 == 0 {
			o.Owners[dir], o.Owners[dir+"/b"], o.Sums[dir+"/b"] = id, id, sha256.Sum256([]byte(dir))
			return nil
		}
		return errors.Join(unix.Unlink(dir+"/b"), unix.Unlink(dir+"/c"), unix.Rmdir(dir))
	})
}

const listedDir, listedCount = "listed", 300

func listedNames() (names []string) {
	for i := range listedCount {
		names = append(names, fmt.Sprintf("%04d-a-name-that-is-long-enough-for-the-directory-to-need-many-requests", i))
	}
	return names
}

func listDir(o *outcome) error {
	dir, err := os.Open(listedDir)
	if err != nil {
		return err
	}
	names := listedNames()
	return errors.Join(o.repeat(func() error { return expectNames(dir, 7, names) }), dir.Close())
}

func useUnlinked(o *outcome) error {
	data := make([]byte, 5000)
	return o.repeat(func() error {
		file, direct, err := createSized("temporary", 0)
		if err != nil {
			return err
		}
		unlinkErr := unix.Unlink("temporary")
		_, err = file.Write(fill(data))
		return errors.Join(unlinkErr, err, file.Sync(), expectAt(direct, 0, data), file.Close(), direct.Close())
	})
}

// countUnderLock runs in several processes, on two mounts. A lost lock loses a count.
func countUnderLock(o *outcome) error {
	file, err := os.OpenFile("counter", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	count := make([]byte, 8)
	err = o.repeat(func() error {
		if err := setLock(file, unix.F_WRLCK); err != nil {
			return err
		}
		_, readErr := file.ReadAt(count, 0)
		_, writeErr := file.WriteAt(binary.BigEndian.AppendUint64(nil, binary.BigEndian.Uint64(count)+1), 0)
		return errors.Join(readErr, writeErr, setLock(file, unix.F_UNLCK))
	})
	return errors.Join(err, file.Close())
}
