package owners

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/state"
)

const retryAfter = 5 * time.Second

// pendingRecord is a new file's record until it is stable. Table.mu guards it.
type pendingRecord struct {
	file     nfs.Entry // after a resume it has only its id, and perhaps its handle
	record   record
	named    names.Entry // follows it, if it has a Kind
	deadline time.Time   // for the one write that needs no lock; zero once that is spent
	saved    [2]state.Record
	attempt  *attempt // the latest
	held     *hold    // until the first attempt may go ahead, or a write has taken it over
	failed   bool
}

type attempt struct {
	done  chan struct{}
	err   error
	ended bool
}

// addPending replaces the record of an earlier file with the same id, or the same from a first run. It needs t.mu.
func (t *Table) addPending(p *pendingRecord) {
	if earlier := t.pending[p.file.Attr.FileID]; earlier != nil {
		if earlier.record.nonce != p.record.nonce && earlier.named.Kind != 0 {
			t.journal.Append(earlier.named)
		}
		earlier.letGo()
		t.dropPending(earlier)
		p.attempt = earlier.attempt
	}
	t.pending[p.file.Attr.FileID] = p
	t.send(p)
}

func (t *Table) dropPending(p *pendingRecord) {
	if t.pending[p.file.Attr.FileID] == p {
		delete(t.pending, p.file.Attr.FileID)
		p.saved[0].Free()
		p.saved[1].Free()
	}
}

// send starts an attempt once the previous one has ended. It needs t.mu.
func (t *Table) send(p *pendingRecord) {
	previous, this, deadline, held := p.attempt, &attempt{done: make(chan struct{})}, p.deadline, p.held
	p.attempt, p.deadline = this, time.Time{}
	started := t.spawn(func() {
		if previous != nil {
			<-previous.done
		}
		err := t.writePending(p, deadline, held)
		t.mu.Lock()
		defer t.mu.Unlock()
		if err == nil {
			t.finishPending(p)
		} else if t.background.Err() == nil {
			t.retryLater(p, this, err)
		}
		this.end(err)
	})
	if !started {
		this.end(context.Canceled)
	}
}

// finishPending closes the intent. Nobody needs that in a hurry once the record is there, so the
// entry waits for the next write. But a copy may take an intent for outdated if the create was held up. It needs t.mu.
func (t *Table) finishPending(p *pendingRecord) {
	if t.pending[p.file.Attr.FileID] == p && p.named.Kind != 0 {
		if t.journal.Append(p.named); time.Now().After(p.deadline) && t.background.Err() == nil {
			t.flushWithin(namesDelay)
		}
	}
	t.dropPending(p)
}

func (a *attempt) end(err error) {
	a.err, a.ended = err, true
	close(a.done)
}

func (t *Table) retryLater(p *pendingRecord, failed *attempt, err error) {
	if !p.failed {
		p.failed = true
		t.config.Log.Warn("cannot store a new file's record yet; its owner is kept by its name meanwhile", "fileID", p.file.Attr.FileID, "error", err)
	}
	time.AfterFunc(retryAfter, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.pending[p.file.Attr.FileID] == p && p.attempt == failed {
			t.send(p)
		}
	})
}

// writePending succeeds also if the file is gone, or another node has given it a record.
func (t *Table) writePending(p *pendingRecord, deadline time.Time, held *hold) error {
	ctx, s, err := t.background, slotOf(p.file.Attr.FileID), rpc.ErrVetoed
	switch carried := held.wait(ctx); {
	case carried == landed:
		err = nil
	case carried == unsent && time.Now().Before(deadline):
		err = t.writeOnce(ctx, p.file, p.record, wholeRecord, deadline)
	}
	if errors.Is(err, rpc.ErrVetoed) {
		look := func() (bool, error) {
			there, err := t.stored(ctx, s, since(time.Now()))
			if err == nil && p.file.Handle != "" {
				err = t.exists(ctx, p.file)
			}
			return there.record.follows(p.record), err
		}
		var there bool
		if there, err = look(); there && err == nil {
			err = t.commitSlot(ctx, s)
		} else if err == nil {
			err = t.writeFirst(ctx, p.file, p.record, nil, look)
		}
	}
	if err == nil || errors.Is(err, nfs.ErrStale) { // a write with no answer may have landed too
		t.withdrawIfLate(ctx, p.file, p.record)
	}
	if errors.Is(err, nfs.ErrStale) && p.file.Handle != "" && errors.Is(t.exists(ctx, p.file), nfs.ErrStale) {
		return nil
	}
	return err
}

// follows reports whether r is the maker's record, or was written after it: for that file, or for
// a later one with its id.
func (r record) follows(made record) bool {
	return r.nonce != 0 && (r.nonce == made.nonce || r.stamp > made.stamp || r.mark.era != 0 && r.mark == made.mark && r.stamp == made.stamp)
}

// commitSlot makes stable what a failed or unanswered write may have left in the server's memory.
func (t *Table) commitSlot(ctx context.Context, s slot) error {
	return t.inDirectory(ctx, true, func(ctx context.Context, f *directory) error {
		file, err := f.table(ctx, f.layout.locate(s).table, false)
		if err == nil {
			_, err = f.client.Commit(ctx, nfs.File{Handle: file})
		}
		return err
	})
}

func (t *Table) pendingRecord(file nfs.Entry) (record, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.pending[file.Attr.FileID]; p != nil && p.record.describes(file.Attr) && p.record.mark.handle == shortHash(file.Handle) {
		return p.record, true
	}
	return record{}, false
}

// awaitPending waits until the record that Create made for this file is stable.
func (t *Table) awaitPending(ctx context.Context, fileID uint64) error {
	t.mu.Lock()
	p := t.pending[fileID]
	if p == nil {
		t.mu.Unlock()
		return nil
	}
	if p.letGo(); p.attempt.ended {
		t.send(p)
	}
	latest := p.attempt
	t.mu.Unlock()
	select {
	case <-latest.done:
		return latest.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Sync gives a new file's record the chance to land, which spares other nodes a look at the
// journals. It does not fail for want of the record, since the intent is stable.
func (t *Table) Sync(ctx context.Context, fileID uint64) error {
	t.mu.Lock()
	p := t.pending[fileID]
	if p == nil {
		t.mu.Unlock()
		return nil
	}
	p.letGo()
	latest := p.attempt
	t.mu.Unlock()
	select {
	case <-latest.done:
	case <-time.After(patience):
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return nil
}

// Flush makes every pending record, entry and tombstone stable.
func (t *Table) Flush(ctx context.Context) (err error) {
	t.awaitTies(ctx)
	t.mu.Lock()
	fileIDs := slices.Collect(maps.Keys(t.pending))
	t.mu.Unlock()
	for _, fileID := range fileIDs {
		if err = t.awaitPending(ctx, fileID); err != nil {
			break
		}
	}
	return errors.Join(err, t.writeBacklog(ctx))
}
