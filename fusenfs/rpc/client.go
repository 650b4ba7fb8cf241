// Package rpc is ONC RPC (RFC 5531) over TCP and TLS (RFC 9289), in both directions.
//
// A Client rides out lost connections. Do seals and writes a call on its caller's goroutine. One
// goroutine for each connection reads the replies, and dials again when the connection is lost.
// A Program answers incoming calls, for the built-in server and on a client's connections.
//
// Lock order: conn.writing, Client.mu, then conn.mu, health.mu or the stall.Monitor's.
package rpc

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/stall"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

const (
	defaultTimeout = 60 * time.Second
	// establishTimeout leaves time for a KDC that answers over TCP, but not over UDP.
	establishTimeout = 30 * time.Second
	// MaxCallbacks bounds the server's calls that run at once. One still counts just after
	// its reply has left, so a back channel should offer no more than half as many slots.
	MaxCallbacks = 16
)

// Config says which program to call, and how.
type Config struct {
	Host string
	Port int
	// Beside, if set, is a client whose address this one follows: one name may stand for several servers.
	Beside *Client
	// FindPort, if Port is zero, is asked before every connection.
	FindPort func(ctx context.Context, host netip.Addr) (int, error)
	// Connect, if set, takes the place of TCP, as in a simulation. It does not go with KeepPort.
	Connect          func(context.Context) (net.Conn, error)
	Program, Version uint32
	Network          string // "tcp" if empty, or "tcp4" or "tcp6"
	Connections      int
	ReservedPort     bool // try a source port below 1024, where permitted
	// Timeout and Retransmits are timeo and retrans of nfs(5). After them a Soft client gives up.
	Timeout     time.Duration
	Retransmits int
	Soft        bool
	// TLS is asked before every connection, so it may return renewed certificates. It is nil for plain text.
	TLS func() Certificates
	// KeepPort makes the first attempt to reconnect use the old source port, by which an
	// NFSv3 server's reply cache knows the client. Later ones never do: a NAT may have
	// pinned that port to a server that is gone.
	KeepPort bool
	// Auth is AUTH_SYS as root if it is nil.
	Auth auth.Auth
	// Callbacks answers the server's calls. Close waits for its handlers, after ending their context.
	Callbacks *Program
	// Rejected, if set, joins the chain of every AuthError: it is the program's own word for one.
	Rejected error
	// OnReconnect, if set, is called when a connection has replaced a lost one. It must not block.
	OnReconnect func()
	// Meter counts the calls of a volume. A client without one adds only to the process's latencies, and logs no outage.
	Meter *metrics.Meter
	Log   *slog.Logger
}

// Client calls one program on one server. It is safe for concurrent use.
type Client struct {
	config     Config
	negotiator auth.Negotiator // config.Auth, if it is one
	life       context.Context // ends the background work at Close
	stop       context.CancelFunc
	callbacks  errgroup.Group
	workers    sync.WaitGroup
	xid        atomic.Uint32
	generation atomic.Uint64
	noALPN     atomic.Bool
	health     health
	stalls     *stall.Monitor

	mu      sync.Mutex
	conns   []*conn       // one for each of nconnect; nil while it is down
	next    int           // takes turns among conns
	changed chan struct{} // closed and replaced when a connection comes up
	remote  netip.Addr    // where the last connection went
}

// Dial returns a client whose server has answered a NULL call, and agreed on any security context. It makes one attempt,
// and its error is a *DialError unless the certificates cannot be read.
func Dial(ctx context.Context, config Config) (*Client, error) {
	c, err := newClient(config)
	if err != nil {
		return nil, err
	}
	first, err := c.dial(ctx, 0)
	if err != nil {
		c.stop()
		return nil, err
	}
	c.adopt(0, first)
	c.start()
	if err := c.establish(ctx); err != nil {
		c.Close()
		return nil, &DialError{Authenticate, config.Host, err}
	}
	return c, nil
}

func (c *Client) establish(ctx context.Context) error {
	if c.negotiator == nil {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, establishTimeout, ErrSilent)
	defer cancel()
	return c.negotiator.Establish(ctx, c.exchange)
}

func (c *Client) exchange(ctx context.Context, with auth.Auth, decode func(*xdr.Decoder) error) error {
	return c.Do(ctx, &Call{Procedure: procNull, Auth: with, Decode: decode})
}

// New returns at once a client that connects in the background. It fails only if
// the certificates cannot be read.
func New(config Config) (*Client, error) {
	c, err := newClient(config)
	if err == nil {
		c.start()
	}
	return c, err
}

