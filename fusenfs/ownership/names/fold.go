package names

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"slices"
	"strings"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

const (
	abandonedAfter = 2 * longestRest
	// A part stays this long after it was folded, for a backup that had listed it and not its successor.
	foldedStay = time.Hour

	// A name that is gone is remembered this long, in case its file is put back. Of those that
	// pods removed, only as many are as the volume has files, or else leastRemembered.
	rememberedFor   = int64(30 * 24 * time.Hour)
	leastRemembered = 100_000
)

// Seen is what a walk of the whole volume met. It takes 16 bytes for each file.
type Seen struct {
	// Began is a time that the server's clock had passed when the walk began.
	Began  int64
	hashes []uint64
}

var seenSeed = maphash.MakeSeed()

func hashOf(dir ownership.Key, name uint64) uint64 {
	return maphash.Comparable(seenSeed, [3]uint64{dir.FileID, uint64(dir.Nonce), name})
}

// Add notes a name whose entry is right, and has the file's present owner.
func (s *Seen) Add(e Entry) {
	s.hashes = append(s.hashes, hashOf(e.Dir, e.Name), hashOf(e.File, changedName))
}

// Has needs Sort after the last Add.
func (s *Seen) Has(e Entry) bool {
	_, found := slices.BinarySearch(s.hashes, hashOf(e.Dir, e.Name))
	return found
}

// Sort prepares for Has.
func (s *Seen) Sort() { slices.Sort(s.hashes) }

// Fold is one merging of parts into a new segment. Any number may run at once, on any nodes:
// each puts its segment in place before it gives up the parts that went into it.
type Fold struct {
	Client nfs.Client
	Dir    nfs.Handle
	Now    int64    // by the server's clock
	Own    []string // journals that their writer has done with; it takes abandoned ones too
	// Seen makes it take all segments, and forget what is no longer needed. Otherwise it takes
	// those of about the journals' size, so that each entry is copied a few times in all.
	Seen *Seen

	forgetBefore int64
}

// Run does nothing if no journal is ready to be folded.
func (f Fold) Run(ctx context.Context) error {
	l, err := List(ctx, f.Client, f.Dir)
	if err != nil {
		return err
	}
	if err := f.clearAway(ctx, l); err != nil {
		return err
	}
	parts, entries := f.choose(l)
	if entries > 0 {
		err = f.merge(ctx, parts, entries)
	}
	if name, damaged := errors.AsType[damagedError](err); damaged {
		// It then counts as lost, and the next walk makes up for it.
		_, _, _ = f.Client.Rename(ctx, f.Dir, string(name), f.Dir, damagedPrefix+string(name))
	}
	if err != nil {
		return err
	}
	for _, p := range parts {
		if p.holed && p.witnessed {
			continue // it must count as lost until a walk has made up for it
		}
		if _, err := metadir.EnsureFile(ctx, f.Client, f.Dir, p.foldedMark()); err != nil {
			return err
		}
	}
	return nil
}

// age counts a file as old, too, if it is from before the server's clock was set back.
func (f Fold) age(entry nfs.DirEntry) time.Duration {
	return time.Duration(f.Now - entry.Attr.Ctime.Std().UnixNano()).Abs()
}

func (f Fold) clearAway(ctx context.Context, l Listing) (err error) {
	for name, entry := range l.all {
		if folded, isMark := markedBy(name); isMark && f.age(entry) > foldedStay {
			if p := (part{DirEntry: l.all[folded]}); p.isJournal() && p.foldedMark() != name {
				err = remove(ctx, f.Client, f.Dir, name)
			} else {
				err = remove(ctx, f.Client, f.Dir, hasPrefix+folded, folded, name)
			}
		} else if strings.HasPrefix(name, draftPrefix) && f.age(entry) > abandonedAfter {
			err = remove(ctx, f.Client, f.Dir, name)
		} else if strings.HasPrefix(name, LockPrefix) && f.age(entry) > foldedStay {
			_, err = f.Client.RemoveDir(ctx, f.Dir, name)
		}
		if err != nil && !errors.Is(err, nfs.ErrNoEnt) {
			return err
		}
	}
	return nil
}

