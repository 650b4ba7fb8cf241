package nfs4

import (
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// use is a request's claim on a file, which is looked up anew for each attempt.
type use struct {
	file nfs.File
	// stateID, if set, is filled in. It stays anonymous unless the open allows needs.
	stateID *wire.StateID
	needs   nfs.Access

	open *open // during an attempt
}

func (c *client) beginUses(r *request) error {
	for i := range r.uses {
		u := &r.uses[i]
		if u.file.Open == 0 {
			continue
		}
		o, err := c.find(u.file.Open)
		if err != nil {
			return err
		}
		if u.stateID != nil && o.access&u.needs == u.needs {
			if !o.granted() && !o.refused {
				return staleOpen{o}
			}
			*u.stateID = o.ioStateID()
		}
		o.users++
		u.open = o
	}
	return nil
}

func (c *client) endUses(r *request) {
	for i := range r.uses {
		if u := &r.uses[i]; u.open != nil {
			c.endUse(u.open)
			u.open = nil
		}
	}
}

// ioStateID prefers a lock's stateid, so that the server itself refuses I/O once
// that lock is gone (RFC 8881, section 8.2.5).
func (o *open) ioStateID() wire.StateID {
	for owner, stateID := range o.lockIDs {
		freeing := o.doubt != nil && o.doubt.frees && o.doubt.Owner == owner
		if !freeing && o.locks.Holds(owner) {
			return stateID
		}
	}
	return o.stateID
}

func (r *request) lockLost() error {
	if slices.ContainsFunc(r.uses, func(u use) bool { return u.open != nil && u.open.lost }) {
		return nfs.ErrLockLost
	}
	return nil
}
