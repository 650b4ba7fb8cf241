package export

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/nfs"
)

// durability is what a File knows of its way to stable storage.
type durability struct {
	changes  atomic.Uint64
	failures atomic.Uint64 // of fsync
	unstable atomic.Bool   // its contents changed since the last fsync

	// The kernel reports a writeback error to one fsync only, so they take turns.
	// Those that waited often find their change covered by the one before.
	syncing sync.Mutex
	synced  uint64 // the value of changes that is stable
}

func (f *File) syncable() bool { return f.kind == nfs.Regular || f.kind == nfs.Directory }

// Sync makes a regular file or a directory stable. A failure changes the tree's verifier.
func (f *File) Sync() error {
	need := f.changes.Load()
	f.syncing.Lock()
	defer f.syncing.Unlock()
	if f.synced >= need {
		return nil
	}
	fd, err := f.reopen(nfs.ReadAccess)
	if err != nil {
		return err
	}
	f.unstable.Store(false)
	covered := f.changes.Load()
	if err := f.tree.Fsync(fd); err != nil {
		f.failures.Add(1)
		f.tree.verifier.Add(1)
		f.tree.log.Error("fsync failed; clients will send their uncommitted writes again", "inode", f.id.inode, "error", err)
		return err
	}
	f.synced = covered
	return nil
}

// Batch collects the files that one request changes, so that each is synced once, before the reply.
// The zero Batch is empty.
type Batch struct {
	// Guard, if set, may refuse a removal or a rename for the sake of the file that has a name just then.
	// It must not wait, since no name can change meanwhile.
	Guard func(file *File) error

	files   []batched
	unnamed []*File // held until Finish
}

type batched struct {
	*File
	failuresBefore uint64
}

func (b *Batch) guard(file *File) error {
	if b.Guard == nil || file == nil {
		return nil
	}
	return b.Guard(file)
}

// add comes before the change.
func (b *Batch) add(f *File) {
	if f.syncable() && !slices.ContainsFunc(b.files, func(in batched) bool { return in.File == f }) {
		b.files = append(b.files, batched{f.Hold(), f.failures.Load()})
	}
}

// Empty reports whether there is nothing to flush.
func (b *Batch) Empty() bool { return len(b.files) == 0 }

// Flush makes the changes stable.
func (b *Batch) Flush() (err error) {
	for _, f := range slices.Backward(b.files) { // a new file before the directory that names it
		err = errors.Join(err, f.Sync())
		if err == nil && f.failures.Load() != f.failuresBefore {
			err = nfs.ErrIO // another request's fsync was told of the loss
		}
		f.Release()
	}
	b.files = nil
	return err
}

// releaseLater takes over a file that has lost a name. Freeing a small one need not delay the reply.
// A large one is freed first, so that its client sees the space.
func (b *Batch) releaseLater(f *File) {
	const smallBlocks = 1 << 20 / 512
	if f != nil && f.removed.Load() {
		if stat, err := statx(f.fd); err == nil && stat.Blocks <= smallBlocks {
			b.unnamed = append(b.unnamed, f)
			return
		}
	}
	f.Release()
}

// Finish follows the reply.
func (b *Batch) Finish() {
	for _, f := range b.unnamed {
		f.Release()
	}
	b.unnamed = nil
}
