package server

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/server/export"
)

// neighbour makes a directory with one file beside the export, and fails the test if either ever changes.
func neighbour(f *fixture) string {
	dir := f.path("../neighbour")
	check(f.t, os.Mkdir(dir, 0o700))
	check(f.t, os.WriteFile(filepath.Join(dir, "private"), []byte("private"), 0o600))
	snapshot := func() (stats [3]syscall.Stat_t) {
		for i, path := range []string{dir, filepath.Join(dir, "private"), filepath.Dir(dir)} {
			check(f.t, syscall.Lstat(path, &stats[i]))
		}
		return stats
	}
	before := snapshot()
	f.t.Cleanup(func() {
		if after := snapshot(); after != before {
			f.t.Errorf("files outside the export went from\n%+v to\n%+v", before, after)
		}
	})
	return dir
}

// everyUseOf returns each way to hand the server a name in the root, where "f" exists.
func everyUseOf(name string) [][]wire.Op {
	return [][]wire.Op{
		{root, lookup(name)},
		{root, &wire.SecInfo{Name: name}},
		{root, &wire.Open{Access: wire.ShareRead, Name: name}},
		{root, &wire.Remove{Name: name}},
		{root, save, &wire.Rename{From: name, To: "g"}},
		{root, creating(name, wire.Unchecked)},
		{root, &wire.Create{Type: nfs.Directory, Name: name}},
		{root, lookup("f"), save, root, &wire.Link{Name: name}},
		{root, save, &wire.Rename{From: "f", To: name}},
	}
}

func TestANameIsOneComponent(t *testing.T) {
	f := start(t)
	outside := neighbour(f)
	p := f.connect("a")
	p.open("f")
	for name, want := range map[string]wire.Status{
		"": nfs.ErrInval, ".": nfs.ErrBadName, "..": nfs.ErrBadName, "../neighbour/private": nfs.ErrBadName,
		"/": nfs.ErrBadName, "f\x00": nfs.ErrBadName, outside: nfs.ErrBadName, strings.Repeat("n", 256): nfs.ErrNameTooLong,
	} {
		for _, ops := range everyUseOf(name) {
			p.expect(want, ops...)
		}
	}
	p.expect(nfs.ErrNoEnt, root, &wire.LookupP{})
	p.open("\xff not UTF-8 " + strings.Repeat("n", 243))
}

func TestTheStateDirectoryIsOutOfReach(t *testing.T) {
	p := start(t).connect("a")
	p.open("f")
	for i, ops := range everyUseOf(export.StateName) {
		if i < 5 {
			p.expect(nfs.ErrNoEnt, ops...)
		} else {
			p.expect(nfs.ErrAccess, ops...)
		}
	}
	if entries := p.list(p.handle(root), 0); len(entries) != 1 {
		t.Errorf("the root lists %v", entries)
	}
}

func TestSymlinksAreNeverFollowed(t *testing.T) {
	f := start(t)
	outside := neighbour(f)
	p := f.connect("a")
	p.open("f")
	for name, target := range map[string]string{"directory": outside, "file": "../neighbour/private", "missing": "../neighbour/new"} {
		link := put(p.handle(root, &wire.Create{Type: nfs.Symlink, Name: name, Target: target}))
		for _, ops := range [][]wire.Op{
			{link, lookup("private")},
			{link, &wire.LookupP{}},
			{link, &wire.ReadDir{MaxCount: 1024}},
			{link, creating("new", wire.Guarded)},
			{link, &wire.Remove{Name: "private"}},
			{root, save, link, &wire.Rename{From: "f", To: "f"}},
			{link, &wire.Read{Count: 10}},
			{link, &wire.Write{Data: []byte("x")}},
			{link, &wire.SetAttr{Attrs: wire.Attrs{Mask: wire.BitmapOf(wire.AttrSize)}}},
			{link, save, root, lookup("f"), &wire.Copy{}},
			{root, creating(name, wire.Unchecked)},
		} {
			p.expect(nfs.ErrSymlink, ops...)
		}
		p.expect(nfs.ErrInval, link, &wire.SetAttr{Attrs: withMode(0o777)})
		p.must(link, &wire.SetAttr{Attrs: wire.Attrs{Mask: writeOnlyAttrs}})
		second := p.attrs(p.handle(link, save, root, &wire.Link{Name: name + "2"}, lookup(name+"2")))
		if second.Type != nfs.Symlink || second.TimeModify.Sec != 0 {
			t.Errorf("LINK and SETATTR did not act on the symlink itself: %+v", second)
		}
	}
}

