package owners

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labclient"
)

func TestMain(m *testing.M) { lab.Main(m) }

// node is one mount's client and table.
type node struct {
	*labclient.Client
	table *Table
	t     *testing.T
}

func configOf(c *labclient.Client) Config {
	return Config{Client: c.Client, Root: c.Root, MaxAge: time.Hour}
}

func openNode(t *testing.T, source, options string) node {
	t.Helper()
	c := labclient.Dial(t, source, options)
	table, err := Open(t.Context(), configOf(c), c.Top)
	lab.Check(t, err)
	t.Cleanup(table.Close)
	return node{c, table, t}
}

// give stores a record as the maker of a file does, but with no intent.
func give(table *Table, file nfs.Entry, o ownership.Owner) error {
	_, err := table.give(file, newRecord(file, table.epoch().store(file.Attr.Type, o), table.era), names.Entry{}, time.Now().Add(mayWriteFor), false)
	return err
}

func (n node) create(name string, o ownership.Owner) nfs.Entry {
	n.t.Helper()
	file := n.Put(name, nil)
	lab.Check(n.t, errors.Join(give(n.table, file, o), n.table.awaitPending(n.t.Context(), file.Attr.FileID)))
	return file
}

// set does as the filesystem does, and moves the ctime afterwards.
func (n node) set(file nfs.Entry, c ownership.Change) {
	n.t.Helper()
	_, err := n.table.Set(n.t.Context(), ownership.File{Entry: file}, c)
	lab.Check(n.t, err)
	_, err = n.SetAttr(n.t.Context(), nfs.File{Handle: file.Handle}, nfs.SetAttr{Mode: &file.Attr.Mode})
	lab.Check(n.t, err)
}

func (n node) expect(name string, want ownership.Owner) {
	n.t.Helper()
	got, err := n.table.Owner(n.t.Context(), ownership.File{Entry: n.Find(name)}, time.Now())
	if err != nil || got.Owner != want {
		n.t.Errorf("%s: got %d:%d %04o, %v; want %d:%d %04o", name, got.UID, got.GID, got.Mode, err, want.UID, want.GID, want.Mode)
	}
}

func TestNodesChangeDifferentFieldsFromStaleViews(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	a, b := openNode(t, g.Source(lab.RootSquash), "vers=4.1"), openNode(t, g.Source(lab.RootSquash), "vers=3")
	a.create("recorded", ownership.Owner{UID: 1, GID: 1, Mode: 0o644})
	a.Put("bare", nil)
	b.expect("bare", ownership.Owner{UID: 0, GID: 0, Mode: 0o644})
	for _, name := range []string{"recorded", "bare"} {
		a.set(a.Find(name), ownership.Change{UID: new(uint32(7)), Mode: new(uint32(0o4711))})
		b.set(b.Find(name), ownership.Change{GID: new(uint32(8))})
		a.expect(name, ownership.Owner{UID: 7, GID: 8, Mode: 0o4711})
		b.expect(name, ownership.Owner{UID: 7, GID: 8, Mode: 0o4711})
	}
}

func TestNodesSetUpOneVolumeAtOnce(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	var nodes errgroup.Group
	start := make(chan struct{})
	for i := range uint32(8) {
		c := labclient.Dial(t, g.Source(lab.AllSquash), []string{"vers=3", "vers=4.1"}[i%2])
		file := c.Put(fmt.Sprint(i), nil)
		nodes.Go(func() error {
			<-start
			table, err := Open(t.Context(), configOf(c), c.Top)
			if err != nil {
				return err
			}
			defer table.Close()
			return errors.Join(give(table, file, ownership.Owner{UID: i, GID: i, Mode: 0o600}), table.Flush(t.Context()))
		})
	}
	close(start)
	lab.Check(t, nodes.Wait())
	n := openNode(t, g.Source(lab.AllSquash), "")
	for i := range uint32(8) {
		n.expect(fmt.Sprint(i), ownership.Owner{UID: i, GID: i, Mode: 0o600})
	}
}

func TestScatteredFileIDs(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	a := openNode(t, g.Source(lab.AllSquash), "rsize=8192,wsize=8192")
	ids := []uint64{0, math.MaxUint64, slotsPerPage*pagesPerTable - 1, slotsPerPage * pagesPerTable}
	for random := rand.New(rand.NewPCG(1, 2)); len(ids) < 2*tablesCheckedAtOnce; {
		ids = append(ids, random.Uint64())
	}
	for i, id := range ids {
		lab.Check(t, give(a.table, nfs.Entry{Attr: nfs.Attr{Type: nfs.Regular, FileID: id}}, ownership.Owner{UID: uint32(i)}))
	}
	lab.Check(t, a.table.Flush(t.Context()))
	b := openNode(t, g.Source(lab.AllSquash), "rsize=8192")
	for i, id := range ids {
		there, err := b.table.stored(t.Context(), slotOf(id), since(time.Now()))
		if err != nil || there.record.nonce == 0 || there.record.UID != uint32(i) {
			t.Errorf("file id %#x: %+v, %v", id, there, err)
		}
	}
	if cached := len(b.table.pages.pages); cached > pagesWhileBusy {
		t.Errorf("%d pages are cached", cached)
	}
}

