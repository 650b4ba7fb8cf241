package owners

import (
	"context"
	"errors"
	"fmt"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/fusenfs/rpc"
)

// A whole record that lands late would undo a chown, and NFS has no conditional write. So only one
// party at a time may write a file's first record: its maker, and after that the holder of its lock.
// Each must send within mayWriteFor, and only once on a connection. The next waits until that write has either
// landed or died with its connection, which rpc bounds at 30 s.
const (
	mayWriteFor   = takeOverAfter - 35*time.Second
	takeOverAfter = names.TakeOverAfter
)

// record makes sure that the file has a record. If it writes one, that has some fields from to.
func (t *Table) record(ctx context.Context, file ownership.File, to names.Owner, fields names.Fields) (found finding, wrote bool, err error) {
	if t.config.ReadOnly {
		return found, false, nfs.ErrROFS
	}
	if err := t.awaitPending(ctx, file.Attr.FileID); err != nil {
		return found, false, err
	}
	bare := file.Cached.Sought && !file.Cached.ByName
	file.Cached.Sought = false // for its entry
	if found, err = t.find(ctx, file, t.freshSince(time.Now(), file.Attr, time.Time{})); err != nil || found.recorded {
		return found, false, err
	}
	if e := found.entry; bare && found.entry.File != (ownership.Key{FileID: file.Attr.FileID}) {
		// It is known to have no stored owner, so what its name says now is of another file.
		if found = t.nothingStored(file.Attr); e.Kind != 0 {
			file.At = ownership.Place{}
		}
	}
	// This also learns the server's time.
	if err := t.prepareJournal(ctx); err != nil {
		return found, false, err
	}
	giveUp := time.Now().Add(takeOverAfter)
	for pause := time.Millisecond; t.clock.ServerTime() < found.busyUntil && time.Now().Before(giveUp); pause = min(2*pause, longestPause) {
		if err := sleep(ctx, pause); err != nil {
			return found, false, err
		}
		if now, err := t.recordedSince(ctx, file, found); err != nil || now.recorded {
			return now, false, err
		}
	}
	at, err := t.placeOf(ctx, file.Attr.FileID, file.At)
	if err != nil {
		return found, false, err
	}
	r := newRecord(file.Entry, t.epoch().store(file.Attr.Type, t.epoch().show(found.Owner)).With(to, fields), t.era)
	r.nonce = markedNonce(r.nonce, found.key == ownership.Key{FileID: file.Attr.FileID})
	if found.entry.IsIntent() {
		r.stamp = max(r.stamp, t.clock.ServerTime()|stampSlack) // tells the maker's record from this one
	}
	now := r.finding(file.Attr.FileID)
	if err := t.keepEntries(ctx, file.Attr, found, now); err != nil {
		return found, false, err
	}
	err = t.writeFirst(ctx, file.Entry, r, file.FollowUp, func() (bool, error) {
		there, err := t.recordedSince(ctx, file, found)
		switch {
		case there.recorded:
			now = there
		case err != nil:
		default:
			err = t.checkFirst(ctx, file.Entry)
		}
		return there.recorded, err
	})
	if wrote = err == nil && now.key.Nonce == r.nonce; wrote {
		t.noteRecorded(ctx, file, found, now, at)
		t.withdrawIfLate(ctx, file.Entry, r)
	}
	return now, wrote, err
}

// recordedSince reads the slot afresh. An earlier file's record that was passed over stays so.
func (t *Table) recordedSince(ctx context.Context, file ownership.File, before finding) (finding, error) {
	r, sure, err := t.inSlot(ctx, file, since(time.Now()))
	e := before.entry
	if sure || r.nonce != 0 && (!e.IsIntent() || r.nonce == e.File.Nonce || r.stamp > e.Time+int64(takeOverAfter/2)) {
		return r.finding(file.Attr.FileID), nil
	}
	return finding{}, err
}

// keepEntries ties older entries to the key that a file is about to get: those in a directory that had another,
// those with its former nonce, and those of the file's own names from when it had none, which no node can list.
func (t *Table) keepEntries(ctx context.Context, attr nfs.Attr, before, now finding) error {
	bare, isDir := before.key == ownership.Key{FileID: now.key.FileID}, now.Type == nfs.Directory
	rekeyed := !bare && before.key.FileID == now.key.FileID // from its intent's nonce, or that of a record that was withdrawn
	if bare || isDir || rekeyed {
		alias := names.Alias(now.key, before.key, t.clock.ServerTime())
		alias.Last = bare && (isDir || attr.Nlink == 1)
		t.note(alias)
	}
	if isDir && !bare {
		return t.flushNames(ctx)
	} else if !isDir && (bare && attr.Nlink > 1 || rekeyed) {
		_ = t.flushNames(ctx) // on a full share the chown must still work
	}
	return nil
}

func (t *Table) noteRecorded(ctx context.Context, file ownership.File, before, now finding, at place) {
	if e := before.entry; e.IsIntent() {
		e.Kind, e.File.FileID = names.Unnamed, now.key.FileID // closes it
		t.note(e)
	}
	if at.name == 0 {
		return
	}
	// The file may have lost the name by now, and must not take it back from the next.
	e, when := before.entry, max(t.clock.ServerTime(), before.entry.Time+1)
	if own := e.File.FileID == now.key.FileID; own && e.Kind == names.Unnamed {
		if held, _ := t.hasName(ctx, file); !held {
			when = e.Time - 1
		} else if file.Attr.Ctime.Nsec == 0 { // the loss was that of an earlier file with its id
			when -= when % int64(time.Second)
		}
	} else if own && e.Kind == names.Moving {
		if held, _ := t.hasName(ctx, file); !held {
			when = e.Time - int64(coarsestTick) // the server's stamps of the move and of what follows can be that much earlier
		} else if file.Attr.Ctime.Nsec == 0 {
			when -= when % int64(time.Second) // or it would come after later changes in this second
		}
	} else if own && !e.IsIntent() {
		when = e.Time + 1
	} else if e.IsIntent() {
		if held, known := t.hasName(ctx, file); known && !held { // lost in the long wait for its maker
			return
		}
	}
	t.note(now.entryAt(at, names.Named, when))
}

