package owners

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// tombstoneQueue holds those not yet written, by page and slot. Losing one is safe wherever a
// record's mark can be compared, and for every file that the driver makes.
type tombstoneQueue map[uint64]map[int]tombstone

// Removing is called before a file's last link is removed, and removed after that has
// succeeded. By then the file id, and so the record, may be another file's.
func (t *Table) Removing(ctx context.Context, file ownership.File) (removed func(), err error) {
	attr := file.Attr
	// A record still on its way could land on top of that next file's.
	_ = t.Sync(ctx, attr.FileID)
	r, _, err := t.inSlot(ctx, file, t.freshSince(time.Now(), attr, time.Time{}))
	return func() {
		if r.nonce != 0 && !t.config.ReadOnly {
			t.bury(attr.FileID, tombstone{r.nonce, uint32(hashHandle(file.Handle))})
		}
	}, ignoreGone(err)
}

// ignoreGone is for a read before a removal, which finds out by itself if its file has gone.
func ignoreGone(err error) error {
	if errors.Is(err, nfs.ErrStale) {
		return nil
	}
	return err
}

func (t *Table) bury(fileID uint64, stone tombstone) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.pending[fileID]; p != nil && p.record.nonce == stone.nonce && p.attempt.ended {
		t.finishPending(p)
	}
	t.queueTombstone(slotOf(fileID), stone)
	t.flushWithin(removalDelay)
}

// queueTombstone needs t.mu.
func (t *Table) queueTombstone(s slot, stone tombstone) {
	if t.tombstones == nil {
		t.tombstones, t.backlog.tombstonesDue = tombstoneQueue{}, time.Now().Add(removalDelay)
	}
	if t.tombstones[s.page] == nil {
		t.tombstones[s.page] = map[int]tombstone{}
	}
	t.tombstones[s.page][s.index] = stone
}

func (t *Table) queuedTombstone(s slot) tombstone {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.tombstones[s.page][s.index]
}

// writeTombstones keeps those that it cannot write for the next try, unless later ones have their slots.
func (t *Table) writeTombstones(ctx context.Context) (failure error) {
	t.mu.Lock()
	byPage := t.tombstones
	t.tombstones = nil
	t.mu.Unlock()
	for page, stones := range byPage {
		err := ignoreAbsent(t.writeTombstonesOf(ctx, page, stones))
		if err == nil {
			continue
		}
		failure = err
		t.mu.Lock()
		for index, stone := range stones {
			if _, later := t.tombstones[page][index]; !later {
				t.queueTombstone(slot{page, index}, stone)
			}
		}
		t.mu.Unlock()
	}
	return failure
}

// writeTombstonesOf makes one write for a page, however its slots are scattered. The gaps
// are read just before, so at worst another node's tombstone of that same moment is lost.
func (t *Table) writeTombstonesOf(ctx context.Context, page uint64, stones map[int]tombstone) error {
	return t.inDirectory(ctx, true, func(ctx context.Context, f *directory) error {
		indexes := slices.Sorted(maps.Keys(stones))
		length := len(indexes)
		if f.layout == single {
			length = 1
		}
		for run := range slices.Chunk(indexes, length) {
			if err := t.writeTombstoneRun(ctx, f, page, run, stones); ignoreAbsent(err) != nil {
				return err
			}
		}
		return nil
	})
}

func (t *Table) writeTombstoneRun(ctx context.Context, f *directory, page uint64, indexes []int, stones map[int]tombstone) error {
	first, count := slot{page, indexes[0]}, indexes[len(indexes)-1]-indexes[0]+1
	at, data := f.layout.locate(first), make([]byte, count*tombstoneSize)
	table, err := f.table(ctx, at.table, false)
	if err == nil && count > len(indexes) {
		data, err = f.read(ctx, at.table, at.tombstone, len(data))
	}
	if err != nil {
		return err
	}
	for _, index := range indexes {
		copy(data[(index-first.index)*tombstoneSize:], stones[index].encode())
	}
	// The entries of those removals go along. If they cannot, they are left to the next flush.
	err = t.journal.Carry(func(entries *nfs.FirstWrite) error {
		return f.writeAt(nfs.WithPiggyback(ctx, nfs.Piggyback{First: entries}), table, at.tombstone, data)
	})
	if _, failed := errors.AsType[*nfs.FirstError](err); failed {
		err = f.writeAt(ctx, table, at.tombstone, data)
	}
	if err == nil {
		t.pages.patch(page, first.tombstoneOffset(), data)
	}
	return err
}
