package owners

import (
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// Former reads owners that were stored for the files of which a volume is a copy. It follows the
// names down from the root, each of which leads to a former file id and so to a record. It writes
// nothing, and is safe for concurrent use.
type Former struct {
	formerTables
	table    *Table // for its identity and epoch
	listing  names.Listing
	index    *names.Index // nil if there are no names
	lastWalk int64        // zero if none has ended, or the header is gone
	missing  string       // names a part of the tables that is gone
	// dirIDs has the ids of directories with no record, by nonce. Their intents cannot tell.
	dirIDs  map[uint32]uint64
	roots   []lead
	named   []bool // of each record: an entry has its nonce
	wasBare []bool // of each record: its file had none at first, so entries with no nonce speak of it
	// oneNameAt has when those of them were written whose file had no other name then.
	oneNameAt map[int]int64
	// recordedAt has, for those of them with a tombstone, when they were written.
	recordedAt map[int]int64
	// takenOver has the records that were written in place of a maker's, by the nonce of its intent.
	takenOver map[uint32]int

	resumed atomic.Bool

	mu      sync.Mutex
	movers  map[ownership.Key]uint64 // the files of open moves; once met, with their ids in the copy
	taken   []bool                   // of each record: a name has led to it
	claims  []uint64                 // of each record: the copy's file that an entry with its nonce has led to
	used    names.Seen
	newKeys map[ownership.Key]ownership.Key // of directories
	// A copy over a volume that was restored before leaves the entries of both stores. twins has
	// a directory's keys in the others.
	twins     map[ownership.Key][]ownership.Key
	unplaced  map[uint64]nfs.FileType // by file id; zero once another name has placed it
	outdated  map[uint64]names.Entry  // by file id: its entry is of one that was removed
	contested int                     // files whose name may have been given to another at the same moment
	listed    map[uint64]listedOwner  // by file id: as the list of release 0.1.0 has them
	absent    map[nfs.FileType]int    // files with a record and a name that the copy lacks
}

type listedOwner struct {
	names.Owner
	stored bool // it is not the one that the server gives
}

// unawareFor is how long after a file's first record another node may still link it as one that has none.
const unawareFor = 10 * time.Second

// nowhere is the key of a directory that has no former one.
var nowhere = ownership.Key{FileID: math.MaxUint64}

// Changed returns when a record was last written, by the clock of the server that they come from.
func (f *Former) Changed() time.Time { return f.changed }

// Indexed reports whether every file had an entry, and none of those is lost.
func (f *Former) Indexed() bool { return f.lastWalk != 0 && f.listing.Complete() }

// recordOf returns the index of the record that an entry speaks of.
func (f *Former) recordOf(e names.Entry) (int, bool) {
	if i, found := f.recordInPlaceOf(e); found {
		return i, true
	}
	if e.IsIntent() {
		return f.recordWith(e.File.Nonce, e.Time-int64(time.Minute))
	}
	i, found := f.recordAt(e.File.FileID)
	if !found {
		return 0, false
	}
	r := f.records[i].decode()
	if e.File.Nonce != 0 {
		return i, r.nonce == e.File.Nonce
	}
	if e.Kind != names.Named && e.Kind != names.Moving && !f.wasBare[i] || r.Type != e.Type {
		return i, false
	}
	// A node that linked the file before it knew of the record has also kept the file from a removal just then.
	if at, buried := f.recordedAt[i]; buried && e.Salt != 0 && time.Duration(e.Time-at).Abs() < unawareFor {
		return i, true
	}
	// A mount of release 0.1.0 writes no entry when it gives a file its first record. But a later
	// record with a name is of a later file.
	return i, !f.records[i].ended && (f.wasBare[i] || !f.named[i] || r.stamp < e.Time)
}

// recordInPlaceOf finds the record of a file that was taken over. Its maker may have gone on with the former key.
func (f *Former) recordInPlaceOf(e names.Entry) (int, bool) {
	i, found := f.takenOver[e.File.Nonce]
	return i, found && (e.IsIntent() || e.File.FileID == f.records[i].fileID)
}

// LaterError says that a file's owner can be told only after those of all others, and Resume. Such files then
// go from the latest Time to the earliest, since a node may have moved one file several times just before it died.
type LaterError struct{ Time int64 }

func (LaterError) Error() string { return "the entries of this name may be about another file" }

// Resume makes Owner decide where it gave a LaterError.
func (f *Former) Resume() { f.resumed.Store(true) }

// moved returns the link or rename that gave a name to the copy's file with this id, if its mount died
// before it could say so. The file was not renamed if the copy has it under its former name too.
//
// A node that removes a file's former name just after another has linked it takes that for the last, and
// writes a tombstone. So a move of such a file counts too, but only if the name would otherwise be free.
func (f *Former) moved(h names.History, free bool, fileType nfs.FileType, id uint64) (e names.Entry, did bool, err error) {
	moves := slices.DeleteFunc(slices.Clone(h.Moving), f.wasRemoved)
	for _, e := range h.Moving {
		if i, found := f.recordOf(e); free && found && f.records[i].ended {
			moves = append(moves, e)
		}
	}
	for _, e := range moves {
		if e.Type != fileType || h.Outrun(e) || h.Held && e.File == h.Holder.File {
			continue
		}
		if !f.resumed.Load() {
			return e, false, LaterError{e.Time}
		}
		f.mu.Lock()
		other, met := f.movers[e.File]
		f.mu.Unlock()
		if !met || other == 0 || other == id {
			return e, true, nil
		}
	}
	return e, false, nil
}

// match prefers an intent whose record shows that it made a file after the holder got the name.
func (f *Former) match(h names.History, attr nfs.Attr) (names.Entry, names.Evidence) {
	for _, intent := range slices.Backward(h.Unfinished()) {
		if i, found := f.recordOf(intent); found && intent.Type == attr.Type && !f.records[i].ended && f.records[i].decode().stamp >= h.Holder.Time {
			return intent, names.ByName
		}
	}
	if e, returned := h.Returned(); returned && !f.wasRemoved(e) {
		h.Holder, h.Held = e, true
	} else if rivals, mistaken := h.Rivals(); len(rivals) > 1 {
		h.Holder = f.choose(without(f.likeliest(rivals, mistaken, attr), func(e names.Entry) bool { return e.First }))
	}
	// The winner of a tie was seen to have the name, so its tombstone is from a removal that hit another file.
	fits := func(e names.Entry) bool { return e.Type == attr.Type && (e.Salt == tieSalt || !f.wasRemoved(e)) }
	if h.Held && !fits(h.Holder) {
		// One that had the name well before the holder was replaced by it, though no entry may say so.
		if e, found := h.LastThat(func(e names.Entry) bool { return fits(e) && e.Time >= h.Holder.Time-int64(coarsestTick) }); found {
			h.Holder = e
		}
	}
	return h.Match(attr, true)
}

// moverOr decides between an open move and the entry that would otherwise speak of the file. Where both
// came at about one time, either may have replaced the other.
func (f *Former) moverOr(move, other names.Entry, attr nfs.Attr) names.Entry {
	switch {
	case other.IsIntent() && other.Time >= move.Time+int64(coarsestTick):
		return other
	case other.IsIntent() && other.Time >= move.Time: // both times were reckoned, and either may lag by a tick
		return f.likeliest([]names.Entry{other, move}, true, attr)[0]
	case other.Kind != names.Named || other.Time < move.Time-int64(coarsestTick):
		return move
	}
	rivals := f.likeliest([]names.Entry{move, other}, true, attr)
	if other.Salt == 0 || other.Time < move.Time { // a create needs the name to be free
		return rivals[0]
	}
	return f.choose(rivals)
}

func (f *Former) ownerOf(e names.Entry) names.Owner {
	if i, found := f.recordOf(e); found {
		return f.records[i].decode().Owner
	}
	return e.Owner
}

// likeliest tells by the file itself which of those that got its name in one tick may have replaced the others.
func (f *Former) likeliest(rivals []names.Entry, mistaken bool, attr nfs.Attr) []names.Entry {
	mayBeFreed := mistaken || slices.ContainsFunc(rivals, f.mayHaveMovedOn)
	for _, unlikely := range []func(names.Entry) bool{
		func(e names.Entry) bool { return e.Type != attr.Type },
		f.wasRemoved,
		func(e names.Entry) bool { return e.Salt == 0 && !mayBeFreed }, // a create needs the name to be free
		func(e names.Entry) bool { return (RealMode(e.Type, f.ownerOf(e).Mode)^attr.Mode)&0o777 != 0 },
		f.lostItsID,
		f.mayHaveMovedOn,
	} {
		rivals = without(rivals, unlikely)
	}
	return rivals
}

// mayHaveMovedOn reports whether a mount died in a link or rename of a file that had got a name.
func (f *Former) mayHaveMovedOn(e names.Entry) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	_, moving := f.movers[e.File]
	return moving && e.Kind == names.Named
}

