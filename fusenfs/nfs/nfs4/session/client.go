// Package session keeps an NFSv4.1 client id and session alive, and runs each COMPOUND
// exactly once on one of the session's slots (RFC 8881, section 2.10.6).
//
// Whatever the server may come to know is recorded before it is sent, so a successor can go
// on from a kill at any instruction. It finds each slot's sequence number, and in the journal
// the request or the outcome of each mutation that has a key. The server's reply cache then
// answers for a request that was on its way.
//
// # Recovery
//
// One goroutine, the state manager, renews the lease and moves the client through these
// states. The first that applies is the one that it is in.
//
//	state         entered when                              left when the manager has
//	establishing  there is no session, or the server        made one, under the old client id
//	              disowns it                                if the server still has that
//	reclaiming    the client id is new, or SEQUENCE says    run State.Reclaim and sent
//	              that the server has restarted             RECLAIM_COMPLETE
//	checking      the session is new, SEQUENCE reports a    run State.Check; a reclaim
//	              revocation, or a stateid is refused       makes that needless
//	fencing       a mutation's caller or process went       replayed it, or spent its
//	              away before the answer came               sequence number
//	ready         none of those applies
//
// Callers send only while the client is ready, and wait otherwise. In the first three states
// the manager starts once no caller holds a slot, so recovery never comes between a request's
// Prepare and its Finish. While its attempts fail, that counts as an outage.
//
// The manager also keeps a connection bound for the server's callbacks: see BackChannel.
//
// # Lock order
//
// The lock of the State comes first, then Client.mu, then record.Store's or Client.wakeMu.
// Hooks and the State are called with none held, and none is held across the network.
package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/record"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/state"
)

// State is what the client holds on the server under its lease. The state manager calls it.
// The requests of Reclaim and Check have Recovery set, and an error has them called again.
type State interface {
	Listener
	// Reclaim asks again for all that was held under an earlier LeaseNumber.
	Reclaim(context.Context) error
	// Check finds out what the server has revoked.
	Check(context.Context) error
	// Replayed delivers the operations that succeeded of a request that was Replaying.
	Replayed(tag uint64, succeeded []wire.Op)
}

// Client is one client id and its sessions, one after another.
type Client struct {
	transport
	config  nfs.Config
	records *record.Store
	leased  State
	life    context.Context // ends the background work
	stop    context.CancelFunc
	workers sync.WaitGroup
	manager Worker

	mu       sync.Mutex
	identity identity
	record   state.Record // of identity
	table    *slotTable   // nil while there is no session
	suspect  bool         // the server may have revoked stateids
	renewed  time.Time    // when the last call that renewed the lease set out
	broken   error        // why the last attempt to recover failed
	binding  binding
	keyed    map[uint64]*entry
	obsolete []state.Record // what Load found no use for

	wakeMu  sync.Mutex
	changed chan struct{} // nil unless somebody is in Await
}

// New returns a client for Dial, or else for Load and Resume. config.Log must be set.
func New(config nfs.Config, records *record.Store) *Client {
	c := &Client{config: config, records: records, manager: make(Worker, 1), keyed: map[uint64]*entry{}}
	c.life, c.stop = context.WithCancel(context.Background())
	return c
}

func (c *Client) rpcConfig() rpc.Config {
	config := c.config.RPC(wire.Version)
	config.Connect = c.config.Connect
	if c.wantsCallbacks() {
		config.Callbacks = c.callbackProgram()
	}
	// The server may have rebooted, and its grace period does not wait for the next renewal.
	config.OnReconnect = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.renewed, c.binding.retryAt = time.Time{}, time.Time{}
		c.manager.Kick()
	}
	return config
}

// Dial makes a session in the first of versions that the server has. If it has none, the
// error is wire.ErrMinorVersMismatch. It drops the records of any earlier attempt.
func (c *Client) Dial(ctx context.Context, leased State, versions ...options.Version) (err error) {
	c.leased = leased
	if c.rpc, err = rpc.Dial(ctx, c.rpcConfig()); err != nil {
		return err
	}
	c.records.Clear()
	c.identity = identity{name: cmp.Or(c.config.ClientName, "fusenfs/"+rand.Text()), leaseSeconds: defaultLeaseSeconds}
	_, _ = rand.Read(c.identity.verifier[:])
	for _, version := range versions {
		c.minor, c.identity.info.Version = minorOf[version], version
		if err = c.recover(ctx); !errors.Is(err, wire.ErrMinorVersMismatch) {
			break
		}
	}
	if err != nil {
		c.Detach()
		return err
	}
	c.Start(c.manager, "session", c.manage)
	return nil
}

