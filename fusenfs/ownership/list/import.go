package list

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/tree"
)

// Outcome says how well a list fitted a volume.
type Outcome struct {
	Applied  int      // files that took their owner from the list
	Unlisted int      // files that it does not name
	Missing  []string // its paths that name no file, or one of another type, in its order
}

// Import gives the listed files their owners, all or none. Other files keep theirs,
// unless the volume was restored. It calls progress for each file.
func Import(ctx context.Context, v tree.Volume, list *List, progress func()) (Outcome, error) {
	i := importer{unused: maps.Clone(list.lines), linked: map[uint64]line{}, realModes: map[nfs.Handle]uint32{}, progress: progress}
	i.rebuild.Group = list.Group
	if err := owners.RollBack(ctx, v.Client, v.Root.Handle); err != nil {
		return Outcome{}, err
	}
	old, err := v.OpenOwners(ctx, true)
	if err == nil {
		defer old.Close()
		i.old, i.rebuild.Group = old, cmp.Or(list.Group, old.Group())
	} else if !isRestored(err) {
		return Outcome{}, err
	}
	if err := (tree.Walker{Client: v.Client}).Each(ctx, v.Root, i.match); err != nil {
		return Outcome{}, fmt.Errorf("nothing was changed: at %w", err)
	}
	for _, unused := range slices.SortedFunc(maps.Values(i.unused), func(a, b line) int { return a.number - b.number }) {
		i.Missing = append(i.Missing, unused.Path)
	}
	if len(i.Missing) > 0 && !i.matchedBelowRoot {
		return Outcome{}, fmt.Errorf("nothing was changed: the volume has none of the listed files, such as %q; SERVER:/PATH must be the volume's own directory", i.Missing[0])
	}
	if err := i.rebuild.Commit(ctx, v.Client, v.Root); err != nil {
		return Outcome{}, err
	}
	if err := setRealModes(ctx, v.Client, i.realModes); err != nil {
		return Outcome{}, fmt.Errorf("the new owners are in place, but not yet all modes on the server; import again: %w", err)
	}
	return i.Outcome, nil
}

func setRealModes(ctx context.Context, c nfs.Client, modes map[nfs.Handle]uint32) error {
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(16)
	for handle, mode := range modes {
		calls.Go(func() error {
			// A file that is not the server identity's keeps its real mode.
			if _, err := c.SetAttr(ctx, nfs.File{Handle: handle}, nfs.SetAttr{Mode: &mode}); !errors.Is(err, nfs.ErrPerm) && !errors.Is(err, nfs.ErrAccess) {
				return err
			}
			return nil
		})
	}
	return calls.Wait()
}

func isRestored(err error) bool {
	_, restored := errors.AsType[*owners.RestoredError](err)
	return restored
}

type importer struct {
	old      *owners.Table // nil if the volume was restored
	progress func()

	mu sync.Mutex
	Outcome
	unused           map[string]line
	linked           map[uint64]line // the first line for each file with several names
	rebuild          owners.Rebuild
	realModes        map[nfs.Handle]uint32 // those that must change
	matchedBelowRoot bool
}

func (i *importer) match(ctx context.Context, f *tree.File) error {
	listed, err := i.applyLine(f)
	if listed {
		return err
	}
	var o ownership.Owner
	var recorded bool
	if i.old != nil {
		if o, recorded, err = i.old.Get(ctx, f.Entry, f.Listed); err != nil && !isRestored(err) {
			return err
		}
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if _, listedByAnotherName := i.linked[f.Attr.FileID]; recorded && !listedByAnotherName {
		i.rebuild.Add(f.Path(), f.Entry, o)
	} else {
		i.rebuild.Skip(f.Entry)
	}
	return nil
}

func (i *importer) applyLine(f *tree.File) (listed bool, err error) {
	path := f.Path()
	i.mu.Lock()
	defer i.mu.Unlock()
	i.progress()
	l, ok := i.unused[path]
	if !ok || l.Type != f.Attr.Type {
		i.Unlisted++
		return false, nil
	}
	if f.Attr.Type != nfs.Directory && f.Attr.Nlink > 1 {
		if other, ok := i.linked[f.Attr.FileID]; ok && other.Owner != l.Owner {
			return true, fmt.Errorf("lines %d and %d disagree, and name hard links of one file", min(l.number, other.number), max(l.number, other.number))
		}
		i.linked[f.Attr.FileID] = l
	}
	delete(i.unused, path)
	i.rebuild.Add(path, f.Entry, l.Owner)
	if mode := owners.RealMode(l.Type, l.Mode) &^ owners.Withheld(f.Attr, l.Mode); l.Type != nfs.Symlink && f.Attr.Mode != l.Mode && f.Attr.Mode != mode {
		i.realModes[f.Handle] = mode
	}
	i.Applied++
	i.matchedBelowRoot = i.matchedBelowRoot || f.Parent != nil
	return true, nil
}
