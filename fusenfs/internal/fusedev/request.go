package fusedev

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/state"
)

// copyLimit is the size up to which copying a request is cheap enough to do always.
const copyLimit = 32 << 10

// request is a message from the kernel, and the shared memory that it lies in.
type request struct {
	header
	record    state.Record // where it was copied to, unless it has a slot
	slot      slot         // where it was read to, if it is pinned there
	charge    charge
	failure   unix.Errno // the answer, if no handler is to run
	inherited bool
	arrived   time.Time // before any wait for room
}

// serveOne reads a request, if there is one, and answers it.
func (c *Conn) serveOne() {
	if r, ok := c.receive(); ok {
		c.admit(r)
	}
}

func (c *Conn) receive() (request, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.phase != serving && c.phase != refusing {
		return request{}, false
	}
	slots := c.readers.slots
	taken := slots.take(c.tag)
	n, err := unix.Read(c.device, taken.buffer())
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ECONNABORTED) {
		slots.release(taken)
		c.markGone()
		return request{}, false
	}
	if err != nil {
		c.rearm()
		slots.release(taken)
		if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			c.config.Log.Error("cannot read a FUSE request", "error", err)
		}
		return request{}, false
	}

	c.running.Add(1)
	r := request{header: taken.buffer()[:n]}
	if c.phase == refusing {
		r.failure = unix.EIO
	}
	if r.failure != 0 || r.opcode() != opWrite || c.chargeWrite(&r) {
		c.rearm()
	}
	if len(r.header) > copyLimit && r.opcode() == opWrite && slots.tryPin() {
		r.slot = taken
		return r, true
	}
	if r.record, err = c.config.State.Put(requestKind, r.header); err == nil {
		r.header = r.record.Bytes()
	} else {
		c.config.Log.Error("cannot save a FUSE request, so it fails", "error", err)
		r.header, r.failure = append(header(nil), r.header[:inHeaderSize]...), unix.EIO
	}
	slots.release(taken)
	return r, true
}

func (c *Conn) handle(r request) {
	defer c.running.Add(-1)
	opcode, unique, awaited := r.opcode(), r.unique(), r.awaitsReply()

	if r.inherited {
		defer c.replayed.Delete(unique)
	}
	if r.charge.account != nil {
		defer r.charge.account.Release(r.charge.bytes)
	}

	if r.failure == 0 && !r.waitsForLock() {
		defer c.stalls.Begin(operationName(opcode), "its handler").End()
	}

	var reply [][]byte // in parts, of which the first has the header
	if r.failure == 0 && !c.signalWaiter(r.header) {
		buffer := getReplyBuffer(r.dataWanted())
		defer buffer.release()
		n, status := c.dispatch(r.header, buffer.vector[:])
		if n > 0 && opcode == opRead {
			reply = c.withLent(unique, buffer.vector[0][:n])
		} else if n > 0 {
			reply = [][]byte{buffer.vector[0][:n]}
		}
		if !status.Ok() {
			r.failure = unix.EIO
		}
	}
	switch {
	case r.failure != 0 && awaited:
		reply = [][]byte{errorReply(unique, r.failure)}
	case opcode == opInterrupt && len(reply) > 0:
		// Its target is about to start or to be answered. The reply has the kernel ask again: do not spin.
		time.Sleep(time.Millisecond)
	}

	if !c.finish(r, reply...) {
		return
	}
	if awaited {
		c.config.FS.Replied(unique)
	}
	c.observe(opcode, reply, time.Since(r.arrived))
}

// finish writes the reply and drops the saved request, unless both are left to a successor.
func (c *Conn) finish(r request, reply ...[]byte) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.phase >= silenced {
		return false
	}
	if len(reply) > 0 {
		for _, part := range reply {
			touch(part)
		}
		// ENOENT: the connection is gone, or the target of an INTERRUPT has been answered.
		if _, err := unix.Writev(c.device, reply); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENODEV) {
			c.config.Log.Error("the kernel refused a FUSE reply", "operation", operationName(r.opcode()), "error", err)
		}
	}
	if r.slot != nil {
		c.readers.slots.unpin(r.slot)
	}
	r.record.Free()
	return true
}
