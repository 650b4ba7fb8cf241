package owners

import (
	"context"
	"errors"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

const (
	// patience is how long a new file's record is waited for. A maker that lives takes one round
	// trip, and its journal is at most a second behind.
	patience = 2 * time.Second
	// longestPause is between two looks at what another node is doing.
	longestPause = 250 * time.Millisecond
)

// place is an ownership.Place as entries have it. Its name is zero if it is not known.
type place struct {
	dir  ownership.Cached
	name uint64
}

func (t *Table) placeOf(ctx context.Context, fileID uint64, at ownership.Place) (p place, err error) {
	if t.isRoot(fileID) {
		return place{name: names.RootName}, nil
	}
	if at.Dir == nil {
		return p, nil
	}
	if p.dir, err = at.Dir(ctx); err == nil {
		p.name = names.Hash(at.Name)
	} else if errors.Is(err, nfs.ErrStale) {
		err = nil
	}
	return p, err
}

// look returns errAbsent if the volume has no names.
func (t *Table) look(ctx context.Context, fresh names.Fresh, at place, former bool) (a names.Answer, err error) {
	err = t.inNames(ctx, false, fresh.Since, func(ctx context.Context, dir *namesDirectory) (err error) {
		a, err = dir.index.Look(ctx, fresh, at.dir.Key, at.name, former)
		return err
	})
	return a, err
}

func (t *Table) isYoung(stamp int64) bool {
	return t.clock.ServerTime() < stamp+int64(patience+coarsestTick)
}

// seek finds the owner of a file that has no record, or only r, which may be an earlier file's.
// The file was seen by the time seen. Its maker's intent was stable before that.
func (t *Table) seek(ctx context.Context, file ownership.File, seen time.Time, r record) (finding, error) {
	id, ctime, now := file.Attr.FileID, nanoseconds(file.Attr.Ctime), time.Now()
	if seen.IsZero() {
		seen = now
	}
	fresh, giveUp := names.Fresh{Since: seen, Ctime: ctime}, now.Add(patience)
	if r.nonce != 0 && !t.isYoung(ctime) {
		if a, err := t.look(ctx, fresh, place{}, false); !slices.ContainsFunc(a.Open, func(e names.Entry) bool {
			return e.Type == file.Attr.Type && e.File.Nonce != r.nonce && ctime > e.Time-int64(coarsestTick)
		}) {
			return r.finding(id), ignoreAbsent(err)
		}
	}
	at, err := t.placeOf(ctx, id, file.At)
	if err != nil {
		return finding{}, err
	}
	var awaited []names.Entry
	for pause := time.Duration(0); ; {
		a, err := t.look(ctx, fresh, at, true)
		if errors.Is(err, errAbsent) {
			return t.conclude(ctx, file, at, names.Answer{}, r)
		} else if err != nil {
			return finding{}, err
		}
		// Most files with no record were there before, and an old answer will do for them.
		key := ownership.Key{FileID: id, Nonce: r.nonce}
		if a.Holder.File == key && (a.Held || a.Holder.Kind == names.Missing) && len(a.Intents) == 0 {
			return t.conclude(ctx, file, at, a, r)
		}
		if fresh.Ctime != 0 {
			fresh.Ctime = 0
			continue
		}

		young := t.isYoung(ctime)
		wasStored := a.Held && a.Holder.File.FileID == id && a.Holder.File.Nonce != 0
		if young || wasStored {
			var sure bool
			r, sure, err = t.inSlot(ctx, file, since(a.Read))
			if sure || err != nil || r.wasJustMadeFor(file.Attr, a) {
				return r.finding(id), err
			}
		}
		// The file may have been renamed already, so any create that was under way can be its own.
		first := pause == 0
		awaited = slices.DeleteFunc(slices.Clone(a.Open), func(e names.Entry) bool {
			return e.Type != file.Attr.Type || !t.isYoung(e.Time) || !first && !slices.Contains(awaited, e)
		})
		// If a record was stored and is gone, the journal of a chown since may still be on its way.
		if !young || time.Now().After(giveUp) || len(awaited) == 0 && (!wasStored || r.nonce != 0) {
			return t.conclude(ctx, file, at, a, r)
		}
		pause = min(2*pause+time.Millisecond, longestPause)
		if err := sleep(ctx, pause); err != nil {
			return finding{}, err
		}
		fresh.Since = time.Now()
	}
}

// wasJustMadeFor reports whether r is the record of an open intent, and the file has no other's birthmark. An
// intent is closed only with its mount's next write, by when its file may have gone and left its id to this one.
// A symlink has no birthmark. But no file is renamed before it has a record, so its intent is for this name.
func (r record) wasJustMadeFor(attr nfs.Attr, a names.Answer) bool {
	rival := func(e names.Entry) bool {
		return e.File.Nonce != r.nonce && (e.Marks(attr) || e.Type == nfs.Symlink && attr.Type == nfs.Symlink && slices.Contains(a.Intents, e))
	}
	return r.isOfOneOf(a.Open) && !slices.ContainsFunc(a.Open, rival)
}

func (r record) isOfOneOf(intents []names.Entry) bool {
	return r.nonce != 0 && slices.ContainsFunc(intents, func(e names.Entry) bool { return e.File.Nonce == r.nonce })
}

func ignoreAbsent(err error) error {
	if errors.Is(err, errAbsent) {
		return nil
	}
	return err
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// conclude chooses between r and what the entries say.
func (t *Table) conclude(ctx context.Context, file ownership.File, at place, a names.Answer, r record) (finding, error) {
	attr := file.Attr
	e, evidence := a.Match(attr, r.nonce != 0)
	if i := slices.IndexFunc(a.Open, func(e names.Entry) bool { return e.Marks(attr) }); i >= 0 {
		e, evidence = a.Open[i], names.Birthmark
	}
	// The name may be one that the file has lost, so only the file itself can speak against a record.
	// Whoever finishes a maker's work stamps the record well after the intent.
	// A symlink of the record's own tick is new, unless that record's file may just have won this name or moved on from it.
	sameTick := attr.Type == nfs.Symlink && e.Kind == names.Intent && !r.isOfOneOf(a.Unfinished()) &&
		!a.MovedOn(ownership.Key{FileID: attr.FileID, Nonce: r.nonce})
	isNew := evidence == names.Birthmark || names.IsUntouched(attr) && (r.stamp < nanoseconds(attr.Ctime) || sameTick)
	if r.nonce != 0 && (!e.IsIntent() || !isNew || e.File.Nonce == r.nonce || r.stamp > e.Time+int64(takeOverAfter/2)) {
		return r.finding(attr.FileID), nil
	}
	if evidence == names.None && a.Held {
		// A file that has gone must not pass for one from outside, and take the name from its holder.
		if err := t.exists(ctx, file.Entry); err != nil {
			return finding{}, err
		}
	}
	if evidence == names.None {
		if found, ok, err := t.storedByServersID(ctx, file.Entry); ok || err != nil {
			return found, err
		}
		return t.unknown(file, at, a), nil
	}
	owner, err := t.latestOwner(ctx, e, attr.FileID)
	found := t.fromEntry(attr, e, owner, evidence)
	found.sought = !found.unsure && (e.Kind != names.Missing || !t.isYoung(e.Time))
	switch meant, unfinished := a.MakerIsSilent(e.File); {
	case unfinished && e.File.FileID == attr.FileID:
		found.busyUntil = meant + int64(takeOverAfter+coarsestTick)
	case e.Kind == names.Intent:
		for _, open := range append(a.Intents, e) {
			found.busyUntil = max(found.busyUntil, open.Time+int64(takeOverAfter))
		}
	case t.Owns(attr) && !e.IsIntent():
		found.busyUntil = min(e.Time, nanoseconds(attr.Ctime)) + int64(patience)
	}
	return found, err
}

func (t *Table) fromEntry(attr nfs.Attr, e names.Entry, owner names.Owner, evidence names.Evidence) finding {
	found := t.nothingStored(attr)
	found.Owner, found.fields, found.entry = found.With(owner, e.Fields), e.Fields, e
	switch {
	case evidence == names.Disputed:
		// Closed to all but root, in an epoch that the present fsGroup does not widen.
		found.Owner, found.unsure = t.epoch().store(attr.Type, ownership.Owner{}), true
	case e.IsIntent():
		found.key.Nonce = e.File.Nonce
	case e.Fields == names.All || attr.Type == nfs.Directory:
		found.key = e.File
	}
	return found
}

// latestOwner prefers the entry's record, if that is still in its slot: a chown is there before it is in a journal.
func (t *Table) latestOwner(ctx context.Context, e names.Entry, fileID uint64) (owner names.Owner, err error) {
	if e.File.Nonce == 0 {
		return e.Owner, nil
	}
	if e.IsIntent() { // the file may have had its record and a chown, and then lost that record to a late one
		e.Kind, e.File.FileID = names.Named, fileID
	}
	there, err := t.stored(ctx, slotOf(e.File.FileID), since(time.Now().Add(-t.config.MaxAge)))
	if err != nil || there.record.nonce == e.File.Nonce {
		return there.record.Owner, err
	}
	err = t.inNames(ctx, false, time.Time{}, func(ctx context.Context, dir *namesDirectory) (err error) {
		owner, err = dir.index.OwnerOf(ctx, e)
		return err
	})
	return owner, err
}

// unknown is for a file of which no entry speaks. If all files had one, it has come from outside since.
func (t *Table) unknown(file ownership.File, at place, a names.Answer) finding {
	attr, c := file.Attr, file.Cached
	found := t.nothingStored(attr)
	if at.name == 0 && c.ByName {
		found.Owner, found.key, found.fields = unpackEpoch(c.Generation).store(attr.Type, c.Owner), c.Key, names.All
	}
	found.sought = at.name != 0 && !t.isYoung(nanoseconds(attr.Ctime))
	if t.Owns(attr) {
		found.busyUntil = nanoseconds(attr.Ctime) + int64(patience) // a mount of release 0.1.0 writes no intents
	}
	if at.name == 0 || !a.Complete {
		return found
	}
	found = t.inherit(found, attr, at.dir)
	found.unsure = t.isYoung(nanoseconds(attr.Ctime))
	found.sought = !found.unsure
	// The entry keeps a later chown of the directory from changing the file. As Missing, it
	// gives way to any that is still on its way from another node.
	kind := names.Missing
	if a.Holder.Kind != 0 {
		kind = names.Named
	}
	t.note(found.entryAt(at, kind, t.clock.ServerTime()))
	return found
}

// inherit gives a new file from outside its directory's owner and group, if it is the server identity's.
func (t *Table) inherit(found finding, attr nfs.Attr, dir ownership.Cached) finding {
	if shown := t.epoch().show(found.Owner); t.Owns(attr) && (shown.UID != dir.UID || shown.GID != dir.GID) {
		found.fields = names.UID | names.GID
		found.Owner = found.With(unpackEpoch(dir.Generation).store(attr.Type, dir.Owner), found.fields)
	}
	return found
}

func (f finding) entryAt(at place, kind names.Kind, time int64) names.Entry {
	return names.Entry{Kind: kind, Dir: at.dir.Key, Name: at.name, File: f.key, Owner: f.Owner, Fields: f.fields, Time: time}
}
