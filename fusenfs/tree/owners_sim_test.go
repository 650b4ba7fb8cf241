package tree

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path"
	"strings"
	"testing"
	"time"

	gocmp "github.com/google/go-cmp/cmp"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/test/lab"
)

const (
	storePath = metadir.Name + "/owners"
	namesPath = storePath + "/names"
)

// share is a volume on a server in memory, as its administrator has it. It needs a synctest bubble.
type share struct {
	t      *testing.T
	server *nfstest.Server
	local  nfs.Client
	root   nfs.Entry
	dialed int
	want   map[string]ownership.Owner // by path: what pods have set
}

// newShare uses up some file ids first, so that those of a copy are other files' in the original.
func newShare(t *testing.T, config nfstest.Config, skippedIDs int) *share {
	t.Helper()
	s := &share{t: t, server: nfstest.NewServer(config), want: map[string]ownership.Owner{}}
	s.local = s.server.Local()
	// Freshness goes by the clock, which in a bubble stands still unless something sleeps.
	s.server.Intercept(nfstest.OnRequest(nfstest.Calls(""), func(ctx context.Context) error { return nfstest.Sleep(ctx, 100*time.Microsecond) }))
	top, err := s.local.Root(t.Context())
	lab.Check(t, err)
	for i := range skippedIDs + 1 {
		s.root, err = metadir.EnsureDirectory(t.Context(), s.local, top.Handle, fmt.Sprint(i))
		lab.Check(t, err)
	}
	return s
}

func (s *share) volume() Volume {
	s.dialed++
	client := s.server.Dial(nfs.Config{ClientName: fmt.Sprint(s.dialed)})
	s.t.Cleanup(client.Detach)
	return Volume{Client: client, Root: s.root, Log: slog.New(slog.DiscardHandler)}
}

func (s *share) entry(at string) nfs.Entry {
	s.t.Helper()
	if at == "." {
		return s.root
	}
	file, err := s.local.Lookup(s.t.Context(), s.entry(path.Dir(at)).Handle, path.Base(at))
	lab.Check(s.t, err)
	return file
}

func (s *share) list(at string) []nfs.DirEntry {
	s.t.Helper()
	entries, err := metadir.List(s.t.Context(), s.local, s.entry(at).Handle)
	lab.Check(s.t, err)
	return entries
}

// put replaces a file from outside.
func (s *share) put(at string, data []byte) nfs.Entry {
	s.t.Helper()
	ctx, dir := s.t.Context(), s.entry(path.Dir(at)).Handle
	_, _ = s.local.Remove(ctx, dir, path.Base(at))
	file, err := metadir.EnsureFile(ctx, s.local, dir, path.Base(at))
	lab.Check(s.t, errors.Join(err, metadir.WriteAt(ctx, s.local, file.Handle, 0, data)))
	return file
}

// erase removes a tree from outside.
func (s *share) erase(at string) nfs.DirChange {
	s.t.Helper()
	remove := s.local.Remove
	if s.entry(at).Attr.Type == nfs.Directory {
		remove = s.local.RemoveDir
		for _, entry := range s.list(at) {
			s.erase(path.Join(at, entry.Name))
		}
	}
	change, err := remove(s.t.Context(), s.entry(path.Dir(at)).Handle, path.Base(at))
	lab.Check(s.t, err)
	return change
}

// syncTo is rsync -aH with no --delete. It leaves out the paths that start with one of skipped.
func (s *share) syncTo(to *share, skipped ...string) *share {
	s.t.Helper()
	ctx, links := s.t.Context(), map[uint64]nfs.Handle{}
	var syncDir func(at string)
	syncDir = func(dirPath string) {
		dir := to.entry(dirPath).Handle
	entries:
		for _, from := range s.list(dirPath) {
			at := path.Join(dirPath, from.Name)
			for _, prefix := range skipped {
				if strings.HasPrefix(at, prefix) {
					continue entries
				}
			}
			there, err := to.local.Lookup(ctx, dir, from.Name)
			switch same := err == nil && there.Attr.Size == from.Attr.Size && there.Attr.Mtime == from.Attr.Mtime; {
			case from.Attr.Type == nfs.Directory:
				there, err = metadir.EnsureDirectory(ctx, to.local, dir, from.Name)
				syncDir(at)
			case same, err == nil && from.Attr.Type == nfs.Symlink:
				continue
			case from.Attr.Type == nfs.Symlink:
				_, err = to.local.Make(ctx, dir, from.Name, nfs.Object{Type: nfs.Symlink, Target: "header"})
				lab.Check(s.t, err)
				continue
			case links[from.Attr.FileID] != "":
				there.Handle = links[from.Attr.FileID]
				_, _, err = to.local.Link(ctx, there.Handle, dir, from.Name)
			default:
				var data []byte
				data, err = metadir.ReadAt(ctx, s.local, from.Handle, 0, int(from.Attr.Size))
				there = to.put(at, data)
				links[from.Attr.FileID] = there.Handle
			}
			lab.Check(s.t, err)
			_, err = to.local.SetAttr(ctx, nfs.File{Handle: there.Handle}, nfs.SetAttr{Mode: &from.Attr.Mode, Mtime: &nfs.SetTime{Time: from.Attr.Mtime}})
			lab.Check(s.t, err)
		}
	}
	syncDir(".")
	root, err := s.local.GetAttr(ctx, s.root.Handle)
	lab.Check(s.t, err)
	_, err = to.local.SetAttr(ctx, nfs.File{Handle: to.root.Handle}, nfs.SetAttr{Mtime: &nfs.SetTime{Time: root.Mtime}})
	lab.Check(s.t, err)
	maps.Copy(to.want, s.want)
	return to
}

