package owners

import (
	"context"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// coarsestTick is the longest that a server with whole-second times goes on stamping changes alike.
const coarsestTick = 2 * time.Second

// finding is what is stored for one file.
type finding struct {
	names.Owner
	key      ownership.Key
	recorded bool         // in the file's slot
	fields   names.Fields // that are stored anywhere; the rest is the server's

	// The rest is for a file with no record.
	entry          names.Entry // that speaks of it, if any
	sought, unsure bool        // as in ownership.Cached
	// busyUntil is the server's time until which its maker may still write a record.
	busyUntil int64
}

func (r record) finding(fileID uint64) finding {
	return finding{Owner: r.Owner, key: ownership.Key{FileID: fileID, Nonce: r.nonce}, recorded: true, fields: names.All}
}

func (t *Table) nothingStored(attr nfs.Attr) finding {
	return finding{Owner: t.onServer(attr), key: ownership.Key{FileID: attr.FileID}}
}

// byName reports whether the file's id alone would lead to another result.
func (f finding) byName(fileID uint64) bool {
	return !f.recorded && (f.fields != 0 || f.key != ownership.Key{FileID: fileID})
}

// Owner returns a file's owner as it was at notBefore or later, and no more than Config.MaxAge
// ago. If none is stored it is the server's, with the server identity as 0. It fails with
// ErrStale if the file has gone before its owner could be read.
func (t *Table) Owner(ctx context.Context, file ownership.File, notBefore time.Time) (ownership.Cached, error) {
	c, read := file.Cached, time.Now()
	current := c.Generation == t.current.Load() && !c.Unsure
	if current && c.ReadAt.After(notBefore) && (c.Key.Nonce != 0 || c.ByName || c.Sought || file.At.Dir == nil) {
		return c, nil
	}
	found, peeked := t.peeked(file)
	var err error
	if peeked {
		read = notBefore.Add(1)
	} else {
		found, err = t.find(ctx, file, t.freshSince(read, file.Attr, notBefore))
	}
	if errors.Is(err, nfs.ErrStale) && !c.ReadAt.IsZero() {
		c.Unsure = true
		return c, nil
	} else if err != nil {
		return c, err
	}
	return t.show(ctx, found, file.Attr.FileID, read)
}

// show applies the latest fsGroup.
func (t *Table) show(ctx context.Context, found finding, fileID uint64, read time.Time) (ownership.Cached, error) {
	oldest := time.Now()
	if max(found.GIDEpoch, found.ModeEpoch) <= t.epoch().number {
		oldest = oldest.Add(-t.config.MaxAge)
	}
	err := t.readEpoch(ctx, oldest)
	return t.epoch().cached(found, fileID, read), err
}

func (e epoch) cached(found finding, fileID uint64, read time.Time) ownership.Cached {
	return ownership.Cached{
		Owner: e.show(found.Owner), Key: found.key, ReadAt: read, Generation: e.pack(),
		ByName: found.byName(fileID), Unsure: found.unsure, Sought: found.sought,
	}
}

// Peek returns a read of the file's record, if its table is known.
func (t *Table) Peek(file nfs.Entry) *nfs.Peek {
	f, s := t.directory.Load(), slotOf(file.Attr.FileID)
	if f == nil {
		return nil
	}
	at := f.layout.locate(s)
	table, known := f.knownTable(at.table)
	if !known {
		return nil
	}
	return &nfs.Peek{File: table, Offset: at.record, Data: make([]byte, recordSize)}
}

// peeked takes a Peek's result, if the slot still holds what the cached owner came from.
func (t *Table) peeked(file ownership.File) (found finding, ok bool) {
	c := file.Cached
	if file.Peek == nil || !file.Peek.Done {
		return found, false
	}
	bySlot := !c.ByName && !c.Unsure
	if r := decodeRecord(file.Peek.Data); r.nonce != 0 {
		t.pages.forgetUnless(slotOf(file.Attr.FileID), r)
		return r.finding(file.Attr.FileID), bySlot && r.nonce == c.Key.Nonce
	}
	found = t.nothingStored(file.Attr)
	found.sought = true
	return found, bySlot && c.Sought
}

func (t *Table) freshSince(now time.Time, attr nfs.Attr, notBefore time.Time) freshness {
	t.clock.Saw(attr.Ctime, t.clock.Now())
	need := freshness{oldest: now.Add(-t.config.MaxAge), notBefore: notBefore, settled: nanoseconds(attr.Ctime) + int64(clockSlack)}
	if attr.Ctime.Nsec == 0 {
		need.settled += int64(coarsestTick)
	}
	// A chown cannot move the ctime of someone else's file, so that proves nothing.
	if !t.Owns(attr) && notBefore.After(need.oldest) {
		need.oldest = notBefore
	}
	return need
}

// find goes by the file's id, and by its name unless that settles it.
func (t *Table) find(ctx context.Context, file ownership.File, need freshness) (finding, error) {
	r, sure, err := t.inSlot(ctx, file, need)
	if sure || err != nil {
		return r.finding(file.Attr.FileID), err
	}
	none := r.nonce == 0 && (!t.Stores() || file.Cached.Sought && !file.Cached.ByName)
	if r.nonce == 0 && !none && t.isRoot(file.Attr.FileID) {
		// Nobody makes or replaces the root. So its name tells more only if its table was cut short.
		a, err := t.look(ctx, names.Fresh{}, place{name: names.RootName}, false)
		if ignoreAbsent(err) != nil {
			return finding{}, err
		}
		none = a.Holder.File.Nonce == 0
	}
	if none {
		found := t.nothingStored(file.Attr)
		found.sought = true
		return found, nil
	}
	return t.seek(ctx, file, need.notBefore, r)
}

// inSlot returns the record at the file's id, or the zero record if that is another file's.
// Unless it is sure, nothing shows that the record is not an earlier file's.
func (t *Table) inSlot(ctx context.Context, file ownership.File, need freshness) (r record, sure bool, err error) {
	id := file.Attr.FileID
	// A pending record that is stored meanwhile must be found in one place or the other.
	pending, isPending := t.pendingRecord(file.Entry)
	there, err := t.stored(ctx, slotOf(id), need)
	r = there.record
	switch {
	case err != nil:
		return record{}, false, err
	case isPending && !r.follows(pending):
		return pending, true, nil
	case r.nonce == 0:
		return r, false, nil
	case isPending && r.nonce == pending.nonce, t.isRoot(id) && r.describes(file.Attr):
		return r, true, nil
	}
	fits := r.describes(file.Attr) && !there.tombstone.ends(r, file.Handle) && !t.queuedTombstone(slotOf(id)).ends(r, file.Handle)
	if fits && (r.isMarkOf(file.Handle) || file.Cached.Key == ownership.Key{FileID: id, Nonce: r.nonce} && !file.Cached.ByName) {
		return r, true, nil
	}
	if r.stamp >= nanoseconds(file.Attr.Ctime) {
		err = t.exists(ctx, file.Entry) // or else the record is a later file's
	}
	if fits && err == nil {
		var outlived bool
		outlived, err = t.outlived(ctx, r, file.Entry)
		fits = !outlived
	}
	if !fits || err != nil {
		return record{}, false, err
	}
	return r, false, nil
}

func (t *Table) stored(ctx context.Context, s slot, need freshness) (contents, error) {
	if r, ok := t.pages.lookup(s, need); ok {
		return r, nil
	}
	done, err := t.reading.take(ctx, t.config.Client, s.page)
	if err != nil {
		return contents{}, err
	}
	defer done()
	if r, ok := t.pages.lookup(s, need); ok {
		return r, nil
	}
	return t.pages.load(s, t.clock.ServerTime(), func() (data []byte, partial bool, err error) {
		err = t.inDirectory(ctx, false, func(ctx context.Context, f *directory) (err error) {
			partial = f.layout == single
			data, err = f.readPage(ctx, s)
			return err
		})
		if errors.Is(err, errAbsent) {
			return nil, partial, nil
		}
		return data, partial, err
	})
}