func TestReusedFileID(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	a, b := openNode(t, g.Source(lab.AllSquash), ""), openNode(t, g.Source(lab.AllSquash), "")
	a.create("neighbour", ownership.Owner{UID: 9, GID: 9, Mode: 0o600})
	replace := func(name string, with func() nfs.Entry) {
		t.Helper()
		old := a.create("old", ownership.Owner{UID: 5, GID: 5, Mode: 0o4777})
		removed, _ := a.table.Removing(t.Context(), ownership.File{Entry: old})
		a.Delete("old")
		// The server frees the inode only once it has heard that the file is closed.
		lab.Eventually(t, "the file id is used again", func() bool {
			if with().Attr.FileID == old.Attr.FileID {
				return true
			}
			a.Delete(name)
			return false
		})
		removed()
		lab.Check(t, a.table.Flush(t.Context()))
	}
	replace("foreign", func() nfs.Entry { return a.Put("foreign", nil) })
	replace("newer", func() nfs.Entry { return a.create("newer", ownership.Owner{UID: 6, GID: 6, Mode: 0o640}) })

	survivor := a.create("survivor", ownership.Owner{UID: 7, GID: 7, Mode: 0o600})
	remove, _ := a.table.Removing(t.Context(), ownership.File{Entry: survivor})
	remove()
	lab.Check(t, a.table.Flush(t.Context()))
	for _, n := range []node{a, b} {
		n.expect("foreign", ownership.Owner{UID: 0, GID: 0, Mode: 0o644})
		n.expect("newer", ownership.Owner{UID: 6, GID: 6, Mode: 0o640})
		n.expect("survivor", ownership.Owner{UID: 7, GID: 7, Mode: 0o600})
		n.expect("neighbour", ownership.Owner{UID: 9, GID: 9, Mode: 0o600})
	}
}

func TestCallCounts(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	proxy := lab.StartProxy(t, g.Endpoint)
	a := openNode(t, proxy.Source(lab.AllSquash), "vers=3")
	a.create("first", ownership.Owner{})
	expectCalls := func(what string, most int, work func(file nfs.Entry) error) {
		t.Helper()
		proxy.TakeCounts()
		var calls errgroup.Group
		first := a.Top.Attr.FileID / slotsPerPage * slotsPerPage
		for i := range uint64(200) {
			file := nfs.Entry{Handle: "h", Attr: nfs.Attr{Type: nfs.Regular, FileID: first + 3*i, Ctime: nfs.Time{Sec: math.MaxInt32}}}
			calls.Go(func() error { return work(file) })
		}
		lab.Check(t, errors.Join(calls.Wait(), a.table.Flush(t.Context())))
		if counts := proxy.TakeCounts(); counts.Total() > most {
			t.Errorf("%s: %v, want at most %d", what, counts, most)
		}
	}
	expectCalls("create", 200, func(file nfs.Entry) error { return give(a.table, file, ownership.Owner{}) })
	listed := time.Now()
	expectCalls("get", 1, func(file nfs.Entry) error {
		_, err := a.table.Owner(t.Context(), ownership.File{Entry: file}, listed)
		return err
	})
	expectCalls("remove", 4, func(file nfs.Entry) error {
		remove, _ := a.table.Removing(t.Context(), ownership.File{Entry: file})
		remove()
		return nil
	})
}

func TestApplyGroup(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	a := openNode(t, g.Source(lab.AllSquash), "")
	a.create("file", ownership.Owner{UID: 5, GID: 5, Mode: 0o4500})
	a.Mkdir("bare")
	link, err := a.Make(t.Context(), a.Top.Handle, "link", nfs.Object{Type: nfs.Symlink, Target: "file"})
	lab.Check(t, errors.Join(err, give(a.table, link.Entry, ownership.Owner{UID: 5, GID: 5, Mode: 0o777})))
	b := openNode(t, g.Source(lab.AllSquash), "")

	before := a.table.current.Load()
	lab.Check(t, a.table.ApplyGroup(t.Context(), 3001))
	if a.table.current.Load() == before {
		t.Error("the generation did not change")
	}
	a.expect("file", ownership.Owner{UID: 5, GID: 3001, Mode: 0o4760})
	a.expect("bare", ownership.Owner{UID: 0, GID: 3001, Mode: 0o2775})
	a.expect("link", ownership.Owner{UID: 5, GID: 3001, Mode: 0o777})

	a.set(a.Find("file"), ownership.Change{Mode: new(uint32(0o600))})
	a.set(a.Find("bare"), ownership.Change{GID: new(uint32(4))})
	a.create("later", ownership.Owner{UID: 5, GID: 5, Mode: 0o400})
	b.expect("file", ownership.Owner{UID: 5, GID: 3001, Mode: 0o600})
	lab.Check(t, b.table.ApplyGroup(t.Context(), 3001))
	b.expect("bare", ownership.Owner{UID: 0, GID: 4, Mode: 0o2775})
	b.expect("later", ownership.Owner{UID: 5, GID: 5, Mode: 0o400})

	lab.Check(t, b.table.ApplyGroup(t.Context(), 0))
	b.expect("later", ownership.Owner{UID: 5, GID: 0, Mode: 0o660})
}

