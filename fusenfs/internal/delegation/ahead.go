package delegation

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// A program that opens two neighbours in a directory that was just listed is likely to go on. The files after
// them are then opened and read, several at a time. Only a delegation makes such a read good for a later open.

const (
	// The files ahead of a program: at first, and once it has used some of those.
	firstWindow, widestWindow = 4, 64
	// mostFetches leaves most of a session's slots to the calls that programs wait for.
	mostFetches = 16
	// largestFetch is the size from which a file is opened but not read.
	largestFetch = 128 << 10

	mostSweeps, mostNames = 16, 4096
	nameCost              = 256
	// sweepStay is how long an unused listing is kept, and data that no open has taken.
	sweepStay = 10 * time.Second
)

// sweep is the regular files of a listing, and how far a program has come through them.
type sweep struct {
	dir    nfs.Handle
	next   nfs.Cursor
	usedAt time.Time
	// orders has the files as listed, which suits find and grep, and by name, which suits a shell's patterns and tar.
	orders [2]order
	last   string // the name that was opened last
	window int
	reads  bool // the program's opens need the contents, since the kernel has none
}

type order struct {
	files []candidate
	index map[string]int // nil until it is needed
}

type candidate struct {
	nfs.Expectation
	size uint64
}

// ReadDir remembers the start of a listing.
func (c *Client) ReadDir(ctx context.Context, dir nfs.Handle, from nfs.Cursor) (nfs.DirPage, error) {
	page, err := c.Client.ReadDir(ctx, dir, from)
	if err != nil {
		return page, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.sweepOf(dir)
	if from.Cookie == 0 {
		fresh := &sweep{dir: dir}
		if s != nil {
			fresh.last, fresh.window, fresh.reads = s.last, s.window, s.reads
		}
		c.dropSweeps(func(old *sweep) bool { return old == s || old == c.sweeps[0] && len(c.sweeps) == mostSweeps })
		s, c.sweeps = fresh, append(c.sweeps, fresh)
	} else if s == nil || s.next.Cookie != from.Cookie {
		return page, nil
	}
	listed := s.orders[0].files
	for _, e := range page.Entries {
		if e.Attr.Type == nfs.Regular && e.Attr.Nlink == 1 && len(listed) < mostNames && c.room.Take(nameCost) == nil {
			listed = append(listed, candidate{nfs.Expectation{Dir: dir, Name: e.Name, File: e.Handle, FileID: e.Attr.FileID}, e.Attr.Size})
		}
	}
	s.orders, s.next, s.usedAt = [2]order{{files: listed}}, page.Next, time.Now()
	return page, nil
}

func (c *Client) sweepOf(dir nfs.Handle) *sweep {
	if at := slices.IndexFunc(c.sweeps, func(s *sweep) bool { return s.dir == dir }); at >= 0 {
		return c.sweeps[at]
	}
	return nil
}

func (c *Client) dropSweeps(drop func(*sweep) bool) {
	c.sweeps = slices.DeleteFunc(slices.Clone(c.sweeps), func(s *sweep) bool {
		gone := drop(s)
		if gone {
			c.room.Release(nameCost * len(s.orders[0].files))
		}
		return gone
	})
}

// following returns the files after name, in the order in which that follows the last one. At the
// start of a sweep, it is the order that begins with name.
func (s *sweep) following(name string) (files []candidate, inOrder bool) {
	// A program may skip a few, and several threads may overtake each other.
	const slack = 3
	if s.orders[0].index == nil {
		s.orders[1].files = slices.SortedFunc(slices.Values(s.orders[0].files), func(a, b candidate) int { return strings.Compare(a.Name, b.Name) })
		for i := range s.orders {
			o := &s.orders[i]
			o.index = make(map[string]int, len(o.files))
			for at, f := range o.files {
				o.index[f.Name] = at
			}
		}
	}
	nearest := slack + 1
	for _, o := range s.orders {
		at, listed := o.index[name]
		before, known := o.index[s.last]
		if !known {
			before = -1
		}
		if step := at - before; listed && step > 0 && step < nearest {
			files, nearest = o.files[at+1:], step
		}
	}
	return files, nearest <= slack
}

// noteOpen follows a program's open that went to the server.
func (c *Client) noteOpen(f *file, reads bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.sweepOf(f.Dir); s != nil && !f.dropped {
		s.reads = reads
		c.advance(s, f, false)
	}
}

// deliver follows an open that was answered here. contents may be nil.
func (c *Client) deliver(f *file, contents *nfs.Contents) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if contents != nil && f.contents != nil {
		contents.Data, contents.Done = f.contents[:min(len(f.contents), contents.Limit)], true
	}
	c.dropContents(f)
	if s := c.sweepOf(f.Dir); s != nil && s.last != f.Name {
		s.reads = contents != nil || s.reads && (f.attr.Size == 0 || f.attr.Size >= largestFetch)
		c.advance(s, f, f.fetched != nil)
	}
}

