package openstate

import (
	"context"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// Servers limit a client's open-owners, Amazon EFS to 128, so opens share a small pool of them.
// A server keeps one stateid for each owner of a file. Two opens of one file therefore get
// different owners: then one's CLOSE races with no other's OPEN, and cannot touch another's locks.
//
// A create does not know its file until the reply, and by then another open may have found it.
// So creates have a pool of their own, and never meet in it, since each makes a new file.
//
// An OpenID that has the bit pooled ends in its owner's number. Without that bit, as in release
// 0.1.0, or with the number zero, the open is its own owner.
const (
	poolSize                = 8
	firstOpener, firstMaker = 1, 1 + poolSize
	pooled, numberBits      = 1 << 63, 5
)

func poolNumber(id nfs.OpenID) uint64 {
	if id&pooled == 0 {
		return 0
	}
	return uint64(id) % (1 << numberBits)
}

func (o *open) openOwner() wire.Owner {
	if number := poolNumber(o.id); number != 0 {
		return ownerName(pooled | number)
	}
	return ownerName(uint64(o.id))
}

// nextID returns the id for an open of h, or for a create if that is empty.
func (t *Table) nextID(h nfs.Handle) nfs.OpenID {
	t.lastID++
	number := firstMaker + uint64(t.lastID)%poolSize
	if h != "" {
		number = t.freeOwner(h)
	}
	return pooled | t.lastID<<numberBits | nfs.OpenID(number)
}

// freeOwner returns the number of an owner that has no open of h, or zero.
func (t *Table) freeOwner(h nfs.Handle) uint64 {
	for i := range uint64(poolSize) {
		number := firstOpener + (uint64(t.lastID)+i)%poolSize
		if t.byOwner[ownedFile{h, number}] == nil {
			return number
		}
	}
	return 0
}

// awaitOwner sends the CLOSEs that keep an open of h from getting an owner of the pool. It needs mu.
func (t *Table) awaitOwner(ctx context.Context, h nfs.Handle) error {
	if t.freeOwner(h) != 0 {
		return nil
	}
	return t.session.Await(ctx, "the CLOSEs of its file", &t.mu, func() bool {
		t.hurryCloses()
		var holders []*open
		for i := range uint64(poolSize) {
			holders = append(holders, t.byOwner[ownedFile{h, firstOpener + i}])
		}
		return slices.Contains(holders, nil) || !slices.ContainsFunc(holders, func(o *open) bool { return o.unwanted() && o.closing })
	})
}

// ownedFile is what a server keeps one stateid for.
type ownedFile struct {
	handle nfs.Handle
	owner  uint64
}

func (o *open) ownedFile() ownedFile { return ownedFile{o.handle, poolNumber(o.id)} }

// index follows each change of an open that is in the table.
func (t *Table) index(o *open) {
	if number := poolNumber(o.id); number >= firstOpener && number < firstMaker {
		t.byOwner[o.ownedFile()] = o
	}
	t.count(o, o.stateID.Other)
}

func (t *Table) unindex(o *open) {
	if t.byOwner[o.ownedFile()] == o {
		delete(t.byOwner, o.ownedFile())
	}
	t.count(o, [12]byte{})
}

func (t *Table) count(o *open, under [12]byte) {
	if t.sharers[o.counted]--; t.sharers[o.counted] <= 0 {
		delete(t.sharers, o.counted)
	}
	if o.counted = under; under != [12]byte{} {
		t.sharers[under]++
	}
}

// sharesStateID says that a CLOSE would end another open too. That happens where a server has two
// handles for one file, and opens through both were given one owner. The last of them closes it.
func (t *Table) sharesStateID(o *open) bool { return t.sharers[o.stateID.Other] > 1 }
