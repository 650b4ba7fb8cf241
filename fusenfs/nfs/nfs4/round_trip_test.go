package nfs4

import (
	"fmt"
	"strings"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

func TestEachCallIsOneCompound(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	dir, err := r.GetAttr(r.ctx, r.root)
	lab.Check(t, err)
	follows := func(change nfs.DirChange) {
		t.Helper()
		if !change.HasBefore || change.Before != dir.Change || change.After == nil {
			t.Fatalf("the directory's change is %+v, want one from %d", change, dir.Change)
		}
		dir = *change.After
	}
	r.proxy.TakeCounts()

	made, err := r.Create(r.ctx, r.root, "a", private)
	lab.Check(t, err)
	follows(made.Dir)
	mtime := nfs.Time{Sec: 1e9, Nsec: 5}
	written, err := r.Write(r.ctx, made.File(), nfs.Write{Data: []byte("hello"), Stable: true, Then: &nfs.SetAttr{Mtime: &nfs.SetTime{Time: mtime}}})
	lab.Check(t, err)
	if !written.Stable || written.Attr.Mtime != mtime || written.Attr.Size != 5 {
		t.Fatalf("Write gave %+v", written.Attr)
	}
	directory, err := r.Make(r.ctx, r.root, "d", nfs.Object{Type: nfs.Directory, Set: private})
	lab.Check(t, err)
	follows(directory.Dir)
	_, change, err := r.Link(r.ctx, made.Handle, r.root, "b")
	lab.Check(t, err)
	follows(change)
	change, _, err = r.Rename(r.ctx, r.root, "b", directory.Handle, "c")
	lab.Check(t, err)
	follows(change)
	change, err = r.Remove(r.ctx, r.root, "a")
	lab.Check(t, err)
	follows(change)
	page, err := r.ReadDir(r.ctx, directory.Handle, nfs.Cursor{})
	lab.Check(t, err)
	if len(page.Entries) != 1 || page.Entries[0].Handle != made.Handle || page.Dir == nil || !page.EOF {
		t.Fatalf("ReadDir gave %+v", page)
	}
	if counts := r.proxy.TakeCounts(); counts.Total() != 7 {
		t.Fatalf("7 calls took %v", counts)
	}
}

func TestClosesArePiggybacked(t *testing.T) {
	const files = 100
	_, r := onGanesha(t, lab.GaneshaConfig{})
	rival := r.rival()
	r.proxy.TakeCounts()
	var closed []nfs.File
	for i := range files {
		f := r.create(fmt.Sprint(i))
		r.Close(f)
		closed = append(closed, f)
	}
	for _, f := range closed {
		rival.awaitClosed(f.Handle)
	}
	if counts := r.proxy.TakeCounts(); counts.Total() > files+files/10 {
		t.Errorf("%d files took %v", files, counts)
	}
	lab.Eventually(t, "no record is left", func() bool { return r.records() == 0 })
}

func TestCloseReleasesLocksBeforeTheNextLock(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	f := r.create("f")
	for range 20 {
		lab.Check(t, r.Lock(r.ctx, f, everything))
		r.Close(f)
		f = r.open(f.Handle)
	}
	r.Close(f)
	r.rival().awaitClosed(f.Handle)
}

func TestShutdownLeavesNothingAndCanBeRepeated(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	locked, plain := r.create("locked"), r.create("plain")
	lab.Check(t, r.Lock(r.ctx, locked, everything))
	rival := r.rival()
	if !rival.isOpen(plain.Handle, true) {
		t.Fatal("the probe does not see an open file")
	}
	lab.Check(t, r.Shutdown(r.ctx))
	if rival.isOpen(plain.Handle, false) || rival.isOpen(locked.Handle, false) || rival.lockMap(locked.Handle, 1) != "." {
		t.Error("the server still has state")
	}
	if r.records() > 0 {
		t.Error("the store still has opens or calls")
	}
	r.takeOver() // as after a kill at the end of an unmount
	lab.Check(t, r.Shutdown(r.ctx))
}

func TestRootWalksADeepPath(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	dir, share := r.root, lab.NoSquash
	for range 9 {
		made, err := r.Make(r.ctx, dir, "d", nfs.Object{Type: nfs.Directory})
		lab.Check(t, err)
		dir, share = made.Handle, share+"/d"
		root, err := r.adoptClient(Dial(r.ctx, configFor(t, r.server, share))).Root(r.ctx)
		if err != nil || root.Handle != dir {
			t.Fatalf("the root of %s is %x, %v", share, root.Handle, err)
		}
	}
	_, err := r.adoptClient(Dial(r.ctx, configFor(t, r.server, share+"/missing/below"))).Root(r.ctx)
	if lab.ExpectError(t, "Root", err, nfs.ErrNoEnt); !strings.Contains(err.Error(), "/d/missing:") {
		t.Errorf("%q does not name the missing directory", err)
	}
}