// without drops the unlikely rivals, unless they all are.
func without(rivals []names.Entry, unlikely func(names.Entry) bool) []names.Entry {
	if rest := slices.DeleteFunc(slices.Clone(rivals), unlikely); len(rest) > 0 {
		return rest
	}
	return rivals
}

// choose takes the first, and stops the restore if that is a guess which matters.
func (f *Former) choose(rivals []names.Entry) names.Entry {
	if slices.ContainsFunc(rivals, func(e names.Entry) bool { return f.ownerOf(e) != f.ownerOf(rivals[0]) }) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.contested++
	}
	return rivals[0]
}

// wasRemoved reports whether the tables show that an entry's file is gone. The one with its name
// was then put back, or else got the name from a mount that wrote no entry.
func (f *Former) wasRemoved(e names.Entry) bool {
	i, found := f.recordAt(e.File.FileID)
	if !found || e.IsIntent() || e.File.Nonce == 0 {
		return false
	}
	r := f.records[i].decode()
	_, takenOver := f.recordInPlaceOf(e)
	return f.records[i].ended || !takenOver && r.nonce != e.File.Nonce && r.stamp > e.Time-int64(coarsestTick)
}

// lostItsID reports whether an entry's file had no record, and a later file has its id. No tombstone
// can show that such a file is gone.
func (f *Former) lostItsID(e names.Entry) bool {
	i, found := f.recordAt(e.File.FileID)
	return found && e.File.Nonce == 0 && f.named[i] && !f.wasBare[i] && !f.records[i].ended && f.records[i].decode().stamp >= e.Time
}

