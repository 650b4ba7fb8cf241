package owners

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// Naming comes before a link or a rename. An owner that hangs on the old name is stored by id
// first. The new name is announced ahead of the call, so that it leads to this file if the node dies.
func (t *Table) Naming(ctx context.Context, file ownership.File, to ownership.Place) (_ ownership.Cached, _ ownership.Namer, err error) {
	id := file.Attr.FileID
	if err := t.awaitPending(ctx, id); err != nil {
		return file.Cached, nil, err
	}
	if file.Cached, err = t.Owner(ctx, file, time.Time{}); err != nil {
		return file.Cached, nil, err
	}
	var recorded bool
	if file.Cached.Key.Nonce == 0 && t.config.MaxAge > unawareFor/2 {
		// However long the cache time is, the entry must not miss an older first record.
		r, _, err := t.inSlot(ctx, file, since(time.Now().Add(-unawareFor/2)))
		if recorded = r.nonce != 0; err != nil {
			return file.Cached, nil, err
		}
	}
	if file.Cached.ByName || file.Cached.Unsure || recorded {
		found, _, err := t.record(ctx, file, names.Owner{}, 0)
		if err != nil {
			return file.Cached, nil, err
		}
		file.Cached = t.epoch().cached(found, id, time.Now())
	}
	at, err := t.placeOf(ctx, id, to)
	if err != nil {
		return file.Cached, nil, err
	}
	if at.name == 0 {
		return file.Cached, ownership.JustName, nil
	}
	if err := t.prepareJournal(ctx); err != nil {
		return file.Cached, nil, err
	}
	return file.Cached, func(call func(*nfs.FirstWrite) (nfs.DirChange, error)) error {
		change, err := t.move(t.findingOf(file).entryAt(at, names.Moving, t.clock.ServerTime()), call)
		if err == nil {
			t.suspectTie(to, at, change)
		}
		return err
	}, nil
}

func (t *Table) move(e names.Entry, call func(*nfs.FirstWrite) (nfs.DirChange, error)) (nfs.DirChange, error) {
	e.Salt = newSalt()
	t.note(e)
	var change nfs.DirChange
	var announced bool
	err := t.journal.Carry(func(write *nfs.FirstWrite) (err error) {
		change, err = call(write)
		announced = write == nil || write.Done
		return err
	})
	if failure, stopped := errors.AsType[*nfs.FirstError](err); stopped {
		if err = t.flushNames(t.background); err == nil { // to a new journal, if the last has gone
			change, err = call(nil)
		} else if !errors.Is(failure.Err, nfs.ErrStale) {
			err = failure.Err
		}
	} else if err == nil {
		t.carried()
	}
	switch _, refused := errors.AsType[nfs.Status](err); {
	case err == nil:
		e.Kind, e.Time, e.First = names.Named, t.timeOf(change), isFirstInTick(change)
	case refused || errors.Is(err, nfs.ErrUnexpected):
		e.Kind = names.Stayed
	default:
		return change, err // it may yet take effect
	}
	if t.note(e); e.Kind == names.Stayed || !announced {
		// If the mount died now, what is stored would tell a copy the opposite. The outcome stands even on a full share.
		t.hurryNames()
	}
	return change, err
}

// hurryNames writes the queued entries, but does not wait out an outage: its caller could not be killed meanwhile.
func (t *Table) hurryNames() {
	done := make(chan struct{})
	t.mu.Lock()
	started := t.spawn(func() {
		defer close(done)
		_ = t.flushNames(t.background) // the backlog tries again
	})
	t.mu.Unlock()
	if started {
		select {
		case <-done:
		case <-time.After(patience):
		}
	}
}

// isFirstInTick reports whether a change moved its directory's ctime. Only the change attribute is known from
// before, so that must be the ctime: a counter moves with every change.
func isFirstInTick(change nfs.DirChange) bool {
	after := change.After
	return change.HasBefore && after != nil && after.Change == uint64(nanoseconds(after.Ctime)) && change.Before < after.Change
}

func newSalt() uint16 { return uint16(tieSalt + 1 + rand.N(1<<16-2)) }

// Unnaming comes before a file loses a name. It writes nothing, since that must work on a full share.
func (t *Table) Unnaming(ctx context.Context, file ownership.File) (_ ownership.Cached, unnamed func(nfs.DirChange), err error) {
	var at place
	if file.Cached, err = t.Owner(ctx, file, time.Time{}); err == nil {
		at, err = t.placeOf(ctx, file.Attr.FileID, file.At)
	}
	note := t.noter(file, at, names.Unnamed)
	return file.Cached, func(change nfs.DirChange) {
		note(change)
		t.suspectTie(file.At, at, change)
	}, ignoreGone(err)
}

func (t *Table) findingOf(file ownership.File) finding {
	c := file.Cached
	found := t.nothingStored(file.Attr)
	if found.key = c.Key; c.Key.Nonce != 0 || c.ByName {
		found.Owner, found.fields = unpackEpoch(c.Generation).store(file.Attr.Type, c.Owner), names.All
	}
	return found
}

// noter returns what notes a change of names, at the time that the server gave it.
func (t *Table) noter(file ownership.File, at place, kind names.Kind) func(nfs.DirChange) {
	return func(change nfs.DirChange) {
		if at.name == 0 {
			return
		}
		e := t.findingOf(file).entryAt(at, kind, t.timeOf(change))
		if change.After == nil {
			e.Time = max(e.Time, nanoseconds(file.Attr.Ctime)) // a reckoning that lags must not put this before the file got the name
		}
		e.Salt, e.Last = newSalt(), kind == names.Unnamed && file.Attr.Type != nfs.Directory && file.Attr.Nlink == 1
		t.note(e)
	}
}

// timeOf reckons when a change that has just been answered was made, unless the server said so.
func (t *Table) timeOf(change nfs.DirChange) int64 {
	if change.After == nil {
		return t.clock.ServerTime()
	}
	return nanoseconds(change.After.Ctime)
}
