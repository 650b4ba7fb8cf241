package nfs3

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/state"
)

// A key's record is four little-endian words.
const (
	keyAt         = 0
	fingerprintAt = 8
	beganAt       = 16 // microseconds since 1970
	doneAt        = 24 // zero, or else done: for a Create, its OpenID
	keyRecordSize = 32
)

// doneWithoutOpen is the outcome of a call that has no OpenID to deliver.
const doneWithoutOpen = ^uint64(0)

// keyTable remembers, for a successor, which mutations may have been sent.
type keyTable struct {
	store *state.Store

	mu      sync.Mutex
	entries map[uint64]keyEntry
}

type keyEntry struct {
	record    state.Record
	inherited bool
}

// mutation is one call that must take effect only once.
type mutation struct {
	key         uint64
	fingerprint uint64
	began       time.Time
	repeated    bool         // it may have been sent before, under the same key
	record      state.Record // none without a key or a store
}

func newKeyTable(store *state.Store) *keyTable {
	return &keyTable{store: store, entries: map[uint64]keyEntry{}}
}

func (t *keyTable) load() error {
	for record := range t.store.Records(keyKind) {
		if len(record.Bytes()) != keyRecordSize {
			return fmt.Errorf("%w: a key's record has %d bytes", state.ErrUnreadable, len(record.Bytes()))
		}
		t.entries[wordAt(record, keyAt)] = keyEntry{record, true}
	}
	return nil
}

func wordAt(record state.Record, offset int) uint64 {
	return binary.LittleEndian.Uint64(record.Bytes()[offset:])
}

// begin finds the record of the call that proc and the names in args identify, if it has one.
func (t *keyTable) begin(ctx context.Context, proc procedure, args *xdr.Encoder) *mutation {
	m := &mutation{key: nfs.KeyOf(ctx), began: time.UnixMicro(time.Now().UnixMicro())}
	if m.key == 0 || t.store == nil {
		return m
	}
	hash := fnv.New64a()
	hash.Write([]byte{byte(proc.number)})
	hash.Write(args.Bytes())
	m.fingerprint = hash.Sum64()

	t.mu.Lock()
	defer t.mu.Unlock()
	old := t.entries[m.key].record
	if !old.IsZero() && wordAt(old, fingerprintAt) == m.fingerprint {
		m.began, m.repeated, m.record = time.UnixMicro(int64(wordAt(old, beganAt))), true, old
		t.entries[m.key] = keyEntry{record: m.record}
	} else {
		t.dropLocked(m.key)
	}
	return m
}

// save records that m is about to be sent. Until then, a successor need not wonder whether it was.
func (t *keyTable) save(m *mutation) (err error) {
	if m.key == 0 || t.store == nil || m.repeated {
		return nil
	}
	data := make([]byte, keyRecordSize)
	binary.LittleEndian.PutUint64(data[keyAt:], m.key)
	binary.LittleEndian.PutUint64(data[fingerprintAt:], m.fingerprint)
	binary.LittleEndian.PutUint64(data[beganAt:], uint64(m.began.UnixMicro()))
	t.mu.Lock()
	defer t.mu.Unlock()
	if m.record, err = t.store.Put(keyKind, data); err == nil {
		t.entries[m.key] = keyEntry{record: m.record}
	}
	return err
}

// outcome returns what finish was told, or zero.
func (m *mutation) outcome() uint64 {
	if !m.repeated {
		return 0
	}
	return m.record.Word(doneAt).Load()
}

func (m *mutation) finish(outcome uint64) {
	if !m.record.IsZero() {
		m.record.Word(doneAt).Store(outcome)
	}
}

func (t *keyTable) drop(key uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.dropLocked(key)
}

func (t *keyTable) dropLocked(key uint64) {
	if entry, ok := t.entries[key]; ok {
		entry.record.Free()
		delete(t.entries, key)
	}
}

// prune returns the opens that the kept keys have yet to deliver.
func (t *keyTable) prune(keep func(uint64) bool) map[nfs.OpenID]bool {
	inherited, promised := map[uint64]uint64{}, map[nfs.OpenID]bool{}
	t.mu.Lock()
	for key, entry := range t.entries {
		if entry.inherited {
			inherited[key] = entry.record.Word(doneAt).Load()
		}
	}
	t.mu.Unlock()
	for key, outcome := range inherited {
		if keep(key) {
			promised[nfs.OpenID(outcome)] = true
		} else {
			t.drop(key)
		}
	}
	return promised
}
