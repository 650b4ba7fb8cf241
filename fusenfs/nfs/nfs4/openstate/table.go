// Package openstate keeps what an NFSv4.1 client holds on the server: opens, byte-range
// locks and their stateids. Every request passes through Table.Do, which fills in the
// stateid that it needs and piggybacks the CLOSEs that are waiting.
//
// Each open has a stateid of its own, and a lock-owner for each nfs.Lock.Owner. It is
// recorded before the server can hear of a change, so a successor can give back or put
// right whatever the server may hold. Package session decides when to recover, and calls
// Reclaim, Check and Replayed. An open is in one of these states:
//
//	state      entered when                           calls that name it
//	ungranted  it is new, or the server has dropped   send an OPEN first
//	           it and it had no locks
//	granted    an OPEN or a reclaim succeeds          use its stateids
//	lost       the server has dropped a lock of it;   fail with nfs.ErrLockLost
//	           Config.OnLockLost tells of that        until it is closed
//	closing    Close is called                        fail
//
// One goroutine, the cleaner, gives back the state of lost and closing opens, and repairs
// the locks of one whose LOCK or LOCKU got no answer. Another, the returner, gives back delegations.
//
// # Lock order
//
// An open's turn comes first, then a slot of the session, then Table.mu, then the session's
// locks. Turns and slots are held across the network, and Table.mu never is. Recovery takes
// no turn, since the caller that has one may be waiting for it.
package openstate

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/record"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

var (
	errNotOpen      = errors.New("the file is not open")
	errStateChanged = errors.New("recovery has replaced the stateids")
	// errNeedless, from a call's prepare, ends it with success.
	errNeedless = errors.New("there is nothing to send")
)

// Table is one client's opens. It implements session.State and nfs.Locks.
type Table struct {
	config  nfs.Config
	session *session.Client
	records *record.Store
	cleaner session.Worker

	mu       sync.Mutex // guards what follows, and every open
	opens    map[nfs.OpenID]*open
	byOwner  map[ownedFile]*open
	sharers  map[[12]byte]int // how many opens have each stateid
	lastID   nfs.OpenID
	closing  map[*open]bool // that this process has closed, and the server may still have
	closes   []*open        // wait for a COMPOUND to piggyback on
	cleanups []*open        // wait for the cleaner
	lost     []nfs.File     // are yet to be reported; see unlock
	// closesFirst says that the server takes no CLOSE for a removed file. FreeBSD then keeps the open.
	closesFirst bool
	// mandatory says that the server has refused I/O for the sake of a lock.
	mandatory bool

	delegations delegations
}

// New returns an empty table. config.Log must be set.
func New(config nfs.Config, s *session.Client, records *record.Store) *Table {
	return &Table{
		config: config, session: s, records: records, cleaner: make(session.Worker, 1),
		opens: map[nfs.OpenID]*open{}, byOwner: map[ownedFile]*open{}, sharers: map[[12]byte]int{}, closing: map[*open]bool{},
		delegations: newDelegations(),
	}
}

// Start follows the session's Dial or Resume.
func (t *Table) Start() {
	t.mu.Lock()
	defer t.mu.Unlock()
	// Each process has a range of OpenIDs of its own.
	t.lastID = nfs.OpenID(t.session.Predecessors()) << 40
	for _, o := range t.opens {
		t.review(o)
	}
	t.session.Start(t.cleaner, "close", t.clean)
	t.session.Start(t.delegations.returner, "delegation", t.returnDelegations)
}

// unlock releases mu, and then reports the locks that were lost under it.
func (t *Table) unlock() {
	lost := t.lost
	t.lost = nil
	t.mu.Unlock()
	for _, f := range lost {
		if t.config.OnLockLost != nil {
			t.config.OnLockLost(f)
		}
	}
}

// find returns an open that calls may use.
func (t *Table) find(id nfs.OpenID) (*open, error) {
	switch o := t.opens[id]; {
	case o != nil && o.lost:
		return nil, nfs.ErrLockLost
	case o == nil || o.closing:
		return nil, errNotOpen
	default:
		return o, nil
	}
}

