package dircache

import (
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
)

// bulkCreation notices a program that makes file after file, such as tar. The kernel
// looks each name up before creating it, and does not say why. Only in such a run
// is a name taken as absent because this mount made the directory: at other times a
// file that another node has just made there must be found.
//
// A pause ends the run. The time that the server takes over the new file is none, or else no run would
// last on a slow or distant server. Any other wait is, since a lock or a read can tell of another node's work.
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
	fileID    uint64 // of what that made

	waited      time.Duration // since then, and no pause
	waitedUntil coherence.Time
}

const (
	bulkStreak       = 8
	bulkLookups      = 2  // a program may also stat the name first
	threadLookups    = 4  // or make the file under a temporary name, and rename it
	bulkPauseDivisor = 20 // a pause of this part of acdirmin ends the run
)

// Created notes that a thread has made a file anywhere in the mount, with a call sent then.
// Zero is any thread that cannot be told.
func (m *Mount) Created(thread uint32, fileID uint64, sent coherence.Time) {
	m.WaitedForName(thread, sent)
	b := &m.bulk
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ofMount.created(m, fileID)
	if b.ofThread.streak == 0 || b.ofThread.hasPaused(m) {
		b.thread, b.ofThread = thread, run{}
	}
	if thread == b.thread && thread != 0 {
		b.ofThread.created(m, fileID)
	}
}

// WaitedForName follows a thread's call, sent then, that made a name or found one missing.
func (m *Mount) WaitedForName(thread uint32, sent coherence.Time) {
	b := &m.bulk
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ofMount.wait(m, sent); thread == b.thread {
		b.ofThread.wait(m, sent)
	}
}

// WaitedForFile follows a request, begun then, that opens, saves, renames or sets the attributes of a file.
func (m *Mount) WaitedForFile(fileID uint64, began coherence.Time) {
	b := &m.bulk
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, r := range []*run{&b.ofMount, &b.ofThread} {
		if r.fileID == fileID {
			r.wait(m, began)
		}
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

func (r *run) created(m *Mount, fileID uint64) {
	now := m.Now()
	*r = run{streak: r.streak + 1, createdAt: now, fileID: fileID, waitedUntil: now}
}

// wait counts waits that overlap once.
func (r *run) wait(m *Mount, since coherence.Time) {
	now := m.Now()
	r.waited, r.waitedUntil = r.waited+time.Duration(now-max(since, r.waitedUntil)), now
}

// hasPaused gives no run longer than a name that was found missing is kept at the least.
func (r *run) hasPaused(m *Mount) bool {
	return !m.Within(r.createdAt, min(m.Directories.Min/bulkPauseDivisor+r.waited, m.Directories.Min))
}

func (r *run) lookup(m *Mount, most int) (goesOn bool) {
	if r.lookups++; r.lookups > most || r.hasPaused(m) {
		r.streak = 0
	}
	return r.streak >= bulkStreak
}
