package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

const (
	dialTimeout = 10 * time.Second
	// reconnectTimeout is short: a grace period may be running while a NAT still points at the old server.
	reconnectTimeout = 4 * time.Second
	// deadPeer is how long the server's kernel may leave data or probes unacknowledged.
	deadPeer = 30 * time.Second

	// The range that Linux's own client draws from.
	minReservedPort, maxReservedPort = 665, 1023
	reservedPortTries                = 32
)

// Hosts holds the addresses of lower-case names that are never looked up. Set it before any client is made.
var Hosts map[string]netip.Addr

// dial makes one attempt at each of the server's addresses, from localPort if that is not zero.
func (c *Client) dial(ctx context.Context, localPort uint16) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	hosts, err := c.resolve(ctx)
	if err != nil {
		return nil, &DialError{Resolve, c.config.Host, err}
	}
	deadline, _ := ctx.Deadline()
	var furthest *DialError
	for i, host := range hosts {
		share, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(len(hosts)-i))
		cn, err := c.dialHost(share, host, localPort)
		cancel()
		if err == nil {
			return cn, nil
		}
		if furthest == nil || err.Step == Greet || err.Step == StartTLS {
			furthest = err
		}
	}
	return nil, furthest
}

// resolve lists the server's addresses, first the one that worked last.
func (c *Client) resolve(ctx context.Context) ([]netip.Addr, error) {
	if c.config.Beside != nil {
		return c.config.Beside.awaitRemote(ctx)
	}
	literal, _ := netip.ParseAddr(c.config.Host)
	if host := cmp.Or(literal, Hosts[strings.ToLower(c.config.Host)]); host.IsValid() {
		return []netip.Addr{host.Unmap()}, nil
	}
	c.mu.Lock()
	last, connected := c.remote, c.connectedLocked()
	c.mu.Unlock()
	if connected {
		return []netip.Addr{last}, nil
	}
	hosts, err := net.DefaultResolver.LookupNetIP(ctx, strings.Replace(c.config.Network, "tcp", "ip", 1), c.config.Host)
	if err != nil && last.IsValid() {
		// Cluster DNS may be down for the same reason that the connection was.
		return []netip.Addr{last}, nil
	}
	for i := range hosts {
		hosts[i] = hosts[i].Unmap()
	}
	if i := slices.Index(hosts, last); i > 0 {
		hosts[0], hosts[i] = hosts[i], hosts[0]
	}
	return hosts, err
}

// awaitRemote returns the server's address once there is a connection to it.
func (c *Client) awaitRemote(ctx context.Context) ([]netip.Addr, error) {
	for {
		cn, changed := c.pick(nil)
		if cn != nil {
			return []netip.Addr{cn.remote}, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, cmp.Or(c.Outage(), ErrSilent)
		}
	}
}

func (c *Client) dialHost(ctx context.Context, host netip.Addr, localPort uint16) (*conn, *DialError) {
	port := c.config.Port
	if port == 0 {
		var err error
		if port, err = c.config.FindPort(ctx, host); err != nil {
			return nil, &DialError{FindPort, host.String(), err}
		}
	}
	address := netip.AddrPortFrom(host, uint16(port)).String()
	certificates := c.certificates()
	cn, err := c.dialAddress(ctx, host, address, localPort, certificates)
	if err != nil && err.Step == StartTLS && certificates.Fallback != nil {
		// If this fails too, the first error stands: it is about the certificates that are meant to work.
		if cn, fallbackErr := c.dialAddress(ctx, host, address, localPort, certificates.Fallback); fallbackErr == nil {
			c.config.Log.Warn("connected with the earlier certificates, since the renewed ones failed", "server", c.config.Host, "error", err)
			return cn, nil
		}
	}
	return cn, err
}

