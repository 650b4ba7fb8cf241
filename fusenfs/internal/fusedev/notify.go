package fusedev

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/internal/fusedev/fusewrite"
)

// InvalidateAttr makes the kernel ask for a node's attributes again. It waits for no request.
func (c *Conn) InvalidateAttr(node uint64) error {
	const noData = math.MaxUint64 // an offset of -1
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.phase >= silenced {
		return nil
	}
	_, err := unix.Write(c.device, outMessage(0, notifyInvalInode, node, noData, 0))
	return unlessUncached(err)
}

// Extend raises the size that the kernel has for a node. It waits as InvalidateData does.
//
// Only a store of data does that, and one of no bytes is ignored. The kernel sets the size
// before it copies, so a store of one byte that it cannot read changes nothing else.
func (c *Conn) Extend(node, size uint64) error {
	if size == 0 {
		return nil
	}
	message := outMessage(0, notifyStore, node, size-1, 0)
	binary.NativeEndian.PutUint32(message, uint32(len(message)+1))
	binary.NativeEndian.PutUint32(message[len(message)-8:], 1) // the length of the data
	if err := c.notifyAndWait(message); !errors.Is(err, unix.EFAULT) {
		return err
	}
	return nil
}

// InvalidateData drops a node's attributes, and its cached pages in a range. A length of
// zero reaches to the end. It waits for reads and writes of those pages, so the caller
// must hold no lock that their handlers need.
func (c *Conn) InvalidateData(node, offset, length uint64) error {
	return c.notifyAndWait(outMessage(0, notifyInvalInode, node, offset, length))
}

// Prune has the kernel forget those of the nodes that nothing uses, as it would for lack of memory.
// Before Linux 6.18 it fails with EINVAL. Invalidating their names is no substitute: that also detaches
// what is mounted on them, and takes the path away from a working directory.
func (c *Conn) Prune(nodes []uint64) error {
	const batch = 512 // fits a message to the holder
	for some := range slices.Chunk(nodes, batch) {
		message := outMessage(0, notifyPrune, append([]uint64{0, 0}, some...)...)
		binary.NativeEndian.PutUint32(message[outHeaderSize:], uint32(len(some)))
		if err := c.notifyAndWait(message); err != nil {
			return err
		}
	}
	return nil
}

// notifyAndWait sends a notification that waits for pages.
//
// That wait is immune to SIGKILL. Were this process killed in it, it would wait for
// its own answers and never exit, and no successor could start. So the holder does
// the waiting where there is one.
func (c *Conn) notifyAndWait(message []byte) error {
	c.mu.RLock()
	if c.phase != serving && c.phase != paused {
		c.mu.RUnlock()
		return nil
	}
	c.notifications.Add(1)
	defer c.notifications.Add(-1)
	device, err := unix.FcntlInt(uintptr(c.device), unix.F_DUPFD_CLOEXEC, 0)
	c.mu.RUnlock()
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(device) }()
	defer c.stalls.Begin("NOTIFY", "the kernel to release cached pages").End()

	if c.config.WriteOutside == nil {
		c.rescuer.start.Do(func() {
			if err := c.startRescuer(device); err != nil {
				c.config.Log.Warn("cannot start the process that keeps kill -9 from hanging this one", "error", err)
			}
		})
	} else if done, err := c.config.WriteOutside(device, message); done {
		return unlessUncached(err)
	}
	return unlessUncached(fusewrite.Message(device, message))
}

// unlessUncached drops the errors which say that the kernel has nothing to invalidate.
func unlessUncached(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}
