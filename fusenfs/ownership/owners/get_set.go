package owners

import (
	"context"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Get returns a file's owner as it was at notBefore or later, and no more than
// Config.MaxAge ago. Without a record it is the server's, with the server identity as 0.
func (t *Table) Get(ctx context.Context, file nfs.Entry, notBefore time.Time) (o ownership.Owner, recorded bool, err error) {
	r, err := t.find(ctx, file, t.freshSince(time.Now(), file.Attr, notBefore))
	if err == nil {
		o, err = t.show(ctx, r, file.Attr)
	}
	return o, err == nil && r.nonce != 0, err
}

// show applies the latest fsGroup to a file's record, which may be the zero one.
func (t *Table) show(ctx context.Context, r record, attr nfs.Attr) (ownership.Owner, error) {
	since := time.Now()
	if max(r.gidEpoch, r.modeEpoch) <= t.epoch().number {
		since = since.Add(-t.config.MaxAge)
	}
	if err := t.readEpoch(ctx, since); err != nil {
		return ownership.Owner{}, err
	}
	if r.nonce == 0 {
		r = t.unrecorded(attr)
	}
	return t.epoch().show(r), nil
}

func (t *Table) freshSince(now time.Time, attr nfs.Attr, notBefore time.Time) freshness {
	need := freshness{oldest: now.Add(-t.config.MaxAge), notBefore: notBefore, ctime: nanoseconds(attr.Ctime)}
	// A chown cannot move the ctime of someone else's file, so that proves nothing.
	if !t.Owns(attr) && notBefore.After(need.oldest) {
		need.oldest = notBefore
	}
	return need
}

// find returns the file's record, or the zero record.
func (t *Table) find(ctx context.Context, file nfs.Entry, need freshness) (record, error) {
	r, displaced, err := t.inspect(ctx, file, need)
	if displaced && need.notBefore.After(need.oldest) {
		// Like a missing record, an earlier file's is not taken on trust.
		r, displaced, err = t.inspect(ctx, file, freshness{oldest: need.notBefore})
	}
	if displaced {
		t.suspect(file)
	}
	return r, err
}

// inspect also says whether the slot holds the record of an earlier file that no mount removed.
func (t *Table) inspect(ctx context.Context, file nfs.Entry, need freshness) (r record, displaced bool, err error) {
	s := slotOf(file.Attr.FileID)
	var there contents
	if r, ok := t.pendingRecord(file.Attr.FileID); ok && r.describes(file.Attr) {
		there.record = r
	} else if there, err = t.stored(ctx, s, need); err != nil {
		return record{}, false, err
	}
	r = there.record
	if r.nonce == 0 || there.tombstone.ends(r, file.Handle) || t.queuedTombstone(s).ends(r, file.Handle) {
		return record{}, false, nil
	}
	if displaced, err = t.outlived(ctx, r, file); displaced || err != nil {
		return record{}, displaced, err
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
	return t.pages.load(s, func() (data []byte, err error) {
		err = t.inDirectory(ctx, false, func(ctx context.Context, f *directory) (err error) {
			data, err = f.read(ctx, s.page, 0, pageSize)
			return err
		})
		if errors.Is(err, errAbsent) {
			return nil, nil
		}
		return data, err
	})
}

// Set stores a chown or chmod, and returns once it is stable. It writes only the fields
// that change; a file with no record gets one made from current. The caller then moves
// the file's ctime, which makes other nodes look.
func (t *Table) Set(ctx context.Context, file nfs.Entry, current ownership.Owner, c ownership.Change) error {
	if c == (ownership.Change{}) {
		return nil
	}
	attr, ctx := file.Attr, interrupt.With(ctx, nil)
	if err := t.Sync(ctx, attr.FileID); err != nil {
		return err
	}
	done, err := t.changing.take(ctx, t.config.Client, attr.FileID)
	if err != nil {
		return err
	}
	defer done()
	now := time.Now()
	r, err := t.find(ctx, file, t.freshSince(now, attr, time.Time{}))
	if err == nil && r.nonce == 0 {
		// A whole record would wipe out one that another node has just made.
		r, err = t.find(ctx, file, freshness{oldest: now})
	}
	if err != nil {
		return err
	}
	if err := t.readEpoch(ctx, now.Add(-t.config.MaxAge)); err != nil {
		return err
	}
	spans, era := spansOf(c), uint32(0)
	if r.nonce == 0 {
		spans = []span{{0, recordSize}}
		// The caller's handle may be from an era that has ended.
		if _, err := t.config.Client.GetAttr(nfs.WithKey(ctx, 0), file.Handle); err == nil {
			era = t.era
		}
	}
	r, s := newRecord(file, c.ApplyTo(current), t.epoch().number, era), slotOf(attr.FileID)
	for _, span := range spans {
		part := func(f *directory) []byte { return f.encode(attr.FileID, r)[span.from:span.to] }
		if err := t.write(ctx, s.page, s.recordOffset()+span.from, part); err != nil {
			return err
		}
	}
	return nil
}

type span struct{ from, to int }

// spansOf lists the bytes of a record that change. The mode goes first, so that a chown
// that is cut short never leaves a setuid bit to the new owner.
func spansOf(c ownership.Change) []span {
	var spans []span
	add := func(field *uint32, from, to int) {
		switch last := len(spans) - 1; {
		case field == nil:
		case last >= 0 && spans[last].from == to:
			spans[last].from = from
		default:
			spans = append(spans, span{from, to})
		}
	}
	add(c.Mode, modeEpochAt, recordSize)
	add(c.GID, gidAt, modeEpochAt)
	add(c.UID, uidAt, gidAt)
	return spans
}