// choose leaves a new segment alone until it has its witness, which would otherwise outlive it.
func (f Fold) choose(l Listing) (parts []part, entries uint64) {
	var segments []part
	for _, p := range l.parts {
		switch abandoned := f.age(p.DirEntry) > abandonedAfter; {
		case !p.isJournal() && (p.witnessed || abandoned):
			segments = append(segments, p)
		case p.isJournal() && (abandoned || slices.Contains(f.Own, p.Name)):
			parts, entries = append(parts, p), entries+p.Attr.Size/EntrySize
		}
	}
	if entries == 0 && (f.Seen == nil || len(segments) < 2) {
		return parts, 0
	}
	slices.SortFunc(segments, func(a, b part) int { return cmp.Compare(a.Attr.Size, b.Attr.Size) })
	for _, p := range segments {
		if count := p.Attr.Size / EntrySize; f.Seen != nil || count <= 2*entries {
			parts, entries = append(parts, p), entries+count
		}
	}
	return parts, entries
}

func (f Fold) merge(ctx context.Context, parts []part, count uint64) (err error) {
	if f.Seen != nil {
		f.Seen.Sort()
		if f.forgetBefore, err = f.oldestRemembered(ctx, parts, count); err != nil {
			return err
		}
	}
	w := segmentWriter{client: f.Client, dir: f.Dir}
	for entries, err := range merge(ctx, f.Client, parts) {
		if err == nil {
			err = w.add(ctx, f.condense(entries)...)
		}
		if err != nil {
			return w.finish(ctx, err)
		}
	}
	return w.finish(ctx, nil)
}

// oldestRemembered reads the parts once more, if they may hold more removed names than are kept.
func (f Fold) oldestRemembered(ctx context.Context, parts []part, count uint64) (int64, error) {
	files, oldest := len(f.Seen.hashes)/2, f.Now-rememberedFor
	most := max(files, leastRemembered)
	if count <= uint64(files+most) {
		return oldest, nil
	}
	var times []int64
	for entries, err := range merge(ctx, f.Client, parts) {
		if err != nil {
			return 0, err
		}
		if i := slices.IndexFunc(entries, func(e Entry) bool { return e.Kind == Unnamed }); i >= 0 {
			times = append(times, entries[i].Time)
		}
	}
	if slices.Sort(times); len(times) > most {
		oldest = max(oldest, times[len(times)-most])
	}
	return oldest, nil
}

// condense returns what is worth keeping of the entries of one directory and name.
func (f Fold) condense(entries []Entry) []Entry {
	if f.Seen != nil {
		// Those from before the server's clock was set back go before the walk, in their order.
		slices.SortFunc(entries, byTime)
		entries = slices.Compact(entries)
		for i, e := range entries {
			if e.Time > f.Now+int64(abandonedAfter) {
				entries[i].Time = f.Seen.Began - 2*window + int64(i)
			}
		}
	}
	switch entries[0].Name {
	case changedName:
		entries = latestChanges(entries)
	case formerlyName:
		slices.SortFunc(entries, byTime)
		entries = slices.Compact(entries)
	default:
		h := historyOf(entries)
		if f.Seen != nil && !slices.ContainsFunc(entries, f.isRecent) {
			return f.judge(h)
		}
		return slices.DeleteFunc(h.essence(), func(e Entry) bool { return e.Kind == Withdrawn && f.Seen != nil && !f.isRecent(e) })
	}
	return slices.DeleteFunc(entries, func(e Entry) bool {
		return f.Seen != nil && !f.isRecent(e) && (f.Seen.Has(e) || e.Time < f.forgetBefore)
	})
}

// isRecent is true of what the walk may have left alone, as it does an intent whose maker may still write the record.
func (f Fold) isRecent(e Entry) bool {
	return e.Time > f.Seen.Began-window || e.Kind == Intent && e.Time > f.Seen.Began-int64(TakeOverAfter)
}

// judge leaves at most one entry of a name that has been still since before the walk. A walk misses
// what is in a directory that is being moved, so a name that it did not see is not dropped at once.
func (f Fold) judge(h History) []Entry {
	e := h.Holder
	if open := h.Unfinished(); len(open) > 0 && !h.Held {
		e = open[len(open)-1]
	}
	switch {
	case e.Kind == 0, e.Kind == Unnamed && e.Time < f.forgetBefore, e.Kind != Named && e.Time < f.Now-rememberedFor:
		return nil
	case e.Kind == Named && !f.Seen.Has(e):
		e.Kind, e.Time = Missing, f.Seen.Began
	}
	return []Entry{e}
}
