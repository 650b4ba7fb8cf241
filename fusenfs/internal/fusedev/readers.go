package fusedev

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// maxIdleReaders bounds the threads that wait for a request.
const maxIdleReaders = 4

// readers are goroutines that wait on one epoll for a request of any connection, and
// run its handler themselves. The last idle one starts another first, so a handler
// may wait for as long as it likes, and an idle connection costs no thread.
type readers struct {
	epoll int
	slots *slots
	idle  atomic.Int32
	conns sync.Map // by device, as an int32
}

var processReaders = sync.OnceValues(func() (*readers, error) {
	slots, err := newSlots()
	if err != nil {
		return nil, err
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create the epoll for FUSE requests: %w", err)
	}
	r := &readers{epoll: epoll, slots: slots}
	r.start()
	return r, nil
})

// arm makes the next request of c wake exactly one reader.
func (r *readers) arm(op int, c *Conn) error {
	return unix.EpollCtl(r.epoll, op, c.device, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT, Fd: int32(c.device)})
}

func (c *Conn) rearm() {
	if err := c.readers.arm(unix.EPOLL_CTL_MOD, c); err != nil {
		c.config.Log.Error("cannot wait for further FUSE requests", "error", err)
	}
}

// remove is needed although the device is about to be closed: the holder's copy would keep it in the epoll.
func (r *readers) remove(c *Conn) {
	if _, added := r.conns.LoadAndDelete(int32(c.device)); added {
		_ = unix.EpollCtl(r.epoll, unix.EPOLL_CTL_DEL, c.device, nil)
	}
}

func (r *readers) start() {
	r.idle.Add(1)
	go r.run()
}

func (r *readers) run() {
	var events [1]unix.EpollEvent
	for {
		if _, err := unix.EpollWait(r.epoll, events[:], -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			panic(fmt.Errorf("wait for FUSE requests: %w", err)) // only a closed descriptor does this
		}
		if r.idle.Add(-1) == 0 {
			r.start()
		}
		if c, ok := r.conns.Load(events[0].Fd); ok {
			c.(*Conn).serveOne()
		}
		for {
			idle := r.idle.Load()
			if idle >= maxIdleReaders {
				return
			}
			if r.idle.CompareAndSwap(idle, idle+1) {
				break
			}
		}
	}
}
