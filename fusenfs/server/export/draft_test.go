package export

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// watch returns a function that lists what inotify has reported of a name since the last call.
func (x *fixture) watch() func(name string) []uint32 {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	x.check(err)
	x.t.Cleanup(func() { _ = unix.Close(fd) })
	_, err = unix.InotifyAddWatch(fd, x.dir, unix.IN_CREATE|unix.IN_MOVED_TO|unix.IN_ATTRIB|unix.IN_MODIFY|unix.IN_ACCESS)
	x.check(err)
	return func(name string) (events []uint32) {
		buf := make([]byte, 4096)
		n, err := unix.Read(fd, buf)
		x.check(err)
		for rest := buf[:n]; len(rest) > 0; {
			end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(rest[12:])
			if string(bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00")) == name {
				events = append(events, binary.NativeEndian.Uint32(rest[4:])&^unix.IN_ISDIR)
			}
			rest = rest[end:]
		}
		return events
	}
}

func TestANameAppearsWithAllItsAttributes(t *testing.T) {
	x := newFixture(t)
	eventsOf, mark := x.watch(), nfs.Time{Sec: 1e9, Nsec: 123456789}
	for name, kind := range map[string]nfs.FileType{"file": nfs.Regular, "dir": nfs.Directory, "fifo": nfs.FIFO, "socket": nfs.Socket} {
		x.in(name, func(dir *File, b *Batch, name string) error {
			f, _, err := dir.Create(b, name, nfs.Object{Type: kind, Set: nfs.SetAttr{Mode: new(uint32(0o577)), Atime: &nfs.SetTime{Time: mark}}})
			x.check(err)
			defer f.Release()
			if events := eventsOf(name); len(events) != 1 {
				t.Errorf("%s was changed after it appeared: the events are %#x", name, events)
			}
			attr, err := f.Attr()
			if attr.Type != kind || attr.Mode != 0o577 || attr.Atime != mark {
				t.Errorf("%s has %+v", name, attr)
			}
			return err
		})
	}
}

func (x *fixture) hasDraft(dir string) bool {
	_, err := os.Lstat(x.path(dir, draftName))
	return err == nil
}

func TestADraftThatAKillLeftIsNeverInTheWay(t *testing.T) {
	for kind, leave := range map[string]func(string) error{
		"file":      func(path string) error { return os.WriteFile(path, nil, 0) },
		"directory": func(path string) error { return os.Mkdir(path, 0) },
	} {
		t.Run(kind, func(t *testing.T) {
			x := newFixture(t)
			for _, dir := range []string{"created", "removed", "replaced", "walked"} {
				x.create(dir, nfs.Directory)
				x.check(leave(x.path(dir, draftName)))
			}
			x.in("created/"+draftName, func(dir *File, b *Batch, name string) error {
				_, lookup := dir.Lookup(name)
				_, _, create := dir.Create(b, name, nfs.Object{Type: nfs.Regular})
				if !errors.Is(lookup, unix.ENOENT) || !errors.Is(create, nfs.ErrAccess) {
					t.Errorf("a lookup gave %v and a create %v", lookup, create)
				}
				_, err := dir.List(0, func(name string, _ uint64, _ nfs.Entry) (bool, error) {
					t.Errorf("the listing has %s", name)
					return true, nil
				})
				return err
			})
			x.create("created/f", nfs.Regular)
			x.remove("removed")
			x.rename("created", "replaced")
			x.StartScan()
			x.check(x.scanner.await(time.Now().Add(time.Minute)))
			if slices.ContainsFunc([]string{"replaced", "walked"}, x.hasDraft) {
				t.Error("a draft is left")
			}
		})
	}
}

func TestAFailedCreateLeavesNothing(t *testing.T) {
	x := newFixture(t)
	var limit unix.Rlimit
	x.check(unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	x.check(unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 40, Max: limit.Max}))
	defer func() { x.check(unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)) }()
	x.in("f", func(dir *File, b *Batch, name string) error {
		if _, _, err := dir.Create(b, name, nfs.Object{Type: nfs.Regular, Set: nfs.SetAttr{Size: new(uint64(1 << 41))}}); !errors.Is(err, unix.EFBIG) {
			t.Errorf("the create gave %v, want EFBIG", err)
		}
		return nil
	})
	if _, err := os.Lstat(x.path("f")); err == nil || x.hasDraft("") {
		t.Error("a file is left")
	}
}
