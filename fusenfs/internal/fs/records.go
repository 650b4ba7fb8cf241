package fs

import (
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

// The kinds of state record. A changed layout takes a new kind; docs/formats/holder.md lists them all.
const (
	mountKind = state.FilesystemKinds + iota
	nodeKind
	fileKind
	handleKind
	lockOwnerKind
	hiddenKind
	_ // writeback's
	_ // journal's
	leavingKind
	guardKind
	passKind
	byNameKind
	fileIDsKind
	departureKind
	verdictKind
)

type mountRecord struct {
	lastNode             atomic.Uint64 // the highest id given out
	nonce                uint64        // sets this mount's hidden names apart from others'
	fsidMajor, fsidMinor atomic.Uint64
}

func (m *mountRecord) setFSID(fsid nfs.FSID) {
	m.fsidMajor.Store(fsid.Major)
	m.fsidMinor.Store(fsid.Minor)
}

// fileIDsRecord holds a crossing.IDs. A mount of release 0.1.0 has none.
type fileIDsRecord struct{ ids uint64 }

// nodeRecord is followed by the NFS handle.
type nodeRecord struct {
	id               uint64
	lookups          atomic.Uint64 // the kernel's lookup count
	fileID, fileType uint64
}

type fileRecord struct {
	node           uint64
	openID, access atomic.Uint64
	failure        atomic.Uint64 // the latest failure of a delayed write
	reported       atomic.Uint64 // the latest that any descriptor was told of
}

type handleRecord struct {
	id, node, writable uint64
	writer             writeback.Writer
	reported           atomic.Uint64 // the latest failure that this descriptor was told of
	lost               atomic.Uint64 // not zero once a lock that it held is lost
	lockOwner          atomic.Uint64 // the latest to lock through it
}

type lockOwnerRecord struct {
	node, owner uint64
	handle      atomic.Uint64 // the latest that it locked through
}

// hiddenRecord is followed by the name, and then the directory's NFS handle.
type hiddenRecord struct{ node, nameLength uint64 }

// leavingRecord is what the end of a mount needs. A release that does not know it may ignore it.
type leavingRecord struct {
	unused atomic.Uint64 // not zero while no pod has the mount
	// ownUntil is the latest ctime, in nanoseconds, that our writes explain without an answer to show for it.
	ownUntil atomic.Int64
	// lingerSince is when the mount began to linger, in nanoseconds since 1970, or zero.
	lingerSince atomic.Int64
}

// guardRecord says that a file must be checked before it is written. It too may be ignored.
type guardRecord struct {
	node     uint64
	ownUntil atomic.Int64 // a later ctime is not known to be ours
}

// passRecord says that a thread's next open of a node is the kernel's second try. It too may be ignored.
type passRecord struct {
	thread, node uint64
	givenBy      uint64        // the request that was sent back, or that found the node
	usedBy       atomic.Uint64 // the request that ended the try, or zero
}

// verdictRecord is the owner by which the kernel has allowed or refused the open of a passRecord's try. The
// registers of that system call follow. It too may be ignored.
type verdictRecord struct {
	thread, node   uint64
	givenBy        uint64 // the GETATTR
	uid, gid, mode uint64
}

// byNameRecord is for a node whose owner was found by its name, which follows. It too may be ignored.
type byNameRecord struct {
	node, dir uint64 // dir is zero if the node has no place
	// The rest is from its ownership.Cached.
	uid, gid, mode      uint64
	keyFileID, keyNonce uint64
	generation          uint64
}

// departureRecord is for a file that a request is about to take a name from. The file's NFS handle
// follows, and is empty if a rename found its new name free. It too may be ignored.
type departureRecord struct {
	unique uint64
	role   role
	noted  atomic.Uint64 // not zero once the ownership model has been told
	time   int64         // that the server's clock had passed, in nanoseconds since 1970

	fileID, fileType, links, size uint64
	// The rest is from its ownership.Cached.
	uid, gid, mode      uint64
	keyFileID, keyNonce uint64
	generation, byName  uint64
}

// restoreFiles rebuilds what an earlier process had open.
func restoreFiles(fs *FS) {
	for r := range state.All[fileRecord](fs.store, fileKind) {
		n := fs.nodes.get(r.Fields().node)
		fs.nodes.pin(n, true)
		n.lock()
		f := attachFile(n, r, true)
		f.users++ // until resume
		n.mu.Unlock()
	}
	for r := range state.All[handleRecord](fs.store, handleKind) {
		fs.files.get(r.Fields().node).addHandle(r)
	}
	for r := range state.All[lockOwnerRecord](fs.store, lockOwnerKind) {
		fs.files.get(r.Fields().node).locks.restore(r)
	}
	for r := range state.All[hiddenRecord](fs.store, hiddenKind) {
		fs.files.get(r.Fields().node).setHidden(r)
	}
	for r := range state.All[guardRecord](fs.store, guardKind) {
		if f := fs.files.get(r.Fields().node); f != nil {
			f.guard.record = r
		} else {
			r.Free() // a release that does not know it has closed the file
		}
	}
	fs.buffers.Restore(func(node uint64) *writeback.Queue { return fs.files.get(node).queue })
}
