package ownership

import (
	"context"
	"iter"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Replaceable is a Model that passes each call on to another, which may change while the mount runs.
type Replaceable struct{ now atomic.Pointer[Model] }

// Replace returns the earlier Model, or nil, for the caller to close.
func (r *Replaceable) Replace(next Model) Model {
	if earlier := r.now.Swap(&next); earlier != nil {
		return *earlier
	}
	return nil
}

// Now returns the present Model.
func (r *Replaceable) Now() Model { return *r.now.Load() }

func (r *Replaceable) ActsAsCallers() bool { return r.Now().ActsAsCallers() }

func (r *Replaceable) Identities(caller Caller, files iter.Seq[nfs.Attr]) []Identity {
	return r.Now().Identities(caller, files)
}

func (r *Replaceable) Owner(ctx context.Context, file File, notBefore time.Time) (Cached, error) {
	return r.Now().Owner(ctx, file, notBefore)
}

func (r *Replaceable) Peek(file nfs.Entry) *nfs.Peek { return r.Now().Peek(file) }

func (r *Replaceable) Create(ctx context.Context, file NewFile) (nfs.Created, Cached, error) {
	return r.Now().Create(ctx, file)
}

func (r *Replaceable) Carry(ctx context.Context, fileID uint64, write func(context.Context) error) error {
	return r.Now().Carry(ctx, fileID, write)
}

func (r *Replaceable) Sync(ctx context.Context, fileID uint64) error {
	return r.Now().Sync(ctx, fileID)
}

func (r *Replaceable) Change(ctx context.Context, caller *Caller, file File, change Change, set *nfs.SetAttr) (*Cached, error) {
	return r.Now().Change(ctx, caller, file, change, set)
}

func (r *Replaceable) Missed(ctx context.Context, stored Cached, change Change) {
	r.Now().Missed(ctx, stored, change)
}

func (r *Replaceable) TookEffect(set nfs.SetAttr, answer nfs.Attr) bool {
	return r.Now().TookEffect(set, answer)
}

func (r *Replaceable) ApplyGroup(ctx context.Context, gid uint32) error {
	return r.Now().ApplyGroup(ctx, gid)
}

func (r *Replaceable) LastGroup(ctx context.Context) (*uint32, error) { return r.Now().LastGroup(ctx) }

func (r *Replaceable) Naming(ctx context.Context, file File, to Place) (Cached, Namer, error) {
	return r.Now().Naming(ctx, file, to)
}

func (r *Replaceable) Unnaming(ctx context.Context, file File) (Cached, func(nfs.DirChange), error) {
	return r.Now().Unnaming(ctx, file)
}

func (r *Replaceable) Removing(ctx context.Context, file File) (func(), error) {
	return r.Now().Removing(ctx, file)
}

func (r *Replaceable) Flush(ctx context.Context) error { return r.Now().Flush(ctx) }

func (r *Replaceable) Close() { r.Now().Close() }
