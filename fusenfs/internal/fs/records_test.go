package fs

import (
	"encoding/hex"
	"log/slog"
	"slices"
	"strings"
	"syscall"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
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

type replayingKernel struct{ Kernel }

func (replayingKernel) Replayed(uint64) bool { return true }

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
	fs, _, err := newFS(Config{NFS: nfs.Config{State: store, Log: slog.Default()}, Budget: NewBudget(1 << 20)})
	if err == nil {
		err = fs.restore()
	}
	if err != nil {
		t.Fatal(err)
	}
	fs.kernel = replayingKernel{}
	fs.followUp.adopt(fs)

	h := fs.opens.handle(0x40)
	f := h.file
	patches := f.queue.patchesFor(0, 1<<20)
	decision, _ := call{fs: fs, unique: 0x42}.decided()
	for what, ok := range map[string]bool{
		"fsid":     fs.isOurs(nfs.Attr{FSID: nfs.FSID{Major: 7, Minor: 9}}),
		"root":     fs.root.is(nfs.Entry{Handle: "root", Attr: nfs.Attr{Type: nfs.Directory}}),
		"node":     fs.nodes.find(nfs.Entry{Handle: "file", Attr: nfs.Attr{Type: nfs.Regular, FileID: 12}}) == f.node,
		"lookups":  f.node.record.get(nodeLookups) == 3,
		"open":     fs.opens.fileOf(5) == f && f.target() == nfs.File{Handle: "file", Open: 5},
		"handle":   h.writable && !h.lost() && h.writer == writer{uid: 1000, gid: 1001, group: 44},
		"lock":     f.locks.Holds(0x77) && h.record.get(handleLockOwner) == 0x77 && f.holders[0x77].record.get(holderHandle) == h.id,
		"hidden":   f.hidden.name == ".nfs1" && f.hidden.dir == "trash",
		"data":     len(patches) == 1 && patches[0].offset == 4096 && slices.Equal(patches[0].data, []byte("data")),
		"writer":   f.queue.extents[0].writer == h.writer,
		"failure":  nfs.Errno(call{fs: fs, unique: 0x44}.takeFailure(h)) == syscall.ENOSPC,
		"decision": decision == 8192,
	} {
		if !ok {
			t.Errorf("the %s was not restored", what)
		}
	}
	if n, err := fs.lend(nfs.Entry{Handle: "new", Attr: nfs.Attr{Type: nfs.Regular, FileID: 12}}); err != nil || n.id != 3 {
		t.Errorf("a new file with a reused file id got node %v, %v; want the unused id 3", n, err)
	}
}
