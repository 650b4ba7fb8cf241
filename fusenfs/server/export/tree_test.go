package export

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// fixture keeps no idle file open, so that every handle goes through the table.
type fixture struct {
	*Tree
	t   *testing.T
	dir string
}

func newFixture(t *testing.T) *fixture {
	x := &fixture{t: t, dir: t.TempDir()}
	x.open()
	t.Cleanup(func() { x.Close() })
	return x
}

func (x *fixture) open() {
	var err error
	x.Tree, err = Open(x.dir, 0, slog.New(slog.DiscardHandler))
	x.check(err)
}

func (x *fixture) restart(meanwhile ...func()) {
	x.Close()
	for _, step := range meanwhile {
		step()
	}
	x.open()
}

func (x *fixture) check(err error) {
	x.t.Helper()
	if err != nil {
		x.t.Fatal(err)
	}
}

func (x *fixture) path(elements ...string) string {
	return filepath.Join(x.dir, filepath.Join(elements...))
}

// in runs a change to the directory that holds path.
func (x *fixture) in(path string, change func(dir *File, b *Batch, name string) error) {
	x.t.Helper()
	names, dir := strings.Split(path, "/"), x.Root()
	for _, name := range names[:len(names)-1] {
		next, err := dir.Lookup(name)
		x.check(err)
		dir.Release()
		dir = next
	}
	defer dir.Release()
	var b Batch
	x.check(errors.Join(change(dir, &b, names[len(names)-1]), b.Flush()))
	b.Finish()
}

func (x *fixture) create(path string, kind nfs.FileType) (h nfs.Handle) {
	x.t.Helper()
	x.in(path, func(dir *File, b *Batch, name string) error {
		f, _, err := dir.Create(b, name, nfs.Object{Type: kind})
		if err == nil {
			h = f.Handle()
			f.Release()
		}
		return err
	})
	return h
}

func (x *fixture) remove(path string) {
	x.in(path, func(dir *File, b *Batch, name string) error { _, err := dir.Remove(b, name); return err })
}

func (x *fixture) rename(from, to string) {
	x.in(from, func(source *File, _ *Batch, name string) error {
		x.in(to, func(target *File, b *Batch, newName string) error {
			_, _, err := source.Rename(b, name, target, newName)
			return err
		})
		return nil
	})
}

func (x *fixture) link(h nfs.Handle, path string) {
	f := x.resolve(h)
	defer f.Release()
	x.in(path, func(dir *File, b *Batch, name string) error { _, err := dir.Link(b, name, f); return err })
}

func (x *fixture) tryResolve(h nfs.Handle) (*File, error) {
	for {
		if f, err := x.Resolve(h); !errors.Is(err, ErrSearching) {
			return f, err
		}
	}
}

func (x *fixture) resolve(h nfs.Handle) *File {
	x.t.Helper()
	f, err := x.tryResolve(h)
	x.check(err)
	return f
}

func (x *fixture) expectStale(h nfs.Handle) {
	x.t.Helper()
	if _, err := x.tryResolve(h); !errors.Is(err, nfs.ErrStale) {
		x.t.Fatalf("got %v, want a stale handle", err)
	}
}

func (x *fixture) expectScans(want int) {
	x.t.Helper()
	if got := x.scanner.progress().finished; got != want {
		x.t.Errorf("the export was scanned %d times, want %d", got, want)
	}
}

func TestHandlesSurviveRenameAndRestartWithoutAScan(t *testing.T) {
	x := newFixture(t)
	x.create("a", nfs.Directory)
	dir := x.create("a/b", nfs.Directory)
	file, replaced := x.create("a/b/f", nfs.Regular), x.create("a/b/"+strings.Repeat("n", MaxName), nfs.FIFO)
	x.rename("a/b", "c")
	x.rename("c/f", "c/"+strings.Repeat("n", MaxName))
	x.restart()
	x.resolve(file).Release()
	x.resolve(dir).Release()
	x.expectScans(0)
	x.expectStale(replaced)
	x.expectStale(replaced)
	x.expectScans(1)
}

func TestHandlesSurviveWhatTheTableMissed(t *testing.T) {
	for name, damage := range map[string]func(x *fixture){
		"the state is lost": func(x *fixture) { x.check(os.RemoveAll(x.path(StateName))) },
		"the file is moved": func(x *fixture) { x.check(os.Rename(x.path("d/f"), x.path("g"))) },
		"another takes its name": func(x *fixture) {
			x.check(errors.Join(os.Rename(x.path("d"), x.path("e")), os.MkdirAll(x.path("d/f"), 0o755)))
		},
		"the table is garbage": func(x *fixture) {
			shards, _ := filepath.Glob(x.path(StateName, "places", "*"))
			for _, shard := range shards {
				x.check(os.WriteFile(shard, []byte(strings.Repeat("../\x02", pagesPerShard*pageSize/4)), 0o600))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			x := newFixture(t)
			x.create("d", nfs.Directory)
			h := x.create("d/f", nfs.Regular)
			x.restart(func() { damage(x) })
			if f := x.resolve(h); f.Type() != nfs.Regular {
				t.Error("the handle reached another file")
			}
			x.expectScans(1)
		})
	}
}

