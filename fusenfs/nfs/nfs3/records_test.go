package nfs3

import (
	"encoding/hex"
	"errors"
	"net"
	"reflect"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// The records of version 1, which every later release must read.
var version1 = []struct {
	kind state.Kind
	hex  string
}{
	{0x500, "0900000000000000 00010000 00008000 000000ff 0000010000000000 00000004 6e6f6465"},
	{0x501, "0700000000000000 0000000000000000 66696c65"},
	{0x501, "0800000000000000 0100000000000000 6c6f7374"},
	{0x502, "2a00000000000000 08e2ce8c4903ca01 40420f0000000000 ffffffffffffffff"},
	{0x503, `00000004 66696c65  00000001 00000002 00000001 00000003  00000001 0102030405060708
		00000001 0000000000000007 0000000000000005
		00000001 0000000000000005 000000000000000a ffffffffffffffff 00000001`},
}

func resumeFrom(t *testing.T, cut state.Kind) (nfs.Client, error) {
	store, err := state.New("test")
	check(t, err)
	t.Cleanup(func() { store.Close() })
	for _, record := range version1 {
		data, err := hex.DecodeString(strings.Join(strings.Fields(record.hex), ""))
		check(t, err)
		if record.kind == cut {
			data = data[:12]
		}
		_, err = store.Put(record.kind, data)
		check(t, err)
	}
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { silent.Close() })
	return Resume(nfs.Config{
		Source: options.Source{Server: "127.0.0.1"}, Options: options.Mount{Port: silent.Addr().(*net.TCPAddr).Port}, State: store,
	})
}

func TestVersion1Records(t *testing.T) {
	resumed, err := resumeFrom(t, 0)
	check(t, err)
	resumed.Detach()
	c := resumed.(*client)
	same := func(got, want any) {
		t.Helper()
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	same(c.Info(), nfs.Info{Version: options.V3, MaxRead: 65536, MaxWrite: 32768, MaxName: 255, MaxFileSize: 1 << 40})
	same(c.opens.last.Load(), uint64(9))
	same([]error{c.opens.check(7), c.opens.check(8), c.opens.check(9)}, []error{nil, nfs.ErrLockLost, errClosed})

	m := c.keys.begin(nfs.WithKey(t.Context(), 42), procRemove, argsIn("dir", "name"))
	same([]any{m.began, m.outcome()}, []any{time.Unix(1, 0), doneWithoutOpen})

	f := c.locks.files["file"]
	same(f.set.All(), []nfs.Lock{{Owner: 5, Start: 10, End: nfs.ToEnd, Exclusive: true}})
	same(f.users, []lockUser{{7, 5}})
	same(f.cred, auth.Cred{UID: 1, GID: 2, Groups: []uint32{3}})
	same(f.boot, boot{true, nfs.Verifier{1, 2, 3, 4, 5, 6, 7, 8}})
	// The server knows the locks under this owner.
	same(c.locks.manager.Load().owner, nlmOwner{"fusenfs-545ea538461003efdc8c81c2", 2082376757})
}

func TestDamagedRecordsAreRefused(t *testing.T) {
	for _, record := range version1 {
		if _, err := resumeFrom(t, record.kind); !errors.Is(err, state.ErrUnreadable) {
			t.Errorf("a cut record of kind %#x gave %v", record.kind, err)
		}
	}
}
