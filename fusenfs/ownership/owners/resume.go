package owners

import (
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/state"
)

const (
	settingsKind = state.OwnersKinds + iota // the identity's uid and gid, the epoch, then the era
	pendingKind                             // a file id, then its record

	settingsSize = 20
	pendingSize  = 8 + recordSize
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
	t.identity = identity{order.Uint32(settings), order.Uint32(settings[4:])}
	t.current.Store(order.Uint64(settings[8:]))
	t.era = order.Uint32(settings[16:])

	var pending []*pendingRecord
	for saved := range config.State.Records(pendingKind) {
		b := saved.Bytes()
		if len(b) != pendingSize {
			return nil, fmt.Errorf("a pending owner in the saved state has %d bytes, not %d", len(b), pendingSize)
		}
		pending = append(pending, &pendingRecord{fileID: order.Uint64(b), record: decodeRecord(b[8:]), saved: saved})
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range pending {
		t.addPending(p, true)
	}
	return t, nil
}

// saveSettings needs t.mu.
func (t *Table) saveSettings() (err error) {
	if t.config.State == nil {
		return nil
	}
	b := order.AppendUint32(order.AppendUint32(nil, t.identity.uid), t.identity.gid)
	b = order.AppendUint32(order.AppendUint64(b, t.current.Load()), t.era)
	if t.saved.IsZero() {
		t.saved, err = t.config.State.Put(settingsKind, b)
		return err
	}
	return t.saved.Replace(b)
}

func (t *Table) savePending(p *pendingRecord) (err error) {
	if t.config.State != nil {
		p.saved, err = t.config.State.Put(pendingKind, append(order.AppendUint64(nil, p.fileID), p.record.encode()...))
	}
	return err
}
