package wire

import "fusenfs.io/csi/fusenfs/nfs"

// The values of nfs_lock_type4. The last two say that the client will ask again.
const (
	ReadLock = iota + 1
	WriteLock
	ReadLockWait
	WriteLockWait
)

// Range is a span of bytes. A Length of nfs.ToEnd has no end.
type Range struct{ Offset, Length uint64 }

// RangeOf returns the bytes that lock covers.
func RangeOf(lock nfs.Lock) Range {
	if lock.End == nfs.ToEnd {
		return Range{lock.Start, nfs.ToEnd}
	}
	return Range{lock.Start, lock.End - lock.Start + 1}
}

// End returns the last byte of the range. An empty range, or one that wraps around,
// is not valid (RFC 8881, section 18.10.3), and its end is given as nfs.ToEnd.
func (r Range) End() (end uint64, valid bool) {
	switch {
	case r.Length == nfs.ToEnd:
		return nfs.ToEnd, true
	case r.Length == 0 || r.Offset+r.Length < r.Offset:
		return nfs.ToEnd, false
	}
	return r.Offset + r.Length - 1, true
}

// Denied is the conflicting lock that goes with nfs.ErrDenied.
type Denied struct {
	Range
	Type  uint32
	Owner Owner
}

func (c Codec) denied(v *Denied, status Status) {
	if status == nfs.ErrDenied {
		c.Fields(&v.Range, &v.Type, &v.Owner)
	}
}

// Lock is LOCK.
type Lock struct {
	Type    uint32
	Reclaim bool
	Range
	NewOwner bool
	StateID  StateID // of the open if NewOwner, else of the owner's locks
	Owner    Owner   // only if NewOwner
	Res      StateID
	Denied   Denied
}

func (o *Lock) args(c Codec) {
	c.Fields(&o.Type, &o.Reclaim, &o.Range)
	if c.Fields(&o.NewOwner); o.NewOwner {
		c.Fields(new(seqID))
	}
	c.Fields(&o.StateID, new(seqID))
	if o.NewOwner {
		c.Fields(&o.Owner)
	}
}

func (o *Lock) result(c Codec)                 { c.Fields(&o.Res) }
func (o *Lock) failure(c Codec, status Status) { c.denied(&o.Denied, status) }

// LockT is LOCKT.
type LockT struct {
	noResult
	Type uint32
	Range
	Owner  Owner
	Denied Denied
}

func (o *LockT) args(c Codec)                   { c.Fields(&o.Type, &o.Range, &o.Owner) }
func (o *LockT) failure(c Codec, status Status) { c.denied(&o.Denied, status) }

// LockU is LOCKU.
type LockU struct {
	Type    uint32
	StateID StateID
	Range
	Res StateID
}

func (o *LockU) args(c Codec)   { c.Fields(&o.Type, new(seqID), &o.StateID, &o.Range) }
func (o *LockU) result(c Codec) { c.Fields(&o.Res) }
