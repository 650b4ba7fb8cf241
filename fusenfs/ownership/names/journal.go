package names

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/state"
)

const (
	// A mount starts a new journal when its last is this long, since other nodes hold those in memory.
	fullJournal = 1 << 20
	// largestJournal is where it stops writing to one, should the share have no room for another.
	largestJournal = 16 << 20
	// It also does after a rest, since others fold a journal that has been still for twice as long.
	longestRest = 5 * time.Minute

	mostCarried = 16 << 10 / EntrySize // with a create, as a rule
	mostQueued  = 1 << 16

	// EntryKind is that of the state records which hold the entries not yet on the server.
	EntryKind = state.OwnersKinds + 2
)

// Journal is one mount's writing end. It is safe for concurrent use.
//
// Every write starts at the first entry that is not known to be stable. Writes may overlap, but
// they agree on each byte, so a journal has no holes in whatever order they land or fail.
type Journal struct {
	client nfs.Client
	clock  *coherence.Clock
	store  *state.Store  // may be nil
	turn   chan struct{} // holds a token while nobody starts a file

	mu      sync.Mutex
	file    *journalFile
	queue   []queued
	failing bool     // the last write was refused
	retired []string // files that are no longer written, and that this mount may fold at once
}

type journalFile struct {
	dir, handle nfs.Handle
	name        string
	stable      uint64    // bytes; the queue goes on from there
	used        time.Time // when the last write that succeeded was sent
}

type queued struct {
	Entry
	saved state.Record
}

// NewJournal takes over the entries that an earlier process left in store.
func NewJournal(c nfs.Client, clock *coherence.Clock, store *state.Store) *Journal {
	j := &Journal{client: c, clock: clock, store: store, turn: make(chan struct{}, 1)}
	j.turn <- struct{}{}
	if store != nil {
		for saved := range store.Records(EntryKind) {
			e, _ := Decode(saved.Bytes())
			j.queue = append(j.queue, queued{e, saved})
		}
	}
	return j
}

// Append queues an entry for the next write. A share that stays full can make it drop the entry,
// for which the next walk makes up. An intent is never dropped, and a successor needs none.
func (j *Journal) Append(e Entry) {
	j.mu.Lock()
	defer j.mu.Unlock()
	q := queued{Entry: e}
	if e.Kind != Intent && len(j.queue) >= mostQueued {
		return
	}
	if e.Kind != Intent && j.store != nil {
		q.saved, _ = j.store.Put(EntryKind, e.Append(nil)) // without it, only a crash loses the entry
	}
	j.queue = append(j.queue, q)
}

// Queued returns how many entries are not yet stable.
func (j *Journal) Queued() int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return len(j.queue)
}

// Prepare makes sure of a file in dir, and that what is queued is little enough to go with another call.
func (j *Journal) Prepare(ctx context.Context, dir nfs.Handle) error {
	if err := j.open(ctx, dir); err != nil {
		return err
	}
	j.mu.Lock()
	behind := j.failing || len(j.queue) > mostCarried
	j.mu.Unlock()
	if behind {
		return j.Flush(ctx, dir)
	}
	return nil
}

// Carry has call take along all that is queued, and returns its error. The write is nil if there is
// nothing. Its own failure is a *nfs.FirstError, with ErrStale if Prepare must come first.
func (j *Journal) Carry(call func(*nfs.FirstWrite) error) error {
	sent := time.Now()
	file, write, err := j.nextWrite(math.MaxInt)
	if err != nil {
		return &nfs.FirstError{Err: err}
	}
	err = call(write)
	if failure, failed := errors.AsType[*nfs.FirstError](err); failed {
		j.wrote(file, write, sent, failure.Err)
	} else if write != nil && write.Done {
		j.wrote(file, write, sent, nil)
	}
	return err
}

// Flush makes stable all that is queued by now.
func (j *Journal) Flush(ctx context.Context, dir nfs.Handle) error {
	const most = fullJournal / 4 / EntrySize
	for left := j.Queued(); left > 0; left -= most {
		if err := j.open(ctx, dir); err != nil {
			return err
		}
		sent := time.Now()
		file, write, err := j.nextWrite(most)
		if write != nil {
			err = metadir.WriteAt(ctx, j.client, write.File, write.Offset, write.Data)
			if !j.wrote(file, write, sent, err) && err == nil {
				left += most // they are queued for the next file now
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (j *Journal) nextWrite(most int) (*journalFile, *nfs.FirstWrite, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.queue) == 0 {
		return nil, nil, nil
	}
	if j.file == nil || time.Since(j.file.used) > longestRest+time.Minute {
		return nil, nil, nfs.ErrStale
	}
	entries := j.queue[:min(len(j.queue), most)]
	write := &nfs.FirstWrite{File: j.file.handle, Offset: j.file.stable, Data: make([]byte, 0, len(entries)*EntrySize)}
	for _, q := range entries {
		write.Data = q.Append(write.Data)
	}
	return j.file, write, nil
}

// wrote takes in the outcome of a write, and reports whether its file is still the one in use.
func (j *Journal) wrote(file *journalFile, write *nfs.FirstWrite, sent time.Time, err error) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if file != j.file {
		return false
	}
	if j.failing = err != nil; errors.Is(err, nfs.ErrStale) {
		j.file = nil
	} else if err == nil && sent.After(file.used) {
		file.used = sent
	}
	for end := write.Offset + uint64(len(write.Data)); err == nil && file.stable < end; file.stable += EntrySize {
		j.queue[0].saved.Free()
		if j.queue = j.queue[1:]; len(j.queue) == 0 {
			j.queue = nil
		}
	}
	return true
}

// usable reports whether the file in use is in dir, and shorter than limit.
func (j *Journal) usable(dir nfs.Handle, limit uint64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	f := j.file
	return f != nil && f.dir == dir && f.stable < limit && time.Since(f.used) < longestRest
}

func (j *Journal) open(ctx context.Context, dir nfs.Handle) error {
	if j.usable(dir, fullJournal) {
		return nil
	}
	if err := interrupt.Await(ctx, j.client, j.turn); err != nil {
		return err
	}
	defer func() { j.turn <- struct{}{} }()
	if j.usable(dir, fullJournal) {
		return nil
	}
	err := j.start(ctx, dir)
	if err != nil && j.usable(dir, largestJournal/2) {
		return nil
	}
	return err
}

func (j *Journal) start(ctx context.Context, dir nfs.Handle) error {
	next := &journalFile{dir: dir, name: randomName(journalPrefix), used: time.Now()}
	sent := j.clock.Now()
	file, err := metadir.EnsureFile(ctx, j.client, dir, next.name)
	if err != nil {
		return err
	}
	j.clock.SawFresh(file.Attr.Ctime, j.clock.Answered(sent))
	if _, err := metadir.EnsureFile(ctx, j.client, dir, hasPrefix+next.name); err != nil {
		_ = remove(ctx, j.client, dir, next.name) // an empty journal does no harm
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.file != nil && j.file.stable >= fullJournal {
		j.retired = append(j.retired, j.file.name)
	}
	next.handle, j.file = file.Handle, next
	return nil
}

// TakeRetired returns the names of the journals that this mount has filled. They can be folded
// after the next Flush, which stores again whatever was still on its way to them.
func (j *Journal) TakeRetired() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	retired := j.retired
	j.retired = nil
	return retired
}
