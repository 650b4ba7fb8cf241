package owners

import (
	"errors"
	"fmt"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
	"fusenfs.io/csi/fusenfs/state"
)

const (
	settingsKind      = state.OwnersKinds + iota // the identity's uid and gid, the epoch, then the era
	pendingKind                                  // a file id, then its record
	_                                            // names.EntryKind
	pendingNameKind                              // the entry that follows that record, then the file's handle
	identityNamesKind                            // the hashes of the identity's user and group name, if it has either
	tieKind                                      // the directory's key, the time, the name's length, the name, the directory's handle

	settingsSize = 20
	pendingSize  = 8 + recordSize
	tieSize      = 24 // before the name
)

// Resume takes over from the process that left Config.State, and sends its pending
// records again. It does not wait for the server.
func Resume(config Config) (*Table, error) {
	if config.State == nil {
		return nil, errors.New("there is no saved state to resume owners from")
	}
	t := newTable(config)
	for saved := range config.State.Records(settingsKind) {
		t.saved = saved
	}
	if t.saved.IsZero() || len(t.saved.Bytes()) != settingsSize {
		return nil, errors.New("the saved state does not say who the server identity is")
	}
	settings := t.saved.Bytes()
	t.identity = identity{uid: order.Uint32(settings), gid: order.Uint32(settings[4:])}
	for saved := range config.State.Records(identityNamesKind) {
		if b := saved.Bytes(); len(b) == 8 {
			t.identity.userName, t.identity.groupName = order.Uint32(b), order.Uint32(b[4:])
		}
	}
	t.current.Store(order.Uint64(settings[8:]))
	t.era = order.Uint32(settings[16:])

	var pending []*pendingRecord
	byKey := map[ownership.Key]*pendingRecord{}
	for saved := range config.State.Records(pendingKind) {
		b := saved.Bytes()
		if len(b) != pendingSize {
			return nil, fmt.Errorf("a pending owner in the saved state has %d bytes, not %d", len(b), pendingSize)
		}
		p := &pendingRecord{record: decodeRecord(b[8:]), saved: [2]state.Record{saved}}
		p.file.Attr.FileID = order.Uint64(b)
		pending, byKey[p.record.finding(p.file.Attr.FileID).key] = append(pending, p), p
	}
	for saved := range config.State.Records(pendingNameKind) {
		if e, whole := names.Decode(saved.Bytes()); whole && byKey[e.File] != nil && byKey[e.File].saved[1].IsZero() {
			p := byKey[e.File]
			p.named, p.file.Handle, p.saved[1] = e, nfs.Handle(saved.Bytes()[names.EntrySize:]), saved
		} else {
			saved.Free()
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range pending {
		t.addPending(p)
	}
	t.resumeTies()
	if t.journal.Queued() > 0 {
		t.flushWithin(namesDelay)
	}
	return t, nil
}

// saveTie returns the zero record if there is no state, or no room in it. It needs t.mu.
func (t *Table) saveTie(suspect tie) (saved state.Record) {
	if t.config.State != nil && t.background.Err() == nil {
		dir := suspect.at.dir.Key
		b := order.AppendUint32(order.AppendUint64(nil, dir.FileID), dir.Nonce)
		b = order.AppendUint32(order.AppendUint64(b, uint64(suspect.stamp)), uint32(len(suspect.name)))
		saved, _ = t.config.State.Put(tieKind, append(append(b, suspect.name...), suspect.dir...))
	}
	return saved
}

// resumeTies needs t.mu.
func (t *Table) resumeTies() {
	for _, saved := range slices.Collect(t.config.State.Records(tieKind)) {
		if b := saved.Bytes(); len(b) >= tieSize && len(b) >= tieSize+int(order.Uint32(b[20:])) {
			dir, end := ownership.Key{FileID: order.Uint64(b), Nonce: order.Uint32(b[8:])}, tieSize+order.Uint32(b[20:])
			name := string(b[tieSize:end])
			t.addTie(tie{dir: nfs.Handle(b[end:]), name: name, at: place{ownership.Cached{Key: dir}, names.Hash(name)}, stamp: int64(order.Uint64(b[12:])), saved: saved})
		} else {
			saved.Free()
		}
	}
}

// saveSettings needs t.mu.
func (t *Table) saveSettings() (err error) {
	if t.config.State == nil {
		return nil
	}
	b := order.AppendUint32(order.AppendUint32(nil, t.identity.uid), t.identity.gid)
	b = order.AppendUint32(order.AppendUint64(b, t.current.Load()), t.era)
	if !t.saved.IsZero() {
		return t.saved.Replace(b)
	}
	if id := t.identity; id.userName != 0 || id.groupName != 0 {
		_, err = t.config.State.Put(identityNamesKind, order.AppendUint32(order.AppendUint32(nil, id.userName), id.groupName))
	}
	if err == nil {
		t.saved, err = t.config.State.Put(settingsKind, b)
	}
	return err
}

func (t *Table) savePending(p *pendingRecord) (err error) {
	if t.config.State == nil || t.background.Err() != nil {
		return nil
	}
	named := p.named
	named.File = p.record.finding(p.file.Attr.FileID).key
	if p.saved[1], err = t.config.State.Put(pendingNameKind, append(named.Append(nil), p.file.Handle...)); err == nil {
		p.saved[0], err = t.config.State.Put(pendingKind, append(order.AppendUint64(nil, named.File.FileID), p.record.encode()...))
	}
	if err != nil {
		p.saved[1].Free()
	}
	return err
}
