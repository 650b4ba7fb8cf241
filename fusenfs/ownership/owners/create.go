package owners

import (
	"context"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// Create makes a file with this owner. Its intent is stable before the name exists, and speaks
// for it until the record, which follows in the background, is stable too.
func (t *Table) Create(ctx context.Context, file ownership.NewFile, o ownership.Owner) (created nfs.Created, _ ownership.Cached, err error) {
	// Under an outdated epoch, the file would count as made before the last fsGroup, which widens it.
	if err := t.readEpoch(ctx, time.Now().Add(-t.config.MaxAge)); err != nil && !file.Replayed {
		return created, ownership.Cached{}, err
	}
	e, mode := t.epoch(), RealMode(file.Type, o.Mode)
	intent := intentOf(file, e.store(file.Type, o))
	var deadline time.Time
	sent := t.clock.Now()
	if file.Hidden {
		deadline = time.Now().Add(mayWriteFor)
		created, err = file.Make(ctx, t.config.Client, mode)
		intent.Kind = 0
	} else {
		created, deadline, err = t.announce(ctx, file, mode, &intent)
	}
	if err != nil {
		return created, ownership.Cached{}, err
	}
	if file.Replayed {
		deadline = time.Time{} // the file may be old by now
	} else {
		t.clock.SawFresh(created.Attr.Ctime, t.clock.Answered(sent))
	}
	if intent.Time != 0 && !deadline.IsZero() {
		// Others count from the intent's time, so the maker has less if its reckoning of the server's clock was behind.
		deadline = deadline.Add(-time.Duration(max(nanoseconds(created.Attr.Mtime)-intent.Time, 0)))
	}
	r := newRecord(created.Entry, intent.Owner, t.era)
	r.nonce = intent.File.Nonce
	awaitsWrite := file.Type == nfs.Regular && !file.Replayed && !file.Hidden && file.Maker == ownership.Server
	cached, err := t.give(created.Entry, r, intent, deadline, awaitsWrite && !t.config.Client.Info().StepsApart())
	if err == nil {
		t.suspectMade(file, created.Dir)
	}
	cached.Unsure = file.Replayed
	return created, cached, err
}

// intentOf takes the record's nonce from what the request itself fixes, so that a replay has the same. With
// another, it would take the first run's record for an earlier file's, and write over a chown made since.
// The owner will not do, since an fsGroup or a change of the directory can come between the two runs.
func intentOf(file ownership.NewFile, o names.Owner) names.Entry {
	mark := time.Now().UnixNano()
	if atime := file.Set.Atime; atime != nil {
		mark = nanoseconds(atime.Time)
	}
	name, asked := names.Hash(file.Name), names.Owner{Owner: file.Asked, Type: file.Type}
	nonce := uint32(names.Hash(string(asked.Append(order.AppendUint64(order.AppendUint64([]byte(file.Dir), name), uint64(mark))))))
	return names.Entry{
		Kind: names.Intent, Dir: file.Parent.Key, Name: name, Owner: o, Fields: names.All,
		File: ownership.Key{FileID: uint64(mark), Nonce: markedNonce(max(nonce, 1), false)},
	}
}

// announce makes the file behind its intent, and returns until when its record may be sent.
func (t *Table) announce(ctx context.Context, file ownership.NewFile, mode uint32, intent *names.Entry) (created nfs.Created, deadline time.Time, err error) {
	var failure *nfs.FirstError
	for attempt := 0; attempt == 0 || attempt < 3 && failure != nil && errors.Is(failure.Err, nfs.ErrStale); attempt++ {
		if err = t.prepareJournal(ctx); err != nil {
			failure = &nfs.FirstError{Err: err}
			break
		}
		if attempt == 0 {
			deadline, intent.Time = time.Now().Add(mayWriteFor), t.clock.ServerTime()
			if !file.FreeAt.IsZero() {
				intent.SawFree(time.Since(file.FreeAt))
			}
			t.journal.Append(*intent)
		}
		err = t.journal.Carry(func(write *nfs.FirstWrite) (err error) {
			created, err = file.Make(nfs.WithPiggyback(ctx, nfs.Piggyback{First: write}), t.config.Client, mode)
			return err
		})
		failure, _ = errors.AsType[*nfs.FirstError](err)
	}
	if failure != nil {
		err = failure.Err
		// A first run that has made the file has also written its intent.
		if file.Replayed && t.isTaken(ctx, file) {
			created, err = file.Make(ctx, t.config.Client, mode)
		}
	}
	if _, refused := errors.AsType[nfs.Status](err); refused && intent.Time != 0 {
		withdrawn := *intent
		withdrawn.Kind = names.Withdrawn
		t.note(withdrawn)
	} else if err == nil {
		t.carried()
	}
	return created, deadline, err
}

func (t *Table) isTaken(ctx context.Context, file ownership.NewFile) bool {
	_, err := t.config.Client.Lookup(nfs.WithKey(ctx, 0), file.Dir, file.Name)
	return err == nil
}

// Give stores the owner of a file that the caller has made where no pod can see it yet.
// Flush must follow.
func (t *Table) Give(ctx context.Context, file nfs.Entry, dir ownership.Key, name string, o ownership.Owner) (ownership.Cached, error) {
	r := newRecord(file, t.epoch().store(file.Attr.Type, o), t.era)
	at := names.Entry{Kind: names.Intent, Dir: dir, Name: names.Hash(name), Owner: r.Owner, Fields: names.All}
	cached, err := t.give(file, r, at, time.Now().Add(mayWriteFor), false)
	if err == nil {
		err = t.awaitPending(ctx, file.Attr.FileID)
	}
	if err == nil && t.journal.Queued() >= entriesPerFlush {
		err = t.flushNames(ctx)
	}
	return cached, err
}

// Linked notes a further name of a file that went through Give.
func (t *Table) Linked(file ownership.File, dir ownership.Key, name string) {
	t.noter(file, place{ownership.Cached{Key: dir}, names.Hash(name)}, names.Named)(nfs.DirChange{})
}

// madeAt returns when a new file got its name. Its attributes may have been read only after another node's
// rename has replaced it, which moves the ctime and leaves the mtime. A file from Give may have any mtime.
func madeAt(attr nfs.Attr, intent names.Entry) int64 {
	if intent.Time == 0 {
		return nanoseconds(attr.Ctime)
	}
	return min(nanoseconds(attr.Ctime), max(nanoseconds(attr.Mtime), intent.Time))
}

// give writes r in the background, and then the entry that closes the intent, if that has a Kind.
// If awaitsWrite, r first waits for a write to carry it.
func (t *Table) give(file nfs.Entry, r record, intent names.Entry, deadline time.Time, awaitsWrite bool) (ownership.Cached, error) {
	if t.config.ReadOnly {
		return ownership.Cached{}, nfs.ErrROFS
	}
	found := r.finding(file.Attr.FileID)
	p := &pendingRecord{file: file, record: r, deadline: deadline}
	if intent.Kind != 0 {
		p.named = intent
		p.named.Kind, p.named.File, p.named.Time, p.named.Salt = names.Named, found.key, madeAt(file.Attr, intent), 0
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.savePending(p); err != nil {
		return ownership.Cached{}, err
	}
	if awaitsWrite && t.pending[file.Attr.FileID] == nil {
		t.hold(p)
	}
	t.addPending(p)
	return t.epoch().cached(found, file.Attr.FileID, time.Now()), nil
}
