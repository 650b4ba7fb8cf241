// Package readahead fetches ahead of a descriptor that reads in sequence. The kernel reads
// ahead only 128 KiB, and root in a user namespace cannot raise that.
package readahead

import (
	"slices"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/internal/broadcast"
	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	threshold     = 256 << 10 // read in sequence before any is fetched ahead
	largestWindow = 8 << 20
	idleAfter     = 2 * time.Second
)

// slackFor is how far out of order the kernel's concurrent reads of this length arrive.
func slackFor(length int) uint64 { return uint64(max(1<<20, 4*length)) }

// View is a file as one read finds it. What was fetched under another View is dropped.
// A zero Size rules out reading ahead.
type View struct{ Version, Size uint64 }

// Window is one descriptor's read-ahead. It is safe for concurrent use.
type Window struct {
	Budget *budget.Account
	// ChunkSize is the most that one Fetch asks for, and what its loan is taken to hold.
	ChunkSize int
	// Fetch starts to get data from the server, and returns. It is called under the Window's
	// lock, so done must come from another goroutine. A loan that is short counts as a failure.
	Fetch func(offset uint64, length int, done func(nfs.Loan))

	mu     sync.Mutex
	view   View
	next   uint64   // the furthest that has been read
	streak uint64   // bytes read in sequence
	chunks []*chunk // adjacent, in order
	usedAt time.Time
	whole  wholeFile
}

// chunk is one Fetch. All but done is guarded by Window.mu.
type chunk struct {
	offset, end uint64
	loan        nfs.Loan
	unread      uint64
	done        chan struct{}
	fetched     bool
	dropped     bool
	users       int // of the loan: the fetch, the Window until it drops the chunk, and each read that was lent a part
}

// Lent is a read's data, in the memory in which it arrived. It is valid until Return, whatever the Window drops.
type Lent struct {
	Parts  [][]byte
	window *Window
	chunks []*chunk
}

// Return lets the memory be used again.
func (l *Lent) Return() {
	l.window.mu.Lock()
	defer l.window.mu.Unlock()
	l.giveBack()
}

func (l *Lent) giveBack() {
	for _, c := range l.chunks {
		l.window.leave(c)
	}
}

// Read lends what was fetched ahead if that is all of the range, or else returns nil, and fetches more.
// Even at the known end a short read is not served: the file may have grown since.
func (w *Window) Read(view View, offset uint64, length int, wait broadcast.Wait) (_ *Lent, err error) {
	end, slack := min(offset+uint64(length), view.Size), slackFor(length)
	w.mu.Lock()
	defer w.mu.Unlock()
	if inSequence := offset+slack >= w.next && offset <= w.next+slack; view != w.view || !inSequence {
		w.dropAll()
		w.view, w.next, w.streak = view, offset, 0
	}
	if offset >= end {
		return nil, nil
	}
	w.next, w.streak, w.usedAt = max(w.next, end), w.streak+end-offset, time.Now()
	w.fetchMore(slack)
	at, lent := offset, &Lent{window: w}
	for at < end {
		index := slices.IndexFunc(w.chunks, func(c *chunk) bool { return c.offset <= at && at < c.end })
		if index < 0 {
			break
		}
		c := w.chunks[index]
		if !c.fetched {
			w.mu.Unlock()
			err = wait(c.done)
			w.mu.Lock()
		}
		if err != nil || c.dropped || uint64(len(c.loan.Data)) != c.end-c.offset {
			break
		}
		part := c.loan.Data[at-c.offset : min(end, c.end)-c.offset]
		lent.Parts, lent.chunks = append(lent.Parts, part), append(lent.chunks, c)
		c.users++
		c.unread -= min(c.unread, uint64(len(part)))
		at += uint64(len(part))
	}
	if at != offset+uint64(length) {
		lent.giveBack()
		return nil, err
	}
	return lent, nil
}

func (w *Window) fetchMore(slack uint64) {
	for len(w.chunks) > 0 && (w.chunks[0].unread == 0 || w.chunks[0].end+2*slack < w.next) {
		w.drop(w.chunks[0])
		w.chunks = w.chunks[1:]
	}
	if w.streak < threshold {
		return
	}
	frontier := w.next
	if len(w.chunks) > 0 {
		frontier = w.chunks[len(w.chunks)-1].end
	}
	for frontier < min(w.next+min(4*w.streak, largestWindow), w.view.Size) && w.Budget.Take(w.ChunkSize) == nil {
		c := &chunk{offset: frontier, end: min(frontier+uint64(w.ChunkSize), w.view.Size), done: make(chan struct{}), users: 2}
		c.unread, frontier = c.end-c.offset, c.end
		w.chunks = append(w.chunks, c)
		w.Fetch(c.offset, int(c.end-c.offset), func(loan nfs.Loan) {
			w.mu.Lock()
			defer w.mu.Unlock()
			c.fetched, c.loan = true, loan
			close(c.done)
			w.leave(c)
		})
	}
}

func (w *Window) drop(c *chunk) {
	c.dropped = true
	w.leave(c)
}

// leave frees a chunk after its last user.
func (w *Window) leave(c *chunk) {
	if c.users--; c.users == 0 {
		c.loan.Return()
		w.Budget.Release(w.ChunkSize)
	}
}

func (w *Window) dropAll() {
	for _, c := range w.chunks {
		w.drop(c)
	}
	w.chunks = nil
}

// Drop frees all that was fetched.
func (w *Window) Drop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dropAll()
	w.dropWhole()
}

// DropIfIdle is Drop for a descriptor that has stopped reading.
func (w *Window) DropIfIdle() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if time.Since(w.usedAt) >= idleAfter {
		w.dropAll()
	}
	if !time.Now().Before(w.whole.until) {
		w.dropWhole()
	}
}