// takeTurn waits until no other call is changing the open's stateids. endTurn follows.
func (t *Table) takeTurn(ctx context.Context, id nfs.OpenID) (o *open, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var unusable error
	err = t.session.Await(ctx, "another call on its open", &t.mu, func() bool {
		o, unusable = t.find(id)
		return unusable != nil || !o.busy
	})
	if err = cmp.Or(err, unusable); err != nil {
		return nil, err
	}
	o.busy = true
	o.users++
	return o, nil
}

func (t *Table) endTurn(o *open) {
	t.mu.Lock()
	defer t.mu.Unlock()
	o.busy = false
	o.turns++
	t.endUse(o)
	t.session.Wake()
}

func (t *Table) endUse(o *open) {
	o.users--
	t.review(o)
}

// Do runs a request. It fails with nfs.ErrLockLost once a file that it uses has lost a lock.
func (t *Table) Do(ctx context.Context, r *session.Request, uses ...Use) error {
	switch c := (&call{Request: r, uses: uses}); r.Main.(type) {
	case *wire.Remove, *wire.Rename:
		return t.unlink(ctx, c)
	default:
		return t.doWithSpace(ctx, c)
	}
}

// call is a request and its part in the table.
type call struct {
	*session.Request
	uses []Use
	// prepare runs before each attempt, and finish after each that it allowed, both under mu.
	prepare func() error
	finish  func(nfs.Status)

	using, closing []*open // during an attempt
	ungranted      *open   // must be opened before the next

	lockEvents, lockedRepeats int // see mayPassNow
}

func (t *Table) do(ctx context.Context, c *call) error {
	hooks := session.Hooks{
		Prepare: func(limits wire.Channel) ([]wire.Op, error) { return t.beginAttempt(c, limits) },
		Finish:  func(status nfs.Status) { t.endAttempt(c, status) },
	}
	if len(c.uses) > 0 {
		hooks.Guard = func() error {
			t.mu.Lock()
			defer t.mu.Unlock()
			if slices.ContainsFunc(c.using, func(o *open) bool { return o.lost }) {
				return nfs.ErrLockLost
			}
			return nil
		}
	}
	for {
		c.ungranted = nil
		err := t.session.Do(ctx, c.Request, hooks)
		if errors.Is(err, errNeedless) {
			return nil
		}
		if errors.Is(err, nfs.ErrLocked) && len(c.using) > 0 && t.mayPassNow(ctx, c) {
			continue
		}
		if c.ungranted == nil {
			return err
		}
		if err := t.refresh(ctx, c.ungranted); err != nil {
			return err
		}
	}
}

func (t *Table) beginAttempt(c *call, limits wire.Channel) (piggyback []wire.Op, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.using = nil
	for _, u := range c.uses {
		if u.File.Open == 0 {
			continue
		}
		o, err := t.find(u.File.Open)
		if err != nil {
			return nil, err
		}
		if u.StateID != nil && o.access&u.Needs == u.Needs {
			if !o.granted() && !o.refused && !t.isCovered(o, c) {
				c.ungranted = o
				return nil, errStateChanged
			}
			t.fillIn(u, o)
		}
		c.using = append(c.using, o)
	}
	if c.prepare != nil {
		if err := c.prepare(); err != nil {
			return nil, err
		}
	}
	for _, o := range c.using {
		o.users++
	}
	c.lockEvents = t.lockEvents(c.using)
	return t.takeCloses(c, limits), nil
}

func (t *Table) endAttempt(c *call, status nfs.Status) {
	t.mu.Lock()
	defer t.unlock()
	t.endCloses(c, status)
	if c.finish != nil {
		c.finish(status)
	}
	if o := t.opens[nfs.OpenID(c.Tag)]; o != nil && c.Replaying {
		o.users++ // until Replayed
	} else if o != nil && status == wire.OK {
		t.noteOpen(o, c.Ops[:min(c.Done, len(c.Ops))])
	}
	for _, o := range c.using {
		t.endUse(o)
	}
}
