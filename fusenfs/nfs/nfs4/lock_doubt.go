package nfs4

import (
	"context"
	"errors"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// lockChange is a LOCK or LOCKU. When a kill or a caller that gives up leaves one
// with no answer, each byte gets the weaker of its old and its new lock: that is
// the one state that the server can always be brought to, whatever it did.
type lockChange struct {
	nfs.Lock
	unlock bool
	frees  bool // the owner's stateid goes with it
}

// trackChange has r record its change as in doubt before each attempt, and as made after it.
func (c *client) trackChange(r *request, o *open, change *lockChange) {
	prepare, absorb := r.prepare, r.absorb
	r.prepare = func() error {
		_, err := c.find(o.id)
		if err == nil {
			err = prepare()
		}
		if err == nil {
			o.doubt = change
			c.saveOpen(o)
		}
		return err
	}
	r.absorb = func(status nfs.Status) {
		absorb(status)
		switch {
		case status == wire.OK && change.unlock:
			o.locks.Unlock(change.Lock)
		case status == wire.OK:
			o.locks.Lock(change.Lock)
		case r.uncertain && status != nfs.ErrDenied:
			return
		}
		o.doubt = nil
		c.saveOpen(o)
	}
}

// yieldDoubt stops counting on whatever the change in doubt may have given up.
func (o *open) yieldDoubt() {
	switch d := o.doubt; {
	case d == nil:
	case d.unlock:
		o.locks.Unlock(d.Lock)
	case !d.Exclusive:
		for _, held := range o.heldWithin(d.Lock) {
			held.Exclusive = false
			o.locks.Lock(held)
		}
	}
}

// heldWithin returns the owner's locks in order, cut to the range.
func (o *open) heldWithin(span nfs.Lock) (within []nfs.Lock) {
	for _, held := range o.locks.All() {
		held.Start, held.End = max(held.Start, span.Start), min(held.End, span.End)
		if held.Owner == span.Owner && held.Start <= held.End {
			within = append(within, held)
		}
	}
	return within
}

// resolveDoubt makes the server's locks agree with o's. The caller has the turn.
func (c *client) resolveDoubt(ctx context.Context, o *open) error {
	c.mu.Lock()
	doubt := o.doubt
	if doubt == nil {
		c.mu.Unlock()
		return nil
	}
	o.yieldDoubt()
	steps := c.repairs(o, doubt)
	c.mu.Unlock()

	for _, r := range steps {
		prepare := r.prepare
		r.prepare = func() error {
			if o.doubt != doubt {
				return errNeedless // recovery has dealt with it
			}
			return prepare()
		}
		// A refusal means that the server holds no more than it should.
		if err := c.do(ctx, r); err != nil && !isAnswer(err) && !errors.Is(err, errStateChanged) {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	o.doubt = nil
	c.saveOpen(o)
	return nil
}

func (c *client) repairs(o *open, doubt *lockChange) (steps []*request) {
	if _, known := o.lockIDs[doubt.Owner]; !known && !doubt.unlock {
		// Only a LOCK tells the stateid that a LOCKU needs.
		steps = append(steps, c.lockRequest(o, doubt.Lock, false))
	}
	unlock := func(start, end uint64) {
		steps = append(steps, c.unlockRequest(o, &lockChange{Lock: nfs.Lock{Owner: doubt.Owner, Start: start, End: end}}))
	}
	next := doubt.Start
	for _, held := range o.heldWithin(doubt.Lock) {
		if held.Start > next {
			unlock(next, held.Start-1)
		}
		if !held.Exclusive {
			steps = append(steps, c.lockRequest(o, held, false))
		}
		if held.End == doubt.End {
			return steps
		}
		next = held.End + 1
	}
	unlock(next, doubt.End)
	return steps
}
