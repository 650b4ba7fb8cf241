// Package clients keeps the built-in server's NFSv4.1 state: clients and their
// leases, sessions, opens and locks, and the grace period. Its errors are statuses.
//
// The server grants no share reservations, so opens never conflict with each other. Only
// byte-range locks wait for the grace period, and only clients that hold some are on the
// roster. Delegations are never reclaimed; holders.go has what a restart means for them.
//
// Lock order: Table.rosterMu, Table.mu. No disk is waited for under Table.mu.
package clients

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/server/export"
	"fusenfs.io/csi/fusenfs/server/share"
)

// Table is safe for concurrent use.
type Table struct {
	limits Limits
	lease  time.Duration
	roster export.Roster
	leases export.Roster
	log    *slog.Logger
	boot   uint32
	name   string // the same after a restart, and for no other export

	rosterMu   sync.Mutex // held from deciding on a change to the roster until it is stable
	pastLeases []string   // those of earlier servers; guarded by rosterMu

	mu          sync.Mutex
	lastID      uint64
	byID        map[uint64]*Client
	confirmed   map[string]*Client // by owner
	unconfirmed map[string]*Client
	sessions    map[wire.SessionID]*session
	files       map[*export.File]*fileLocks
	grace       grace
	delegations delegations
	ticks       int

	opens, lockStates, ranges *share.Pool[*Client]
	reclaimTicks              int               // left of the time after a start in which no share applies to reclaims
	warned                    map[Resource]bool // the limits reported since the last tick
}

// Client is one instance of a client. Its fields are guarded by Table.mu.
type Client struct {
	id         uint64
	owner      string
	rosterName string
	verifier   nfs.Verifier

	sequence    uint32 // of its last CREATE_SESSION
	lastCreated *wire.CreateSession
	sessions    map[*session]bool

	requests  int // running
	idleTicks int
	reclaimed bool // it sent RECLAIM_COMPLETE
	enrolled  bool // it is on the roster
	dead      bool // it is refused, though its locks may not be released yet

	opens  map[openKey]*state
	states map[[12]byte]*state
	warned map[Resource]bool // the shares that it was refused for

	delegations map[[12]byte]*delegation
	revoked     int       // of those
	flaggedAt   time.Time // since when that has been above zero
	waiters     int       // for locks
	callbacks   []callback
	calling     bool

	calledBackAt     time.Time // when it last took a callback
	answeredRecallAt time.Time // when it last returned a recalled delegation, or claimed an open under one
}

// New starts a grace period if the roster names any client.
func New(tree *export.Tree, lease time.Duration, limits Limits, log *slog.Logger) (*Table, error) {
	names, err := tree.Roster().Names()
	if err != nil {
		return nil, fmt.Errorf("read the clients in %s: %w", export.StateName, err)
	}
	t := &Table{
		limits: limits, lease: lease, roster: tree.Roster(), leases: tree.Leases(), log: log, boot: rand.Uint32() | 1,
		name: fmt.Sprintf("fusenfs-%x", string(tree.RootHandle())),
		byID: map[uint64]*Client{}, confirmed: map[string]*Client{}, unconfirmed: map[string]*Client{},
		sessions: map[wire.SessionID]*session{}, files: map[*export.File]*fileLocks{}, warned: map[Resource]bool{},
		opens: share.NewPool[*Client](limits.Opens), lockStates: share.NewPool[*Client](limits.Locks), ranges: share.NewPool[*Client](limits.Locks),
	}
	graceTicks, err := t.recordLease(int(lease / time.Second))
	if err != nil {
		return nil, fmt.Errorf("record the lease time in %s: %w", export.StateName, err)
	}
	t.reclaimTicks = graceTicks
	t.grace = grace{active: len(names) > 0, ticks: graceTicks, awaited: map[string]bool{}}
	for _, name := range names {
		t.grace.awaited[name] = true
	}
	if t.grace.active {
		t.log.Info("new locks wait until the known clients have reclaimed theirs", "clients", len(names))
	}
	return t, t.startDelegating(tree, lease*time.Duration(graceTicks)/TicksPerLease)
}

// HasOwner reports whether the owner of a live client matches.
func (t *Table) HasOwner(matches func(owner string) bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for owner, c := range t.confirmed {
		if !c.dead && matches(owner) {
			return true
		}
	}
	return false
}

