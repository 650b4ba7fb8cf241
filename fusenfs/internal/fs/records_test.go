package fs

import (
	"encoding/binary"
	"encoding/hex"
	"log/slog"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// version1 is a mount with one file that is open, locked, unlinked and partly written.
// Every later release must read these bytes.
var version1 = []struct {
	kind  state.Kind
	bytes string
}{
	{0x100, "0200000000000000 efcdab8967452301 0700000000000000 0900000000000000"},
	{0x101, "0100000000000000 0100000000000000 0b00000000000000 0200000000000000 726f6f74"},
	{0x101, "0200000000000000 0300000000000000 0c00000000000000 0100000000000000 66696c65"},
	{0x102, "0200000000000000 0500000000000000 0300000000000000 1c00010000000000 0000000000000000"},
	{0x103, "4000000000000000 0200000000000000 0100000000000000 e9030000e8030000 2c00000000000000 0000000000000000 0000000000000000 7700000000000000"},
	{0x104, "0200000000000000 7700000000000000 4000000000000000"},
	{0x105, "0200000000000000 0500000000000000 2e6e667331 7472617368"},
	{0x106, "0200000000000000 0010000000000000 0400000000000000 e9030000e8030000 2c00000000000000" +
		strings.Repeat("00", 24) + "64617461 ffffffff"},
	{0x107, "4200000000000000 0020000000000000"},
}

func TestDepartureIsStoredAsDocumented(t *testing.T) {
	d := departureRecord{
		unique: 1, role: asSource, time: 3, fileID: 4, fileType: 5, links: 6, size: 7,
		uid: 8, gid: 9, mode: 10, keyFileID: 11, keyNonce: 12, generation: 13, byName: 14,
	}
	d.noted.Store(2)
	var want []byte
	for _, word := range []uint64{1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14} {
		want = binary.NativeEndian.AppendUint64(want, word)
	}
	if got := state.Encode(&d, "handle"); departureKind != 0x10d || string(got) != string(want)+"handle" {
		t.Errorf("the record has the kind %#x and the bytes %x", departureKind, got)
	}
}

func TestRestoresVersion1(t *testing.T) {
	store, err := state.New("test")
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	for _, r := range version1 {
		data, err := hex.DecodeString(strings.ReplaceAll(r.bytes, " ", ""))
		if err == nil {
			_, err = store.Put(r.kind, data)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	server := nfstest.NewServer(nfstest.Config{})
	config := nfs.Config{State: store, Log: slog.Default(), Options: options.Mount{Ownership: options.Native}}
	fs, err := Resume(Config{NFS: config, Budget: budget.New(1 << 20)}, func(config nfs.Config) (nfs.Client, error) {
		server.Intercept(nfstest.OnRequest(nfstest.Calls(""), nfstest.Fail(nfs.ErrIO))) // so the root stays as it was saved
		return server.Dial(config), nil
	})
	check(t, err)
	defer fs.Detach()
	fs.journal = journal.Open(store, fs.client, func(uint64) bool { return true })

	h := fs.handles.get(0x40)
	f, buffered := h.file, make([]byte, 8192)
	buffered = buffered[:f.queue.Overlay(0, 8192).Apply(buffered, 0)]
	hiddenIn, hiddenName := f.hiddenPlace()
	decision, _ := fs.journal.Begin(0x42).Decided()
	for what, ok := range map[string]bool{
		"fsid":     fs.nodes.mount.Fields().fsidMajor.Load() == 7 && fs.nodes.mount.Fields().fsidMinor.Load() == 9,
		"root":     fs.nodes.root.handle() == "root" && fs.nodes.root.fileType == nfs.Directory,
		"node":     fs.nodes.find(nfs.Entry{Handle: "file", Attr: nfs.Attr{Type: nfs.Regular, FileID: 12}}) == f.node,
		"lookups":  f.node.record.Fields().lookups.Load() == 3,
		"open":     fs.opens.get(5) == f && f.Target() == nfs.File{Handle: "file", Open: 5} && f.access() == nfs.ReadAccess|nfs.WriteAccess,
		"handle":   h.writable && !h.lost.Load(),
		"identity": reflect.DeepEqual(identityOf(fs, h.writer).Cred, &auth.Cred{UID: 1000, GID: 1001, Groups: []uint32{44}}),
		"lock":     f.locks.held.Holds(0x77) && h.record.Fields().lockOwner.Load() == 0x77 && f.locks.owners[0x77].handle() == h.id,
		"hidden":   hiddenName == ".nfs1" && hiddenIn == "trash",
		"data":     string(buffered) == strings.Repeat("\x00", 4096)+"data",
		"failure":  nfs.Errno(h.takeFailure(fs.begin(nil, &fuse.InHeader{Unique: 0x44}), false)) == syscall.ENOSPC,
		"decision": decision == 8192,
	} {
		if !ok {
			t.Errorf("the %s was not restored", what)
		}
	}
	if n, err := fs.nodes.countLookup(nfs.Entry{Handle: "new", Attr: nfs.Attr{Type: nfs.Regular, FileID: 12}}); err != nil || n.id != 3 {
		t.Errorf("a new file with a reused file id got node %v, %v; want the unused id 3", n, err)
	}
}
