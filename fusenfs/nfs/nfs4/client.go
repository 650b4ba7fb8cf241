// Package nfs4 is a client of NFSv4.1 (RFC 8881) and NFSv4.2 (RFC 7862), with no
// back channel and so with no delegations.
//
// Every call is one COMPOUND on one slot of the session (call.go). Two goroutines
// work in the background. The keeper renews the lease, and repairs the session and
// the server's state while calls wait (keeper.go). The janitor gives back what
// callers are done with (close.go).
//
// With Config.State, whatever the server may come to know is recorded before it is
// sent (records.go), so Resume can go on from a kill at any instruction.
package nfs4

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/state"
)

// ErrMinorVersion means that the server speaks NFSv4, but no minor version that was asked for.
var ErrMinorVersion = errors.New("the server does not offer that minor version of NFSv4")

// client implements nfs.Client.
type client struct {
	config  nfs.Config
	log     *slog.Logger
	rpc     *rpc.Client
	minor   uint32
	life    context.Context //nolint:containedctx // ends the keeper and the janitor
	stop    context.CancelFunc
	workers sync.WaitGroup
	keeper  bell
	janitor bell

	// mu guards what follows, all that it leads to, and the records in Config.State.
	// It is never held across the network.
	mu       sync.Mutex
	changed  chan struct{} // nil unless a call waits; see await
	closed   bool          // the store is no longer ours
	identity identity
	record   state.Record // of identity
	session  *session     // nil until there is a new one
	suspect  bool         // the server may have revoked stateids
	renewed  time.Time    // when the last call that renewed the lease set out
	broken   error        // why the last attempt to recover failed

	opens    map[nfs.OpenID]*open
	lastOpen nfs.OpenID
	closes   []*open // wait for a ride on another COMPOUND
	chores   []*open // wait for the janitor
	lostNews []nfs.File
	keyed    map[uint64]*journalEntry
	obsolete []state.Record // what load found no use for
	// closesFirst says that the server takes no CLOSE for a removed file. FreeBSD then keeps the open.
	closesFirst bool
}

// bell wakes a goroutine.
type bell chan struct{}

func (b bell) ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

func newClient(config nfs.Config) (*client, rpc.Config) {
	c := &client{
		config:  config,
		log:     cmp.Or(config.Log, slog.Default()).With("server", config.Source.Server),
		keeper:  make(bell, 1),
		janitor: make(bell, 1),
		opens:   map[nfs.OpenID]*open{},
		keyed:   map[uint64]*journalEntry{},
	}
	c.life, c.stop = context.WithCancel(context.Background())
	transport := config.RPC(wire.Version)
	// The server may have rebooted, and its grace period does not wait for the next renewal.
	transport.OnReconnect = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.renewed = time.Time{}
		c.keeper.ring()
	}
	return c, transport
}

// Dial makes a session in the minor version that the options name, or else in the
// highest that the server has. A share that cannot be reached is left to Root to report.
func Dial(ctx context.Context, config nfs.Config) (nfs.Client, error) {
	c, transport := newClient(config)
	var err error
	if c.rpc, err = rpc.Dial(ctx, transport); err != nil {
		c.stop()
		return nil, err
	}
	c.dropRecords() // of an earlier attempt
	c.identity = identity{name: cmp.Or(config.ClientName, "fusenfs/"+rand.Text()), lease: defaultLease}
	_, _ = rand.Read(c.identity.verifier[:])

	if err = c.negotiate(ctx); err == nil {
		c.start()
		if _, err = c.Root(ctx); isAnswer(err) {
			err = nil
		}
	}
	if err != nil {
		c.Detach()
		return nil, err
	}
	return c, nil
}

func (c *client) negotiate(ctx context.Context) error {
	versions := []options.Version{options.V42, options.V41}
	if wanted := c.config.Options.Version; wanted == options.V41 || wanted == options.V42 {
		versions = []options.Version{wanted}
	}
	for _, version := range versions {
		c.minor, c.identity.info.Version = minorOf(version), version
		err := c.establish(ctx)
		if err == nil {
			return c.reclaim(ctx)
		}
		if !errors.Is(err, wire.ErrMinorVersMismatch) {
			return err
		}
	}
	return fmt.Errorf("%w (tried %v)", ErrMinorVersion, versions)
}

func minorOf(version options.Version) uint32 {
	if version == options.V42 {
		return 2
	}
	return 1
}

// Resume continues the client whose records are in config.State. It does not wait for the server.
func Resume(config nfs.Config) (nfs.Client, error) {
	c, transport := newClient(config)
	err := c.load()
	if err == nil {
		c.rpc, err = rpc.New(transport)
	}
	if err != nil {
		c.stop()
		return nil, fmt.Errorf("resume the NFSv4 client: %w", err)
	}
	c.mu.Lock()
	c.identity.generation++
	c.lastOpen = nfs.OpenID(c.identity.generation) << generationShift
	c.saveIdentity()
	for _, r := range c.obsolete {
		r.Free()
	}
	for _, o := range c.opens {
		c.review(o)
	}
	c.mu.Unlock()
	c.start()
	return c, nil
}

func (c *client) start() {
	c.workers.Go(c.keep)
	c.workers.Go(c.tidy)
}

func (c *client) Info() nfs.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.identity.info
}

func (c *client) Outage() error {
	if err := c.rpc.Outage(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.broken
}

// Shutdown leaves the records readable: a successor may have to finish the unmount.
func (c *client) Shutdown(ctx context.Context) error {
	defer c.Detach()
	if err := c.closeAll(ctx); err != nil {
		return fmt.Errorf("close the open files: %w", err)
	}
	c.stop()
	c.workers.Wait()

	c.mu.Lock()
	farewells := []wire.Op{&wire.DestroyClientID{ClientID: c.identity.clientID}}
	if c.session != nil {
		farewells = []wire.Op{&wire.DestroySession{Session: c.session.id}, farewells[0]}
	}
	c.mu.Unlock()
	for _, op := range farewells {
		// What the server refuses to drop it has dropped already, or will when the lease ends.
		if err := c.callAlone(ctx, op); isAnswer(err) {
			c.log.Debug("the server refused a farewell", "operation", op.Code(), "error", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// Detach ends all calls, and is the last to touch the store.
func (c *client) Detach() {
	c.mu.Lock()
	c.closed = true
	c.broadcast()
	c.mu.Unlock()
	c.stop()
	c.rpc.Close()
	c.workers.Wait()
}

// unlock releases mu, and then tells of the locks that were lost under it.
func (c *client) unlock() {
	lost := c.lostNews
	c.lostNews = nil
	c.mu.Unlock()
	for _, f := range lost {
		if c.config.OnLockLost != nil {
			c.config.OnLockLost(f)
		}
	}
}

// isAnswer says whether err is a status from the server, not a failure to get one.
func isAnswer(err error) bool {
	var status nfs.Status
	return errors.As(err, &status)
}
