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
	// repairsPerWalk keeps a walk short, since each takes stable writes.
	repairsPerWalk = 10_000
	// entriesPerFlush keeps a walk from filling the journal's queue.
	entriesPerFlush = 4096
)

// Survey follows one walk of the volume, and brings the entries into line with the files. That
// makes up for other clients, and for mounts that died with entries queued. It also gives a
// record to each file whose owner hangs on its name. It is not safe for concurrent use.
type Survey struct {
	table       *Table
	directory   *directory
	fresh       names.Fresh
	seen        names.Seen
	lost        []string
	repairsLeft int
	era         uint32
	probed      bool
}

// NeedsSurvey reports whether a file-level copy would be incomplete until there has been one.
func (t *Table) NeedsSurvey() bool { return t.incomplete.Load() }

// Survey begins one.
func (t *Table) Survey(ctx context.Context) (*Survey, error) {
	if err := errors.Join(t.flushNames(ctx), t.prepareJournal(ctx)); err != nil {
		return nil, err
	}
	s := &Survey{table: t, fresh: names.Fresh{Since: time.Now()}, seen: names.Seen{Began: t.clock.ServerTime()}, repairsLeft: repairsPerWalk}
	a, err := t.look(ctx, s.fresh, place{}, false)
	if s.directory, s.lost = t.directory.Load(), a.Lost; err == nil && s.directory == nil {
		err = nfs.ErrStale
	}
	if err != nil {
		return nil, err
	}
	t.noteCompleteness(a.Complete, a.Lost)
	s.era, s.probed = t.era, t.era == s.directory.era
	return s, nil
}

// Visit returns the owner of a file that was listed at that time, or fails with ErrStale if it is
// gone. listed is asked for the owner of a file that nothing is stored for, until the first survey has ended.
func (s *Survey) Visit(ctx context.Context, file ownership.File, at time.Time, listed func() (ownership.Owner, bool)) (ownership.Cached, error) {
	t, id := s.table, file.Attr.FileID
	found, err := t.find(ctx, file, t.freshSince(time.Now(), file.Attr, at))
	if err != nil {
		return ownership.Cached{}, err
	}
	if !found.recorded && found.entry.Kind == 0 && t.NeedsSurvey() {
		if o, ok := listed(); ok && o != t.epoch().show(found.Owner) {
			found.Owner, found.fields = t.epoch().store(file.Attr.Type, o), names.All
		}
	}
	if found, err = s.repair(ctx, file, found, at); err != nil {
		return ownership.Cached{}, err
	}
	if err := s.enter(ctx, file, found, s.fresh, at); err != nil {
		return ownership.Cached{}, err
	}
	return t.show(ctx, found, id, time.Now())
}

// repair leaves to the next walk what it cannot do without waiting.
func (s *Survey) repair(ctx context.Context, file ownership.File, found finding, at time.Time) (_ finding, err error) {
	t := s.table
	switch {
	case s.repairsLeft == 0:
	case found.recorded:
		s.renew(ctx, file.Entry, at)
		s.unbury(ctx, file.Entry, found, at)
	case found.byName(file.Attr.FileID) && !found.unsure && found.busyUntil <= t.clock.ServerTime():
		s.repairsLeft--
		found, _, err = t.record(ctx, file, found.Owner, found.fields)
	}
	return found, err
}

