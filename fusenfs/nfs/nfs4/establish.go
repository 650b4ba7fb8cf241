package nfs4

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
)

const (
	maxTransfer = 1 << 20
	// overhead is room for all that goes with a transfer's data.
	overhead = 1024
	maxSlots = 64
	// RENAME and LINK take minOps operations, with their attributes.
	minOps, maxOps = 8, 64
	maxCachedReply = 8 << 10
	// defaultLease holds until the server has named its own.
	defaultLease = 15 * time.Second
)

// identity is who the client is to the server, and what it has learnt of that server.
type identity struct {
	name       string
	verifier   nfs.Verifier
	generation uint32 // counts the processes before this one
	clientID   uint64
	sequence   uint32 // of the next CREATE_SESSION
	epoch      uint32 // counts the times that the server has had no state of ours
	reclaiming bool   // RECLAIM_COMPLETE is still to be sent
	lease      time.Duration
	info       nfs.Info
	surveyed   bool // info is that of the share's own filesystem
}

// establish makes a session, under the same client id if the server still has it.
func (c *client) establish(ctx context.Context) error {
	c.mu.Lock()
	id := &c.identity
	exchange := &wire.ExchangeID{Verifier: id.verifier, Owner: id.name, Flags: wire.ExchangeUseNonPNFS}
	c.mu.Unlock()
	if err := c.callAlone(ctx, exchange); err != nil {
		return err
	}

	c.mu.Lock()
	if exchange.Res.Flags&wire.ExchangeConfirmed == 0 || exchange.Res.ClientID != id.clientID {
		id.clientID, id.sequence = exchange.Res.ClientID, exchange.Res.Sequence
		c.beginEpoch()
	}
	create := &wire.CreateSession{
		ClientID: id.clientID, Sequence: id.sequence,
		Fore: wire.Channel{
			MaxRequest: maxTransfer + 4*overhead, MaxResponse: maxTransfer + 4*overhead,
			MaxResponseCached: maxCachedReply, MaxOps: maxOps, MaxRequests: maxSlots,
		},
		// Never used, but servers check it.
		Back: wire.Channel{MaxRequest: 4096, MaxResponse: 4096, MaxOps: 2, MaxRequests: 1},
	}
	c.mu.Unlock()
	err := c.callAlone(ctx, create)
	if errors.Is(err, wire.ErrSeqMisordered) {
		// Servers differ on whether a refused CREATE_SESSION spends its number.
		create.Sequence = exchange.Res.Sequence
		err = c.callAlone(ctx, create)
	}
	if err != nil {
		return err
	}
	return c.adopt(create)
}

func (c *client) beginEpoch() {
	c.identity.epoch++
	c.identity.reclaiming = true
	c.saveIdentity()
}

func (c *client) adopt(create *wire.CreateSession) error {
	limits := create.Res.Fore
	limits.MaxRequests, limits.MaxOps = min(limits.MaxRequests, maxSlots), min(limits.MaxOps, maxOps)
	room := min(limits.MaxRequest, limits.MaxResponse)
	if limits.MaxRequests == 0 || limits.MaxOps < minOps || room < 2*overhead {
		return fmt.Errorf("the server offers a session of %d slots, %d operations and %d bytes, and the least that will do is 1, %d and %d",
			limits.MaxRequests, limits.MaxOps, room, minOps, 2*overhead)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return rpc.ErrClosed
	}
	c.identity.sequence = create.Sequence + 1
	if info := &c.identity.info; info.MaxRead == 0 {
		info.MaxRead = transferSize(c.config.Options.ReadSize, uint64(limits.MaxResponse-overhead))
		info.MaxWrite = transferSize(c.config.Options.WriteSize, uint64(limits.MaxRequest-overhead))
		info.MaxName, info.MaxFileSize = maxName, math.MaxInt64
	}
	c.saveIdentity()
	c.session, c.renewed = newSession(create.Res.Session, limits), time.Now()
	c.saveSession()
	return nil
}

// transferSize returns the lesser of two limits, of which zero is none, in whole pages if it can.
func transferSize(ours int, theirs uint64) int {
	const page = 4096
	size := int(min(uint64(cmp.Or(ours, maxTransfer)), cmp.Or(theirs, maxTransfer), maxTransfer))
	return cmp.Or(size/page*page, size)
}
