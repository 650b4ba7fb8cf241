package nfs3

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

// An open's record is two little-endian words, and then the file's handle.
const (
	openAt   = 0
	lostAt   = 8
	handleAt = 16
)

var errClosed = errors.New("the file is no longer open")

// openTable knows the open files, which the server does not. A call that names a
// closed one must not be sent: the lock that covered it is gone.
type openTable struct {
	store *state.Store
	last  *atomic.Uint64 // in the mount's record, if there is one

	mu    sync.Mutex
	files map[nfs.OpenID]*openFile
}

type openFile struct {
	handle    nfs.Handle
	lost      bool
	inherited bool
	record    state.Record
}

func newOpenTable(store *state.Store) *openTable {
	return &openTable{store: store, last: new(atomic.Uint64), files: map[nfs.OpenID]*openFile{}}
}

func (t *openTable) load() error {
	for record := range t.store.Records(openKind) {
		data := record.Bytes()
		if len(data) <= handleAt {
			return fmt.Errorf("%w: an open's record has %d bytes", state.ErrUnreadable, len(data))
		}
		t.files[nfs.OpenID(wordAt(record, openAt))] = &openFile{
			handle: nfs.Handle(data[handleAt:]), lost: wordAt(record, lostAt) != 0, inherited: true, record: record,
		}
	}
	return nil
}

func (t *openTable) add(h nfs.Handle) (open nfs.OpenID, err error) {
	open, f := nfs.OpenID(t.last.Add(1)), &openFile{handle: h}
	if t.store != nil {
		data := append(make([]byte, handleAt, handleAt+len(h)), h...)
		binary.LittleEndian.PutUint64(data[openAt:], uint64(open))
		if f.record, err = t.store.Put(openKind, data); err != nil {
			return 0, err
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.files[open] = f
	return open, nil
}

func (t *openTable) remove(open nfs.OpenID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f := t.files[open]; f != nil {
		f.record.Free()
		delete(t.files, open)
	}
}

// check fails for an open that is closed or has lost a lock.
func (t *openTable) check(open nfs.OpenID) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch f := t.files[open]; {
	case f == nil:
		return errClosed
	case f.lost:
		return nfs.ErrLockLost
	}
	return nil
}

// claim keeps an inherited open from being pruned, and returns its file.
func (t *openTable) claim(open nfs.OpenID) (nfs.Handle, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.files[open]
	if f == nil {
		return "", false
	}
	f.inherited = false
	return f.handle, true
}

// markLost reports whether that is news.
func (t *openTable) markLost(open nfs.OpenID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.files[open]
	if f == nil || f.lost {
		return false
	}
	if f.lost = true; !f.record.IsZero() {
		f.record.Word(lostAt).Store(1)
	}
	return true
}

func (t *openTable) list(onlyInherited bool) (files []nfs.File) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for open, f := range t.files {
		if f.inherited || !onlyInherited {
			files = append(files, nfs.File{Handle: f.handle, Open: open})
		}
	}
	return files
}
