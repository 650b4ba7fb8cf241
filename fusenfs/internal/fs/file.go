package fs

import (
	"sync/atomic"
	"syscall"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
)

// file is the state of a regular file that is open, or has work left from being open.
// All its descriptors share one open on the server.
type file struct {
	fs      *FS
	node    *node
	record  record
	gate    gate          // orders opens, closes, unlinks and lock calls
	version atomic.Uint64 // moves whenever data read ahead may be outdated

	// Guarded by node.mu.
	users         int // handles, and requests at work
	handles       map[uint64]*handle
	hidden        *hiddenLink
	queue         writeQueue
	recentReads   recentReads
	locks         lockset.Set
	holders       map[uint64]*lockHolder
	unlocked      signal
	mayHavePages  bool // the kernel has read or written since its cache was last emptied
	pagesOutdated bool // another node changed the file, and the kernel has not been told
	// formerEnd is where the file ended before another node extended it, until the next append here.
	formerEnd *uint64
}

// handle is one open file description.
type handle struct {
	id         uint64
	file       *file
	record     record
	writable   bool
	writer     writer
	isLost     atomic.Bool
	change     uint64  // the file's at the open, if its pages can be trusted from then on
	flushedAt  instant // guarded by node.mu
	hasWritten bool    // likewise
	ahead      readAhead
}

// lost reports whether a lock taken through h was lost.
func (h *handle) lost() bool { return h != nil && h.isLost.Load() }

func (n *node) openFile() *file {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.file
}

func (f *file) openID() nfs.OpenID { return nfs.OpenID(f.record.get(fileOpenID)) }

func (f *file) target() nfs.File { return nfs.File{Handle: f.node.handle(), Open: f.openID()} }

func (f *file) setOpen(id nfs.OpenID, access nfs.Access) {
	f.fs.opens.renameFile(f, f.openID(), id)
	f.record.set(fileAccess, 0)
	f.record.set(fileOpenID, uint64(id))
	f.record.set(fileAccess, uint64(access))
}

// useFile returns n's file, which stays until a matching unuse.
func (fs *FS) useFile(n *node) (*file, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.file == nil {
		if !fs.nodes.pin(n, true) {
			return nil, syscall.ESTALE
		}
		r, err := fs.put(fileRecord, nil, n.id, 0, 0, 0, 0)
		if err != nil {
			fs.nodes.pin(n, false)
			return nil, err
		}
		fs.attachFile(n, r)
	}
	n.file.users++
	return n.file, nil
}

func (fs *FS) attachFile(n *node, r record) *file {
	fs.nodes.pin(n, true)
	n.file = &file{
		fs: fs, node: n, record: r, gate: newGate(), mayHavePages: true,
		handles: map[uint64]*handle{}, holders: map[uint64]*lockHolder{},
	}
	fs.opens.addFile(n.file)
	return n.file
}

// unuse closes the file on the server if this was its last user. It never waits.
func (f *file) unuse() {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	switch {
	case f.users > 1:
		f.users--
	case len(f.queue.extents) == 0 && f.hidden == nil:
		f.close()
	default:
		go f.finish(f.fs.background(f.fs.life))
	}
}

// use is useFile for one who is a user already.
func (f *file) use() {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	f.users++
}

// finish does the slow part of a last close, then hands the file to unuse again.
func (f *file) finish(c call) {
	if f.commit(c) != nil || f.gate.enter(c) != nil {
		return // unmounted: Shutdown has seen to it
	}
	f.node.mu.Lock()
	reopened := len(f.handles) > 0
	if f.users == 1 && len(f.queue.extents) == 0 {
		f.closeOnServer() // first: FreeBSD takes no CLOSE for a removed file, and keeps the open
	}
	f.node.mu.Unlock()
	if !reopened {
		f.dropHidden(c)
	}
	f.gate.leave()
	f.unuse()
}

// closeOnServer needs node.mu.
func (f *file) closeOnServer() {
	open := f.target()
	f.setOpen(0, 0)
	f.fs.client.Close(open)
}

// close needs node.mu, and no other user.
func (f *file) close() {
	f.users--
	f.closeOnServer()
	if f.record.get(fileFailure) != f.record.get(fileReported) && !f.fs.cacheOf(f.node).removed {
		return // kept until somebody opens the file and is told
	}
	f.fs.opens.dropFile(f)
	f.node.file = nil
	f.record.Free()
	f.fs.nodes.pin(f.node, false)
}

// addHandle makes the handle of a record, which uses the file. It needs node.mu.
func (f *file) addHandle(r record) *handle {
	h := &handle{
		id: r.get(handleID), file: f, record: r,
		writable: r.get(handleWritable) != 0,
		writer:   writerOf(r.get(handleIdentity), r.get(handleGroup)),
	}
	h.isLost.Store(r.get(handleLost) != 0)
	f.handles[h.id] = h
	f.users++
	f.fs.opens.addHandle(h)
	return h
}
