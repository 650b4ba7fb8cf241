package export

import (
	"errors"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
)

// watchSyncs collects the inode of each fsync.
func (x *fixture) watchSyncs() *[]uint64 {
	var synced []uint64
	x.Fsync = func(fd int) error {
		stat, err := statx(fd)
		synced = append(synced, stat.Ino)
		return err
	}
	return &synced
}

func TestEachChangedFileIsSyncedOnce(t *testing.T) {
	x := newFixture(t)
	dir := x.resolve(x.create("d", nfs.Directory))
	synced := x.watchSyncs()
	var b Batch
	expect := func(what string, err error, files ...*File) {
		t.Helper()
		x.check(errors.Join(err, b.Flush()))
		var want []uint64
		for _, f := range files {
			want = append(want, f.id.inode)
		}
		if !slices.Equal(*synced, want) {
			t.Errorf("%s synced the inodes %d, want %d", what, *synced, want)
		}
		*synced = nil
	}
	x.syncCoversName = true
	quick, _, err := dir.Create(&b, "quick", nfs.Object{Type: nfs.Regular})
	expect("a create on ext4", err, quick)
	_, _, err = dir.Create(&b, "fifo", nfs.Object{Type: nfs.FIFO})
	expect("a mkfifo", err, dir)
	x.syncCoversName = false
	f, _, err := dir.Create(&b, "f", nfs.Object{Type: nfs.Regular})
	expect("a create", err, f, dir)
	_, err = f.Write(&b, 0, []byte("x"))
	expect("a stable write with a chmod", errors.Join(err, f.SetAttr(&b, nfs.SetAttr{Mode: new(uint32(0o600))})), f)
	_, err = f.Write(nil, 0, []byte("y"))
	expect("an unstable write", err)
	expect("two commits", errors.Join(f.Sync(), f.Sync()), f)
	_, err = dir.Link(&b, "g", f)
	expect("a link", err, f, dir)
	_, _, err = dir.Rename(&b, "g", x.root, "h")
	expect("a rename", err, dir, x.root)
	_, err = x.root.Remove(&b, "h")
	expect("a remove", err, x.root)
	_, err = f.Write(nil, 0, []byte("z"))
	f.Release()
	expect("closing an uncommitted file", err, f)
}

func TestAFailedSyncReachesEveryWriter(t *testing.T) {
	x := newFixture(t)
	f := x.resolve(x.create("f", nfs.Regular))
	verifier := x.Verifier()
	var stable Batch
	_, err := f.Write(&stable, 0, []byte("x"))
	x.check(err)

	x.Fsync = func(int) error {
		x.Fsync = unix.Fsync // like the kernel, report the loss once
		return unix.EIO
	}
	if err := f.Sync(); !errors.Is(err, unix.EIO) {
		t.Errorf("the commit gave %v, want EIO", err)
	}
	if x.Verifier() == verifier {
		t.Error("the verifier stayed the same")
	}
	if stable.Flush() == nil {
		t.Error("a stable write succeeded, though another request's fsync saw it fail")
	}
}

func TestChangeRisesEvenIfCtimeDoesNot(t *testing.T) {
	x := newFixture(t)
	h := x.create("f", nfs.Regular)
	f := x.resolve(h)
	last := f.ChangeAttr()
	for range 3 {
		f.changed() // a change within one tick of the kernel's clock
		f.Release()
		x.restart()
		f = x.resolve(h)
		if now := f.ChangeAttr(); now <= last {
			t.Fatalf("the change attribute went from %d to %d", last, now)
		}
		last = f.ChangeAttr()
	}
}
