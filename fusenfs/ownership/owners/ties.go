package owners

import (
	"context"
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/fusenfs/state"
)

// A rename or a removal can hit a file of which its node knew nothing. The times of the entries then show who came
// last, unless they fall in one tick of the server's clock. So after every change where that is a second, and
// elsewhere after a rename that has raced, a mount reads the entries of the name again once the other nodes have
// written theirs. If they leave it open who has the name, it looks, and writes that down. The next walk would
// too, but a copy may be made before that.

const (
	// mostTies bounds the memory and the work. A walk settles the rest.
	mostTies = 4096
	// tieBreak is added to the winner's time: more than a record's stampSlack, and less than a tick.
	tieBreak = int64(time.Millisecond)
	// tieSalt is that of the entries which settle one, and of no others.
	tieSalt = 1
	// mostTieFailures keeps a server that goes on failing from holding up an unmount.
	mostTieFailures = 3
	resavePause     = 50 * time.Millisecond
)

// tie is a name that this mount has changed, perhaps as another node did.
type tie struct {
	dir   nfs.Handle
	name  string
	at    place
	stamp int64
	since time.Time    // when the server's clock had reached stamp
	saved state.Record // zero while the state has no room

	failures int
}

// ties is guarded by Table.mu.
type ties struct {
	open map[tieKey]tie
	idle chan struct{} // closed once none is left or can be settled; nil while nobody works on them

	resaving bool
}

type tieKey struct {
	dir  ownership.Key
	name uint64
}

func (t *Table) suspectTie(p ownership.Place, at place, change nfs.DirChange) {
	if after := change.After; after != nil && p.Handle != "" && at.name != 0 && (after.Ctime.Nsec == 0 || p.Raced != nil && p.Raced(change)) {
		t.queueTie(tie{dir: p.Handle, name: p.Name, at: at, stamp: nanoseconds(after.Ctime)})
	}
}

// suspectMade is for a new file. Within the same second another may have had its name, and lost it to a mount
// that died before it could say so. That is far rarer than other ties, so half of the room is left to those.
func (t *Table) suspectMade(file ownership.NewFile, change nfs.DirChange) {
	if file.Hidden || change.After == nil || change.After.Ctime.Nsec != 0 || isFirstInTick(change) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.ties.open) < mostTies/2 {
		t.addTie(tie{dir: file.Dir, name: file.Name, at: place{file.Parent, names.Hash(file.Name)}, stamp: nanoseconds(change.After.Ctime)})
	}
}

func (t *Table) queueTie(suspect tie) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.addTie(suspect)
}

// addTie takes over suspect.saved, if that is set. It needs t.mu.
func (t *Table) addTie(suspect tie) {
	if t.background.Err() != nil {
		return // the state is a successor's
	}
	if t.ties.idle == nil {
		if !t.spawn(t.settleTies) {
			return
		}
		t.ties = ties{open: map[tieKey]tie{}, idle: make(chan struct{})}
	}
	key := tieKey{suspect.at.dir.Key, suspect.at.name}
	earlier, known := t.ties.open[key]
	if !known && len(t.ties.open) >= mostTies {
		suspect.saved.Free()
		return
	}
	// An older record of the name does as well, since settle finds the latest time in the entries.
	older := []state.Record{suspect.saved, earlier.saved}
	suspect.since, suspect.saved = time.Now(), t.saveTie(suspect)
	for _, record := range older {
		if suspect.saved.IsZero() {
			suspect.saved = record
		} else {
			record.Free()
		}
	}
	if t.ties.open[key] = suspect; suspect.saved.IsZero() && t.config.State != nil && !t.ties.resaving {
		t.ties.resaving = t.spawn(t.resaveTies)
	}
}

// resaveTies tries until the state has every open tie. Their calls have taken effect, so it is too late to fail those.
func (t *Table) resaveTies() {
	t.config.Log.Warn("the resumable state has no room for a name that is yet to be checked; trying again")
	for lacking := true; lacking && sleep(t.background, resavePause) == nil; {
		t.mu.Lock()
		lacking = false
		for key, suspect := range t.ties.open {
			if suspect.saved.IsZero() && !lacking {
				suspect.saved = t.saveTie(suspect)
				t.ties.open[key], lacking = suspect, suspect.saved.IsZero()
			}
		}
		t.ties.resaving = lacking
		t.mu.Unlock()
	}
}

