package fs

import (
	"runtime/debug"
	"time"
)

const (
	janitorInterval = time.Second
	// A cache outlives its use by shortestStay, so that a late reply cannot be taken
	// for news, and by longestStay unless more than mostCaches are kept.
	shortestStay, longestStay = 5 * time.Second, time.Minute
	mostCaches                = 50_000
)

// runJanitor does all of a mount's timed work.
func (fs *FS) runJanitor() {
	tick := time.NewTicker(janitorInterval)
	defer tick.Stop()
	heartbeat := time.NewTicker(trashHeartbeat)
	defer heartbeat.Stop()
	for {
		select {
		case <-fs.life.Done():
			return
		case <-heartbeat.C:
			go func() {
				fs.keepTrash(fs.life)
				fs.sweepTrash(fs.life, false)
			}()
		case <-tick.C:
			fs.tidy()
		}
	}
}

func (fs *FS) tidy() {
	for _, f := range fs.opens.allFiles() {
		f.pushOldData()
	}
	for _, h := range fs.opens.allHandles() {
		h.ahead.dropIfIdle(fs)
	}
	fs.dropOldCaches()
	if fs.nodes.shrink() {
		debug.FreeOSMemory()
	}
	if fs.buffers.wasIdle() {
		fs.store.Trim()
	}
}

func (fs *FS) dropOldCaches() {
	fs.mu.Lock()
	cached := fs.cached
	fs.cached = nil
	fs.mu.Unlock()

	stay := max(longestStay, fs.options.FileAttrMax, fs.options.DirAttrMax)
	if len(cached) > mostCaches {
		stay = shortestStay
	}
	var kept []*node
	for _, n := range cached {
		n.mu.Lock()
		n.cache.names.dropOlderThan(min(stay, max(fs.options.DirAttrMax, shortestStay)))
		if n.file != nil || n.cache.storedAt.within(stay) || n.cache.removed && fs.nodes.get(n.id) != nil {
			kept = append(kept, n)
		} else {
			n.cache = nil
		}
		n.mu.Unlock()
	}
	fs.mu.Lock()
	fs.cached = append(kept, fs.cached...)
	fs.mu.Unlock()
}
