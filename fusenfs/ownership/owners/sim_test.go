package owners

import (
	"context"
	"log/slog"
	"path"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/test/lab"
)

// simulated is a table on a server in memory, driven as the filesystem drives it, but with no cache.
type simulated struct {
	*Table
	t      *testing.T
	client nfs.Client
	root   nfs.Entry
}

// eachServer runs a test in a bubble, on servers that differ in how they tell a file from an earlier one.
func eachServer(t *testing.T, test func(*testing.T, *nfstest.Server)) {
	for name, config := range map[string]nfstest.Config{
		"v4":               {ReuseFileIDs: true, HandlesHoldFileID: true, NoBirthTimes: true, RerunWrites: true},
		"v3-coarse":        {ReuseFileIDs: true, HandlesHoldFileID: true, RerunWrites: true, Info: nfs.Info{Version: options.V3}, ClockGranularity: time.Second, ClockOffset: -time.Hour},
		"opaque-and-ahead": {ReuseFileIDs: true, ClockOffset: time.Hour, OmitAttrs: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				t.Cleanup(func() { time.Sleep(time.Minute) })
				test(t, nfstest.NewServer(config))
			})
		})
	}
}

func simulate(t *testing.T, server *nfstest.Server, name string) *simulated {
	t.Helper()
	c := server.Dial(nfs.Config{ClientName: name})
	root, err := c.Root(t.Context())
	lab.Check(t, err)
	table, err := Open(t.Context(), Config{Client: c, Root: c.Root, MaxAge: 3 * time.Second, Log: slog.New(slog.NewTextHandler(t.Output(), nil))}, root)
	lab.Check(t, err)
	s := &simulated{table, t, c, root}
	t.Cleanup(s.die)
	return s
}

func (s *simulated) die() {
	s.client.Detach()
	s.Close()
}

func (s *simulated) placeAt(name string) ownership.Place {
	return ownership.Place{Name: path.Base(name), Dir: func(context.Context) (ownership.Cached, error) { return s.file(path.Dir(name)).Cached, nil }}
}

func (s *simulated) file(name string) (f ownership.File) {
	s.t.Helper()
	var err error
	if name == "." {
		f.Entry, err = s.client.Root(s.t.Context())
	} else {
		f.At = s.placeAt(name)
		f.Entry, err = s.client.Lookup(s.t.Context(), s.file(path.Dir(name)).Handle, f.At.Name)
	}
	lab.Check(s.t, err)
	time.Sleep(time.Microsecond) // in a bubble, nothing else tells before from after
	f.Cached, err = s.Owner(s.t.Context(), f, time.Now())
	lab.Check(s.t, err)
	return f
}

func (s *simulated) tryMake(name string, fileType nfs.FileType, o ownership.Owner) error {
	dir := s.file(path.Dir(name))
	mark := nfs.SetAttr{Atime: &nfs.SetTime{Time: nfs.TimeOf(time.Now().Add(-time.Duration(o.UID) * time.Microsecond))}}
	created, _, err := s.Create(s.t.Context(), ownership.NewFile{Dir: dir.Handle, Name: path.Base(name), Object: nfs.Object{Type: fileType, Set: mark}, Parent: dir.Cached}, o)
	s.client.Close(created.File())
	synctest.Wait()
	return err
}

func (s *simulated) make(name string, fileType nfs.FileType, o ownership.Owner) {
	s.t.Helper()
	lab.Check(s.t, s.tryMake(name, fileType, o))
}

func (s *simulated) change(name string, c ownership.Change) {
	s.t.Helper()
	f := s.file(name)
	_, err := s.Set(s.t.Context(), f, c)
	lab.Check(s.t, err)
	_, err = s.client.SetAttr(s.t.Context(), nfs.File{Handle: f.Handle}, nfs.SetAttr{Mode: &f.Attr.Mode})
	lab.Check(s.t, err)
}

func (s *simulated) rename(from, to string) {
	s.t.Helper()
	f := s.file(from)
	_, unnamed, _ := s.Unnaming(s.t.Context(), f)
	_, name, err := s.Naming(s.t.Context(), f, s.placeAt(to))
	lab.Check(s.t, err)
	fromDir, toDir := s.file(path.Dir(from)).Handle, s.file(path.Dir(to)).Handle
	lab.Check(s.t, name(func(first *nfs.FirstWrite) (nfs.DirChange, error) {
		left, joined, err := s.client.Rename(nfs.WithPiggyback(s.t.Context(), nfs.Piggyback{First: first}), fromDir, path.Base(from), toDir, path.Base(to))
		unnamed(left)
		return joined, err
	}))
}

func (s *simulated) remove(name string) {
	s.t.Helper()
	f, remove := s.file(name), s.client.Remove
	if f.Attr.Type == nfs.Directory {
		remove = s.client.RemoveDir
	}
	_, unnamed, _ := s.Unnaming(s.t.Context(), f)
	removed, _ := s.Removing(s.t.Context(), f)
	change, err := remove(s.t.Context(), s.file(path.Dir(name)).Handle, path.Base(name))
	lab.Check(s.t, err)
	unnamed(change)
	removed()
}

// fromOutside makes a file as another kind of client does, in place of any with its name.
func (s *simulated) fromOutside(name string, fileType nfs.FileType) {
	s.t.Helper()
	file := ownership.NewFile{Dir: s.file(path.Dir(name)).Handle, Name: path.Base(name), Object: nfs.Object{Type: fileType}}
	time.Sleep(time.Millisecond)
	_, _ = s.client.Remove(s.t.Context(), file.Dir, file.Name)
	created, err := file.Make(s.t.Context(), s.client, 0o755)
	lab.Check(s.t, err)
	s.client.Close(created.File())
}

func (s *simulated) shows(name string, uid, gid, mode uint32) {
	s.t.Helper()
	if got := s.file(name).Cached; got.Owner != (ownership.Owner{UID: uid, GID: gid, Mode: mode}) {
		s.t.Errorf("%s shows %d:%d %04o, want %d:%d %04o", name, got.UID, got.GID, got.Mode, uid, gid, mode)
	}
}

// records matches a client's writes of records, and none of its journal's.
func (s *simulated) records(client string) nfstest.Match {
	table, err := s.directory.Load().table(s.t.Context(), 0, true)
	lab.Check(s.t, err)
	return func(call nfstest.Call) bool {
		return call.Client == client && call.Op == nfstest.OpWrite && call.Handle == table
	}
}