func (c *Client) dialAddress(ctx context.Context, host netip.Addr, address string, localPort uint16, certificates *Certificates) (*conn, *DialError) {
	socket, err := c.connect(ctx, address, localPort)
	if err != nil {
		return nil, &DialError{Connect, address, plainError(ctx, err)}
	}
	cn := newConn(socket, host)
	keep := context.AfterFunc(ctx, func() { cn.fail(ErrSilent) })
	step := Greet
	if certificates != nil {
		step = StartTLS
		err = c.startTLS(cn, certificates)
	}
	if err == nil {
		// Proxies and user-mode networks accept connections for a server that is gone,
		// and TLS 1.3 reports a rejected client certificate only now.
		var answered bool
		if answered, err = c.greet(cn, &auth.Plain{Flavor: auth.None}); answered {
			step = Greet
		}
	}
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		cn.fail(err)
		return nil, &DialError{step, address, plainError(ctx, err)}
	}
	if certificates != nil && certificates.OnAccepted != nil {
		certificates.OnAccepted()
	}
	return cn, nil
}

// plainError drops the addresses that DialError already has, and names a timeout.
func plainError(ctx context.Context, err error) error {
	switch call, failed := errors.AsType[*os.SyscallError](err); {
	case errors.Is(ctx.Err(), context.Canceled):
		return context.Cause(ctx)
	case ctx.Err() != nil, errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return ErrSilent
	case failed:
		// Wrapped, since a bare errno would be passed on to a program as its own.
		return fmt.Errorf("%w", call.Err)
	}
	return err
}

// connect tries the old source port, then reserved ones, then any.
func (c *Client) connect(ctx context.Context, address string, localPort uint16) (net.Conn, error) {
	if c.config.Connect != nil {
		return c.config.Connect(ctx)
	}
	reserved := c.config.ReservedPort
	for try := 0; ; try++ {
		port := 0
		switch {
		case try == 0 && localPort != 0 && (!reserved || localPort <= maxReservedPort):
			port = int(localPort)
		case reserved && try < reservedPortTries:
			port = minReservedPort + rand.N(maxReservedPort-minReservedPort+1)
		case reserved && try == reservedPortTries:
			port = int(localPort)
		}
		dialer := net.Dialer{
			LocalAddr:       &net.TCPAddr{Port: port},
			KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: deadPeer / 3, Interval: deadPeer / 6, Count: 4},
			Control:         configureSocket,
		}
		if c.Generation() > 0 {
			dialer.Timeout = reconnectTimeout
		}
		socket, err := dialer.DialContext(ctx, c.config.Network, address)
		switch {
		case err == nil:
			return socket, nil
		case port != 0 && errors.Is(err, syscall.EACCES):
			try = max(try, reservedPortTries-1)
		case port == 0 || !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL):
			return nil, err
		}
	}
}

// configureSocket makes a close, even by a kill, discard unsent bytes: a WRITE that
// outlived its connection could land on top of a newer one.
func configureSocket(_, _ string, raw syscall.RawConn) error {
	var err error
	controlErr := raw.Control(func(fd uintptr) {
		err = errors.Join(
			unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
			// Connections to different servers can then share the few reserved ports.
			unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
			unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(deadPeer.Milliseconds())),
		)
	})
	return errors.Join(controlErr, err)
}

// greet makes a NULL call on a connection that nobody else uses yet.
func (c *Client) greet(cn *conn, call auth.Call) (answered bool, err error) {
	sent := c.xid.Add(1)
	e := c.startCall(nil, sent, procNull)
	_, _, _ = call.Seal(c.life, &e, auth.Args{}) // the plain flavors neither wait nor fail
	writeErr := WriteRecord(cn.stream, e.Bytes())
	// Read even so: a TLS alert says more than the broken pipe that follows it.
	record, err := ReadRecord(cn.stream, headerRoom)
	if errors.Is(err, ErrTooLarge) {
		return false, fmt.Errorf("%w: what answered is not an RPC server", xdr.ErrMalformed)
	}
	if err != nil {
		return false, fmt.Errorf("the connection was closed: %w", err)
	}
	defer record.Release()
	xid, err := c.decodeReply(xdr.NewDecoder(record.Bytes), call)
	if err == nil && xid != sent {
		err = fmt.Errorf("%w: the reply is to another call", xdr.ErrMalformed)
	}
	return true, cmp.Or(err, writeErr)
}
