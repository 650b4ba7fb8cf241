package server

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

func TestARestartChangesTheVerifierAndNothingAboutAFile(t *testing.T) {
	f := start(t)
	p := f.connect("a")
	file := p.open("f")
	write, commit := &wire.Write{Data: []byte("data")}, &wire.Commit{}
	p.must(put(file.handle), write, commit)
	if write.Res.Committed != wire.Unstable || write.Res.Verifier != commit.Res {
		t.Errorf("WRITE gave %+v and COMMIT %v", write.Res, commit.Res)
	}
	before := p.attrs(file.handle)
	f.restart()
	p = f.connect("a")
	if p.must(put(file.handle), commit); commit.Res == write.Res.Verifier {
		t.Error("the verifier survived a restart")
	}
	after := p.attrs(file.handle)
	if after.FileID != before.FileID || after.FSID != before.FSID || after.Change != before.Change {
		t.Errorf("the attributes went from %+v to %+v", before, after)
	}
	if data, _ := os.ReadFile(f.path("f")); string(data) != "data" || p.read(file.handle) != "data" {
		t.Errorf("the plain file holds %q", data)
	}
}

func TestAnExclusiveCreateCanBeRepeatedAfterARestart(t *testing.T) {
	f := start(t)
	create := creating("f", wire.Exclusive41)
	create.Verifier = nfs.Verifier{0xff, 2, 3, 4, 0xff, 6, 7, 8}
	h := f.connect("a").handle(root, create)
	f.restart()
	p := f.connect("a")
	if again := p.handle(root, create); again != h || !create.Res.AttrSet.Has(wire.AttrTimeModify) {
		t.Errorf("the repeat gave %q and %v, want %q and the attributes that hold the verifier", again, create.Res.AttrSet, h)
	}
	create.Verifier[7]++
	p.expect(nfs.ErrExist, root, create)
	p.expect(nfs.ErrExist, root, creating("f", wire.Guarded))
}

func TestAnUncheckedCreateOnlyTruncates(t *testing.T) {
	p := start(t).connect("a")
	file := p.open("f")
	p.must(put(file.handle), &wire.Write{Data: []byte("old")})
	again := creating("f", wire.Unchecked)
	again.Attrs = wire.Attrs{Mask: wire.BitmapOf(wire.AttrMode, wire.AttrSize), Mode: 0o600}
	if got := p.attrs(p.handle(root, again)); got.Size != 0 || got.Mode != 0o644 {
		t.Errorf("size %d and mode %o, want 0 and 644", got.Size, got.Mode)
	}
}

func TestAnOpenFileOutlivesItsLastName(t *testing.T) {
	p := start(t).connect("a")
	file := p.open("f")
	p.must(root, &wire.Remove{Name: "f"}, put(file.handle), &wire.Write{Data: []byte("still here")})
	if got := p.read(file.handle); got != "still here" {
		t.Errorf("read %q", got)
	}
	p.must(put(file.handle), &wire.Close{StateID: file.state})
	p.expect(nfs.ErrStale, put(file.handle))
}

func TestCookiesSurviveRemovalsAndARestart(t *testing.T) {
	f := start(t)
	for i := range 300 {
		check(t, os.WriteFile(f.path(fmt.Sprint("file", i)), nil, 0o644))
	}
	p := f.connect("a")
	dir := p.handle(root)
	all := p.list(dir, 0)
	if len(all) != 300 {
		t.Fatalf("listed %d of 300 entries", len(all))
	}
	for _, entry := range all[:100] {
		check(t, os.Remove(f.path(entry.Name)))
	}
	f.restart()
	p = f.connect("a")
	if rest := p.list(dir, all[99].Cookie); !slices.Equal(rest, all[100:]) {
		t.Errorf("the listing went on with %d entries, which are not the other 200", len(rest))
	}
	p.expect(wire.ErrTooSmall, root, &wire.ReadDir{MaxCount: 20})
}

func TestSparseFilesAndCopy(t *testing.T) {
	const block = 64 << 10
	p := start(t).connect("a")
	from, to := p.open("from"), p.open("to")
	p.must(put(from.handle), &wire.Write{Data: []byte(strings.Repeat("x", 3*block))},
		&wire.Deallocate{Allocate: wire.Allocate{Range: wire.Range{Offset: block, Length: block}}})
	hole, data, end := &wire.Seek{What: wire.ContentHole}, &wire.Seek{Offset: block}, &wire.Seek{Offset: 2 * block, What: wire.ContentHole}
	p.must(put(from.handle), hole, data, end)
	if hole.Res.Offset != block || hole.Res.EOF || data.Res.Offset != 2*block || end.Res.Offset != 3*block || !end.Res.EOF {
		t.Errorf("hole %+v, data %+v, end %+v", hole.Res, data.Res, end.Res)
	}
	p.expect(nfs.ErrNXIO, put(from.handle), &wire.Seek{Offset: 4 * block})

	copied := &wire.Copy{FromOffset: 2*block - 2, Count: 4, ToOffset: 1}
	p.must(put(from.handle), save, put(to.handle), copied)
	if got := p.read(to.handle); got != "\x00\x00\x00xx" || copied.Res.Count != 4 || copied.Res.Committed != wire.FileSync {
		t.Errorf("copied %q with the result %+v", got, copied.Res)
	}
	p.must(put(to.handle), &wire.Allocate{Range: wire.Range{Length: block}})
	if got := p.attrs(to.handle); got.Size != block || got.SpaceUsed < block {
		t.Errorf("after ALLOCATE the size is %d and %d bytes are used", got.Size, got.SpaceUsed)
	}
	p.expect(nfs.ErrFBig, put(to.handle), &wire.Write{Offset: 1 << 63, Data: []byte("x")})
	p.must(put(to.handle), &wire.Read{Offset: nfs.ToEnd, Count: 10})
}

func TestVerifyComparesAttributes(t *testing.T) {
	p := start(t).connect("a")
	file := p.open("f")
	p.must(put(file.handle), &wire.Verify{Attrs: withMode(0o644)})
	p.expect(wire.ErrNotSame, put(file.handle), &wire.Verify{Attrs: withMode(0o600)})
	p.expect(wire.ErrSame, put(file.handle), &wire.NVerify{Verify: wire.Verify{Attrs: withMode(0o644)}})
}
