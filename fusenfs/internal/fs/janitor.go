package fs

import (
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/writeback"
)

const (
	janitorInterval = time.Second
	// A cache outlives its use by shortestStay, so that a late reply cannot be taken
	// for news, and by longestStay unless more than mostCaches are kept.
	shortestStay, longestStay = dircache.PageLifetime, time.Minute
	mostCaches                = 50_000
)

// janitor does all of a mount's timed work.
type janitor struct {
	mu     sync.Mutex
	cached []*node // those with a cache

	pages   dircache.Pages
	peak    int64 // the most that the volume has held since memory was last given back
	crowded bool  // the names are past their share of the budget
	pruning atomic.Bool

	lastOutage coherence.Time // when the server was last seen to be away
}

func (j *janitor) watch(n *node) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.cached = append(j.cached, n)
}

func (j *janitor) watched() []*node {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.cached)
}

func (j *janitor) run(fs *FS) {
	for tick, heartbeat := time.Tick(janitorInterval), time.Tick(trashHeartbeat); ; {
		select {
		case <-fs.life.Done():
			return
		case <-heartbeat:
			go func() {
				fs.trash.keepAlive(fs.background(fs.life))
				fs.trash.sweep(fs.background(fs.life), false)
			}()
		case <-tick:
			j.tidy(fs)
		}
	}
}

func (j *janitor) tidy(fs *FS) {
	fs.noteOutage()
	for _, f := range fs.files.all() {
		f.withQueue((*writeback.Queue).PushOld)
	}
	for _, h := range fs.handles.all() {
		h.ahead.DropIfIdle()
	}
	fs.tries.expire(fs)
	j.dropOldCaches(fs)
	fs.dentries.prune(&fs.nodes)
	fs.MayOpen() // gives other volumes the room of files that were closed
	j.giveBack(fs)
	fs.Account().LimitHeap()
}

// giveBack returns memory to the system once a load is over. While it lasts, the same pages are used again.
func (j *janitor) giveBack(fs *FS) {
	const worthwhile = 32 << 20
	lately := fs.Account().Peak()
	j.peak = max(j.peak, lately)
	fell := fs.nodes.shrink() || j.peak-lately >= worthwhile && lately <= j.peak/2
	if fs.Account().WasIdle() || fell {
		fs.store.Trim()
	}
	if fell {
		j.peak = lately
		runtime.GC() // a sync.Pool keeps its buffers through one collection
		debug.FreeOSMemory()
	}
}

// nameStay is how long a directory remembers which node the kernel was given under a name.
func (fs *FS) nameStay() time.Duration {
	return max(fs.options.DirAttrMax+coherence.Transit, shortestStay)
}

func (j *janitor) dropOldCaches(fs *FS) {
	cached, o := j.watched(), &fs.options
	stay := max(longestStay, o.FileAttrMax, o.DirAttrMax)
	if fs.outageAt.Load() != 0 {
		j.lastOutage = fs.clock.Now()
	}
	// A system call that an outage holds up goes on by what the kernel had cached before it.
	heldUp := fs.clock.Within(j.lastOutage, shortestStay)
	if len(cached) > mostCaches || j.crowded {
		stay, heldUp = shortestStay, false
	}
	var kept []*node
	var names int
	for _, n := range cached {
		n.with(func(c *nodeCache) {
			names += c.names.DropOlderThan(min(stay, fs.nameStay()))
			needed := c.Deleted() || c.owner.ByName || c.ShownLately() || c.given.inUse(fs.clock) || heldUp
			if n.file != nil || c.UsedWithin(stay) || needed && fs.nodes.get(n.id) != nil {
				kept = append(kept, n)
			} else {
				n.cache, n.pagesAsOf = nil, c.Retire()
			}
		})
	}
	j.limitNames(fs, len(kept), names)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.cached = append(kept, j.cached[len(cached):]...)
}
