package clients

import (
	"encoding/binary"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/server/export"
)

type openKey struct {
	file  *export.File
	owner string
}

// state is what a stateid names: an open, or one lock-owner's locks under an open.
type state struct {
	id wire.StateID
	openKey

	access nfs.Access        // of an open
	locks  map[string]*state // of an open, by lock-owner

	open      *state // of locks
	lockOwner *lockOwner
}

func (t *Table) newState(c *Client, key openKey) *state {
	s := &state{id: wire.StateID{Other: t.nextStateID()}, openKey: key}
	c.states[s.id.Other] = s
	return s
}

func (t *Table) nextStateID() (other [12]byte) {
	binary.BigEndian.PutUint32(other[:], t.boot)
	binary.BigEndian.PutUint64(other[4:], t.nextID())
	return other
}

func (s *state) advance() wire.StateID {
	s.id.Seq = max(s.id.Seq+1, 1) // zero means "the latest"
	return s.id
}

// find follows RFC 8881 section 8.2.4. A nil file matches any.
func (c *Client) find(id wire.StateID, file *export.File) (*state, error) {
	s := c.states[id.Other]
	switch {
	case c.dead:
		return nil, wire.ErrExpired
	case s == nil || file != nil && s.file != file || id.Seq != 0 && int32(id.Seq-s.id.Seq) > 0:
		return nil, wire.ErrBadStateID
	case id.Seq != 0 && id.Seq != s.id.Seq:
		return nil, wire.ErrOldStateID
	}
	return s, nil
}

func (c *Client) findOpen(id wire.StateID, file *export.File) (*state, error) {
	s, err := c.find(id, file)
	if err == nil && s.open != nil {
		return nil, wire.ErrBadStateID
	}
	return s, err
}

// MayOpen says whether c may have another open, before anything is created for it.
// Opens never conflict, so reclaiming one needs no grace period (RFC 8881 section 8.4.2.1).
func (t *Table) MayOpen(c *Client, reclaim bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case reclaim && c.reclaimed:
		return wire.ErrNoGrace
	case !reclaim && !c.reclaimed:
		return wire.ErrGrace
	}
	return t.room(c, t.opens, ofOpens, reclaim)
}

// Open opens file for an open-owner, or widens the open that it has.
func (t *Table) Open(c *Client, owner string, file *export.File, access nfs.Access) (wire.StateID, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.dead {
		return wire.StateID{}, wire.ErrExpired
	}
	key := openKey{file, owner}
	open := c.opens[key]
	if open == nil {
		open = t.newState(c, key)
		c.opens[key] = open
		t.opens.Add(c, 1)
		file.Open()
	}
	t.setAccess(open, open.access|access)
	return open.advance(), nil
}

// Downgrade narrows an open.
func (t *Table) Downgrade(c *Client, id wire.StateID, file *export.File, access nfs.Access) (wire.StateID, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	open, err := c.findOpen(id, file)
	if err != nil {
		return wire.StateID{}, err
	}
	if access == 0 || access&^open.access != 0 {
		return wire.StateID{}, nfs.ErrInval
	}
	t.setAccess(open, access)
	return open.advance(), nil
}

// Close ends an open and its locks.
func (t *Table) Close(c *Client, id wire.StateID, file *export.File) error {
	t.mu.Lock()
	open, err := c.findOpen(id, file)
	if err == nil {
		t.removeOpen(c, open)
	}
	t.mu.Unlock()
	if err == nil {
		file.Close()
	}
	return err
}

// removeOpen leaves it to the caller to close the file, outside t.mu.
func (t *Table) removeOpen(c *Client, open *state) {
	for _, locks := range open.locks {
		t.removeLockState(c, locks)
	}
	t.setAccess(open, 0)
	delete(c.opens, open.openKey)
	delete(c.states, open.id.Other)
	t.opens.Add(c, -1)
}

// CheckAccess says whether a stateid allows I/O. Any open may read, to fill partly written pages.
func (t *Table) CheckAccess(c *Client, id wire.StateID, file *export.File, access nfs.Access) error {
	if id == (wire.StateID{}) || id == wire.BypassStateID {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if d, err := c.findDelegation(id, file.Handle()); err == nil && d != nil && access != nfs.ReadAccess {
		return nfs.ErrOpenMode
	} else if err != nil || d != nil {
		return err
	}
	s, err := c.find(id, file)
	if err != nil {
		return err
	}
	if s.open != nil {
		s = s.open
	}
	if access&nfs.WriteAccess&^s.access != 0 {
		return nfs.ErrOpenMode
	}
	return nil
}

// Test says whether a stateid is valid.
func (t *Table) Test(c *Client, id wire.StateID) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if d, err := c.findDelegation(id, ""); err != nil || d != nil {
		return err
	}
	_, err := c.find(id, nil)
	return err
}