func newClient(config Config) (*Client, error) {
	config.Log = cmp.Or(config.Log, slog.Default())
	config.Auth = cmp.Or[auth.Auth](config.Auth, &auth.Plain{Flavor: auth.Sys})
	config.Network = cmp.Or(config.Network, "tcp")
	config.Timeout = cmp.Or(config.Timeout, defaultTimeout)
	c := &Client{config: config, conns: make([]*conn, max(config.Connections, 1)), changed: make(chan struct{})}
	if certificates := c.certificates(); certificates != nil {
		if _, err := certificates.tlsConfig(config.Host); err != nil {
			return nil, err
		}
	}
	// After a restart, the same xids would meet the last process's entries in the server's reply cache.
	c.xid.Store(rand.Uint32())
	c.stalls = stall.NewMonitor(config.Log, "an NFS call is still waiting")
	c.callbacks.SetLimit(MaxCallbacks)
	c.negotiator, _ = config.Auth.(auth.Negotiator)
	c.life, c.stop = context.WithCancel(context.Background())
	return c, nil
}

func (c *Client) start() {
	for index, cn := range c.conns {
		c.workers.Go(func() { c.keepConnected(index, cn) })
	}
	if c.negotiator != nil {
		c.workers.Go(func() { c.negotiator.Maintain(c.life, c.exchange) })
	}
	if c.config.Meter != nil {
		c.workers.Go(c.reportHealth)
	}
}

// Close disconnects, discarding what was not yet sent. Calls fail with ErrClosed.
func (c *Client) Close() {
	c.stop()
	c.workers.Wait()
	_ = c.callbacks.Wait()
}

// Disconnect drops the present connections, and so makes new ones.
func (c *Client) Disconnect() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, cn := range c.conns {
		if cn != nil {
			cn.fail(ErrClosed)
		}
	}
}

// Generation grows whenever a connection is made or lost. While it stays the same, so does the server's process.
func (c *Client) Generation() uint64 { return c.generation.Load() }

// Remote returns where the latest connection went, or the zero address before the first.
func (c *Client) Remote() netip.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.remote
}

// keepConnected reads one connection's replies, and replaces it whenever it is lost.
func (c *Client) keepConnected(index int, cn *conn) {
	replacing := false
	for failures := 0; ; failures++ {
		var localPort uint16
		if cn != nil {
			born := time.Now()
			if replacing = true; c.config.KeepPort {
				localPort = uint16(cn.socket.LocalAddr().(*net.TCPAddr).Port)
			}
			err := c.receive(cn)
			c.abandon(index)
			c.config.Log.Debug("lost a connection", "server", c.config.Host, "program", c.config.Program, "error", err)
			if time.Since(born) > maxRedialPause/4 {
				failures = 0
			}
		}
		select {
		case <-c.life.Done():
			return
		case <-time.After(backOff(failures, maxRedialPause)):
		}
		var err error
		if cn, err = c.dial(c.life, localPort); err != nil {
			c.dialFailed(err)
		} else if !c.adopt(index, cn) {
			cn.fail(ErrClosed)
			cn = nil
		} else if replacing && c.config.OnReconnect != nil {
			c.config.OnReconnect()
		}
	}
}

// adopt puts a connection to use, unless the others lead to another server.
func (c *Client) adopt(index int, cn *conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.connectedLocked() && cn.remote != c.remote {
		return false
	}
	if c.remote.IsValid() && cn.remote != c.remote {
		c.config.Log.Info("the server has a new address", "server", c.config.Host, "address", cn.remote)
	}
	cn.index = index
	c.generation.Add(1)
	c.conns[index], c.remote = cn, cn.remote
	c.health.dialErr.Store(nil)
	c.health.heard()
	close(c.changed)
	c.changed = make(chan struct{})
	return true
}

func (c *Client) abandon(index int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conns[index] = nil
	c.generation.Add(1)
}

func (c *Client) dialFailed(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.connectedLocked() {
		c.health.dialErr.Store(&err)
	}
}

func (c *Client) connectedLocked() bool {
	return slices.ContainsFunc(c.conns, func(cn *conn) bool { return cn != nil })
}

// pick returns a live connection, or else a channel that is closed when there may be one.
// A call that is sent again prefers its old connection's successor, whose port the server's reply cache knows.
func (c *Client) pick(previous *conn) (*conn, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.next = (c.next + 1) % len(c.conns)
	first := c.next
	if previous != nil {
		first = previous.index
	}
	for i := range c.conns {
		if cn := c.conns[(first+i)%len(c.conns)]; cn != nil && !cn.isDead() {
			return cn, nil
		}
	}
	return nil, c.changed
}

// CountRetry notes in the metrics that a call is being sent again.
func (c *Client) CountRetry(reason string) {
	if c.config.Meter != nil {
		c.config.Meter.CountRetry(reason)
	}
}

// Outage says why the server is not answering, or is nil while it is.
func (c *Client) Outage() error {
	if err := c.health.dialErr.Load(); err != nil {
		return *err
	}
	if c.negotiator != nil {
		if err := c.negotiator.Obstacle(); err != nil {
			return &DialError{Authenticate, c.config.Host, err}
		}
	}
	if silence := c.health.silence(); silence >= outageAfter {
		return fmt.Errorf("%w from %s for %v", ErrSilent, c.config.Host, silence.Round(time.Second))
	}
	return nil
}