// IsAlive reports whether c still has its lease.
func (t *Table) IsAlive(c *Client) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !c.dead
}

// Name is what the client calls itself.
func (c *Client) Name() string { return c.owner }

func (t *Table) nextID() uint64 {
	t.lastID++
	return t.lastID
}

// ExchangeID follows RFC 8881 section 18.35.4. All clients are one principal.
func (t *Table) ExchangeID(op *wire.ExchangeID) error {
	if op.Protect != wire.ProtectNone || op.Flags&wire.ExchangeConfirmed != 0 || op.Owner == "" {
		return nfs.ErrInval
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	c, update := t.confirmed[op.Owner], op.Flags&wire.ExchangeUpdateConfirmed != 0
	// A client reclaims only from a server whose owner and scope it knows (RFC 8881 section 8.4.2.1).
	op.Res.OwnerMajorID, op.Res.Scope, op.Res.Flags = t.name, t.name, wire.ExchangeUseNonPNFS
	switch alive := c != nil && !c.dead; {
	case alive && c.verifier == op.Verifier:
		op.Res.Flags |= wire.ExchangeConfirmed
		c.idleTicks = 0
	case update && alive:
		return wire.ErrNotSame
	case update:
		return nfs.ErrNoEnt
	default:
		if old := t.unconfirmed[op.Owner]; old != nil {
			t.unlist(old)
		}
		if len(t.byID) >= t.limits.Clients {
			return t.refuse(op.Owner, ofClients, 0, t.limits.Clients)
		}
		c = &Client{
			id: uint64(t.boot)<<32 + t.nextID(), owner: op.Owner, rosterName: export.RosterName(op.Owner), verifier: op.Verifier,
			opens: map[openKey]*state{}, states: map[[12]byte]*state{}, warned: map[Resource]bool{},
			sessions: map[*session]bool{}, delegations: map[[12]byte]*delegation{},
		}
		t.byID[c.id], t.unconfirmed[c.owner] = c, c
	}
	op.Res.ClientID, op.Res.Sequence = c.id, c.sequence+1
	return nil
}

// DestroyClient ends a client that has given everything back.
func (t *Table) DestroyClient(id uint64) error {
	t.mu.Lock()
	c := t.byID[id]
	busy := c != nil && (len(c.sessions) > 0 || len(c.states) > 0)
	t.mu.Unlock()
	switch {
	case c == nil:
		return wire.ErrStaleClientID
	case busy:
		return wire.ErrClientIDBusy
	}
	return t.drop(c)
}

// drop ends a client. Its locks go only once it is off the roster. Otherwise it could reclaim, after
// a restart, a lock that another has held since: the first edge condition of RFC 8881 section 8.4.3.
// They also wait for its running requests, or a slow WRITE could land under another's lock.
func (t *Table) drop(c *Client) error {
	t.rosterMu.Lock()
	defer t.rosterMu.Unlock()
	t.mu.Lock()
	c.dead = true
	listed := t.confirmed[c.owner] == c && (c.enrolled || t.grace.awaited[c.rosterName])
	running := c.requests > 0
	t.mu.Unlock()
	if running {
		return wire.ErrDelay
	}
	if listed {
		if err := t.roster.Remove(c.rosterName); err != nil {
			t.log.Error("cannot strike a client off the roster, so its locks stay", "client", c.owner, "error", err)
			return wire.ErrDelay
		}
	}

	t.mu.Lock()
	if listed {
		t.stopAwaiting(c)
	}
	var files []*export.File
	for _, open := range c.opens {
		files = append(files, open.file)
		t.removeOpen(c, open)
	}
	for _, d := range c.delegations {
		t.removeDelegation(d)
	}
	t.unlist(c)
	t.mu.Unlock()
	for _, file := range files {
		file.Close()
	}
	return nil
}

func (t *Table) unlist(c *Client) {
	c.dead = true
	delete(t.byID, c.id)
	for _, byOwner := range []map[string]*Client{t.confirmed, t.unconfirmed} {
		if byOwner[c.owner] == c {
			delete(byOwner, c.owner)
		}
	}
	for s := range c.sessions {
		delete(t.sessions, s.id)
	}
	clear(c.sessions)
}
