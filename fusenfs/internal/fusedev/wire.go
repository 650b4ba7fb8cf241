package fusedev

import (
	"encoding/binary"
	"syscall"
)

// Sizes and numbers from linux/fuse.h.
const (
	inHeaderSize  = 40
	outHeaderSize = 16

	opForget      = 2
	opRead        = 15
	opWrite       = 16
	opGetxattr    = 22
	opListxattr   = 23
	opInit        = 26
	opReaddir     = 28
	opInterrupt   = 36
	opIoctl       = 39
	opBatchForget = 42
	opReaddirplus = 44

	notifyInvalInode = 2
	notifyStore      = 4
	// interruptBit turns the unique of a request into that of its INTERRUPT.
	interruptBit = 1
)

// header reads the fields that a request starts with.
type header []byte

func (h header) size() int      { return int(binary.NativeEndian.Uint32(h)) }
func (h header) opcode() uint32 { return binary.NativeEndian.Uint32(h[4:]) }
func (h header) unique() uint64 { return binary.NativeEndian.Uint64(h[8:]) }

// awaitsReply is false for the requests that a successor must not run: a second
// FORGET would drop a node in use, and the kernel can send an INTERRUPT again.
func (h header) awaitsReply() bool {
	op := h.opcode()
	return op != opForget && op != opBatchForget && op != opInterrupt
}

// dataWanted is the most data, beyond fixed structures, that the caller asked for.
func (h header) dataWanted() int {
	switch h.opcode() {
	case opRead, opReaddir, opReaddirplus:
		return int(binary.NativeEndian.Uint32(h[inHeaderSize+16:]))
	case opGetxattr, opListxattr:
		return int(binary.NativeEndian.Uint32(h[inHeaderSize:]))
	case opIoctl:
		return int(binary.NativeEndian.Uint32(h[inHeaderSize+28:]))
	}
	return 0
}

// outMessage encodes a reply, or with a unique of zero a notification.
func outMessage(unique uint64, code int32, body ...uint64) []byte {
	size := outHeaderSize + 8*len(body)
	message := binary.NativeEndian.AppendUint32(make([]byte, 0, size), uint32(size))
	message = binary.NativeEndian.AppendUint32(message, uint32(code))
	message = binary.NativeEndian.AppendUint64(message, unique)
	for _, word := range body {
		message = binary.NativeEndian.AppendUint64(message, word)
	}
	return message
}

func errorReply(unique uint64, errno syscall.Errno) []byte { return outMessage(unique, -int32(errno)) }

func errnoOf(reply []byte) syscall.Errno {
	return syscall.Errno(-int32(binary.NativeEndian.Uint32(reply[4:])))
}
