package delegation

import (
	"maps"
	"strings"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

const (
	// mostFiles bounds a mount's delegations. At the bound none makes way for another, or else
	// one pass over a large tree would cost a return for each file, and keep none that is used again.
	mostFiles = 8192
	// fileCost is what one takes, here and in the NFS client.
	fileCost = 1536
	// idleStay is how long an unused one is kept. A node that dies holds up others' changes of all that it has.
	idleStay     = 2 * time.Minute
	tidyInterval = 2 * time.Second

	// After a change, a file and its name are not asked for during a pause, which doubles with each further one.
	firstPause, longestPause = time.Minute, time.Hour
	mostPauses               = 8192
	// A file that is opened so soon after its attributes were set is about to get more, as rsync's are.
	settingPause = 100 * time.Millisecond

	// A server that has refused so many in a row is asked only once in refusalPause. Most never grant any.
	mostRefusals, refusalPause = 16, 100 * time.Millisecond
)

// key is one of the three ways in which a call can name a file. A server may have several handles for one.
type key struct {
	handle nfs.Handle // the file's, or with a name its directory's
	name   string
	fileID uint64
}

func byHandle(h nfs.Handle) key { return key{handle: h} }

func byID(id uint64) key { return key{fileID: id} }

// byName lets a removal find the file on a server that ignores case.
func byName(dir nfs.Handle, name string) key { return key{handle: dir, name: strings.ToLower(name)} }

// file is one that is delegated, or is being asked for. It is in the table from before the call, so that
// a change of ours which the server runs after the grant, but answers before it, still finds it.
type file struct {
	nfs.Expectation // its only name
	cred            auth.Cred
	fetched         chan struct{} // if it is fetched ahead; closed when that has ended
	wanted          chan struct{} // and then this gets a token when a program waits for that

	// These are set once, under Client.mu, when the call has ended.
	granted nfs.Delegation
	attr    nfs.Attr
	failure error

	// Guarded by Client.mu.
	dropped  bool
	usedAt   time.Time
	contents []byte // fetched ahead, until an open takes them
}

func (f *file) keys() []key { return []key{byHandle(f.File), byName(f.Dir, f.Name), byID(f.FileID)} }

type backOff struct {
	until time.Time
	pause time.Duration
	// recalled says that another client has changed the file, and no open has read its owner since.
	recalled bool
}

// add enters a file that is about to be asked for, or returns nil if it should not be. It needs c.mu.
func (c *Client) add(name nfs.Expectation, cred auth.Cred, ahead bool) *file {
	now := time.Now()
	if name.File == c.lastSet && now.Sub(c.lastSetAt) < settingPause {
		return nil
	}
	f := &file{Expectation: name, cred: cred, usedAt: now}
	for _, k := range f.keys() {
		if other := c.files[k]; other != nil && !c.dropIfEnded(other) || now.Before(c.changing[k].until) {
			return nil
		}
	}
	if c.count >= mostFiles || c.refusals >= mostRefusals && (ahead || now.Sub(c.refusedAt) < refusalPause) || c.room.Take(fileCost) != nil {
		return nil
	}
	if c.count++; ahead {
		f.fetched, f.wanted = make(chan struct{}), make(chan struct{}, 1)
	}
	for _, k := range f.keys() {
		c.files[k] = f
	}
	return f
}

// settle takes in the outcome of the call that asked for f.
func (c *Client) settle(f *file, granted nfs.Delegation, attr nfs.Attr, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f.granted, f.attr, f.failure = granted, attr, err
	switch {
	case granted == nil:
		c.refusals, c.refusedAt = c.refusals+1, time.Now()
		c.drop(f)
	case f.dropped:
		granted.Return()
	case attr.Nlink != 1 || attr.FileID != f.FileID:
		// We could remove one of its other names, and neither the server nor this table would notice.
		c.dropChanged(f)
	default:
		c.refusals = 0
	}
}

// use returns the state of f's delegation, which counts as Ended while it is being asked for.
func (c *Client) use(f *file) nfs.DelegationState {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f.granted == nil || c.dropIfEnded(f) {
		return nfs.Ended
	}
	f.usedAt = time.Now()
	return f.granted.State()
}

// dropIfEnded reports whether f has left the table.
func (c *Client) dropIfEnded(f *file) bool {
	if f.granted != nil && !f.dropped {
		switch f.granted.State() {
		case nfs.Recalled:
			c.dropChanged(f)
			c.markRecalled(f.File, true)
		case nfs.Ended:
			c.drop(f)
		case nfs.Confirmed, nfs.Unconfirmed:
		}
	}
	return f.dropped
}

func (c *Client) drop(f *file) {
	if f.dropped {
		return
	}
	for _, k := range f.keys() {
		delete(c.files, k)
	}
	if f.dropped = true; f.granted != nil {
		f.granted.Return()
	}
	c.count--
	c.room.Release(fileCost)
	c.dropContents(f)
}

// dropChanged also remembers the name, since a file that is replaced again and again has a new handle each time.
func (c *Client) dropChanged(f *file) {
	c.drop(f)
	for _, k := range []key{byHandle(f.File), byName(f.Dir, f.Name)} {
		last, known := c.changing[k]
		if !known && len(c.changing) >= mostPauses {
			for other := range c.changing {
				delete(c.changing, other)
				break
			}
		}
		pause := min(max(2*last.pause, firstPause), longestPause)
		c.changing[k] = backOff{until: time.Now().Add(pause), pause: pause}
	}
}

// markRecalled returns the former mark. It needs c.mu.
func (c *Client) markRecalled(h nfs.Handle, recalled bool) (was bool) {
	b, known := c.changing[byHandle(h)]
	if was, b.recalled = b.recalled, recalled; known {
		c.changing[byHandle(h)] = b
	}
	return was
}

// takeRecall reports whether this is the file's first open since its delegation was recalled.
func (c *Client) takeRecall(h nfs.Handle) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.files[byHandle(h)]; f != nil {
		c.dropIfEnded(f)
	}
	return c.markRecalled(h, false)
}

func (c *Client) keepTidy() {
	for tick := time.Tick(tidyInterval); ; {
		select {
		case <-c.life.Done():
			return
		case <-tick:
			c.tidy()
		}
	}
}

func (c *Client) tidy() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for k, f := range c.files {
		switch idle := now.Sub(f.usedAt); {
		case k != byHandle(f.File), f.granted == nil, c.dropIfEnded(f):
		case idle > idleStay:
			c.drop(f)
		case idle > sweepStay:
			c.dropContents(f)
		}
	}
	maps.DeleteFunc(c.changing, func(_ key, b backOff) bool { return now.Sub(b.until) > b.pause })
	c.dropSweeps(func(s *sweep) bool { return now.Sub(s.usedAt) > sweepStay })
}