// backup copies the share to a new server.
func (s *share) backup(skipped ...string) *share {
	s.t.Helper()
	return s.syncTo(newShare(s.t, nfstest.Config{}, int(s.root.Attr.FileID)), skipped...)
}

// expectRefused checks that the share does not mount, and that its store stays as it is.
func (s *share) expectRefused(why string) {
	s.t.Helper()
	before := s.entry(storePath)
	table, err := s.volume().OpenOwners(s.t.Context(), false)
	if err == nil {
		table.Close()
	}
	if refusal, refused := errors.AsType[*owners.RestoredError](err); !refused || !strings.Contains(refusal.Obstacle, why) {
		s.t.Fatalf("the mount gave %v, want a refusal that says %q", err, why)
	}
	if s.entry(storePath).Handle != before.Handle {
		s.t.Error("the stored owners were replaced")
	}
}

// node is a mount, which calls its table as the filesystem does.
type node struct {
	*share
	Volume
	table *owners.Table
}

func (s *share) mount() node {
	s.t.Helper()
	v := s.volume()
	table, err := v.OpenOwners(s.t.Context(), false)
	lab.Check(s.t, err)
	s.t.Cleanup(table.Close)
	return node{s, v, table}
}

func (n node) unmount() {
	n.t.Helper()
	lab.Check(n.t, n.table.Flush(n.t.Context()))
	n.kill()
}

func (n node) kill() {
	n.Client.Detach()
	n.table.Close()
}

func (n node) place(at string) ownership.Place {
	if at == "." {
		return ownership.Place{}
	}
	dir := n.file(path.Dir(at))
	return ownership.Place{Name: path.Base(at), Handle: dir.Handle, Dir: func(context.Context) (ownership.Cached, error) { return dir.Cached, nil }}
}

func (n node) file(at string) ownership.File {
	n.t.Helper()
	file := ownership.File{Entry: n.entry(at), At: n.place(at)}
	owner, err := n.table.Owner(n.t.Context(), file, time.Now())
	lab.Check(n.t, err)
	file.Cached = owner
	return file
}

// make gives each path the next uid and gid. One that ends in a slash is a directory.
func (n node) make(uid uint32, paths ...string) {
	n.t.Helper()
	for i, at := range paths {
		o, object := ownership.Owner{UID: uid + uint32(i), GID: uid + uint32(i), Mode: 0o640}, nfs.Object{Type: nfs.Regular}
		if dir, isDir := strings.CutSuffix(at, "/"); isDir {
			at, object.Type, o.Mode = dir, nfs.Directory, 0o750
		}
		time.Sleep(time.Millisecond)
		dir := n.file(path.Dir(at))
		made, _, err := n.table.Create(n.t.Context(), ownership.NewFile{Dir: dir.Handle, Name: path.Base(at), Object: object, Parent: dir.Cached}, o)
		lab.Check(n.t, errors.Join(err, n.table.Sync(n.t.Context(), made.Attr.FileID)))
		n.want[at] = o
	}
}

func (n node) chown(at string, uid uint32) {
	n.t.Helper()
	file := n.file(at)
	stored, err := n.table.Set(n.t.Context(), file, ownership.Change{UID: &uid})
	lab.Check(n.t, err)
	_, err = n.Client.SetAttr(n.t.Context(), nfs.File{Handle: file.Handle}, nfs.SetAttr{Mode: &file.Attr.Mode})
	lab.Check(n.t, err)
	n.want[at] = stored.Owner
}

