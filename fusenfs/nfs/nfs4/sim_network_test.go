package nfs4

import (
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"time"

	"fusenfs.io/csi/fusenfs/rpc"
)

// dice is a seed's choices. Its times lie on a coarse grid, so that events often coincide.
type dice struct {
	mu     sync.Mutex
	source *rand.Rand
}

func (d *dice) roll(sides int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.source.IntN(sides)
}

func (d *dice) upTo(limit time.Duration) time.Duration {
	return time.Duration(d.roll(int(limit/time.Millisecond)+1)) * time.Millisecond
}

// simNetwork carries records in memory, each connection's in order.
type simNetwork struct {
	*dice
	deliver func(*simConn, []byte)
	workers sync.WaitGroup

	mu                     sync.Mutex
	conns                  []*simConn
	downUntil, frozenUntil time.Time
}

// simConn is the server's end of a connection.
type simConn struct {
	socket         net.Conn
	calls, replies chan []byte
	life           context.Context //nolint:containedctx // ends with the connection
	drop           context.CancelFunc
}

func (c *simConn) alive() bool { return c != nil && c.life.Err() == nil }

func (c *simConn) send(record []byte) {
	select {
	case c.replies <- record:
	case <-c.life.Done():
	}
}

func (n *simNetwork) connect(context.Context) (net.Conn, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if time.Now().Before(n.downUntil) {
		return nil, syscall.ECONNREFUSED
	}
	const backlog = 4096
	clientsEnd, serversEnd := net.Pipe()
	c := &simConn{socket: serversEnd, calls: make(chan []byte, backlog), replies: make(chan []byte, backlog)}
	c.life, c.drop = context.WithCancel(context.Background())
	context.AfterFunc(c.life, func() { c.socket.Close() })
	n.conns = append(n.conns, c)
	n.workers.Go(func() {
		defer c.drop()
		for {
			record, err := rpc.ReadRecord(c.socket, rpc.MaxRecord)
			if err != nil {
				return
			}
			c.calls <- record.Bytes
		}
	})
	n.workers.Go(func() { n.carry(c, c.calls, func(record []byte) { n.deliver(c, record) }) })
	n.workers.Go(func() { n.carry(c, c.replies, func(record []byte) { _ = rpc.WriteRecord(c.socket, record) }) })
	return clientsEnd, nil
}

// carry loses what is queued when the connection ends, and delivers what has set out.
func (n *simNetwork) carry(c *simConn, queue <-chan []byte, deliver func([]byte)) {
	for {
		select {
		case record := <-queue:
			time.Sleep(n.upTo(2 * time.Millisecond))
			n.mu.Lock()
			thaw := time.Until(n.frozenUntil)
			n.mu.Unlock()
			time.Sleep(thaw)
			deliver(record)
		case <-c.life.Done():
			return
		}
	}
}

// cut drops all connections, and refuses new ones for a while.
func (n *simNetwork) cut(while time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, c := range n.conns {
		c.drop()
	}
	n.conns, n.downUntil = nil, time.Now().Add(while)
}

// freeze holds all records for a while, and loses none. To the server that is a client which was stopped.
func (n *simNetwork) freeze(while time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.frozenUntil = time.Now().Add(while)
}
