package server

import (
	"os"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

func TestNothingFollowsAWriteThatIsNotStable(t *testing.T) {
	f := start(t)
	var failing atomic.Bool
	f.tree.Fsync = func(fd int) error {
		if failing.Load() {
			return unix.EIO
		}
		return unix.Fsync(fd)
	}
	p := f.connect("a")
	journal, old := p.open("journal"), p.open("old")
	failing.Store(true)
	for _, then := range [][]wire.Op{
		{root, creating("new", wire.Guarded)},
		{root, &wire.Create{Type: nfs.Directory, Name: "new"}},
		{put(old.handle), save, root, &wire.Link{Name: "new"}},
		{root, save, &wire.Rename{From: "old", To: "new"}},
		{root, &wire.Remove{Name: "old"}},
		{put(old.handle), &wire.Write{Data: []byte("x")}},
	} {
		ops := p.next(append([]wire.Op{put(journal.handle), &wire.Write{Stable: wire.FileSync, Data: []byte("x")}}, then...)...)
		d := xdr.NewDecoder(p.roundTrip(encodeCall(p.minor, ops...).Buffers()...)[replyHeaderSize:])
		done, status := wire.DecodeReply(d, ops...)
		check(t, d.Err())
		_, missing := os.Lstat(f.path("new"))
		stat, err := os.Lstat(f.path("old"))
		if last := then[len(then)-1].Code(); done != 2 || status != nfs.ErrIO {
			t.Errorf("with %v, operation %d ended the COMPOUND with %v", last, done, status)
		} else if missing == nil || err != nil || stat.Size() > 0 {
			t.Fatalf("%v ran", last)
		}
	}
}

// A client takes NOSPC to mean that nothing happened, and may send the call again.
func TestANameThatIsMadeButNotStableIsNoRefusalForSpace(t *testing.T) {
	f := start(t)
	var failing atomic.Bool
	f.tree.Fsync = func(fd int) error {
		if failing.Load() {
			return unix.ENOSPC
		}
		return unix.Fsync(fd)
	}
	p := f.connect("a")
	old := p.open("old")
	failing.Store(true)
	for _, c := range []struct {
		ops  []wire.Op
		want wire.Status
	}{
		{[]wire.Op{root, creating("file", wire.Guarded)}, nfs.ErrIO},
		{[]wire.Op{root, &wire.Create{Type: nfs.Directory, Name: "directory"}}, nfs.ErrIO},
		{[]wire.Op{root, save, &wire.Rename{From: "old", To: "new"}}, nfs.ErrIO},
		{[]wire.Op{put(old.handle), &wire.Write{Stable: wire.FileSync, Data: []byte("x")}}, nfs.ErrNoSpc},
	} {
		ops := p.next(c.ops...)
		d := xdr.NewDecoder(p.roundTrip(encodeCall(p.minor, ops...).Buffers()...)[replyHeaderSize:])
		if _, status := wire.DecodeReply(d, ops...); status != c.want {
			t.Errorf("%v gave %v, want %v", ops[len(ops)-1].Code(), status, c.want)
		}
	}
}

func TestASmallReadDoesNotQueue(t *testing.T) {
	f := start(t)
	p := f.connect("a")
	file, read := p.open("f"), &wire.Read{Count: 32}
	check(t, f.largeReplies.Acquire(t.Context(), f.connectionOf(p).client.Load(), maxLargeReplies))
	p.must(put(file.handle), &wire.Write{Data: []byte("record")}, read)
	if string(read.Res.Data) != "record" {
		t.Errorf("the READ brought %q", read.Res.Data)
	}
}
