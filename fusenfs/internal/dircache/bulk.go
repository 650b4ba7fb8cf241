package dircache

import (
	"sync"

	"fusenfs.io/csi/fusenfs/internal/coherence"
)

// bulkCreation notices a program that makes file after file, such as tar. The kernel
// looks each name up before creating it, and does not say why. Only in such a run
// is a name taken as absent because this mount made the directory: at other times a
// file that another node has just made there must be found.
type bulkCreation struct {
	mu        sync.Mutex
	streak    int
	lookups   int // since the last create
	createdAt coherence.Time
}

const (
	bulkStreak       = 8
	bulkLookups      = 2  // a program may also stat the name first
	bulkPauseDivisor = 20 // a pause of this part of acdirmin ends the run
)

// Created notes that a file was made anywhere in the mount.
func (m *Mount) Created() {
	b := &m.bulk
	b.mu.Lock()
	defer b.mu.Unlock()
	b.streak++
	b.lookups, b.createdAt = 0, m.Now()
}

func (b *bulkCreation) lookup(m *Mount) (inBulk bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.lookups++; b.lookups > bulkLookups || !m.Within(b.createdAt, m.Directories.Min/bulkPauseDivisor) {
		b.streak = 0
	}
	return b.streak >= bulkStreak
}
