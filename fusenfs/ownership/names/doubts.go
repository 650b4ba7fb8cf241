package names

import (
	"context"
	"iter"
	"maps"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// NFSv3 cannot tie a rename or a removal to a check of the name. So when two nodes change one name at
// once, one may write that it took the name from a file which had left it, and nothing of the file it hit.

// Rivals returns the Holder, and the other files that never lost the name and may have got it after
// the Holder did. Only one of them can have it still. mistaken says that a removal has hit an unknown file.
func (h History) Rivals() (rivals []Entry, mistaken bool) {
	if !h.Held {
		return nil, false
	}
	balance := h.balances()
	rivals = []Entry{h.Holder}
	for _, e := range h.recent {
		same := func(r Entry) bool {
			return r.File == e.File || r.File.FileID == e.File.FileID && (r.File.Nonce == 0 || e.File.Nonce == 0)
		}
		switch {
		case e.Time < h.Holder.Time:
		case balance[e.File] < 0:
			mistaken = true
		case e.Kind == Named && balance[e.File] > 0 && !slices.ContainsFunc(rivals, same):
			rivals = append(rivals, e)
		}
	}
	return rivals, mistaken
}

// CameBack returns the files that left the name and got it again, no earlier than the Holder, and that counting
// takes to have left once more. That last removal may have hit the Holder instead. It rarely has, so this is a
// reason to look at the name, and no evidence where that cannot be done.
func (h History) CameBack() (back []Entry) {
	balance, latest, again := h.balances(), map[ownership.Key]int64{}, map[ownership.Key]Entry{}
	for _, e := range h.recent {
		latest[e.File] = max(latest[e.File], e.Time)
		last, met := again[e.File]
		switch {
		case e.Kind != Named || balance[e.File] > 0:
		case !met:
			again[e.File] = e
		case last.Time == latest[e.File] && last.Time >= h.Holder.Time && !slices.Contains(back, last):
			back = append(back, last)
		}
	}
	return back
}

// Latest returns when a file last got or lost the name, or zero.
func (h History) Latest() int64 {
	if len(h.recent) == 0 {
		return 0
	}
	return h.recent[0].Time
}

// Keeps reports whether a file got the name more often than it lost it.
func (h History) Keeps(file ownership.Key) bool { return h.balances()[file] > 0 }

// MovedOn reports whether a file has lately lost the name, and had another then.
func (h History) MovedOn(file ownership.Key) bool {
	i := slices.IndexFunc(h.recent, func(e Entry) bool { return e.File == file && e.Kind == Unnamed })
	return i >= 0 && !h.recent[i].Last
}

// LostBy reports whether a file has lost the name after a time.
func (h History) LostBy(file ownership.Key, after int64) bool {
	return slices.ContainsFunc(h.recent, func(e Entry) bool { return e.File == file && e.Kind == Unnamed && e.Time > after })
}

// Outrun reports whether an open move has come too early to be the last: the Holder got the name a tick after it
// was announced, or got it from another file that came after it too. Only a request that was held up defeats that.
func (h History) Outrun(move Entry) bool {
	return h.Held && (move.Time < h.Holder.Time-tick || slices.ContainsFunc(h.recent, func(e Entry) bool {
		return e.Kind == Named && e.File != h.Holder.File && e.File != move.File && move.Time < e.Time && e.Time < h.Holder.Time
	}))
}

// Returned finds a file that has left the name and come back, where the entry of its first coming died with
// a mount, or a removal that hit another file was written down as its own. Counting alone takes such a name
// for free, or for an earlier file's.
func (h History) Returned() (Entry, bool) {
	latest := slices.IndexFunc(h.recent, func(e Entry) bool { return e.Kind == Named })
	// The Holder is long gone if the last file to get the name did so well after it, whether that came or went first in its tick.
	if h.Held && h.recent[latest].Salt != 0 && h.recent[latest].Time == h.Latest() && h.Latest() > h.Holder.Time+tick {
		return h.recent[latest], true
	}
	return h.LastThat(func(e Entry) bool {
		return e.Time == h.recent[latest].Time && (!h.Held || e.Salt != 0 && e.Time > h.Holder.Time)
	})
}

// LastThat returns the latest file that fits, of those that got the name lately and have not lost it since.
func (h History) LastThat(fits func(Entry) bool) (Entry, bool) {
	for _, e := range h.recent {
		left := func(u Entry) bool { // perhaps with a record that it has got since
			return u.Kind == Unnamed && (u.File == e.File || e.File == ownership.Key{FileID: u.File.FileID}) && u.Time >= e.Time
		}
		if e.Kind == Named && fits(e) && !slices.ContainsFunc(h.recent, left) {
			return e, true
		}
	}
	return Entry{}, false
}

// Loss says that a file has lost what a mount took for its last name, or any name that it has not got back, or that
// another has got its name since.
type Loss struct {
	File ownership.Key
	// Buried says that a mount which writes entries may have given it a tombstone. That is no proof that it has
	// gone: the call may have hit another file, or another node may just have linked this one.
	Buried bool
}

// Losses yields them for all names, as far as folding has kept them.
func (l *Listing) Losses(ctx context.Context, c nfs.Client) iter.Seq2[Loss, error] {
	return func(yield func(Loss, error) bool) {
		for entries, err := range merge(ctx, c, l.parts) {
			if err != nil {
				yield(Loss{}, err)
				return
			}
			slices.SortFunc(entries, byTime)
			got, lost, buried := map[ownership.Key]int{}, map[ownership.Key]int{}, map[ownership.Key]bool{}
			entries = slices.Compact(entries)
			for _, e := range entries {
				switch e.Kind {
				case Named:
					got[e.File]++
				case Unnamed:
					lost[e.File]++
					buried[e.File] = buried[e.File] || e.Last
				default:
				}
			}
			holder := historyOf(entries).Holder.File
			files := maps.Clone(got) // a rename may have replaced one unawares
			maps.Copy(files, lost)
			for file := range files {
				times := lost[file]
				if (times >= got[file] || file != holder || buried[file]) && !yield(Loss{file, buried[file] || times > max(got[file], 1)}, nil) {
					return
				}
			}
		}
	}
}
