package dircache

import (
	"sync"

	"fusenfs.io/csi/fusenfs/internal/coherence"
)

// bulkCreation notices a program that makes file after file, such as tar. The kernel
// looks each name up before creating it, and does not say why. Only in such a run
// is a name taken as absent because this mount made the directory: at other times a
// file that another node has just made there must be found.
//
// A pause between a create's answer and a lookup ends the run, whatever the program has waited for. So a
// lookup that comes any later finds another node's file, however slow the server is.
type bulkCreation struct {
	mu sync.Mutex
	// A program may spread its work over threads, so one run is the whole mount's. Other threads'
	// lookups end that, so another is a single thread's, and answers for that thread alone.
	ofMount, ofThread run
	thread            uint32
}

type run struct {
	streak    int
	lookups   int // since the last create
	createdAt coherence.Time
}

const (
	bulkStreak       = 8
	resumeStreak     = 2  // begins the next run, if a brief pause has ended the last
	bulkLookups      = 2  // a program may also stat the name first
	threadLookups    = 4  // or make the file under a temporary name, and rename it
	bulkPauseDivisor = 20 // a pause of this part of acdirmin ends the run
)

// Created notes that a thread has made a file anywhere in the mount. Zero is any thread that cannot be told.
func (m *Mount) Created(thread uint32) {
	b := &m.bulk
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ofMount.created(m)
	if thread != b.thread && (b.ofThread.streak == 0 || b.ofThread.hasPaused(m)) {
		b.thread, b.ofThread = thread, run{}
	}
	if thread == b.thread && thread != 0 {
		b.ofThread.created(m)
	}
}

// FoundDirectory takes back a lookup that IsAbsent has counted. The kernel asks for the directories of a
// path whenever they have expired, which says nothing of what the program is doing.
func (m *Mount) FoundDirectory(thread uint32) {
	b := &m.bulk
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ofMount.lookups = max(b.ofMount.lookups-1, 0); thread == b.thread {
		b.ofThread.lookups = max(b.ofThread.lookups-1, 0)
	}
}

func (b *bulkCreation) lookup(m *Mount, thread uint32) (inBulk bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	inBulk = b.ofMount.lookup(m, bulkLookups)
	return thread == b.thread && b.ofThread.lookup(m, threadLookups) || inBulk
}

func (r *run) created(m *Mount) { *r = run{streak: r.streak + 1, createdAt: m.Now()} }

func (r *run) hasPaused(m *Mount) bool {
	return !m.Within(r.createdAt, m.Directories.Min/bulkPauseDivisor)
}

func (r *run) lookup(m *Mount, most int) (goesOn bool) {
	if r.lookups++; r.lookups > most || !m.Within(r.createdAt, m.Directories.Min) {
		r.streak = 0
	} else if r.hasPaused(m) {
		r.streak = min(r.streak, bulkStreak-resumeStreak)
	}
	return r.streak >= bulkStreak
}
