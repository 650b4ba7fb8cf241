package fs

import (
	"slices"
	"sync"
	"time"
)

// The kernel reads ahead 128 KiB, and root in a user namespace cannot raise that.
const (
	aheadThreshold = 256 << 10 // read in sequence before any is fetched ahead
	aheadSlack     = 1 << 20   // the kernel's concurrent reads arrive this far out of order
	largestWindow  = 8 << 20
	aheadIdle      = 2 * time.Second
)

var chunkBuffers = sync.Pool{New: func() any { return new([maxRequest]byte) }}

// fileView is a file as one read finds it. A zero size rules out reading ahead.
type fileView struct{ version, size uint64 }

// readAhead fetches ahead of a descriptor that reads in sequence.
type readAhead struct {
	mu     sync.Mutex
	view   fileView
	next   uint64   // the furthest that has been read
	streak uint64   // bytes read in sequence
	chunks []*chunk // adjacent, in order
	usedAt instant
}

// chunk is one READ. All but done is guarded by readAhead.mu.
type chunk struct {
	offset, end uint64
	buffer      *[maxRequest]byte
	unread      uint64
	done        chan struct{}
	fetched     bool
	whole       bool // the server gave all of it
	dropped     bool
}

// read serves a read from what was fetched ahead, if it can, and fetches more.
func (r *readAhead) read(c call, h *handle, view fileView, offset uint64, buf []byte) (length int, served bool, err error) {
	end := min(offset+uint64(len(buf)), view.size)
	r.mu.Lock()
	defer r.mu.Unlock()
	inSequence := offset+aheadSlack >= r.next && offset <= r.next+aheadSlack
	if view != r.view || !inSequence {
		r.dropLocked(c.fs)
		r.view, r.next, r.streak = view, offset, 0
	}
	if offset >= end {
		return 0, false, nil
	}
	r.next, r.streak, r.usedAt = max(r.next, end), r.streak+end-offset, now()
	r.fetchMore(c.fs, h)
	for _, k := range slices.Clone(r.chunks) {
		at := offset + uint64(length)
		if at == end || k.offset > at {
			break
		}
		if k.end <= at {
			continue
		}
		if !k.fetched {
			r.mu.Unlock()
			err = c.wait(k.done)
			r.mu.Lock()
		}
		if err != nil || k.dropped || !k.whole {
			return 0, false, err
		}
		copied := copy(buf[length:], k.buffer[at-k.offset:min(end, k.end)-k.offset])
		k.unread -= min(k.unread, uint64(copied))
		length += copied
	}
	// Even at the known end a short read is not served: the file may have grown since.
	return length, length == len(buf), nil
}

func (r *readAhead) fetchMore(fs *FS, h *handle) {
	for len(r.chunks) > 0 && (r.chunks[0].unread == 0 || r.chunks[0].end+2*aheadSlack < r.next) {
		r.chunks[0].drop(fs)
		r.chunks = r.chunks[1:]
	}
	if r.streak < aheadThreshold {
		return
	}
	frontier := r.next
	if len(r.chunks) > 0 {
		frontier = r.chunks[len(r.chunks)-1].end
	}
	for frontier < min(r.next+min(4*r.streak, largestWindow), r.view.size) && fs.buffers.take(maxRequest) == nil {
		k := &chunk{
			offset: frontier, end: min(frontier+maxRequest, r.view.size),
			buffer: chunkBuffers.Get().(*[maxRequest]byte), done: make(chan struct{}),
		}
		k.unread, frontier = k.end-k.offset, k.end
		r.chunks = append(r.chunks, k)
		h.file.use()
		go r.fetch(fs.background(fs.requests.Load().ctx), h, k)
	}
}

func (r *readAhead) fetch(c call, h *handle, k *chunk) {
	defer h.file.unuse()
	buf := k.buffer[:k.end-k.offset]
	length, err := c.readFromServer(h, k.offset, buf)
	r.mu.Lock()
	defer r.mu.Unlock()
	k.fetched, k.whole = true, err == nil && length == len(buf)
	close(k.done)
	if k.dropped {
		k.drop(c.fs)
	}
}

// drop frees the chunk, at once or when its READ returns.
func (k *chunk) drop(fs *FS) {
	k.dropped = true
	if k.fetched {
		chunkBuffers.Put(k.buffer)
		fs.buffers.release(maxRequest)
	}
}

func (r *readAhead) dropLocked(fs *FS) {
	for _, k := range r.chunks {
		k.drop(fs)
	}
	r.chunks = nil
}

func (r *readAhead) drop(fs *FS) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropLocked(fs)
}

func (r *readAhead) dropIfIdle(fs *FS) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.usedAt.within(aheadIdle) {
		r.dropLocked(fs)
	}
}
