package names

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
)

const day = 24 * time.Hour

// store is a directory of parts on a server in memory.
type store struct {
	*testing.T
	server *nfstest.Server
	client nfs.Client // passes the server's hooks
	local  nfs.Client // does not
	dir    nfs.Handle
}

func inStore(t *testing.T, test func(store)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		server := nfstest.NewServer(nfstest.Config{})
		s := store{T: t, server: server, client: server.Dial(nfs.Config{ClientName: "node"}), local: server.Local()}
		defer s.client.Detach()
		root, err := s.local.Root(t.Context())
		s.check(err)
		s.dir = root.Handle
		test(s)
	})
}

func (s store) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func now() int64 { return time.Now().UnixNano() }

var testDir = ownership.Key{FileID: 2, Nonce: 2}

// about returns an entry of this moment, for a file that has one number as its id, nonce and uid.
func about(kind Kind, name string, file uint32) Entry {
	return Entry{
		Kind: kind, Dir: testDir, Name: Hash(name), File: ownership.Key{FileID: uint64(file), Nonce: file}, Time: now(),
		Owner: Owner{Owner: ownership.Owner{UID: file}, Type: nfs.Regular}, Fields: All,
	}
}

// journal stores entries in a new one.
func (s store) journal(entries ...Entry) *Journal {
	s.Helper()
	j := NewJournal(s.client, coherence.NewClock(), nil)
	s.check(j.Prepare(s.Context(), s.dir))
	s.append(j, entries...)
	return j
}

func (s store) append(j *Journal, entries ...Entry) {
	s.Helper()
	for _, e := range entries {
		j.Append(e)
	}
	s.check(j.Flush(s.Context(), s.dir))
}

func (s store) fold(seen *Seen, own ...string) error {
	return Fold{Client: s.client, Dir: s.dir, Now: now(), Own: own, Seen: seen}.Run(s.Context())
}

// walk folds as after a walk that met these.
func (s store) walk(met ...Entry) {
	s.Helper()
	seen := &Seen{Began: now()}
	for _, e := range met {
		seen.Add(e)
	}
	s.check(s.fold(seen))
}

func (s store) index() *Index { return NewIndex(s.client, s.dir, coherence.NewClock(), true) }

func (s store) lookIn(x *Index, name string) Answer {
	s.Helper()
	a, err := x.Look(s.Context(), Fresh{}, testDir, Hash(name), true)
	s.check(err)
	return a
}

func (s store) look(name string) Answer {
	s.Helper()
	return s.lookIn(s.index(), name)
}

// expect checks the kind and the file of a name's holder.
func (s store) expect(name string, kind Kind, file uint32) {
	s.Helper()
	if got := s.look(name).Holder; got.Kind != kind || got.UID != file {
		s.Errorf("%s has an entry of kind %d for file %d, want kind %d for file %d", name, got.Kind, got.UID, kind, file)
	}
}

func (s store) files(prefix string) []nfs.DirEntry {
	s.Helper()
	entries, err := metadir.List(s.Context(), s.local, s.dir)
	s.check(err)
	return slices.DeleteFunc(entries, func(e nfs.DirEntry) bool { return !strings.HasPrefix(e.Name, prefix) })
}

func (s store) put(name string, offset uint64, data []byte) {
	s.Helper()
	file, err := metadir.EnsureFile(s.Context(), s.local, s.dir, name)
	s.check(err)
	s.check(metadir.WriteAt(s.Context(), s.local, file.Handle, offset, data))
}
