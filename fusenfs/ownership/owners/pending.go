package owners

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/state"
)

const retryAfter = 5 * time.Second

// pendingRecord is a new file's record until it is stable. Table.mu guards it.
type pendingRecord struct {
	fileID  uint64
	record  record
	saved   state.Record
	attempt *attempt // the latest
}

type attempt struct {
	done  chan struct{}
	err   error
	ended bool
}

// Create gives a new file a fresh record, and writes it in the background.
func (t *Table) Create(file nfs.Entry, o ownership.Owner) error {
	if t.config.ReadOnly {
		return nfs.ErrROFS
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	p := &pendingRecord{fileID: file.Attr.FileID, record: newRecord(file, o, t.epoch().number, t.era)}
	if err := t.savePending(p); err != nil {
		return err
	}
	t.addPending(p, false)
	return nil
}

// addPending replaces the record of an earlier file with the same id. It needs t.mu.
func (t *Table) addPending(p *pendingRecord, late bool) {
	if earlier := t.pending[p.fileID]; earlier != nil {
		t.dropPending(earlier)
		p.attempt = earlier.attempt
	}
	t.pending[p.fileID] = p
	t.send(p, late)
}

func (t *Table) dropPending(p *pendingRecord) {
	if t.pending[p.fileID] == p {
		delete(t.pending, p.fileID)
		p.saved.Free()
	}
}

// send starts an attempt once the previous one has ended. It needs t.mu.
func (t *Table) send(p *pendingRecord, late bool) {
	previous, this := p.attempt, &attempt{done: make(chan struct{})}
	p.attempt = this
	started := t.spawn(func() {
		if previous != nil {
			<-previous.done
		}
		err := t.writePending(p, late)
		t.mu.Lock()
		defer t.mu.Unlock()
		this.end(err)
		if err == nil {
			t.dropPending(p)
		} else if t.background.Err() == nil {
			t.retryLater(p, this, late)
		}
	})
	if !started {
		this.end(context.Canceled)
	}
}

func (a *attempt) end(err error) {
	a.err, a.ended = err, true
	close(a.done)
}

func (t *Table) retryLater(p *pendingRecord, failed *attempt, reported bool) {
	if !reported {
		t.config.Log.Warn("cannot store a new file's owner yet", "fileID", p.fileID, "error", failed.err)
	}
	time.AfterFunc(retryAfter, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.pending[p.fileID] == p && p.attempt == failed {
			t.send(p, true)
		}
	})
}

// writePending looks first if it is late: an earlier attempt may have landed, and
// another node may since have changed the owner or reused the file id.
func (t *Table) writePending(p *pendingRecord, late bool) error {
	s := slotOf(p.fileID)
	if late {
		var there []byte
		err := t.inDirectory(t.background, false, func(ctx context.Context, f *directory) (err error) {
			there, err = f.read(ctx, s.page, s.recordOffset(), recordSize)
			return err
		})
		if err != nil && !errors.Is(err, errAbsent) {
			return err
		}
		if err == nil {
			if r := decodeRecord(there); r.nonce == p.record.nonce || r.stamp > p.record.stamp {
				t.pages.forget(s.page)
				return t.commitPage(t.background, s.page)
			}
		}
	}
	return t.write(t.background, s.page, s.recordOffset(), func(f *directory) []byte { return f.encode(p.fileID, p.record) })
}

// commitPage makes stable what a failed or unanswered write may have left in the server's memory.
func (t *Table) commitPage(ctx context.Context, page uint64) error {
	return t.inDirectory(ctx, true, func(ctx context.Context, f *directory) error {
		file, err := f.table(ctx, page/pagesPerTable, false)
		if err == nil {
			_, err = f.client.Commit(ctx, nfs.File{Handle: file})
		}
		return err
	})
}

func (t *Table) pendingRecord(fileID uint64) (record, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.pending[fileID]; p != nil {
		return p.record, true
	}
	return record{}, false
}

// Sync waits until the record that Create made for this file is stable.
func (t *Table) Sync(ctx context.Context, fileID uint64) error {
	t.mu.Lock()
	p := t.pending[fileID]
	if p == nil {
		t.mu.Unlock()
		return nil
	}
	if p.attempt.ended {
		t.send(p, true)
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

// Flush makes every pending record and tombstone stable.
func (t *Table) Flush(ctx context.Context) error {
	t.mu.Lock()
	fileIDs := slices.Collect(maps.Keys(t.pending))
	t.mu.Unlock()
	for _, fileID := range fileIDs {
		if err := t.Sync(ctx, fileID); err != nil {
			return err
		}
	}
	return t.writeTombstones(ctx)
}
