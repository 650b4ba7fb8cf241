package nfs4

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// generationShift leaves each process a range of OpenIDs of its own.
const generationShift = 40

var errNotOpen = errors.New("the file is not open")

// open is one OpenID. It is its own open-owner, so its CLOSE races with no other's OPEN.
// Its stateids have a seqid of zero, which always means the latest (RFC 8881, section 8.2.2).
type open struct {
	id      nfs.OpenID
	handle  nfs.Handle // empty until a Create is answered
	access  nfs.Access
	cred    auth.Cred
	epoch   uint32       // that the stateids are of
	stateID wire.StateID // zero while the server has none
	lockIDs map[uint64]wire.StateID
	locks   lockset.Set
	doubt   *lockChange // on its way, or left with no answer

	unclaimed bool // the server had it in an earlier epoch
	lost      bool // and so poisoned
	closing   bool
	record    state.Record

	closeBy   time.Time // when its CLOSE stops waiting for a ride
	users     int       // calls in flight
	busy      bool      // a call has the turn to change the stateids
	queued    bool      // in closes or chores, or on its way from there
	refused   bool      // the server would not open it again, so I/O is stateless
	inherited bool      // from an earlier process
	orphan    bool      // kept by Prune only for the repeat of its Create
}

func (o *open) file() nfs.File { return nfs.File{Handle: o.handle, Open: o.id} }

func (o *open) granted() bool { return o.stateID != wire.StateID{} }

func (o *open) openOp(access nfs.Access, claim uint32) *wire.Open {
	return &wire.Open{
		Access: uint32(access) | wire.WantNoDelegation,
		Owner:  wire.Owner{Name: string(binary.BigEndian.AppendUint64(nil, uint64(o.id)))},
		Claim:  claim,
	}
}

func (c *client) addOpen(ctx context.Context, h nfs.Handle, access nfs.Access) *open {
	c.lastOpen++
	o := &open{id: c.lastOpen, handle: h, access: access, cred: auth.CredOf(ctx, c.config.Cred), epoch: c.identity.epoch}
	c.opens[o.id] = o
	c.saveOpen(o)
	return o
}

// find returns an open that calls may use.
func (c *client) find(id nfs.OpenID) (*open, error) {
	switch o := c.opens[id]; {
	case o != nil && o.lost:
		return nil, nfs.ErrLockLost
	case o == nil || o.closing:
		return nil, errNotOpen
	default:
		return o, nil
	}
}

// takeTurn waits until no other call is changing the open's stateids. endTurn follows.
func (c *client) takeTurn(ctx context.Context, id nfs.OpenID) (o *open, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var unusable error
	err = c.await(ctx, true, func() bool {
		o, unusable = c.find(id)
		return unusable != nil || !o.busy
	})
	if err = cmp.Or(err, unusable); err != nil {
		return nil, err
	}
	o.busy = true
	o.users++
	return o, nil
}

func (c *client) endTurn(o *open) {
	c.mu.Lock()
	defer c.mu.Unlock()
	o.busy = false
	c.endUse(o)
	c.broadcast()
}

func (c *client) endUse(o *open) {
	o.users--
	c.review(o)
}

func (c *client) Open(ctx context.Context, f nfs.File, access nfs.Access) (nfs.File, nfs.Attr, error) {
	c.mu.Lock()
	fresh := f.Open == 0
	if fresh {
		f.Open = c.addOpen(ctx, f.Handle, access).id
	}
	o, err := c.find(f.Open)
	suffices := err == nil && o.granted() && o.access&access == access
	c.mu.Unlock()

	var attr nfs.Attr
	if suffices {
		attr, err = c.getAttr(ctx, f)
	} else if o, err = c.takeTurn(ctx, f.Open); err == nil {
		attr, err = c.sendOpen(ctx, o, access)
		c.endTurn(o)
	}
	if err != nil {
		if fresh {
			c.Close(f)
		}
		return nfs.File{}, nfs.Attr{}, err
	}
	return f, attr, nil
}

// sendOpen opens o's file with at least access. The caller has the turn.
func (c *client) sendOpen(ctx context.Context, o *open, access nfs.Access) (nfs.Attr, error) {
	put, op, attrs := &wire.PutFH{}, o.openOp(access, wire.ClaimFH), getAttrs()
	r := &request{ops: []wire.Op{put, op, attrs}, main: op, entry: &journalEntry{open: o.id}}
	// Opening changes nothing that an interrupt must wait for, but a replay needs the reply.
	r.cached = true
	r.prepare = func() error {
		if put.Handle = o.handle; !o.granted() {
			op.Access |= uint32(o.access)
		}
		_, err := c.find(o.id)
		return err
	}
	r.absorb = func(status nfs.Status) {
		if status == wire.OK {
			if nfs.Access(op.Access)&^o.access&nfs.WriteAccess != 0 {
				o.cred = auth.CredOf(ctx, c.config.Cred)
			}
			c.grant(o, op)
		}
	}
	if err := c.do(ctx, r); err != nil {
		return nfs.Attr{}, err
	}
	return c.attrAfter(ctx, r, attrs, put.Handle)
}

// absorbOpen takes in an OPEN, and the GETFH after one that creates, from operations that succeeded.
func (c *client) absorbOpen(o *open, succeeded []wire.Op) {
	var granted *wire.Open
	for _, op := range succeeded {
		switch op := op.(type) {
		case *wire.Open:
			granted = op
		case *wire.GetFH:
			o.handle = op.Res
		}
	}
	if granted != nil {
		c.grant(o, granted)
	}
}

func (c *client) grant(o *open, op *wire.Open) {
	stateID := wire.StateID{Other: op.Res.StateID.Other}
	if o.granted() && stateID != o.stateID {
		// The server had dropped the open, and its locks with it.
		if !o.locks.Empty() {
			c.loseLocks(o, wire.ErrBadStateID)
		}
		o.lockIDs, o.doubt = nil, nil
	}
	o.stateID, o.epoch, o.refused = stateID, c.identity.epoch, false
	o.access |= nfs.Access(op.Access & wire.ShareBoth)
	c.saveOpen(o)
}

// staleOpen is why a request cannot be sent until the file has been opened again.
type staleOpen struct{ open *open }

func (staleOpen) Error() string { return "the server no longer has the file open" }

// refresh opens a file again that the server has forgotten.
func (c *client) refresh(ctx context.Context, o *open) error {
	if _, err := c.takeTurn(ctx, o.id); err != nil {
		return err
	}
	defer c.endTurn(o)
	err := c.reopen(ctx, o)
	if errors.Is(err, nfs.ErrAccess) || errors.Is(err, nfs.ErrPerm) {
		// Its mode has changed since. Servers let a file's owner read and write it regardless.
		c.mu.Lock()
		defer c.mu.Unlock()
		o.refused, err = true, nil
	}
	return err
}

// reopen makes sure that o has a stateid. The caller has the turn.
func (c *client) reopen(ctx context.Context, o *open) error {
	c.mu.Lock()
	granted, access, cred := o.granted(), o.access, o.cred
	c.mu.Unlock()
	if granted {
		return nil
	}
	_, err := c.sendOpen(auth.WithCred(ctx, cred), o, access)
	return err
}
