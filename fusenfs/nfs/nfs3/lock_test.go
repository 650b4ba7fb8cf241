package nfs3

import (
	"errors"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
)

func TestUnlockCannotSplitPastTheLimit(t *testing.T) {
	s := newScript(t)
	open, err := s.opens.add(file.Handle)
	check(t, err)
	f := newLockedFile(file.Handle)
	for i := range uint64(maxRanges) {
		f.set.Lock(nfs.Lock{Owner: 1, Start: 4 * i, End: 4*i + 2})
	}
	s.locks.files[file.Handle] = f
	s.locks.manager.Store(&nlm{rpc: s.rpc})

	err = s.Unlock(s.ctx, nfs.File{Handle: file.Handle, Open: open}, nfs.Lock{Owner: 1, Start: 1, End: 1})
	if !errors.Is(err, nfs.ErrNoLocks) || f.set.Len() != maxRanges {
		t.Errorf("got %v, and %d ranges", err, f.set.Len())
	}
}