// hasName looks whether a file still has the name file.At.
func (t *Table) hasName(ctx context.Context, file ownership.File) (held, known bool) {
	if file.At.Handle == "" {
		return false, false
	}
	there, err := t.config.Client.Lookup(nfs.WithKey(ctx, 0), file.At.Handle, file.At.Name)
	return err == nil && there.Attr.FileID == file.Attr.FileID, err == nil || errors.Is(err, nfs.ErrNoEnt)
}

// writeFirst writes r under the file's lock, unless look finds a record there. Whatever it finds is made stable.
func (t *Table) writeFirst(ctx context.Context, file nfs.Entry, r record, followUp *nfs.FollowUp, look func() (bool, error)) error {
	l := recordLock{table: t, fileID: file.Attr.FileID}
	for pause := time.Millisecond; ; pause = min(2*pause, longestPause) {
		held, err := l.try(ctx)
		if err != nil {
			return err
		}
		there, err := look()
		switch {
		case err != nil:
		case there:
			err = t.commitSlot(ctx, slotOf(l.fileID))
		case held:
			err = t.writeOnceWith(ctx, file, r, wholeRecord, l.deadline, followUp)
		default:
			err = rpc.ErrVetoed
		}
		if !errors.Is(err, rpc.ErrVetoed) {
			l.release(ctx, err)
			return err
		}
		if pause == time.Millisecond {
			// This learns the server's time. Without it, each new process would wait out a lock that is long dead.
			_ = t.prepareJournal(ctx)
		}
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
}

// withdrawIfLate follows the write of a file's first record. On NFSv3 that can land after the file has
// gone, on the record of the next with its id, and where handles cannot be compared no reader could
// tell. With the slot empty, that file is found by its name.
func (t *Table) withdrawIfLate(ctx context.Context, file nfs.Entry, r record) {
	if r.mark.era != 0 || file.Handle == "" || !errors.Is(t.checkFirst(ctx, file), nfs.ErrStale) {
		return
	}
	id := file.Attr.FileID
	there, err := t.stored(ctx, slotOf(id), since(time.Now()))
	if err == nil && there.record.nonce == r.nonce {
		err = t.writeOnce(ctx, nfs.Entry{Attr: nfs.Attr{FileID: id}}, record{}, span{nonceAt, stampAt}, time.Time{})
	}
	if err != nil && ctx.Err() == nil {
		t.config.Log.Warn("the record of a file that was just removed may pass for that of the next one with its id", "fileID", id, "error", err)
	}
}

// recordLock is a directory, which only one node can make. One that is left over is never broken,
// since two nodes might each do that. The lock with the next number takes its place.
type recordLock struct {
	table    *Table
	fileID   uint64
	number   int
	deadline time.Time // zero unless we made it
}

func (l *recordLock) name(number int) string {
	return fmt.Sprintf("%s%x.%d", names.LockPrefix, l.fileID, number)
}

func (l *recordLock) try(ctx context.Context) (held bool, err error) {
	if time.Now().Before(l.deadline) {
		return true, nil
	}
	t := l.table
	l.deadline, l.number = time.Time{}, 0
	err = t.inNames(ctx, true, time.Time{}, func(ctx context.Context, dir *namesDirectory) error {
		for ; ; l.number++ {
			deadline, sent := time.Now().Add(mayWriteFor), t.clock.Now()
			made, err := t.config.Client.Make(ctx, dir.handle, l.name(l.number), nfs.Object{Type: nfs.Directory, Set: nfs.SetAttr{Mode: new(uint32(0o755))}})
			if err == nil {
				l.deadline = deadline
				t.clock.SawFresh(made.Attr.Ctime, t.clock.Answered(sent))
			}
			if !errors.Is(err, nfs.ErrExist) {
				return err
			}
			other, err := t.config.Client.Lookup(ctx, dir.handle, l.name(l.number))
			if errors.Is(err, nfs.ErrNoEnt) {
				return nil
			} else if err != nil {
				return err
			}
			t.clock.Saw(other.Attr.Ctime, t.clock.Now())
			if t.clock.ServerTime() < nanoseconds(other.Attr.Ctime)+int64(takeOverAfter) {
				return nil
			}
		}
	})
	return time.Now().Before(l.deadline), err
}

// release follows a write with this outcome. Once there is a record no lock matters any more.
// Until then a lock must stay if a write under it may be on its way, or another may have taken its place.
func (l *recordLock) release(ctx context.Context, outcome error) {
	_, refused := errors.AsType[nfs.Status](outcome)
	first := 0
	switch {
	case l.deadline.IsZero(), outcome != nil && !refused:
		return
	case refused:
		var stop context.CancelFunc
		ctx, stop = rpc.WithVeto(ctx, func() bool { return time.Now().After(l.deadline) })
		defer stop()
		first = l.number
	}
	// A walk clears away what stays.
	_ = l.table.inNames(ctx, true, time.Time{}, func(ctx context.Context, dir *namesDirectory) error {
		for number := first; number <= l.number; number++ {
			_, _ = l.table.config.Client.RemoveDir(ctx, dir.handle, l.name(number))
		}
		return nil
	})
}