func (n node) link(from, to string) {
	n.t.Helper()
	file := n.file(from)
	_, named, err := n.table.Naming(n.t.Context(), file, n.place(to))
	lab.Check(n.t, err)
	_, change, err := n.Client.Link(n.t.Context(), file.Handle, n.entry(path.Dir(to)).Handle, path.Base(to))
	lab.Check(n.t, err)
	lab.Check(n.t, named(func(*nfs.FirstWrite) (nfs.DirChange, error) { return change, nil }))
	n.want[to] = file.Cached.Owner
}

// rename is to a name that is free.
func (n node) rename(from, to string) {
	n.t.Helper()
	file := n.file(from)
	_, named, err := n.table.Naming(n.t.Context(), file, n.place(to))
	lab.Check(n.t, err)
	file.Attr.Nlink++
	_, unnamed, _ := n.table.Unnaming(n.t.Context(), file)
	left, entered := n.move(from, to)
	unnamed(left)
	lab.Check(n.t, named(func(*nfs.FirstWrite) (nfs.DirChange, error) { return entered, nil }))
}

// move renames a file and writes no entry, as release 0.1.0 does.
func (s *share) move(from, to string) (left, entered nfs.DirChange) {
	s.t.Helper()
	left, entered, err := s.local.Rename(s.t.Context(), s.entry(path.Dir(from)).Handle, path.Base(from), s.entry(path.Dir(to)).Handle, path.Base(to))
	lab.Check(s.t, err)
	for at, o := range maps.Clone(s.want) {
		if at == from || strings.HasPrefix(at, from+"/") {
			delete(s.want, at)
			s.want[to+at[len(from):]] = o
		}
	}
	return left, entered
}

func (n node) remove(paths ...string) {
	n.t.Helper()
	for _, at := range paths {
		file := n.file(at)
		_, unnamed, _ := n.table.Unnaming(n.t.Context(), file)
		removed, _ := n.table.Removing(n.t.Context(), file)
		change := n.erase(at)
		if unnamed(change); file.Attr.Type == nfs.Directory || file.Attr.Nlink == 1 {
			removed()
		}
		delete(n.want, at)
	}
}

// walk comes late enough to fold every journal so far.
func (n node) walk() {
	n.t.Helper()
	time.Sleep(15 * time.Minute)
	ctx := n.t.Context()
	visit, finish, err := SurveyOwners(ctx, n.table, n.Client, n.root.Handle, n.Log)
	lab.Check(n.t, err)
	var each Visit
	each = func(ctx context.Context, f *File, descend func(Visit) error) error {
		if err := visit(ctx, f); err != nil {
			return unlessVanished(err)
		}
		return descend(each)
	}
	lab.Check(n.t, Walker{Client: n.Client, Gentle: true}.Walk(ctx, n.root, each))
	lab.Check(n.t, finish(ctx))
}

// expectOwners checks all that pods have set.
func (n node) expectOwners() {
	n.t.Helper()
	got := map[string]ownership.Owner{}
	for at := range n.want {
		got[at] = n.file(at).Cached.Owner
	}
	if diff := gocmp.Diff(n.want, got); diff != "" {
		n.t.Errorf("owners (-want +got):\n%s", diff)
	}
}

// asOldRelease runs work on a mount whose entries are then undone, which leaves what release 0.1.0 writes.
func (s *share) asOldRelease(work func(node)) {
	s.t.Helper()
	before := map[string]bool{}
	for _, part := range s.list(namesPath) {
		before[part.Name] = true
	}
	n := s.mount()
	work(n)
	n.unmount()
	for _, part := range s.list(namesPath) {
		if !before[part.Name] {
			s.erase(path.Join(namesPath, part.Name))
		}
	}
}

// fillShare returns a share that pods have used in all ways, and their mount.
func fillShare(t *testing.T, config nfstest.Config) (*share, node) {
	t.Helper()
	s := newShare(t, config, 0)
	n := s.mount()
	n.chown(".", 50)
	n.make(100, "db/", "db/wal/", "db/wal/1", "db/conf", "old/", "old/file", "gone", "top")
	lab.Check(t, n.table.ApplyGroup(t.Context(), 3001))
	for at := range n.want {
		n.want[at] = n.file(at).Cached.Owner
	}
	n.remove("gone")
	n.make(200, "gone", "db/new")
	n.chown("db/conf", 300)
	n.link("db/conf", "old/link")
	n.rename("old", "db/moved")
	return s, n
}