// Resume goes on from what Load has read. It does not wait for the server.
func (c *Client) Resume(leased State) (err error) {
	c.leased = leased
	if c.rpc, err = rpc.New(c.rpcConfig()); err != nil {
		return err
	}
	c.identity.predecessors++
	c.saveIdentity()
	for _, r := range c.obsolete {
		c.records.Write(r.Free)
	}
	c.Start(c.manager, "session", c.manage)
	return nil
}

// Shutdown destroys the session and the client id, after which only Detach may be called.
func (c *Client) Shutdown(ctx context.Context) error {
	c.stop()
	c.workers.Wait()
	c.mu.Lock()
	ops := []wire.Op{&wire.DestroyClientID{ClientID: c.identity.clientID}}
	if c.table != nil {
		ops = []wire.Op{&wire.DestroySession{Session: c.table.id}, ops[0]}
	}
	c.mu.Unlock()
	for _, op := range ops {
		// What the server refuses to drop it has dropped already, or will when the lease ends.
		if err := c.sendAlone(ctx, op); IsAnswer(err) {
			c.config.Log.Debug("the server refused to end the session", "operation", op.Code(), "error", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// Detach leaves the records to a successor, and ends all calls and all background work.
func (c *Client) Detach() {
	c.records.Close()
	c.stop()
	c.Wake()
	c.rpc.Close()
	c.workers.Wait()
}

func (c *Client) currentIdentity() identity {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.identity
}

// Info is valid after Dial or Load, and complete after Survey.
func (c *Client) Info() nfs.Info {
	info := c.currentIdentity().info
	info.NoALPN = c.rpc != nil && c.rpc.NoALPN()
	return info
}

// ClientID is the server's present name for this client.
func (c *Client) ClientID() uint64 { return c.currentIdentity().clientID }

// LeaseNumber counts the times that the server has had no state of ours.
// A stateid is good only under the number that it was granted in.
func (c *Client) LeaseNumber() uint32 { return c.currentIdentity().leaseNumber }

// Predecessors counts the processes that had this client before.
func (c *Client) Predecessors() uint32 { return c.currentIdentity().predecessors }

// Outage counts a server that answers but grants no session as one that is out.
func (c *Client) Outage() error {
	if err := c.rpc.Outage(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.broken
}

// Wake has everyone in Await test their condition again.
func (c *Client) Wake() {
	c.wakeMu.Lock()
	defer c.wakeMu.Unlock()
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

// Await waits until condition holds, and gives up as a call does. The caller holds mu, which
// guards the condition and is released meanwhile. Whoever makes the condition hold calls Wake.
// object names what is waited for, should that take long.
func (c *Client) Await(ctx context.Context, object string, mu sync.Locker, condition func() bool) (err error) {
	for began, first := time.Now(), true; err == nil && !condition(); first = false {
		if first {
			_, watched := c.rpc.Watch(ctx, "", object)
			defer watched.End()
		}
		c.wakeMu.Lock()
		if c.changed == nil {
			c.changed = make(chan struct{})
		}
		changed := c.changed
		c.wakeMu.Unlock()
		if c.records.Closed() {
			break
		}
		mu.Unlock()
		err = c.awaitChange(ctx, changed, began)
		mu.Lock()
	}
	if c.records.Closed() {
		return rpc.ErrClosed
	}
	return err
}

// awaitChange ends a soft mount's wait once its time is up, unless the server
// keeps answering: each answer is a change, also one that says "not yet".
func (c *Client) awaitChange(ctx context.Context, changed <-chan struct{}, began time.Time) error {
	if o := &c.config.Options; o.Soft {
		// Each try waits timeo longer than the last (nfs(5)).
		tries := o.Retransmits + 1
		limit := o.Timeout * time.Duration(tries*(tries+1)/2)
		if time.Since(began) > limit && c.Outage() != nil {
			return nfs.ErrTimeout
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, nfs.ErrTimeout)
		defer cancel()
	}
	return interrupt.Await(ctx, c, changed)
}

// Worker is a goroutine that lives as long as a client. Its channel has room for one kick.
type Worker chan struct{}

// Kick ends the worker's sleep, or else its next one.
func (w Worker) Kick() {
	select {
	case w <- struct{}{}:
	default:
	}
}

// Start has w run step again and again. After an error it backs off, and counts a retry under reason.
func (c *Client) Start(w Worker, reason string, step func(context.Context) (sleep time.Duration, err error)) {
	c.workers.Go(func() {
		for failures := 0; c.life.Err() == nil; {
			sleep, err := step(c.life)
			if err != nil && c.life.Err() == nil {
				_ = c.rpc.Pause(c.life, failures, reason)
				failures++
				continue
			}
			failures = 0
			select {
			case <-w:
			case <-time.After(sleep):
			case <-c.life.Done():
			}
		}
	})
}
