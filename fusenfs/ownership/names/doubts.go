package names

import (
	"context"
	"iter"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// NFSv3 cannot tie a rename or a removal to a check of the name. So when two nodes change one name at
// once, one may write that it took the name from a file which had left it, and nothing of the file it hit.

// Rivals returns the Holder, and the other files that were renamed to the name in the same tick and
// never lost it. Only one of them can have it still.
func (h History) Rivals() []Entry {
	balance := map[ownership.Key]int{}
	for _, e := range h.recent {
		if balance[e.File]++; e.Kind == Unnamed {
			balance[e.File] -= 2
		}
	}
	rivals := []Entry{h.Holder}
	for _, e := range h.recent {
		if h.Held && e.Kind == Named && e.Time == h.Holder.Time && e.File.FileID != h.Holder.File.FileID && balance[e.File] > 0 {
			rivals, balance[e.File] = append(rivals, e), 0
		}
	}
	return rivals
}

// Loss says that a file has lost a name, and not got it back.
type Loss struct {
	File ownership.Key
	// Mistaken says that it lost the name more often than it had it, so one of those calls hit another file.
	Mistaken bool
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
			got, lost := map[ownership.Key]int{}, map[ownership.Key]int{}
			for _, e := range slices.Compact(entries) {
				if e.Kind == Named {
					got[e.File]++
				} else if e.Kind == Unnamed {
					lost[e.File]++
				}
			}
			for file, times := range lost {
				if times >= got[file] && !yield(Loss{file, times > max(got[file], 1)}, nil) {
					return
				}
			}
		}
	}
}
