package nfs

// OpenID names one open of a file. It is never zero, is never reused, and stays
// the same through server reboots and from one process to its successor.
type OpenID uint64

// File is the target of a data call. Without an OpenID the call is stateless,
// which suits all but locks.
type File struct {
	Handle Handle
	Open   OpenID
}

// Access is what an open allows.
type Access uint32

// The values are those of NFSv4's share_access.
const (
	ReadAccess Access = 1 << iota
	WriteAccess
)

// Verifier changes when the server may have lost unstable writes.
type Verifier [8]byte

// Write describes one write.
type Write struct {
	Offset uint64
	Data   []byte
	Stable bool     // FILE_SYNC, not UNSTABLE
	Then   *SetAttr // applied after a stable write, in the same round trip where the version can
}

// Written is the result of Write or Commit.
type Written struct {
	Stable   bool // data and metadata are on stable storage; always so after a stable Write
	Verifier Verifier
	Attr     *Attr // nil if the server did not say; always set after Write.Then
}

// ToEnd as Lock.End reaches past every possible end of the file.
const ToEnd = ^uint64(0)

// Lock is a lock on the bytes from Start to End, both included.
type Lock struct {
	Owner      uint64 // unique within this client; zero in a lock of another client
	Start, End uint64
	Exclusive  bool
}

// XattrMode has the values of RFC 8276's setxattr_option4.
type XattrMode uint32

// What SetXattr requires of the name.
const (
	XattrEither XattrMode = iota
	XattrCreate
	XattrReplace
)
