package fs

import (
	"maps"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
)

// names is what is known of a directory's contents. The kernel caches the names that
// exist; these answer for those that do not, and tell an unlink what it removes.
type names struct {
	known     map[string]name
	wholeAt   instant // when known was last sure to hold every name
	mutatedAt instant // when a change of ours was last answered
	parent    uint64  // file id of ".."
	last      *lastListing
}

type name struct {
	node   uint64 // or one of the constants below
	seenAt instant
}

const (
	absent      = 0
	unknownNode = ^uint64(0)
)

func (m *names) forgetAll() {
	if m != nil {
		m.known, m.wholeAt, m.last = nil, 0, nil
	}
}

func (m *names) note(text string, node uint64, seenAt instant) {
	if m.known == nil {
		m.known = map[string]name{}
	}
	m.known[text] = name{node: node, seenAt: seenAt}
}

// observe is note for a lookup, which a rename or unlink of ours may have overtaken.
func (m *names) observe(text string, node uint64, askedAt instant) {
	if askedAt > m.mutatedAt {
		m.note(text, node, askedAt)
	} else if known, ok := m.known[text]; !ok || known.node != node {
		delete(m.known, text)
		m.wholeAt = 0
	}
}

func (m *names) dropOlderThan(age time.Duration) {
	if m == nil {
		return
	}
	if m.last != nil && !m.last.askedAt.within(shortestStay) {
		m.last = nil
	}
	if !m.wholeAt.within(age) {
		m.wholeAt = 0
		maps.DeleteFunc(m.known, func(_ string, n name) bool { return !n.seenAt.within(age) })
	}
}

// withNames runs use on a directory's names, under its lock.
func (fs *FS) withNames(dir *node, use func(*names)) {
	dir.mu.Lock()
	defer dir.mu.Unlock()
	cache := fs.cacheOf(dir)
	if cache.names == nil {
		cache.names = &names{}
	}
	use(cache.names)
}

// nameLifetime is how long an answer about a name in dir is trusted.
func (fs *FS) nameLifetime(dir *node) time.Duration {
	if fs.options.LookupCache == options.CacheNone {
		return 0
	}
	if attr, known := dir.lastAttr(); known {
		return fs.lifetime(&attr)
	}
	return fs.options.DirAttrMin
}

// knownAbsent reports whether a lookup may answer ENOENT without asking.
func (fs *FS) knownAbsent(dir *node, text string) (isAbsent bool) {
	if fs.options.LookupCache != options.CacheAll {
		return false
	}
	lifetime := fs.nameLifetime(dir)
	inBulk := fs.bulk.lookup(fs.options.DirAttrMin / bulkPauseDivisor)
	fs.withNames(dir, func(m *names) {
		if known, ok := m.known[text]; ok {
			isAbsent = known.node == absent && known.seenAt.within(lifetime)
		} else {
			isAbsent = inBulk && m.wholeAt.within(fs.options.DirAttrMax)
		}
	})
	return isAbsent
}

// changedDirectory takes in a mutation of ours, asked for at askedAt, and the names
// that it left. It reports whether somebody else is known to have come first.
func (fs *FS) changedDirectory(dir *node, change nfs.DirChange, askedAt instant, update func(*names)) (raced bool) {
	before, known := dir.lastAttr()
	raced = known && change.HasBefore && change.Before != before.Change
	fs.withNames(dir, func(m *names) {
		if raced {
			m.forgetAll()
			dir.cache.owner.outdate()
		} else if change.HasBefore && m.wholeAt != 0 {
			m.wholeAt = askedAt
		}
		m.mutatedAt = now()
		update(m)
	})
	if change.After != nil {
		fs.learn(dir, *change.After, askedAt, byOurChange)
	} else {
		fs.touched(dir)
	}
	return raced
}

// bulkCreation notices a program that makes file after file, such as tar. The kernel
// looks each name up before creating it, and does not say why. Only in such a run
// is a name taken as absent because this mount made the directory: at other times a
// file that another node has just made there must be found.
type bulkCreation struct {
	mu        sync.Mutex
	streak    int
	lookups   int // since the last create
	createdAt instant
}

const (
	bulkStreak       = 8
	bulkLookups      = 2  // a program may also stat the name first
	bulkPauseDivisor = 20 // a pause of this part of acdirmin ends the run
)

func (b *bulkCreation) created() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.streak++
	b.lookups, b.createdAt = 0, now()
}

func (b *bulkCreation) lookup(pause time.Duration) (inBulk bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.lookups++; b.lookups > bulkLookups || !b.createdAt.within(pause) {
		b.streak = 0
	}
	return b.streak >= bulkStreak
}
