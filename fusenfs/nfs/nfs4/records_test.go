package nfs4

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/test/lab"
)

// Every later release must read these, so never change them.
var firstRecords = map[state.Kind]string{
	0x400: `00000004 6e6f6465  01020304 05060708  00000002  00000000 00000003  00000004  00000005  00000000  0000005a  00000001
		00000003 342e3200  00100000 00080000 000000ff  7fffffff ffffffff  00000001`,
	0x401: `09000000 00000000 00000000 00000000  00101000 00102000 00000010 00000002  06000000 00000000  07000000 01000000`,
	0x402: `00000000 00000008  00000002 66680000  00000003  0000000a 0000000b 00000001 0000000c  00000005  0d000000 00000000 00000000
		00000000 00000000 00000000
		00000001  00000000 0000000e  0f000000 00000000 00000000
		00000001  00000000 0000000e  00000000 00000001  00000000 00000002  00000001
		00000001  00000000 0000000e  00000000 00000002  ffffffff ffffffff  00000000  00000001 00000000`,
	0x403: `00000000 00000010  00000000 00000000  00000000 00000011 00000012  00000001  00000000
		00000001  09000000 00000000 00000000 00000000  00000001 00000007  0000000a 0000000b 00000000  00000002
		00000018  00000016 00000002 66680000  0000001c 00000001 78000000`,
}

func literalRecord(t *testing.T, kind state.Kind) []byte {
	data, err := hex.DecodeString(strings.Join(strings.Fields(firstRecords[kind]), ""))
	lab.Check(t, err)
	return data
}

// loadLiterals loads firstRecords, each as edit leaves it.
func loadLiterals(t *testing.T, edit func(state.Kind, []byte) []byte) (*client, error) {
	store, err := state.New(t.Name())
	lab.Check(t, err)
	t.Cleanup(func() { store.Close() })
	for kind := range firstRecords {
		_, err := store.Put(kind, edit(kind, literalRecord(t, kind)))
		lab.Check(t, err)
	}
	c, _ := newClient(nfs.Config{State: store})
	return c, c.load()
}

func TestFirstRecordsAreRead(t *testing.T) {
	c, err := loadLiterals(t, func(_ state.Kind, data []byte) []byte { return data })
	lab.Check(t, err)
	s, o, e := c.session, c.opens[8], c.keyed[16]
	for _, pair := range [][2]any{
		{c.identity, identity{
			name: "node", verifier: nfs.Verifier{1, 2, 3, 4, 5, 6, 7, 8}, generation: 2, clientID: 3, sequence: 4, epoch: 5, lease: 90 * time.Second, surveyed: true,
			info: nfs.Info{Version: options.V42, MaxRead: 1 << 20, MaxWrite: 1 << 19, MaxName: 255, MaxFileSize: 1<<63 - 1, Xattrs: true},
		}},
		{s.limits, wire.Channel{MaxRequest: 0x101000, MaxResponse: 0x102000, MaxOps: 16, MaxRequests: 2}},
		{[]any{s.id, s.slots[0].sequence, s.slots[1].sequence}, []any{wire.SessionID{9}, uint32(6), uint32(7)}},
		{s.debts, []debt{{slot: &s.slots[1], ordered: true, entry: e}}},
		{[]any{o.handle, o.access, o.cred, o.epoch}, []any{nfs.Handle("fh"), both, auth.Cred{UID: 10, GID: 11, Groups: []uint32{12}}, uint32(5)}},
		{[]any{o.stateID, o.lockIDs}, []any{wire.StateID{Other: [12]byte{13}}, map[uint64]wire.StateID{14: {Other: [12]byte{15}}}}},
		{o.locks.All(), []nfs.Lock{{Owner: 14, Start: 1, End: 2, Exclusive: true}}},
		{o.doubt, &lockChange{Lock: nfs.Lock{Owner: 14, Start: 2, End: nfs.ToEnd}, unlock: true}},
		{[]any{e.birthmark, e.uncertain, e.cred, e.own}, []any{nfs.Time{Sec: 17, Nsec: 18}, true, auth.Cred{UID: 10, GID: 11}, 2}},
		{e.ops, []wire.Op{&wire.PutFH{Handle: "fh"}, &wire.Remove{Name: "x"}}},
	} {
		if !reflect.DeepEqual(pair[0], pair[1]) {
			t.Errorf("read %+v, want %+v", pair[0], pair[1])
		}
	}

	c.saveIdentity()
	c.saveOpen(o)
	c.saveEntry(e)
	c.saveSession()
	c.saveSlot(&s.slots[0])
	c.saveSlot(&s.slots[1])
	for kind := range firstRecords {
		for r := range c.config.State.Records(kind) {
			if !bytes.Equal(r.Bytes(), literalRecord(t, kind)) {
				t.Errorf("kind %#x is now written as %x", kind, r.Bytes())
			}
		}
	}
}

func TestShortRecordsAreRefused(t *testing.T) {
	for damaged := range firstRecords {
		_, err := loadLiterals(t, func(kind state.Kind, data []byte) []byte {
			if kind == damaged {
				return data[:len(data)-4]
			}
			return data
		})
		lab.ExpectError(t, "a short record", err, state.ErrUnreadable)
	}
}
