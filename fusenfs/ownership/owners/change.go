package owners

import (
	"context"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Set stores a chown or chmod, and returns the new owner once it is stable. The caller then
// moves the file's ctime, which makes other nodes look, unless file.FollowUp has done that.
//
// It writes only the fields that change, so that changes on several nodes all hold. A file with
// no record is given one first, in the same write if no other node comes between.
func (t *Table) Set(ctx context.Context, file ownership.File, c ownership.Change) (ownership.Cached, error) {
	ctx, id := interrupt.With(ctx, nil), file.Attr.FileID
	done, err := t.changing.take(ctx, t.config.Client, id)
	if err != nil {
		return file.Cached, err
	}
	defer done()
	if err := t.readEpoch(ctx, time.Now().Add(-t.config.MaxAge)); err != nil {
		return file.Cached, err
	}
	e := t.epoch()
	to := e.store(file.Attr.Type, c.ApplyTo(ownership.Owner{}))
	fields := fieldsOf(c)
	found, wrote, err := t.record(ctx, file, to, fields)
	if err != nil || wrote {
		return e.cached(found, id, time.Now()), err
	}
	found.Owner = found.With(to, fields)
	var sent bool
	spans := spansOf(c)
	for i, span := range spans {
		var followUp *nfs.FollowUp
		if i == len(spans)-1 {
			followUp = file.FollowUp
		}
		for err = rpc.ErrVetoed; errors.Is(err, rpc.ErrVetoed); {
			if err = t.checkFirst(ctx, file.Entry); err == nil {
				err = t.writeOnceWith(ctx, file.Entry, record{Owner: to}, span, time.Time{}, followUp)
				sent = sent || !errors.Is(err, nfs.ErrStale)
			}
		}
		if sent && errors.Is(err, nfs.ErrStale) && t.mayHaveLanded(ctx, found, to, fields) {
			break
		} else if err != nil {
			return file.Cached, err
		}
	}
	t.note(names.Change(found.key, to, fields, t.timeOfChange()))
	// The other fields must not go back behind what an open has read meanwhile. This costs a call only if
	// that has shown the page to be outdated.
	if there, err := t.stored(ctx, slotOf(id), freshness{}); err == nil && there.record.nonce == found.key.Nonce {
		found.Owner = there.record.Owner
	}
	return t.epoch().cached(found, id, time.Now()), nil
}

// timeOfChange is later than that of this mount's last. The reckoning alone goes back with each whole-second stamp.
func (t *Table) timeOfChange() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := t.clock.ServerTime()
	if t.changedAt-now < int64(coarsestTick) { // or else the server's clock has been set back
		now = max(now, t.changedAt+1)
	}
	t.changedAt = now
	return now
}

// mayHaveLanded is for a file that has gone after a write with no answer. Others may have seen the change, which
// then counts as made just before the removal. NFSv3 has found the file there before the write, and NFSv4 has not.
func (t *Table) mayHaveLanded(ctx context.Context, changed finding, to names.Owner, fields names.Fields) bool {
	if t.config.Client.Info().Version == options.V3 {
		return true
	}
	there, err := t.stored(ctx, slotOf(changed.key.FileID), since(time.Now()))
	r := there.record
	return err == nil && (r.nonce != changed.key.Nonce || r.With(to, fields) == r.Owner) // the next file's record may hide it
}

// Missed follows a Set of a file that has gone. It may have gone just before the write, which then
// changed the record of the next file with its id. That record is withdrawn, so that the file is
// found by its name, with the owner that the entries give it.
func (t *Table) Missed(ctx context.Context, stored ownership.Cached, c ownership.Change) {
	s := slotOf(stored.Key.FileID)
	there, err := t.stored(ctx, s, since(time.Now()))
	if r := there.record; err != nil || r.nonce == 0 || r.nonce == stored.Key.Nonce || c.ApplyTo(r.Owner.Owner) != r.Owner.Owner {
		return
	}
	if err := t.writeOnce(ctx, nfs.Entry{Attr: nfs.Attr{FileID: stored.Key.FileID}}, record{}, span{nonceAt, stampAt}, time.Time{}); err != nil {
		t.config.Log.Warn("a chown or chmod of a file that was just removed may have changed the next one with its id", "fileID", stored.Key.FileID, "error", err)
	}
}

func fieldsOf(c ownership.Change) (fields names.Fields) {
	for field, value := range map[names.Fields]*uint32{names.UID: c.UID, names.GID: c.GID, names.Mode: c.Mode} {
		if value != nil {
			fields |= field
		}
	}
	return fields
}

type span struct{ from, to int }

var wholeRecord = span{0, recordSize}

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

// checkFirst comes before writeOnce on NFSv3, where that cannot check the file in the same call.
func (t *Table) checkFirst(ctx context.Context, file nfs.Entry) error {
	if t.config.Client.Info().Version != options.V3 {
		return nil
	}
	return t.exists(ctx, file)
}

// writeOnce writes part of a file's record, unless the file is gone. It fails with rpc.ErrVetoed
// where the write would have to be sent again, or after deadline unless that is zero: by then the
// slot may hold what must not be overwritten.
func (t *Table) writeOnce(ctx context.Context, file nfs.Entry, r record, part span, deadline time.Time) error {
	return t.writeOnceWith(ctx, file, r, part, deadline, nil)
}

func (t *Table) writeOnceWith(ctx context.Context, file nfs.Entry, r record, part span, deadline time.Time, followUp *nfs.FollowUp) error {
	s := slotOf(file.Attr.FileID)
	var data []byte
	err := t.inDirectory(ctx, true, func(ctx context.Context, f *directory) error {
		at := f.layout.locate(s)
		table, err := f.table(ctx, at.table, true)
		if err != nil {
			return err
		}
		sends := 0
		ctx, stop := rpc.WithVeto(ctx, func() bool {
			sends++
			return sends > 1 || !deadline.IsZero() && time.Now().After(deadline)
		})
		defer stop()
		if file.Handle != "" {
			exists := nfs.Expectation{File: file.Handle, FileID: file.Attr.FileID, IfFree: true}
			ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: []nfs.Expectation{exists}, FollowUp: followUp})
		}
		data = f.encode(file.Attr.FileID, r)[part.from:part.to]
		sent := t.clock.Now()
		written, err := f.client.Write(ctx, nfs.File{Handle: table}, nfs.Write{Offset: at.record + uint64(part.from), Data: data, Stable: true})
		if written.Attr != nil {
			t.clock.SawFresh(written.Attr.Ctime, t.clock.Answered(sent))
		}
		return err
	})
	if err == nil {
		t.pages.patch(s.page, s.recordOffset()+part.from, data)
		return nil
	}
	if t.pages.forget(s.page); errors.Is(err, nfs.ErrUnexpected) {
		return nfs.ErrStale
	}
	return err
}
