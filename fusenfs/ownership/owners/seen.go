package owners

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
)

// The file lies among the tables, so that an import or a reset replaces it together with them.
const (
	seenName      = "seen"
	seenDraftName = seenName + ".new"
	seenMagic     = "FNOWSEEN"
	seenKeysAt    = 32
	maxSeenSize   = 256 << 20
)

// seen is what one walk leaves for the next: which paths had a stored owner, and which files had none.
type seen struct {
	era   uint32 // of the handles among the keys, or zero if they cannot be compared
	began int64  // a time that the server's clock had passed when the walk began
	keys  []uint64
}

func pathKey(path string) uint64    { return hashOf("p" + path) }
func handleKey(h nfs.Handle) uint64 { return hashOf("h" + string(h)) }
func fileIDKey(id uint64) uint64    { return hashOf(string(order.AppendUint64([]byte("i"), id))) }

func (s *seen) addPath(path string) { s.keys = append(s.keys, pathKey(path)) }

func (s *seen) addUnrecorded(file nfs.Entry) {
	s.keys = append(s.keys, fileIDKey(file.Attr.FileID), handleKey(file.Handle))
}

func (s *seen) has(key uint64) bool {
	_, found := slices.BinarySearch(s.keys, key)
	return found
}

// hadNoRecord goes by the handle where it can, since a restored file may have been given another's id.
func (s *seen) hadNoRecord(file nfs.Entry, era uint32) bool {
	if s.era != 0 && s.era == era {
		return s.has(handleKey(file.Handle))
	}
	return s.has(fileIDKey(file.Attr.FileID))
}

func (s *seen) encode() []byte {
	slices.Sort(s.keys)
	b := append(make([]byte, 0, seenKeysAt+8*len(s.keys)), seenMagic...)
	b = order.AppendUint32(order.AppendUint32(b, formatVersion), s.era)
	b = order.AppendUint64(order.AppendUint64(b, uint64(s.began)), uint64(len(s.keys)))
	for _, key := range s.keys {
		b = order.AppendUint64(b, key)
	}
	return b
}

// decodeSeen returns nil for a file that is damaged or of another version. The next walk replaces it.
func decodeSeen(b []byte) *seen {
	if len(b) < seenKeysAt || len(b)%8 != 0 || !bytes.HasPrefix(b, []byte(seenMagic)) ||
		order.Uint32(b[8:]) != formatVersion || order.Uint64(b[24:]) != uint64(len(b)-seenKeysAt)/8 {
		return nil
	}
	s := &seen{era: order.Uint32(b[12:]), began: int64(order.Uint64(b[16:])), keys: make([]uint64, 0, len(b)/8)}
	for key := range slices.Chunk(b[seenKeysAt:], 8) {
		s.keys = append(s.keys, order.Uint64(key))
	}
	if !slices.IsSorted(s.keys) {
		return nil
	}
	return s
}

func (f *directory) readSeen(ctx context.Context) (*seen, error) {
	file, err := f.client.Lookup(ctx, f.handle, seenName)
	if errors.Is(err, nfs.ErrNoEnt) || err == nil && file.Attr.Size > maxSeenSize {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	b, err := metadir.ReadAt(ctx, f.client, file.Handle, 0, int(file.Attr.Size))
	return decodeSeen(b), err
}

// writeSeen has one name for its draft, so that walks which are cut short leave no pile of them.
func (f *directory) writeSeen(ctx context.Context, s *seen) error {
	if _, err := f.client.Remove(ctx, f.handle, seenDraftName); err != nil && !errors.Is(err, nfs.ErrNoEnt) {
		return err
	}
	draft, err := f.client.Create(ctx, f.handle, seenDraftName, nfs.SetAttr{Mode: new(uint32(0o600))})
	if err != nil {
		return err
	}
	f.client.Close(draft.File())
	if err := metadir.WriteAt(ctx, f.client, draft.Handle, 0, s.encode()); err != nil {
		return err
	}
	_, _, err = f.client.Rename(ctx, f.handle, seenDraftName, f.handle, seenName)
	return err
}
