package model

import (
	"maps"
	"path"
	"slices"
	"syscall"
)

// list is ls -l.
func list(do func(Request) *Call, node int, dir string, each func(*Call)) {
	listing := do(Request{Node: node, Op: List, Path: dir})
	if listing.Errno != 0 {
		each(listing)
	}
	for _, name := range listing.Names {
		each(do(Request{Node: node, Op: Stat, Path: path.Join(dir, name)}))
	}
}

// Tree is what each path of a volume shows.
type Tree map[string]Result

// Survey lists a whole volume as root.
func Survey(do func(Request) Result, node int) Tree {
	tree := Tree{".": do(Request{Node: node, Op: Stat, Path: "."})}
	for dirs := []string{"."}; len(dirs) > 0; dirs = dirs[1:] {
		list(func(r Request) *Call { return &Call{Request: r, Result: do(r)} }, node, dirs[0], func(c *Call) {
			if tree[c.Path] = c.Result; c.Attr != nil && c.Attr.Type == syscall.S_IFDIR {
				dirs = append(dirs, c.Path)
			}
		})
	}
	return tree
}

// Survey lists the volume as part of the history.
func (r *Runner) Survey(node int) Tree {
	return Survey(func(request Request) Result { return r.do(request).Result }, node)
}

// ExpectCopy fails the test unless a restored copy shows the paths, types and owners of the
// original, which is the result of the last Survey.
func (r *Runner) ExpectCopy(restored, original Tree) {
	r.t.Helper()
	all := maps.Clone(original)
	maps.Copy(all, restored)
	for _, p := range slices.Sorted(maps.Keys(all)) {
		got, want := restored[p], original[p]
		if got.Attr != nil && want.Attr != nil && got.Attr.Type == want.Attr.Type && got.Attr.Owner == want.Attr.Owner {
			continue
		}
		k, now := newChecker(r.History()), r.now()
		k.check()
		c := &Call{Request: Request{Op: Stat, Path: p}, Start: now, End: now}
		k.cachedAt[c] = now
		r.t.Errorf("rule 4 is broken: %s is %v (errno %d), and its copy is %v (errno %d)%s",
			p, want.Attr, want.Errno, got.Attr, got.Errno, k.try(c, c.span(), c.span()).background())
	}
}