func TestAnotherExportsHandlesReachNothing(t *testing.T) {
	here, there := start(t).connect("a"), start(t).connect("a")
	own := here.open("f").handle
	here.expect(nfs.ErrStale, put(there.open("f").handle))
	here.expect(nfs.ErrStale, put(there.handle(root)))
	for _, damaged := range []nfs.Handle{"", own[:len(own)-1], own + "x", "FNS\x02" + own[4:]} {
		here.expect(wire.ErrBadHandle, put(damaged))
	}
}

func TestADirectoryMovedOutOfTheExportDoesNotLeadUpwards(t *testing.T) {
	f := start(t)
	p := f.connect("a")
	moved := p.handle(root, &wire.Create{Type: nfs.Directory, Name: "d"})
	check(t, os.Rename(f.path("d"), f.path("../d")))
	p.expect(nfs.ErrStale, put(moved), &wire.LookupP{})
}

func TestSwappingADirectoryForASymlinkLeadsNowhere(t *testing.T) {
	f := start(t, func(c *Config) { c.Limits.IdleFiles = 1 })
	outside := neighbour(f)
	walker, swapper := f.connect("walker"), f.connect("swapper")
	swapper.must(root, &wire.Create{Type: nfs.Symlink, Name: "link", Target: outside})
	inner := swapper.handle(root, &wire.Create{Type: nfs.Directory, Name: "d"}, creating("private", wire.Guarded), &wire.Close{StateID: wire.CurrentStateID})
	done := make(chan struct{})
	go func() {
		defer close(done)
		for range 100 {
			swapper.must(root, save, &wire.Rename{From: "d", To: "t"}, &wire.Rename{From: "link", To: "d"}, &wire.Rename{From: "t", To: "link"})
		}
	}()
	for running := true; running; {
		select {
		case <-done:
			running = false
		default:
		}
		walker.bare(walker.next(root, lookup("d"), lookup("private"), &wire.Write{Data: []byte("overwritten")})...)
		walker.must(put(inner))
	}
}

func TestNoDeviceSetuidFileOrForeignOwner(t *testing.T) {
	f := start(t)
	p := f.connect("a")
	file := put(p.open("f").handle)
	for _, kind := range []nfs.FileType{nfs.BlockDevice, nfs.CharDevice} {
		p.expect(nfs.ErrPerm, root, &wire.Create{Type: kind, Name: "new"})
	}
	for _, attrs := range []wire.Attrs{
		withMode(0o4755), withMode(0o2755),
		{Mask: wire.BitmapOf(wire.AttrOwner), Owner: "54321"}, {Mask: wire.BitmapOf(wire.AttrOwnerGroup), OwnerGroup: "54321"},
	} {
		create := creating("new", wire.Guarded)
		create.Attrs = attrs
		p.expect(nfs.ErrPerm, root, create)
		p.expect(nfs.ErrPerm, file, &wire.SetAttr{Attrs: attrs})
	}
	p.expect(nfs.ErrNoEnt, root, lookup("new"))
	if got := p.attrs(p.handle(root, &wire.Create{Type: nfs.Directory, Name: "d", Attrs: withMode(0o3777)})).Mode; got != 0o3777 {
		t.Errorf("a directory got the mode %o, want 3777", got)
	}
	p.expect(nfs.ErrWrongType, root, &wire.Create{Type: nfs.FIFO, Name: "fifo"}, &wire.Read{Count: 1})

	check(t, os.WriteFile(f.path("program"), nil, 0o755))
	check(t, syscall.Chmod(f.path("program"), 0o4755))
	if got := p.attrs(p.handle(root, lookup("program"), &wire.Write{Data: []byte("x")})).Mode; got != 0o755 {
		t.Errorf("a setuid file has the mode %o after a write", got)
	}
}

func TestAWriteClearsSetuidSetWhileTheFileWasOpen(t *testing.T) {
	f := start(t)
	p := f.connect("a")
	file := p.open("f")
	check(t, os.Chmod(f.path("f"), 0o755|os.ModeSetuid|os.ModeSetgid))
	p.must(put(file.handle), &wire.Write{Data: []byte("x")})
	if mode := p.attrs(file.handle).Mode; mode != 0o755 {
		t.Errorf("the mode is %o, want 755", mode)
	}
}