// enter writes the file's entry, unless it is right or a pod has changed the name since the walk began.
func (s *Survey) enter(ctx context.Context, file ownership.File, found finding, fresh names.Fresh, listedAt time.Time) error {
	t := s.table
	at, err := t.placeOf(ctx, file.Attr.FileID, file.At)
	if err != nil || found.unsure {
		return err
	}
	a, err := t.look(ctx, fresh, at, false)
	if err != nil {
		return err
	}
	want, has := found.entryAt(at, names.Named, s.seen.Began), a.Holder
	if file.Attr.Ctime.Nsec == 0 {
		want.Time -= want.Time % int64(time.Second) // or it would come after a pod's later changes in that second
	}
	right := a.Held && has.File == want.File && has.Type == want.Type && has.Fields == want.Fields &&
		want.With(has.Owner, has.Fields) == want.Owner
	if right {
		s.seen.Add(has)
		return nil
	}
	if fresh.Since.Before(listedAt) && nanoseconds(file.Attr.Ctime) > s.seen.Began-int64(coarsestTick) {
		return s.enter(ctx, file, found, names.Fresh{Since: listedAt}, listedAt) // it may be newer than the entries that were read
	}
	// An entry would close the intent, which is all that keeps other nodes from writing a record before the maker does.
	if slices.ContainsFunc(a.Unfinished(), func(e names.Entry) bool {
		return e.File.Nonce == found.key.Nonce && t.clock.ServerTime() < e.Time+int64(takeOverAfter)
	}) {
		s.seen.Add(want)
		return nil
	}
	if has.Kind != names.Missing && has.Time > s.seen.Began && has.Time < t.clock.ServerTime()+int64(time.Minute) {
		return nil
	}
	s.seen.Add(want)
	if t.note(want); t.journal.Queued() >= entriesPerFlush {
		return t.flushNames(ctx)
	}
	return nil
}

// renew gives a record a mark that this mount can compare. After a failure the records stay as
// good as they were.
func (s *Survey) renew(ctx context.Context, file nfs.Entry, at time.Time) {
	t, f, slot := s.table, s.directory, slotOf(file.Attr.FileID)
	there, err := t.stored(ctx, slot, t.freshSince(time.Now(), file.Attr, at))
	r := there.record
	if err != nil || !r.describes(file.Attr) || r.mark.era == f.era || file.Attr.FileID == f.rootID || t.isYoung(nanoseconds(file.Attr.Ctime)) {
		return
	}
	if !s.probed {
		s.probed, s.era = true, 0
		if root, err := t.findRoot(ctx); err == nil {
			_, s.era, _ = f.probe(ctx, root.Handle)
		}
	}
	// The file's handle is of the directory's era if it works between two uses of the directory's.
	if s.era == 0 || t.exists(ctx, file) != nil {
		return
	}
	s.repairsLeft--
	r.mark = mark{f.era, shortHash(file.Handle)}
	data := r.encode()[eraAt:uidAt]
	if err := f.write(ctx, slot, eraAt, data); err != nil {
		s.era = 0
		return
	}
	t.pages.patch(slot.page, slot.recordOffset()+eraAt, data)
}

// unbury takes back the tombstone of a file that was renamed or linked just in time. Only its handle
// shows that it has survived, and a copy does not keep that.
func (s *Survey) unbury(ctx context.Context, file nfs.Entry, found finding, at time.Time) {
	t, slot := s.table, slotOf(file.Attr.FileID)
	there, err := t.stored(ctx, slot, t.freshSince(time.Now(), file.Attr, at))
	if err == nil && there.tombstone.nonce == found.key.Nonce && t.exists(ctx, file) == nil {
		s.repairsLeft--
		_ = t.writeTombstonesOf(ctx, slot.page, map[int]tombstone{slot.index: {}})
	}
}

// Finish follows the whole walk.
func (s *Survey) Finish(ctx context.Context) error {
	t := s.table
	if err := t.flushNames(ctx); err != nil {
		return err
	}
	a, err := t.look(ctx, s.fresh, place{}, false)
	if err != nil || !s.directory.isSameAs(t.directory.Load()) {
		return err // after an import, what the walk saw is of other records
	}
	err = t.inNames(ctx, true, time.Time{}, func(ctx context.Context, dir *namesDirectory) error {
		return names.MarkComplete(ctx, t.config.Client, dir.handle, s.directory.walkAt(s.seen.Began), s.lost)
	})
	if err != nil {
		return err
	}
	t.incomplete.Store(len(a.Lost) > len(s.lost))
	if err := t.fold(ctx, nil, &s.seen); err != nil {
		return err
	}
	return t.sweep(ctx, s.seen.Began)
}
