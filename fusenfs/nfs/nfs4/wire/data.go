package wire

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// The values of stable_how4.
const (
	Unstable = iota
	DataSync
	FileSync
)

// Read is READ.
type Read struct {
	StateID StateID
	Offset  uint64
	Count   uint32
	Res     struct {
		EOF  bool
		Data []byte
	}
}

func (o *Read) args(c codec) {
	c.stateID(&o.StateID)
	c.uint64(&o.Offset)
	c.uint32(&o.Count)
}

func (o *Read) result(c codec) {
	c.bool(&o.Res.EOF)
	c.bulk(&o.Res.Data)
}

// Write is WRITE.
type Write struct {
	StateID StateID
	Offset  uint64
	Stable  uint32
	Data    []byte
	Res     struct {
		Count, Committed uint32
		Verifier         nfs.Verifier
	}
}

func (o *Write) args(c codec) {
	c.stateID(&o.StateID)
	c.uint64(&o.Offset)
	c.uint32(&o.Stable)
	c.bulk(&o.Data)
}

func (o *Write) result(c codec) {
	c.uint32(&o.Res.Count)
	c.uint32(&o.Res.Committed)
	c.fixed(o.Res.Verifier[:])
}

// Commit is COMMIT.
type Commit struct {
	Offset uint64
	Count  uint32
	Res    nfs.Verifier
}

func (o *Commit) args(c codec) {
	c.uint64(&o.Offset)
	c.uint32(&o.Count)
}

func (o *Commit) result(c codec) { c.fixed(o.Res[:]) }

// The values of data_content4.
const (
	ContentData = iota
	ContentHole
)

// Seek is SEEK.
type Seek struct {
	StateID StateID
	Offset  uint64
	What    uint32
	Res     struct {
		EOF    bool
		Offset uint64
	}
}

func (o *Seek) args(c codec) {
	c.stateID(&o.StateID)
	c.uint64(&o.Offset)
	c.uint32(&o.What)
}

func (o *Seek) result(c codec) {
	c.bool(&o.Res.EOF)
	c.uint64(&o.Res.Offset)
}

// Allocate is ALLOCATE.
type Allocate struct {
	noResult
	StateID StateID
	Range
}

func (o *Allocate) args(c codec) {
	c.stateID(&o.StateID)
	c.span(&o.Range)
}

// Deallocate is DEALLOCATE.
type Deallocate struct{ Allocate }

// Copy is COPY, from the saved file to the current one. A Count of zero means the rest.
type Copy struct {
	From, To                    StateID
	FromOffset, ToOffset, Count uint64
	Consecutive, Synchronous    bool
	OtherServer                 bool // the decoded call named a source server; never encoded
	Res                         struct {
		Callback                 []StateID // one, if the copy goes on in the background
		Count                    uint64
		Committed                uint32
		Verifier                 nfs.Verifier
		Consecutive, Synchronous bool
	}
}

func (o *Copy) args(c codec) {
	c.stateID(&o.From)
	c.stateID(&o.To)
	c.uint64(&o.FromOffset)
	c.uint64(&o.ToOffset)
	c.uint64(&o.Count)
	c.bool(&o.Consecutive)
	c.bool(&o.Synchronous)
	c.ignored(64, func(d *xdr.Decoder) {
		const netAddr = 3
		o.OtherServer = true
		if d.Uint32() == netAddr {
			skipOpaque(d)
		}
		skipOpaque(d)
	})
}

func (o *Copy) result(c codec) {
	array(c, &o.Res.Callback, 1, 16, codec.stateID)
	c.uint64(&o.Res.Count)
	c.uint32(&o.Res.Committed)
	c.fixed(o.Res.Verifier[:])
	o.requirements(c)
}

func (o *Copy) failure(c codec, status Status) {
	if status == ErrOffloadNoReqs {
		o.requirements(c)
	}
}

func (o *Copy) requirements(c codec) {
	c.bool(&o.Res.Consecutive)
	c.bool(&o.Res.Synchronous)
}
