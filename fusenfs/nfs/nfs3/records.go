package nfs3

import (
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/state"
)

// The records that the next process reads when it resumes the mount. A mount's and a locked file's are XDR.
const (
	mountKind = state.NFS3Kinds + iota
	openKind
	keyKind
	lockKind
)

const (
	maxClientName = 4096
	maxRecordList = 1 << 20
)

// saveMount writes the last OpenID as a machine word, the limits, and the client's name.
func (c *client) saveMount() error {
	if c.config.State == nil {
		return nil
	}
	e := xdr.NewEncoder(make([]byte, 8))
	e.Words(uint32(c.info.MaxRead), uint32(c.info.MaxWrite), uint32(c.info.MaxName))
	e.Uint64(c.info.MaxFileSize)
	e.String(c.config.ClientName)
	record, err := c.config.State.Put(mountKind, e.Bytes())
	if err == nil {
		c.opens.last = record.Word(0)
	}
	return err
}

func (c *client) loadMount() error {
	for record := range c.config.State.Records(mountKind) {
		d := xdr.NewDecoder(record.Bytes())
		d.Fixed(8)
		c.info.MaxRead, c.info.MaxWrite, c.info.MaxName = int(d.Uint32()), int(d.Uint32()), int(d.Uint32())
		c.info.MaxFileSize, c.config.ClientName = d.Uint64(), d.String(maxClientName)
		if d.Err() == nil {
			c.opens.last = record.Word(0)
		}
		return unreadable(d)
	}
	return fmt.Errorf("%w: no record of an NFSv3 mount", state.ErrUnreadable)
}

func unreadable(d *xdr.Decoder) error {
	if d.Err() != nil {
		return fmt.Errorf("%w: %w", state.ErrUnreadable, d.Err())
	}
	return nil
}

func (h *heldLocks) encode(handle nfs.Handle) []byte {
	e := argsOn(handle)
	e.Words(h.cred.UID, h.cred.GID, uint32(len(h.cred.Groups)))
	e.Words(h.cred.Groups...)
	e.Bool(h.boot.known)
	e.Fixed(h.boot.verifier[:])
	e.Uint32(uint32(len(h.users)))
	for _, user := range h.users {
		e.Uint64(uint64(user.open))
		e.Uint64(user.owner)
	}
	locks := h.set.All()
	e.Uint32(uint32(len(locks)))
	for _, lock := range locks {
		e.Uint64(lock.Owner)
		e.Uint64(lock.Start)
		e.Uint64(lock.End)
		e.Bool(lock.Exclusive)
	}
	return e.Bytes()
}

func decodeHeldLocks(d *xdr.Decoder) (nfs.Handle, heldLocks) {
	handle := decodeHandle(d)
	h := heldLocks{cred: auth.Cred{UID: d.Uint32(), GID: d.Uint32(), Groups: d.Words(maxRecordList)}}
	h.boot = boot{known: d.Bool(), verifier: decodeVerifier(d)}
	for range d.Count(maxRecordList, 16) {
		h.users = append(h.users, lockUser{nfs.OpenID(d.Uint64()), d.Uint64()})
	}
	for range d.Count(maxRecordList, 28) {
		h.set.Lock(nfs.Lock{Owner: d.Uint64(), Start: d.Uint64(), End: d.Uint64(), Exclusive: d.Bool()})
	}
	return handle, h
}

// load reads the locks of a predecessor, none of which is trusted until the server confirms it.
func (t *lockTable) load() error {
	for record := range t.client.config.State.Records(lockKind) {
		d := xdr.NewDecoder(record.Bytes())
		handle, held := decodeHeldLocks(d)
		if err := unreadable(d); err != nil {
			return err
		}
		f := newLockedFile(handle)
		f.heldLocks, f.record, f.surplus = held, record, true
		for _, user := range held.users {
			if t.client.opens.check(user.open) != nil {
				f.closed = append(f.closed, user.open)
			}
		}
		t.files[handle] = f
	}
	return nil
}

// save records what a file holds. The caller has the file's turn.
func (t *lockTable) save(f *lockedFile, held *heldLocks) (err error) {
	switch store := t.client.config.State; {
	case store == nil:
	case f.record.IsZero():
		f.record, err = store.Put(lockKind, held.encode(f.handle))
	default:
		err = f.record.Replace(held.encode(f.handle))
	}
	return err
}
