package holder

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	firstRetry = 20 * time.Millisecond
	lastRetry  = 250 * time.Millisecond
)

// Client keeps a holder supplied with descriptors, through the holder's restarts.
// A holder that is not running counts as one that holds nothing.
type Client struct {
	path    string
	log     *slog.Logger
	stop    context.CancelFunc
	watcher sync.WaitGroup
	failed  chan struct{} // has the watcher start over

	// mu is held across each call that changes what is held, to keep them in order.
	mu sync.Mutex
	// wanted is what the holder should have. A nil value is a drop that it has not confirmed.
	wanted map[string][]int
}

// NewClient returns a client of the holder at path, which need not be running yet.
func NewClient(path string, log *slog.Logger) (*Client, error) {
	if err := checkPath(path); err != nil {
		return nil, fmt.Errorf("holder %s: %w", path, err)
	}
	ctx, stop := context.WithCancel(context.Background())
	c := &Client{
		path: path, log: log.With("holder", path), wanted: map[string][]int{},
		stop: stop, failed: make(chan struct{}, 1),
	}
	c.watcher.Go(func() { c.watch(ctx) })
	return c, nil
}

// Close leaves the holder with what it has. Only after it, or after Drop, may the
// caller close descriptors that it has Put.
func (c *Client) Close() {
	c.stop()
	c.watcher.Wait()
}

// Put has the holder keep descriptors under key, in place of any others. After an
// error the client goes on trying.
func (c *Client) Put(key string, descriptors ...int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wanted[key] = descriptors
	return c.retryOn(c.update(key))
}

// Drop has the holder close what it keeps under key.
func (c *Client) Drop(key string) error { return c.Put(key) }

// Sync makes sure that a holder is running and has everything.
func (c *Client) Sync() error { return c.retryOn(c.updateAll()) }

func (c *Client) retryOn(err error) error {
	if err != nil {
		select {
		case c.failed <- struct{}{}:
		default:
		}
	}
	return err
}

func (c *Client) updateAll() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.wanted {
		if err := c.update(key); err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) update(key string) error {
	if descriptors := c.wanted[key]; descriptors != nil {
		_, err := c.call(message{kind: putRequest, body: []byte(key), descriptors: descriptors}, patience)
		return err
	}
	_, err := c.call(message{kind: dropRequest, body: []byte(key)}, patience)
	if err = unlessAbsent(err); err == nil {
		delete(c.wanted, key)
	}
	return err
}

// Get returns copies of the descriptors under key, or none. They are the caller's to close.
func (c *Client) Get(key string) ([]int, error) {
	replies, err := c.call(message{kind: getRequest, body: []byte(key)}, patience)
	if err != nil {
		return nil, unlessAbsent(err)
	}
	return replies[0].descriptors, nil
}

// Keys lists what the holder keeps, for any client.
func (c *Client) Keys() ([]string, error) {
	replies, err := c.call(message{kind: listRequest}, patience)
	var keys []string
	for _, reply := range replies {
		if reply.kind == keyReply {
			keys = append(keys, string(reply.body))
		}
	}
	return keys, unlessAbsent(err)
}

// Write has the holder write data to a descriptor. It reports whether the holder did, and if so the result.
func (c *Client) Write(descriptor int, data []byte) (done bool, err error) {
	replies, err := c.call(message{kind: writeRequest, body: data, descriptors: []int{descriptor}}, time.Hour)
	if err != nil || len(replies[0].body) != 4 {
		return false, err
	}
	if errno := binary.LittleEndian.Uint32(replies[0].body); errno != 0 {
		return true, syscall.Errno(errno)
	}
	return true, nil
}

func unlessAbsent(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) {
		return nil
	}
	return err
}

func (c *Client) call(request message, timeout time.Duration) ([]message, error) {
	conn, replies, err := c.roundTrip(request, timeout)
	if hungUp(err) && request.kind != writeRequest { // that holder has stopped, perhaps for a successor
		conn, replies, err = c.roundTrip(request, timeout)
	}
	if err == nil {
		_ = conn.Close()
	}
	return replies, err
}

// roundTrip returns the replies to a request, and its connection, still open.
func (c *Client) roundTrip(request message, timeout time.Duration) (*net.UnixConn, []message, error) {
	conn, err := dial(c.path)
	if err != nil {
		return nil, nil, fmt.Errorf("reach the holder: %w", err)
	}
	_ = conn.SetDeadline(time.Now().Add(timeout))
	if err = checkPeer(conn); err == nil {
		err = send(conn, request)
	}
	var replies []message
	for err == nil {
		var reply message
		reply, err = receive(conn)
		replies = append(replies, reply)
		switch reply.kind {
		case doneReply:
			return conn, replies, nil
		case errorReply:
			err = fmt.Errorf("it refused: %s", reply.body)
		}
	}
	_ = conn.Close()
	return nil, nil, fmt.Errorf("ask the holder at %s: %w", c.path, err)
}

// watch gives each new holder everything again.
func (c *Client) watch(ctx context.Context) {
	delay, warned := firstRetry, false
	for {
		conn, _, err := c.roundTrip(message{kind: watchRequest}, patience)
		if err == nil {
			if err = c.updateAll(); err == nil {
				if warned {
					c.log.Info("the holder is back and has every mount")
				}
				delay, warned = firstRetry, false
				c.awaitLoss(ctx, conn)
			}
			_ = conn.Close()
		}
		if err != nil && !warned {
			c.log.Warn("no holder: until it runs, mounts will not survive a restart of this process", "error", err)
			warned = true
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
			delay = min(2*delay, lastRetry)
		}
	}
}

func (c *Client) awaitLoss(ctx context.Context, conn *net.UnixConn) {
	lost := make(chan struct{})
	_ = conn.SetDeadline(time.Time{})
	go func() {
		defer close(lost)
		_, _ = conn.Read(make([]byte, 1)) // the holder sends nothing more
	}()
	select {
	case <-lost:
	case <-c.failed:
	case <-ctx.Done():
	}
}
