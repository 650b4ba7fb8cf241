package owners

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Tombstones are written once removals pause, or at the latest after longestWait.
const (
	removalPause = 300 * time.Millisecond
	longestWait  = 5 * time.Second
)

// tombstoneQueue holds those not yet written. Losing one is safe for every file that the driver
// makes, since each gets a fresh record: tombstones protect files made by other clients.
type tombstoneQueue struct {
	byPage   map[uint64]map[int]tombstone
	deadline time.Time
	timer    *time.Timer
}

// Removing is called before a file's last link is removed, and removed after that has
// succeeded. By then the file id, and so the record, may be another file's.
func (t *Table) Removing(ctx context.Context, file nfs.Entry) (removed func()) {
	attr := file.Attr
	// A record still on its way could land on top of that next file's.
	_ = t.Sync(ctx, attr.FileID)
	r, _ := t.find(ctx, file, t.freshSince(time.Now(), attr, time.Time{}))
	return func() {
		if r.nonce != 0 && !t.config.ReadOnly {
			t.bury(attr.FileID, tombstone{r.nonce, uint32(hashHandle(file.Handle))})
		}
	}
}

func (t *Table) bury(fileID uint64, stone tombstone) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.pending[fileID]; p != nil && p.record.nonce == stone.nonce && p.attempt.ended {
		t.dropPending(p)
	}
	q, s := &t.tombstones, slotOf(fileID)
	if q.byPage == nil {
		q.byPage, q.deadline = map[uint64]map[int]tombstone{}, time.Now().Add(longestWait)
	}
	if q.byPage[s.page] == nil {
		q.byPage[s.page] = map[int]tombstone{}
	}
	q.byPage[s.page][s.index] = stone
	if q.timer == nil {
		q.timer = time.AfterFunc(removalPause, t.writeTombstonesInBackground)
	} else {
		q.timer.Reset(min(removalPause, time.Until(q.deadline)))
	}
}

func (t *Table) queuedTombstone(s slot) tombstone {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.tombstones.byPage[s.page][s.index]
}

func (t *Table) writeTombstonesInBackground() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.spawn(func() {
		if err := t.writeTombstones(t.background); err != nil && t.background.Err() == nil {
			t.config.Log.Warn("cannot mark the owners of removed files as unused", "error", err)
		}
	})
}

func (t *Table) writeTombstones(ctx context.Context) error {
	done, err := t.serial.take(ctx, t.config.Client, writingTombstones)
	if err != nil {
		return err
	}
	defer done()
	t.mu.Lock()
	byPage := t.tombstones.byPage
	t.tombstones.byPage = nil
	t.mu.Unlock()
	for page, stones := range byPage {
		if err := t.writeTombstonesOf(ctx, page, stones); err != nil && !errors.Is(err, errAbsent) {
			return err
		}
	}
	return nil
}

// writeTombstonesOf makes one write for a page, however its slots are scattered. The gaps
// are read just before, so at worst another node's tombstone of that same moment is lost.
func (t *Table) writeTombstonesOf(ctx context.Context, page uint64, stones map[int]tombstone) error {
	indexes := slices.Sorted(maps.Keys(stones))
	first, count := indexes[0], indexes[len(indexes)-1]-indexes[0]+1
	offset := slot{page, first}.tombstoneOffset()
	data := make([]byte, count*tombstoneSize)
	if count > len(stones) {
		err := t.inDirectory(ctx, false, func(ctx context.Context, f *directory) (err error) {
			data, err = f.read(ctx, page, offset, count*tombstoneSize)
			return err
		})
		if err != nil {
			return err
		}
	}
	for index, stone := range stones {
		copy(data[(index-first)*tombstoneSize:], stone.encode())
	}
	return t.write(ctx, page, offset, func(*directory) []byte { return data })
}