// resolve returns the latest that is stored for an entry's file.
func (f *Former) resolve(ctx context.Context, e names.Entry) (_ names.Entry, err error) {
	if i, found := f.recordOf(e); found {
		return f.take(i, e), nil
	}
	if id, known := f.dirIDs[e.File.Nonce]; known && e.IsIntent() {
		e.Kind, e.File.FileID = names.Named, id
	}
	e.Owner, err = f.index.OwnerOf(ctx, e)
	return e, err
}

// resolveFor is resolve for the copy's file with this id. An entry with no nonce has only a former id to go by, which
// another client may have freed. The record at that id is a later file's, if the copy has that under its one name.
func (f *Former) resolveFor(ctx context.Context, l lead, id uint64) (names.Entry, error) {
	e := l.Entry
	i, found := f.recordOf(e)
	at, hadOneName := f.oneNameAt[i]
	// Another node may have given the file a second name, or moved it, and neither node known of the other's call.
	linkedUnawares := e.File.Nonce == 0 && e.Salt != 0 && e.Time > at-int64(unawareFor)
	if !found || !hadOneName || !f.named[i] || linkedUnawares || l.leftBare {
		return f.resolve(ctx, e)
	}
	if e.File.Nonce == 0 && !f.resumed.Load() {
		return e, LaterError{e.Time}
	}
	f.mu.Lock()
	if f.claims == nil {
		f.claims = make([]uint64, len(f.records))
	}
	if e.File.Nonce != 0 {
		f.claims[i] = id
	}
	claimant := f.claims[i]
	f.mu.Unlock()
	if claimant != 0 && claimant != id {
		return e, nil
	}
	return f.take(i, e), nil
}

func (f *Former) take(i int, e names.Entry) names.Entry {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.taken[i] = true
	found := f.records[i].decode().finding(f.records[i].fileID)
	e.Kind, e.File, e.Owner, e.Fields = names.Named, found.key, found.Owner, names.All
	return e
}