// advance fetches what follows f, if the program is going through the directory.
func (c *Client) advance(s *sweep, f *file, wasFetched bool) {
	files, inOrder := s.following(f.Name)
	first := s.last == ""
	s.last, s.usedAt = f.Name, time.Now()
	switch {
	case !inOrder:
		s.window = 0
	case wasFetched:
		s.window, c.wellUsed = min(max(2*s.window, firstWindow), widestWindow), true
	case first && c.wellUsed:
		s.window, c.wellUsed = mostFetches, false
	case !first:
		s.window = max(s.window, firstWindow)
	}
	for _, next := range files[:min(len(files), s.window)] {
		limit := 0
		if s.reads && next.size > 0 && next.size < min(largestFetch, uint64(c.Info().MaxRead)) {
			limit = int(next.size) + 1 // so that a short answer is known to be all of it
		}
		if c.files[byHandle(next.File)] != nil || c.data.Take(limit) != nil {
			continue
		}
		if ahead := c.add(next.Expectation, f.cred, true); ahead != nil {
			go c.fetch(ahead, limit)
		} else {
			c.data.Release(limit)
		}
	}
}

// fetch has limit bytes of the budget.
func (c *Client) fetch(f *file, limit int) {
	defer close(f.fetched)
	select {
	case c.fetching <- struct{}{}:
		defer func() { <-c.fetching }()
	case <-f.wanted:
	}
	// A guess is not worth a second try. After "not yet" it would keep its place among the fetches,
	// and an open of its file would sit out a pause that has grown meanwhile.
	sends := 0
	ctx, stop := rpc.WithVeto(c.life, func() bool {
		sends++
		return sends > 1 && c.Outage() == nil
	})
	defer stop()
	steps := nfs.Piggyback{Expect: []nfs.Expectation{f.Expectation}}
	if !sameCred(f.cred, ownCred) {
		ctx = auth.WithCred(ctx, f.cred)
	}
	if limit > 0 {
		steps.Contents = &nfs.Contents{Limit: limit}
	}
	if opened, _, err := c.ask(ctx, f, steps); err == nil {
		c.Close(opened)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if read := steps.Contents; !f.dropped && read != nil && read.Done && uint64(len(read.Data)) == f.attr.Size {
		f.contents = read.Data
	}
	c.data.Release(limit - len(f.contents))
}

// awaitFetch is for an open that would make the same call. A fetch that waits for its turn starts at once.
func (c *Client) awaitFetch(ctx context.Context, f *file) error {
	select {
	case f.wanted <- struct{}{}:
	default:
	}
	if err := interrupt.Await(ctx, c, f.fetched); err != nil {
		return err
	}
	if errors.Is(f.failure, nfs.ErrTimeout) {
		return f.failure // a soft mount has waited long enough
	}
	return nil
}

func (c *Client) dropContents(f *file) {
	if f.contents != nil {
		c.data.Release(len(f.contents))
		f.contents = nil
	}
}
