package fs

import (
	"errors"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

// restore rebuilds the tables from an earlier process's records. Caches start empty.
func (fs *FS) restore() error {
	for _, r := range fs.records(mountRecord) {
		fs.mount = *r
	}
	for _, r := range fs.records(nodeRecord) {
		fs.nodes.insert(nodeFrom(*r))
	}
	if fs.root = fs.nodes.get(fuse.FUSE_ROOT_ID); fs.root == nil || fs.mount.IsZero() {
		return errors.New("the saved state holds no filesystem that this release can read")
	}
	for _, r := range fs.records(fileRecord) {
		f := fs.attachFile(fs.nodes.get(r.get(fileNode)), *r)
		f.users++ // until resumeFile
		f.recentReads.assumeAll()
		fs.opens.renameFile(f, 0, f.openID())
	}
	fs.restoreEach(handleRecord, handleNode, func(f *file, r record) { f.addHandle(r) })
	fs.restoreEach(holderRecord, holderNode, func(f *file, r record) {
		// Only the client knows the ranges; assuming all of them errs towards unlocking.
		f.holders[r.get(holderOwner)] = &lockHolder{record: r}
		f.locks.Lock(nfs.Lock{Owner: r.get(holderOwner), End: nfs.ToEnd})
	})
	fs.restoreEach(hiddenRecord, hiddenNode, func(f *file, r record) { f.setHidden(hiddenFrom(r)) })
	fs.restoreEach(extentRecord, extentNode, func(f *file, r record) { f.restoreExtent(r) })
	return nil
}

func (fs *FS) restoreEach(kind state.Kind, nodeWord int, restore func(*file, record)) {
	for _, r := range fs.records(kind) {
		restore(fs.nodes.get(r.get(nodeWord)).file, *r)
	}
}

// resumeFile sends the file's uncommitted data again, and finishes a close that was cut short.
func (fs *FS) resumeFile(f *file) {
	f.beginCommit()
	f.releaseLocks(func(_, handle uint64) bool { return f.handles[handle] == nil })
	f.unuse()
}