// Owner returns the owner of a file, with ByName if one is stored for it, and with its former key.
// If nothing speaks of the file, that is what listed gives, or else what a new file from outside gets, with Unsure.
func (f *Former) Owner(ctx context.Context, file ownership.File, listed func() (ownership.Owner, bool)) (ownership.Cached, error) {
	t, attr, at := f.table, file.Attr, place{name: names.RootName}
	attr.FileID, attr.Ctime = math.MaxUint64, nfs.TimeOf(time.Unix(0, math.MaxInt64)) // those of the copy mean nothing
	leads, err := f.roots, error(nil)
	if file.At.Dir != nil {
		if at, err = t.placeOf(ctx, file.Attr.FileID, file.At); err == nil {
			leads, err = f.follow(ctx, at, attr, file.Attr.FileID)
		}
	}
	if err != nil {
		return ownership.Cached{}, err
	}
	var findings []finding
	for _, l := range leads {
		e, err := f.resolveFor(ctx, l, file.Attr.FileID)
		if err != nil {
			return ownership.Cached{}, err
		}
		findings = append(findings, t.fromEntry(attr, e, e.Owner, l.evidence))
	}
	var found finding
	if len(findings) > 0 {
		found = findings[0]
	} else if i, recorded := f.recordByID(file); recorded {
		e := f.take(i, names.Entry{})
		found = t.fromEntry(attr, e, e.Owner, names.ByName)
	} else {
		found = f.unknown(attr, at, listed)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, l := range leads {
		// A move may know the file by its record's key, while its name has only an intent, with no file id.
		for _, key := range []ownership.Key{l.File, findings[i].key} {
			if _, moving := f.movers[key]; moving && l.Kind != names.Unnamed {
				f.movers[key] = file.Attr.FileID
			}
		}
		if f.used.Add(l.Entry); i > 0 && attr.Type == nfs.Directory {
			f.twins[found.key] = append(f.twins[found.key], findings[i].key)
		}
	}
	outdated := len(leads) > 0 && f.wasRemoved(leads[0].Entry)
	linked := attr.Nlink > 1 && attr.Type != nfs.Directory
	if outdated {
		f.outdated[file.Attr.FileID] = leads[0].Entry
	}
	if found.key == nowhere && !found.unsure {
		f.listed[file.Attr.FileID] = listedOwner{t.epoch().store(attr.Type, t.epoch().show(found.Owner)), found.fields != 0}
	}
	if _, known := f.unplaced[file.Attr.FileID]; found.unsure && !known && t.Owns(attr) {
		f.unplaced[file.Attr.FileID] = attr.Type
	} else if !found.unsure && !outdated && linked {
		f.unplaced[file.Attr.FileID] = 0
	}
	cached := t.epoch().cached(found, attr.FileID, time.Now())
	cached.ByName = found.fields != 0
	cached.Unsure = cached.Unsure || outdated && linked // another of its names may know better
	return cached, nil
}

// lead is an entry that speaks of a file.
type lead struct {
	names.Entry
	evidence names.Evidence
	leftBare bool // its file lost the name as one with no record, so the copy's file with that name may be another
}

// follow returns a lead from each store that knows a name, the best first.
func (f *Former) follow(ctx context.Context, at place, attr nfs.Attr, id uint64) (leads []lead, _ error) {
	if f.index == nil {
		return nil, nil
	}
	f.mu.Lock()
	dirs := append([]ownership.Key{at.dir.Key}, f.twins[at.dir.Key]...)
	f.mu.Unlock()
	var gone []lead
	for _, dir := range dirs {
		a, err := f.index.Look(ctx, names.Fresh{}, dir, at.name, true)
		if err != nil {
			return nil, err
		}
		e, evidence := f.match(a.History, attr)
		free := e.Kind != names.Named && !e.IsIntent()
		if move, did, err := f.moved(a.History, free, attr.Type, id); err != nil {
			return nil, err
		} else if did && f.moverOr(move, e, attr) == move {
			e, evidence = move, names.ByName
		}
		switch l := (lead{e, evidence, e.File.Nonce != 0 && a.LostBy(ownership.Key{FileID: e.File.FileID}, e.Time)}); {
		case evidence == names.None:
		case e.Kind == names.Unnamed:
			gone = append(gone, l)
		default:
			leads = append(leads, l)
		}
	}
	return append(leads, gone...), nil
}

// recordByID finds the record of a file which the copy has left alone.
func (f *Former) recordByID(file ownership.File) (int, bool) {
	i, found := f.recordAt(file.Attr.FileID)
	return i, found && f.records[i].decode().isMarkOf(file.Handle) && f.records[i].decode().describes(file.Attr)
}

func (f *Former) unknown(attr nfs.Attr, at place, listed func() (ownership.Owner, bool)) finding {
	t := f.table
	found := t.nothingStored(attr)
	o, isListed := listed()
	switch found.key, found.unsure = nowhere, !isListed; {
	case isListed && o != t.epoch().show(found.Owner):
		found.Owner, found.fields = t.epoch().store(attr.Type, o), names.All
	case !isListed && at.name != names.RootName && f.Indexed():
		found = t.inherit(found, attr, at.dir)
	}
	return found
}
