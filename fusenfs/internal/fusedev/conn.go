// Package fusedev mounts /dev/fuse and runs its request loop in such a way that
// another process can take over at any instruction.
//
// The kernel hands each request out once. So it is read straight into shared memory
// (slots.go), and stays in shared memory until it has been answered (request.go). A
// successor runs what it finds there, if the kernel still waits for it (resume.go).
// All mounts of a process share one set of readers (readers.go). A handler's panic
// ends the process, and is counted against its request (panic.go). A request runs only once
// the budget has room for it (admission.go), and writes wait in the kernel (throttle.go).
//
// Lock order: Conn.mu, then slots.mu, a line's, the budget's or the state's own lock. No lock is held while a handler
// runs or a notification waits for pages, so the filesystem may call in with its own held.
package fusedev

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/rpc/stall"
	"fusenfs.io/csi/fusenfs/state"
)

// Filesystem answers a connection's requests.
type Filesystem interface {
	fuse.RawFileSystem
	Limits
	FUSEOptions() *fuse.MountOptions
	// Replied says that a request was answered and that no successor will run it again.
	Replied(unique uint64)
}

// Config is what a connection needs, new or resumed.
type Config struct {
	FS    Filesystem
	State *state.Store
	Log   *slog.Logger
	Meter *metrics.Meter // of this connection alone, or nil
	// Source is the mount's, as the mount table shows it. If it is empty, any fusenfs mount is taken for this one.
	Source string
	// ServerChecks leaves permissions to the server, in place of the kernel. Only Mount reads it.
	ServerChecks bool
	// WriteOutside, if set, has another process write message to device.
	// It reports whether that was done, and if so the result. See InvalidateData.
	WriteOutside func(device int, message []byte) (done bool, err error)
}

// phase only ever moves forward.
type phase int

const (
	serving  phase = iota
	paused         // new requests stay in the kernel's queue
	refusing       // new requests fail
	silenced       // no reply is written and no saved request is dropped
	closed
)

// Conn is one FUSE connection.
type Conn struct {
	config  Config
	readers *readers
	server  *fuse.ProtocolServer
	tag     uint64 // marks this connection's requests in the shared slots

	// mu is held for reading around each use of device, none of which waits for a request.
	mu     sync.RWMutex
	device int
	phase  phase

	running       *atomic.Int64 // requests read and not yet finished; the meter's
	notifications atomic.Int64  // invalidations of data under way
	inherited     []request     // until Serve
	replayed      sync.Map      // the uniques of inherited requests that are not yet answered
	reads, calls  line
	shed          line         // writes whose data was dropped
	shedding      atomic.Bool  // see throttle.go
	waiters       sync.Map     // the *waiter of all lines, by unique
	lent          sync.Map     // by unique, the data of a READ whose handler has just returned
	refusedAt     atomic.Int64 // the minute of the last warning
	stalls        *stall.Monitor
	rescuer       rescuer
	lifetime      context.Context
	markGone      context.CancelFunc
}

func newConn(config Config, device int) (*Conn, error) {
	readers, err := processReaders()
	if err != nil {
		return nil, err
	}
	lifetime, markGone := context.WithCancel(context.Background())
	config.Meter = cmp.Or(config.Meter, new(metrics.Meter))
	return &Conn{
		config: config, readers: readers, running: &config.Meter.InProgress, device: device, lifetime: lifetime, markGone: markGone,
		stalls: stall.NewMonitor(config.Log, "a FUSE request is still waiting"),
	}, nil
}

// Descriptors returns what a successor passes to Resume. They stay the Conn's.
func (c *Conn) Descriptors() (device, slots int) { return c.device, c.readers.slots.fd }

// Serve starts to answer requests, and returns.
func (c *Conn) Serve() error {
	c.running.Add(int64(len(c.inherited)))
	for _, r := range c.inherited {
		go c.admit(r)
	}
	c.inherited = nil
	c.readers.conns.Store(int32(c.device), c)
	return c.readers.arm(unix.EPOLL_CTL_ADD, c)
}

// Lifetime ends when the kernel ends the connection: its last mount went, or it was aborted.
func (c *Conn) Lifetime() context.Context { return c.lifetime }

// Pause leaves new requests to a successor. Those under way are still answered.
func (c *Conn) Pause() { c.advance(paused) }

// Refuse fails new requests with EIO. Those under way are still answered.
func (c *Conn) Refuse() { c.advance(refusing) }

// Silence leaves the requests under way to a successor as well, whatever their handlers return.
func (c *Conn) Silence() { c.advance(silenced) }

func (c *Conn) advance(to phase) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase == paused && to == refusing {
		// A request that came during the pause has used up the device's turn in the epoll.
		c.rearm()
	}
	c.phase = max(c.phase, to)
}

// Quiet waits for the handlers and notifications under way, and reports whether they ended within limit.
func (c *Conn) Quiet(ctx context.Context, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for c.running.Load() > 0 || c.notifications.Load() > 0 {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(2 * time.Millisecond):
		}
	}
	return true
}

// Close closes the device. If no holder has a copy, that aborts the connection:
// every call on the mount, waiting or yet to come, fails.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase == closed {
		return nil
	}
	c.phase = closed
	c.readers.remove(c)
	c.rescuer.dismiss()
	return unix.Close(c.device)
}
