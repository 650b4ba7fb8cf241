package owners

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// recordDelay is how long another node's record may take to follow its new file.
const recordDelay = 2 * time.Second

// ErrOwnerLost says that a file has taken the id or the path of an earlier one with a stored owner.
var ErrOwnerLost = errors.New("files were restored or replaced on the server, and show the server's owner in place of their own. " +
	"Stop the volume's pods and run `fusenfs owners export --saved SERVER:/PATH | fusenfs owners import SERVER:/PATH`, " +
	"or import a list from before the restore")

// mark tells a file from a later one with its id: their handles differ in the inode's
// generation. Handles also differ between NFS versions and fsids, so marks compare only
// within one era, which is a hash of the anchor's handle. Era zero is never compared.
type mark struct{ era, handle uint32 }

func shortHash(h nfs.Handle) uint32 {
	hash := hashHandle(h)
	return uint32(hash^hash>>24^hash>>48) & max24
}

func eraOf(anchor nfs.Handle) uint32 { return max(shortHash(anchor), 1) }

// builtOnFileID is false of handles that number the entries of a cache, as those of an
// exported FUSE filesystem do. Such a handle can change while its file stays.
func builtOnFileID(file nfs.Entry) bool {
	id, handle := uint32(file.Attr.FileID), string(file.Handle)
	return strings.Contains(handle, string(binary.LittleEndian.AppendUint32(nil, id))) ||
		strings.Contains(handle, string(binary.BigEndian.AppendUint32(nil, id)))
}

// encode drops a mark that may mix two eras. The root needs none, since the bindings name it.
func (f *directory) encode(fileID uint64, r record) []byte {
	if r.mark.era != f.era || fileID == f.rootID {
		r.mark = mark{}
	}
	return r.encode()
}

// outlived says whether r was written for an earlier file with this one's id.
func (t *Table) outlived(ctx context.Context, r record, file nfs.Entry) (outlived bool, err error) {
	if !r.describes(file.Attr) {
		return true, nil
	}
	if r.mark.era == 0 || r.mark.handle == shortHash(file.Handle) {
		return false, nil
	}
	err = t.inDirectory(ctx, false, func(ctx context.Context, f *directory) error {
		if f.era != r.mark.era {
			return nil
		}
		// An era can end under a mount. Two handles are of the same one if both still work.
		if _, err := f.client.GetAttr(ctx, file.Handle); errors.Is(err, nfs.ErrStale) {
			return nil
		} else if err != nil {
			return err
		}
		_, err := f.client.GetAttr(ctx, f.header.Handle)
		outlived = err == nil
		return err
	})
	if errors.Is(err, errAbsent) {
		return false, nil
	}
	return outlived, err
}

// absence is what awaitRecord finds.
type absence int

const (
	notAbsent absence = iota // the record has come, or the file has gone
	slotEmpty
	slotTaken // by the record of an earlier file that no mount removed
)

// awaitRecord looks again for a record that was not found. It takes some seconds to be sure that there is none.
func (t *Table) awaitRecord(ctx context.Context, file nfs.Entry) (r record, found absence, err error) {
	var displaced bool
	for _, wait := range []time.Duration{0, recordDelay} {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return r, notAbsent, context.Cause(ctx)
		}
		if r, displaced, err = t.inspect(ctx, file, freshness{oldest: time.Now()}); err != nil || r.nonce != 0 {
			return r, notAbsent, err
		}
		// For a file that was removed meanwhile, the slot is a later one's.
		attr, err := t.config.Client.GetAttr(nfs.WithKey(ctx, 0), file.Handle)
		if errors.Is(err, nfs.ErrStale) || errors.Is(err, nfs.ErrNoEnt) {
			return r, notAbsent, nil
		} else if err != nil || attr.Nlink == 0 {
			return r, notAbsent, err
		}
	}
	if displaced {
		return r, slotTaken, nil
	}
	return r, slotEmpty, nil
}

func displacedError(file nfs.Entry) error {
	return fmt.Errorf("the owner stored for file id %d is an earlier file's: %w", file.Attr.FileID, ErrOwnerLost)
}

// suspect looks into one file at a time in the background, and warns of the first whose slot stays taken.
func (t *Table) suspect(file nfs.Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.suspecting {
		return
	}
	t.suspecting = t.spawn(func() {
		if _, found, _ := t.awaitRecord(t.background, file); found == slotTaken {
			t.config.Log.Warn("some files have lost their owners", "error", displacedError(file))
			return
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.suspecting = false
	})
}
