// Package journal makes a FUSE request take effect once, although a successor process runs
// again every request that its predecessor had not answered. Three rules do that:
//
//   - Each NFS mutation carries a key made of the request's id and its Step. The client keeps
//     the outcome under that key, so a replay gets the first outcome and not a second effect.
//   - A choice that rests on what the first run saw, such as where an append goes, is recorded
//     by Decide before it has any effect. A replay finds it in Decided.
//   - Whatever would mislead a replay waits in AfterReply until the kernel has its answer.
//
// Keys and decisions are dropped by that last rule. No other lock is taken under a Journal's.
package journal

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

const decisionKind = state.FilesystemKinds + 7

type decisionRecord struct{ unique, value uint64 }

// Step tells the mutations of one request apart, the same way in every process.
type Step uint64

// A key is the request's id, and below it the step plus stepStride for each earlier attempt.
const (
	MainStep     Step = 1 + iota
	TrashStep         // moves the victim to the trash, or makes a file in a new one
	FallbackStep      // hides the victim beside its old name

	stepStride = 4
	stepBits   = 5
)

// Keys is the part of an nfs.Client that keeps outcomes.
type Keys interface {
	Settle(key uint64)
}

// Journal follows one mount's requests. It is safe for concurrent use.
type Journal struct {
	store    *state.Store
	keys     Keys
	replayed func(unique uint64) bool

	count     atomic.Int32 // of tasks; spares most replies the lock
	mu        sync.Mutex
	inherited map[uint64]uint64 // the decisions of an earlier process, by request
	tasks     map[uint64][]task
	held      map[uint64]bool // requests whose work goes on after their reply
}

// task is work for after a reply.
type task struct {
	run   func()
	drops bool // a key, a decision or a record
}

// Open takes over the decisions in store. replayed reports whether a request came from an
// earlier process and is still unanswered.
func Open(store *state.Store, keys Keys, replayed func(unique uint64) bool) *Journal {
	j := &Journal{store: store, keys: keys, replayed: replayed, inherited: map[uint64]uint64{}, tasks: map[uint64][]task{}, held: map[uint64]bool{}}
	for r := range state.All[decisionRecord](store, decisionKind) {
		if d := *r.Fields(); replayed(d.unique) {
			j.inherited[d.unique] = d.value
			j.Begin(d.unique).later(task{r.Free, true})
		} else {
			r.Free()
		}
	}
	return j
}

// NeedsKey reports whether a key of an earlier process belongs to a request that will be replayed.
func (j *Journal) NeedsKey(key uint64) bool { return j.replayed(key >> stepBits) }

// Replied says that a request is answered, and so will not be replayed.
func (j *Journal) Replied(unique uint64) {
	if j.count.Load() == 0 {
		return
	}
	j.mu.Lock()
	var tasks []task
	if !j.held[unique] {
		tasks = j.tasks[unique]
		delete(j.tasks, unique)
	}
	j.count.Add(-int32(len(tasks)))
	j.mu.Unlock()
	for _, t := range tasks {
		t.run()
	}
}

// Entry is one request. The zero Entry stands for background work, which is never replayed.
type Entry struct {
	Unique uint64
	// Replayed says that an earlier process may have done any part of the request.
	Replayed bool

	journal *Journal
}

// Begin returns the entry of the request with this id.
func (j *Journal) Begin(unique uint64) Entry {
	return Entry{Unique: unique, Replayed: j.replayed(unique), journal: j}
}

// AfterReply calls run once the request is answered, and with no lock held.
// For background work it calls it now.
func (e Entry) AfterReply(run func()) {
	e.later(task{run: run})
}

func (e Entry) later(t task) {
	j := e.journal
	if j == nil {
		t.run()
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.tasks[e.Unique] = append(j.tasks[e.Unique], t)
	j.count.Add(1)
}

// Keep is for a record of the request's own that a replay needs. free goes with the request's keys.
func (e Entry) Keep(free func()) { e.later(task{free, true}) }

// Retract drops the keys and the choice of a request that has had no effect, so that it can start
// again. A replay then meets only the last attempt.
func (e Entry) Retract() {
	j := e.journal
	j.mu.Lock()
	tasks := j.tasks[e.Unique]
	kept := slices.DeleteFunc(slices.Clone(tasks), func(t task) bool { return t.drops })
	j.tasks[e.Unique] = kept
	if len(kept) == 0 {
		delete(j.tasks, e.Unique)
	}
	j.count.Add(int32(len(kept) - len(tasks)))
	delete(j.inherited, e.Unique)
	j.mu.Unlock()
	for _, t := range tasks {
		if t.drops {
			t.run()
		}
	}
}

// Hold is for work that goes on after the request is answered. Its tasks wait for release.
func (e Entry) Hold() (release func()) {
	j := e.journal
	j.mu.Lock()
	defer j.mu.Unlock()
	j.held[e.Unique] = true
	return func() {
		j.mu.Lock()
		delete(j.held, e.Unique)
		j.mu.Unlock()
		j.Replied(e.Unique)
	}
}

// Once wraps an NFS mutation so that it takes effect once. Each call of the result is a new
// attempt, for when the server has refused the last.
func (e Entry) Once(step Step, mutate func(context.Context) error) func(context.Context) error {
	if e.journal == nil {
		return mutate
	}
	return func(ctx context.Context) error {
		key := e.Unique<<stepBits | uint64(step)
		step += stepStride
		e.later(task{func() { e.journal.keys.Settle(key) }, true})
		return mutate(nfs.WithKey(ctx, key))
	}
}

// Decide records the request's one choice.
func (e Entry) Decide(value uint64) error {
	if e.journal == nil {
		return nil
	}
	r, err := state.Put(e.journal.store, decisionKind, &decisionRecord{e.Unique, value}, "")
	e.later(task{r.Free, true})
	return err
}

// Decided returns what an earlier process passed to Decide.
func (e Entry) Decided() (value uint64, ok bool) {
	if e.Replayed {
		e.journal.mu.Lock()
		defer e.journal.mu.Unlock()
		value, ok = e.journal.inherited[e.Unique]
	}
	return value, ok
}