// settleTies reads the journals once for all that are due.
func (t *Table) settleTies() {
	for idle := false; !idle; {
		stopped := sleep(t.background, namesDelay) != nil
		allDue := t.takeDueTies()
		// However slow the writes are, the node whose entries land last then sees those of all.
		if len(allDue) > 0 && t.flushNames(t.background) != nil {
			t.postponeTies(allDue)
			allDue = nil
		}
		fresh := names.Fresh{Since: time.Now()}
		for _, due := range allDue {
			again, err := t.settle(t.background, &due, fresh)
			if ignoreGone(ignoreAbsent(absentIfMissing(err))) != nil && t.background.Err() == nil {
				due.failures++
				if again = due.failures < mostTieFailures; !again {
					t.config.Log.Warn("could not tell which file has a name; the next walk does", "error", err)
				}
			}
			t.mu.Lock()
			if again {
				t.addTie(due)
			} else if t.background.Err() == nil { // or else the state is a successor's
				due.saved.Free()
			}
			t.mu.Unlock()
		}
		t.mu.Lock()
		if idle = stopped || len(t.ties.open) == 0; idle {
			close(t.ties.idle)
			t.ties = ties{}
		}
		t.mu.Unlock()
	}
}

// postponeTies lets go of those who wait for them, since the share may stay full.
func (t *Table) postponeTies(due []tie) {
	t.mu.Lock()
	defer t.mu.Unlock()
	close(t.ties.idle)
	t.ties.idle = make(chan struct{})
	for _, suspect := range due {
		t.addTie(suspect)
	}
}

func (t *Table) takeDueTies() (due []tie) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.ties.open, func(_ tieKey, suspect tie) bool {
		isDue := time.Since(suspect.since) >= coarsestTick
		if isDue {
			due = append(due, suspect)
		}
		return isDue
	})
	return due
}

// settle reports whether it must wait for a later stamp, which it has given the tie.
func (t *Table) settle(ctx context.Context, suspect *tie, fresh names.Fresh) (again bool, _ error) {
	a, err := t.look(ctx, fresh, suspect.at, false)
	rivals, _ := a.Rivals()
	cameBack := a.CameBack()
	// A maker closes its intent only with its next write.
	if rivals = slices.Concat(rivals, cameBack, a.Unfinished()); err != nil || len(rivals) < 2 && len(cameBack) == 0 {
		return false, err
	}
	// That second may not be over. And the winner must come after every entry, also those of files that have gone.
	if latest := a.Latest(); latest > suspect.stamp {
		suspect.stamp = latest
		return true, nil
	}
	file, err := t.config.Client.Lookup(ctx, suspect.dir, suspect.name)
	if err != nil {
		return false, err
	}
	// A winner's entries close its intent, which is all that speaks for a new file until its record has landed.
	if err := t.awaitPending(ctx, file.Attr.FileID); err != nil {
		return false, err
	}
	r, _, err := t.inSlot(ctx, ownership.File{Entry: file}, since(time.Now()))
	key := ownership.Key{FileID: file.Attr.FileID, Nonce: r.nonce}
	i := slices.IndexFunc(rivals, func(e names.Entry) bool { return e.File == key || e.IsIntent() && e.File.Nonce == key.Nonce })
	// While another mount's new file waits for its record, the one at its id is an earlier file's.
	awaited := slices.ContainsFunc(a.Unfinished(), func(e names.Entry) bool { return e.Marks(file.Attr) && e.File.Nonce != r.nonce })
	if err != nil || i < 0 || awaited {
		return false, err
	}
	// The winner comes back after the others. It leaves first, so that its count stays, unless another file's
	// removal has been written down as its own. All nodes write these two alike.
	left := rivals[i]
	left.Kind, left.File, left.Time, left.Salt = names.Unnamed, key, suspect.stamp, tieSalt
	back := left
	back.Kind, back.Time = names.Named, suspect.stamp+tieBreak
	if t.note(back); rivals[i].IsIntent() || a.Keeps(key) {
		t.note(left)
	}
	return false, nil
}

func (t *Table) awaitTies(ctx context.Context) {
	t.mu.Lock()
	idle := t.ties.idle
	t.mu.Unlock()
	if idle != nil {
		select {
		case <-idle:
		case <-ctx.Done():
		}
	}
}
