package fs

import (
	"encoding/binary"

	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// The kinds of resumable record. Each is some 64-bit words, listed below, and
// perhaps a tail of bytes. A changed layout takes a new kind.
const (
	mountRecord = state.FilesystemKinds + iota
	nodeRecord
	fileRecord
	handleRecord
	holderRecord
	hiddenRecord
	extentRecord
	decisionRecord
)

const (
	mountLastNode = iota
	mountNonce
	mountFSIDMajor
	mountFSIDMinor
)

const (
	nodeID = iota
	nodeLookups
	nodeFileID
	nodeType
	nodeHandle // tail
)

const (
	fileNode = iota
	fileOpenID
	fileAccess
	fileFailure  // the latest failure of a delayed write
	fileReported // the latest that any descriptor was told of
)

const (
	handleID = iota
	handleNode
	handleWritable
	handleIdentity
	handleGroup
	handleReported // the latest failure that this descriptor was told of
	handleLost
	handleLockOwner // the latest to lock through it
)

const (
	holderNode = iota
	holderOwner
	holderHandle
)

const (
	hiddenNode = iota
	hiddenNameLength
	hiddenPlace // tail: the name, then the directory's handle
)

const (
	extentNode = iota
	extentOffset
	extentLength // zero once the data is given up
	extentIdentity
	extentGroup
	extentData = 8 // tail
)

const (
	decisionUnique = iota
	decisionValue
)

const wordSize = 8

type record struct{ state.Record }

func (r record) get(word int) uint64    { return r.Word(word * wordSize).Load() }
func (r record) set(word int, v uint64) { r.Word(word * wordSize).Store(v) }
func (r record) tail(word int) []byte   { return r.Bytes()[word*wordSize:] }

func layOut(tail []byte, words ...uint64) []byte {
	data := make([]byte, 0, len(words)*wordSize+len(tail))
	for _, word := range words {
		data = binary.NativeEndian.AppendUint64(data, word)
	}
	return append(data, tail...)
}

func (fs *FS) put(kind state.Kind, tail []byte, words ...uint64) (record, error) {
	r, err := fs.store.Put(kind, layOut(tail, words...))
	return record{r}, err
}

func (fs *FS) records(kind state.Kind) []*record {
	var all []*record
	for r := range fs.store.Records(kind) {
		all = append(all, &record{r})
	}
	return all
}

func flag(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// writer is the identity that reads and writes an open file's data.
type writer struct{ uid, gid, group uint32 }

func writerOf(identity, group uint64) writer {
	return writer{uid: uint32(identity >> 32), gid: uint32(identity), group: uint32(group)}
}

func (w writer) identity() uint64 { return uint64(w.uid)<<32 | uint64(w.gid) }

func (w writer) cred() auth.Cred {
	return auth.Cred{UID: w.uid, GID: w.gid, Groups: []uint32{w.group}}
}
