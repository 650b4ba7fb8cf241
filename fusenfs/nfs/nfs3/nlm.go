package nfs3

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Version 4 of the lock manager is in RFC 1813 appendix II.
const (
	nlmProgram = 100021
	maxNetObj  = 1024
	// nsmState never changes: to Ganesha another number means that the client rebooted.
	nsmState = 1
	// minSVID keeps clear of the process ids and counters that kernel clients send.
	minSVID = 1 << 23
)

var (
	procTest   = procedure{1, "NLM_TEST", false}
	procLock   = procedure{2, "NLM_LOCK", true}
	procUnlock = procedure{4, "NLM_UNLOCK", true}
)

var (
	errGrace       = errors.New("the lock manager is in its grace period")
	errReconnected = errors.New("the connection changed")
)

// nlmOwner is who holds a lock, as the server sees it.
type nlmOwner struct {
	caller string
	svid   uint32
}

// ownerOf derives an owner from a name. knfsd tells owners apart only by source address
// and svid, and many mounts can share an address, so all of the svid comes from the name.
func ownerOf(name string) nlmOwner {
	sum := sha256.Sum256([]byte(name))
	return nlmOwner{
		caller: fmt.Sprintf("fusenfs-%x", sum[:12]),
		svid:   minSVID + uint32(binary.BigEndian.Uint64(sum[12:])%(math.MaxInt32-minSVID)),
	}
}

// nlm makes the calls of one owner. None of them blocks on the server, which could
// not reach us to say that the wait is over.
type nlm struct {
	rpc   *rpc.Client
	owner nlmOwner
	// guard, if set, can keep a call from being sent.
	guard func(resend bool) error
}

// conflictingLock is the lock that TEST found in the way.
type conflictingLock struct {
	nfs.Lock
	svid uint32
}

func (n nlm) encodeLock(e *xdr.Encoder, h nfs.Handle, lock nfs.Lock) {
	e.String(n.owner.caller)
	e.String(string(h))
	e.String(n.owner.caller) // oh
	e.Uint32(n.owner.svid)
	e.Uint64(lock.Start)
	if lock.End == nfs.ToEnd {
		e.Uint64(0)
	} else {
		e.Uint64(lock.End - lock.Start + 1)
	}
}

// nlmArgs starts with the cookie, which only asynchronous calls need.
func nlmArgs() *xdr.Encoder { return argsOn("\x00\x00\x00\x00") }

func (n nlm) lock(ctx context.Context, h nfs.Handle, lock nfs.Lock, reclaim bool) (sent bool, err error) {
	args := nlmArgs()
	args.Bool(false) // block
	args.Bool(lock.Exclusive)
	n.encodeLock(args, h, lock)
	args.Bool(reclaim)
	args.Uint32(nsmState)
	return n.call(ctx, procLock, args, nil)
}

func (n nlm) unlock(ctx context.Context, h nfs.Handle, lock nfs.Lock) error {
	args := nlmArgs()
	n.encodeLock(args, h, lock)
	_, err := n.call(ctx, procUnlock, args, nil)
	return err
}

// test returns a lock of another owner that conflicts, or nil.
func (n nlm) test(ctx context.Context, h nfs.Handle, lock nfs.Lock) (other *conflictingLock, err error) {
	args := nlmArgs()
	args.Bool(lock.Exclusive)
	n.encodeLock(args, h, lock)
	_, err = n.call(ctx, procTest, args, func(d *xdr.Decoder) { other = decodeConflict(d) })
	if errors.Is(err, nfs.ErrDenied) && other != nil {
		err = nil
	}
	return other, err
}

func (n nlm) call(ctx context.Context, proc procedure, args *xdr.Encoder, denied func(*xdr.Decoder)) (sent bool, err error) {
	var refusal error
	call := callOf(proc, args, func(d *xdr.Decoder) {
		d.Opaque(maxNetObj) // cookie
		if refusal = nlmError(d.Uint32()); errors.Is(refusal, nfs.ErrDenied) && denied != nil {
			denied(d)
		}
	})
	call.BeforeSend = n.guard
	switch err = n.rpc.Do(ctx, call); {
	case err == nil:
		err = refusal
	case isAnswer(err):
		err = fmt.Errorf("%w: %s: %w", nfs.ErrNoLocks, proc.name, err)
	}
	return call.Sends > 0, err
}

func decodeConflict(d *xdr.Decoder) *conflictingLock {
	h := &conflictingLock{Lock: nfs.Lock{Exclusive: d.Bool(), End: nfs.ToEnd}, svid: d.Uint32()}
	d.Opaque(maxNetObj) // oh
	h.Start = d.Uint64()
	if length := d.Uint64(); length != 0 && length <= math.MaxUint64-h.Start {
		h.End = h.Start + length - 1
	}
	h.Lock = clampLock(h.Lock)
	return h
}

// clampLock runs a lock to the end of the file if it reaches the largest offset that a server can name.
func clampLock(lock nfs.Lock) nfs.Lock {
	if lock.End >= math.MaxInt64 {
		lock.End = nfs.ToEnd
	}
	return lock
}

// isRefusal reports whether the lock manager said no, and would again.
func isRefusal(err error) bool { return isAnswer(err) || errors.Is(err, nfs.ErrNoLocks) }

// nlmErrors is indexed by nlm4_stats.
var nlmErrors = []error{
	0: nil, 1: nfs.ErrDenied, 3: nfs.ErrDenied, // GRANTED, DENIED, BLOCKED
	2: fmt.Errorf("%w: its lock manager answered NOLOCKS, as it does when rpc.statd is not running there", nfs.ErrNoLocks),
	4: errGrace, 5: nfs.ErrDeadlock, 6: nfs.ErrROFS, 7: nfs.ErrStale, 8: nfs.ErrFBig,
}

func nlmError(status uint32) error {
	if status < uint32(len(nlmErrors)) {
		return nlmErrors[status]
	}
	return fmt.Errorf("%w: its lock manager answered with status %d", nfs.ErrNoLocks, status)
}
