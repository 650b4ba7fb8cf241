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

func (o *Read) args(c Codec)   { c.Fields(&o.StateID, &o.Offset, &o.Count) }
func (o *Read) result(c Codec) { c.Fields(&o.Res.EOF, &o.Res.Data) }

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

func (o *Write) args(c Codec)   { c.Fields(&o.StateID, &o.Offset, &o.Stable, &o.Data) }
func (o *Write) result(c Codec) { c.Fields(&o.Res.Count, &o.Res.Committed, &o.Res.Verifier) }

// Commit is COMMIT.
type Commit struct {
	Offset uint64
	Count  uint32
	Res    nfs.Verifier
}

func (o *Commit) args(c Codec)   { c.Fields(&o.Offset, &o.Count) }
func (o *Commit) result(c Codec) { c.Fields(&o.Res) }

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

func (o *Seek) args(c Codec)   { c.Fields(&o.StateID, &o.Offset, &o.What) }
func (o *Seek) result(c Codec) { c.Fields(&o.Res.EOF, &o.Res.Offset) }

// Allocate is ALLOCATE.
type Allocate struct {
	noResult
	StateID StateID
	Range
}

func (o *Allocate) args(c Codec) { c.Fields(&o.StateID, &o.Range) }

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

func (o *Copy) args(c Codec) {
	c.Fields(&o.From, &o.To, &o.FromOffset, &o.ToOffset, &o.Count, &o.Consecutive, &o.Synchronous)
	c.ignored(64, func(d *xdr.Decoder) {
		const netAddr = 3
		o.OtherServer = true
		if d.Uint32() == netAddr {
			skipOpaque(d)
		}
		skipOpaque(d)
	})
}

func (o *Copy) result(c Codec) {
	Array(c, &o.Res.Callback, 1, 16, field)
	c.Fields(&o.Res.Count, &o.Res.Committed, &o.Res.Verifier, &o.Res.Consecutive, &o.Res.Synchronous)
}

func (o *Copy) failure(c Codec, status Status) {
	if status == ErrOffloadNoReqs {
		c.Fields(&o.Res.Consecutive, &o.Res.Synchronous)
	}
}