func TestAHardLinkedFileLivesUntilItsLastName(t *testing.T) {
	x := newFixture(t)
	h := x.create("first", nfs.Regular)
	x.link(h, "second")
	x.link(h, "third")
	for _, name := range []string{"third", "first"} {
		x.remove(name)
		x.restart()
		x.resolve(h).Release()
	}
	x.remove("second")
	x.expectStale(h)
}

func TestAReusedInodeIsAnotherFile(t *testing.T) {
	for _, source := range []generationSource{fromKernelHandle, fromBirthTime} {
		x := newFixture(t)
		if _, err := source.identify(x.root.fd); err != nil {
			t.Logf("no %s on this filesystem: %v", source, err)
			continue
		}
		x.state.Generation = source
		seen := map[nfs.Handle]bool{}
		for range 20 {
			h := x.create("f", nfs.Regular)
			for old := range seen {
				x.expectStale(old)
			}
			seen[h] = true
			x.remove("f")
		}
	}
}

func TestAScanFindsADirectoryThatKeepsMoving(t *testing.T) {
	x := newFixture(t)
	for i := range 40 {
		x.check(os.Mkdir(x.path(fmt.Sprint(i)), 0o755))
	}
	x.create("0/d", nfs.Directory)
	h := x.create("0/d/f", nfs.Regular)
	id, _ := parseHandle(h)
	var mover sync.WaitGroup
	moved := make(chan struct{})
	mover.Go(func() {
		defer close(moved)
		for i := range 200 {
			x.rename(fmt.Sprint(i%40, "/d"), fmt.Sprint((i+1)%40, "/d"))
		}
	})
	defer mover.Wait()
	for {
		x.places.set(id.inode, place{x.root.id.inode, "wrong"})
		x.resolve(h).Release()
		select {
		case <-moved:
			return
		default:
		}
	}
}

func TestManyMayLookForOneMisplacedFile(t *testing.T) {
	x := newFixture(t)
	h := x.create("f", nfs.Regular)
	id, _ := parseHandle(h)
	for range 200 {
		x.places.set(id.inode, place{x.root.id.inode, "wrong"})
		var seekers sync.WaitGroup
		for range 8 {
			seekers.Go(func() {
				f, err := x.tryResolve(h)
				if f.Release(); err != nil {
					t.Error(err)
				}
			})
		}
		seekers.Wait()
	}
}

func TestAListingAgreesWithTheHandlesThatItGivesOut(t *testing.T) {
	x := newFixture(t)
	raised := x.resolve(x.create("raised", nfs.Regular))
	raised.changed() // above its ctime
	raised.Release()
	defer x.resolve(x.create("open", nfs.Regular)).Release()
	x.create("fifo", nfs.FIFO)
	x.check(errors.Join(os.Symlink("/", x.path("link")), os.Mkdir(x.path("d"), 0o755), os.WriteFile(x.path("new"), []byte("x"), 0o600)))
	listed := map[string]nfs.Entry{}
	_, err := x.root.List(0, func(name string, _ uint64, entry nfs.Entry) (bool, error) {
		listed[name] = entry
		return true, nil
	})
	if err != nil || len(listed) != 6 {
		t.Fatalf("listed %v (%v)", listed, err)
	}
	for name, entry := range listed {
		f := x.resolve(entry.Handle)
		if attr, err := f.Attr(); attr != entry.Attr || err != nil {
			t.Errorf("%s is listed as %+v, but is %+v (%v)", name, entry.Attr, attr, err)
		}
		f.Release()
	}
	x.expectScans(0)
}

func TestAScanLeavesAccessTimesAlone(t *testing.T) {
	x := newFixture(t)
	dir := x.resolve(x.create("d", nfs.Directory))
	x.check(os.Chtimes(x.path("d"), time.Unix(1000, 0), time.Now()))
	x.check(x.scanner.await(time.Now().Add(time.Minute)))
	x.expectScans(1)
	if attr, err := dir.Attr(); err != nil || attr.Atime.Sec != 1000 {
		t.Errorf("the access time became %v (%v)", attr.Atime, err)
	}
}

func TestRemovedFilesLeaveNoStateAndNoDescriptor(t *testing.T) {
	x := newFixture(t)
	for i := range 40 {
		x.create(fmt.Sprint(i), nfs.Regular)
	}
	for i := range 40 {
		x.remove(fmt.Sprint(i))
	}
	x.places.forget(x.root.id.inode)
	shards, err := os.ReadDir(x.path(StateName, "places"))
	if err != nil || len(shards) != 0 || len(x.files) != 1 {
		t.Errorf("%d files are open, and the table is %v (%v)", len(x.files), shards, err)
	}
}
