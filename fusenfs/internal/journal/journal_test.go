package journal

import (
	"context"
	"slices"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

type settled []uint64

func (s *settled) Settle(key uint64) { *s = append(*s, key) }

func newStore(t *testing.T) *state.Store {
	store, err := state.New("test")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func only(replayed uint64) func(uint64) bool {
	return func(unique uint64) bool { return unique == replayed }
}

// A successor must find the outcomes under the keys that any earlier release used.
func TestKeysOfVersion1AreSettledOnlyAfterTheReply(t *testing.T) {
	var keys []uint64
	var done settled
	j := Open(newStore(t), &done, only(0x42))
	note := func(ctx context.Context) error {
		keys = append(keys, nfs.KeyOf(ctx))
		return nil
	}
	e := j.Begin(0x42)
	main := e.Once(MainStep, note)
	for _, attempt := range []func(context.Context) error{e.Once(TrashStep, note), e.Once(FallbackStep, note), main, main} {
		_ = attempt(t.Context())
	}
	if want := []uint64{0x842, 0x843, 0x841, 0x845}; !slices.Equal(keys, want) || len(done) > 0 {
		t.Errorf("the keys are %x, of which %x are settled; want %x and none", keys, done, want)
	}
	if !j.NeedsKey(0x845) || j.NeedsKey(0x881) {
		t.Error("a key is needed exactly if its request is replayed")
	}
	if j.Replied(0x42); !slices.Equal(done, keys) {
		t.Errorf("after the reply %x are settled, want %x", done, keys)
	}
	if _ = (Entry{}).Once(MainStep, note)(t.Context()); keys[4] != 0 {
		t.Errorf("background work has the key %x", keys[4])
	}
}

func TestDecisionLastsUntilItsRequestIsAnswered(t *testing.T) {
	store := newStore(t)
	first := Open(store, nil, only(0))
	for unique := uint64(2); unique <= 4; unique += 2 {
		if err := first.Begin(unique).Decide(100 * unique); err != nil {
			t.Fatal(err)
		}
	}
	if _, decided := first.Begin(2).Decided(); decided {
		t.Error("a first run found a decision")
	}
	var last *Journal
	for range 2 { // request 4 was answered just before the kill, and the first successor is killed too
		last = Open(store, nil, only(2))
		if value, decided := last.Begin(2).Decided(); value != 200 || !decided {
			t.Errorf("the replay found %d, %v", value, decided)
		}
	}
	if last.Replied(2); len(slices.Collect(store.Records(decisionKind))) > 0 {
		t.Error("decisions are left when every request is answered")
	}
}

func TestRetractLeavesAReplayOnlyTheLastAttempt(t *testing.T) {
	store := newStore(t)
	var done settled
	var ran bool
	e := Open(store, &done, only(0)).Begin(2)
	e.AfterReply(func() { ran = true })
	_ = e.Once(MainStep, func(context.Context) error { return nfs.ErrUnexpected })(t.Context())
	if err := e.Decide(1); err != nil {
		t.Fatal(err)
	}
	e.Retract()
	if !slices.Equal(done, settled{0x41}) || ran {
		t.Errorf("%x are settled, and the other task has run: %v; want 41 and false", done, ran)
	}
	if value, decided := Open(store, &done, only(2)).Begin(2).Decided(); decided {
		t.Errorf("a replay finds the choice %d", value)
	}
	if e.journal.Replied(2); !ran {
		t.Error("the other task was lost")
	}
}
