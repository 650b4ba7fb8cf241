package model

import (
	"cmp"
	"path"
	"slices"
	"syscall"
	"time"
)

// lag allows for the kernel, which counts a lifetime in whole ticks.
const lag = CacheTime + 20*time.Millisecond

type checker struct {
	history   []*Call // by Start
	root      *file
	made      map[*Call]*file
	cachedAt  map[*Call]time.Duration // the oldest that the call's node may have cached
	groups    []fsGroup
	lastGroup set[uint32]
}

// Check returns the calls of a history that break a rule.
func Check(history []*Call) []Violation { return newChecker(history).check() }

func (k *checker) check() (violations []Violation) {
	for rest := k.history; len(rest) > 0; {
		n, end := 1, rest[0].End
		for ; n < len(rest) && rest[n].Start < end; n++ {
			end = max(end, rest[n].End)
		}
		violations = append(violations, k.episode(slices.Clone(rest[:n]))...)
		rest = rest[n:]
	}
	return violations
}

func newChecker(history []*Call) *checker {
	k := &checker{
		history: slices.SortedFunc(slices.Values(history), func(a, b *Call) int { return cmp.Compare(a.Start, b.Start) }),
		root:    newFile(syscall.S_IFDIR, nil, Owner{Mode: 0o777}),
		made:    map[*Call]*file{}, cachedAt: map[*Call]time.Duration{},
	}
	outside := newFile(syscall.S_IFDIR, nil, Owner{Mode: 0o777})
	k.root.name(Outside).writes[0].values[0] = outside
	for _, p := range PlantedFiles() {
		f := newFile(syscall.S_IFREG, nil, p.Owner)
		f.content, outside.name(path.Base(p.Path)).writes[0].values[0] = p.Path, f
	}

	// The kernel counts a lifetime from when a reply arrives, so a slow call adds its own length.
	var recent [Nodes][]*Call
	mountedAt := slices.Repeat([]time.Duration{longAgo}, Nodes)
	for _, c := range k.history {
		if c.Op == mounted {
			mountedAt[c.Node] = c.Start
		}
		if c.Op == mounted || c.Op == event {
			continue
		}
		recent[c.Node] = slices.DeleteFunc(recent[c.Node], func(old *Call) bool { return old.End < c.Start-lag })
		var slowest time.Duration
		for _, old := range recent[c.Node] {
			slowest = max(slowest, min(old.End, c.End)-old.Start)
		}
		k.cachedAt[c], recent[c.Node] = max(c.Start-lag-slowest, mountedAt[c.Node]), append(recent[c.Node], c)
	}
	return k
}

func (k *checker) lagging(c *Call) span { return span{k.cachedAt[c], c.End} }

// episode takes calls that overlap one another, and no others. All their effects are entered
// before any is judged.
func (k *checker) episode(calls []*Call) (violations []Violation) {
	calls = slices.DeleteFunc(calls, func(c *Call) bool { return c.Op == mounted || c.Op == event })
	onDirs := slices.DeleteFunc(slices.Clone(calls), func(c *Call) bool { return !isDirName(c.Path) })
	onFiles := slices.DeleteFunc(slices.Clone(calls), func(c *Call) bool { return isDirName(c.Path) })
	k.changeNames(onDirs)
	k.changeNames(onFiles)
	for _, c := range calls {
		switch c.Op {
		case Chmod, Chown:
			k.changeOwner(c)
		case ApplyGroup:
			k.applyGroup(c)
		}
	}
	for _, c := range slices.Concat(onDirs, onFiles) {
		if f := k.made[c]; f != nil {
			k.inherit(c, f)
		}
	}
	for _, c := range calls {
		if c.uncertain() {
			continue
		}
		switch t := k.try(c, c.span(), k.lagging(c)); {
		case !t.errnos.has(c.Errno):
			violations = append(violations, Violation{k.brokenRule(c), c, t})
		case c.Errno == 0 && c.Op != ApplyGroup:
			t.learn()
		}
	}
	return violations
}

func (k *checker) try(c *Call, now, lately span) *trial {
	t := &trial{checker: k, Call: c, now: now, lately: lately}
	t.run()
	return t
}

// brokenRule goes by how far back one must look to explain a call.
func (k *checker) brokenRule(c *Call) int {
	lately, ever := k.lagging(c), span{longAgo, c.End}
	switch {
	case c.Errno == syscall.ESTALE || k.try(c, lately, lately).errnos.has(c.Errno):
		return 3
	case k.try(c, ever, lately).errnos.has(c.Errno) || c.Op == Stat && k.try(c, ever, ever).errnos.has(c.Errno):
		return 2
	}
	return 1
}