func TestResumeSendsPendingRecordsButUndoesNothing(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	proxy := lab.StartProxy(t, g.Endpoint)
	c, other := labclient.Dial(t, proxy.Source(lab.AllSquash), "vers=3"), openNode(t, g.Source(lab.AllSquash), "vers=3")
	other.create("first", ownership.Owner{})
	store, err := state.New("test")
	lab.Check(t, err)
	config := configOf(c)
	config.State = store
	table, err := Open(t.Context(), config, c.Top)
	lab.Check(t, err)
	landed, lost := c.Put("landed", nil), c.Put("lost", nil)

	proxy.BlackHoleAtReply(func(call lab.Call) bool { return call.Name == "WRITE" })
	lab.Check(t, give(table, landed, ownership.Owner{UID: 1, GID: 1, Mode: 0o600}))
	lab.Eventually(t, "the reply is lost", func() bool { return proxy.DroppedReplies() == 1 })
	lab.Check(t, give(table, lost, ownership.Owner{UID: 2, GID: 2, Mode: 0o600}))
	table.Close()
	c.Detach()
	other.set(other.Find("landed"), ownership.Change{UID: new(uint32(3))})

	config = configOf(other.Client)
	config.State = store
	table, err = Resume(config)
	lab.Check(t, err)
	defer table.Close()
	lab.Check(t, table.Flush(t.Context()))
	other.expect("landed", ownership.Owner{UID: 3, GID: 1, Mode: 0o600})
	other.expect("lost", ownership.Owner{UID: 2, GID: 2, Mode: 0o600})
	if !table.Owns(lost.Attr) {
		t.Error("the server identity was forgotten")
	}
	for range store.Records(pendingKind) {
		t.Error("a stable record is still in the state")
	}
}

func TestVersion1State(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	config := configOf(labclient.Dial(t, g.Source(lab.AllSquash), ""))
	var err error
	config.State, err = state.New("test")
	lab.Check(t, err)
	for kind, text := range map[state.Kind]string{
		0x300: "0000fffe 0000fffd 00000000 00000000 00abcdef",
		0x301: "0000000000001234 cafef00d 17979cfe362a 4709b4 123456 000003e7 0000162e 000000 000000 1180",
	} {
		_, err := config.State.Put(kind, literal(t, text))
		lab.Check(t, err)
	}
	table, err := Resume(config)
	lab.Check(t, err)
	defer table.Close()
	lab.Check(t, table.Flush(t.Context()))
	there, err := table.stored(t.Context(), slotOf(0x1234), since(time.Now()))
	if o := there.record.Owner.Owner; err != nil || o != (ownership.Owner{UID: 999, GID: 5678, Mode: 0o600}) || table.identity != (identity{uid: 65534, gid: 65533}) || table.era != 0xabcdef {
		t.Errorf("got %+v as %+v, %v", o, table.identity, err)
	}
}

func TestFullShare(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{DiskSize: 32 << 20})
	a := openNode(t, g.Source(lab.AllSquash), "")
	file := a.Put("file", nil)
	filler := g.Path(lab.NoSquash, "filler")
	lab.Run(t, "sh", "-c", `dd if=/dev/zero of="$0" bs=1k conv=fsync; sync; dd if=/dev/zero of="$0" bs=1k oflag=append conv=notrunc,fsync; true`, filler)

	lab.Check(t, give(a.table, file, ownership.Owner{UID: 4, GID: 4, Mode: 0o600}))
	if err := a.table.awaitPending(t.Context(), file.Attr.FileID); !errors.Is(err, nfs.ErrNoSpc) {
		t.Errorf("the record gave %v", err)
	}
	if _, err := a.table.Set(t.Context(), ownership.File{Entry: a.Top}, ownership.Change{UID: new(uint32(1))}); !errors.Is(err, nfs.ErrNoSpc) {
		t.Errorf("Set gave %v", err)
	}
	b := openNode(t, g.Source(lab.AllSquash), "")

	lab.Check(t, os.Truncate(filler, 0))
	lab.Run(t, "sync", filler)
	lab.Check(t, a.table.awaitPending(t.Context(), file.Attr.FileID))
	b.expect("file", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
}

func TestNewFSID(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
	a := openNode(t, g.Source(lab.AllSquash), "vers=3")
	a.create("file", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
	g.ChangeFSID()
	a.set(a.Find("file"), ownership.Change{UID: new(uint32(5))})
	openNode(t, g.Source(lab.AllSquash), "vers=3").expect("file", ownership.Owner{UID: 5, GID: 4, Mode: 0o600})
}
