package fs

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

const (
	trashParent = "unlinked"
	// Where the server sees each caller, any of them moves files in, but none may list them.
	privateTrash, sharedTrash = 0o700, 0o733

	// A mount with hidden files touches its directory this often. One left alone for
	// trashAbandoned belongs to a mount that crashed.
	trashHeartbeat = 10 * time.Minute
	trashAbandoned = 24 * time.Hour
)

// trash is this mount's directory of hidden files, .fusenfs/unlinked/NAME.
type trash struct {
	name string
	dir  atomic.Pointer[nfs.Handle] // nil until needed
}

func trashName(clientName string) string {
	sum := sha256.Sum256([]byte(clientName))
	return hex.EncodeToString(sum[:12])
}

// use calls work with the directory, which it makes if need be. An ordinary user's native mount has none:
// it would stay among her files, and belong to the server identity.
func (t *trash) use(r request, work func(dir nfs.Handle) error) error {
	if r.fs.namespace.user != nil && r.fs.owners.ActsAsCallers() {
		return nfs.ErrAccess
	}
	dir := t.dir.Load()
	if dir == nil {
		dir = new(nfs.Handle)
		if err := r.run(func(ctx context.Context) (err error) {
			*dir, err = t.make(ctx, r.fs)
			return err
		}); err != nil {
			return err
		}
		t.dir.Store(dir)
	}
	err := work(*dir)
	if errors.Is(err, nfs.ErrStale) {
		t.dir.Store(nil) // another node may have cleared it away while it was idle
	}
	return err
}

func (t *trash) make(ctx context.Context, fs *FS) (nfs.Handle, error) {
	dir, err := metadir.Ensure(ctx, fs.client, fs.nodes.root.handle())
	for _, name := range []string{trashParent, t.name} {
		if err == nil {
			dir, err = metadir.EnsureDirectory(ctx, fs.client, dir.Handle, name)
		}
	}
	mode := uint32(privateTrash)
	if fs.owners.ActsAsCallers() {
		mode = sharedTrash
	}
	if err == nil {
		_, err = ownership.SetBestMode(ctx, fs.client, dir.Handle, nfs.SetAttr{Mode: &mode})
	}
	return dir.Handle, err
}

// touch sets a directory's times to the server's present time, and returns that.
func touch(r request, dir nfs.Handle) (now time.Time, err error) {
	err = r.run(func(ctx context.Context) error {
		attr, err := r.fs.client.SetAttr(ctx, nfs.File{Handle: dir}, nfs.SetAttr{Atime: &nfs.SetTime{Now: true}, Mtime: &nfs.SetTime{Now: true}})
		now = attr.Mtime.Std()
		return err
	})
	return now, err
}

// keepAlive shows other nodes that this mount's hidden files are still in use.
func (t *trash) keepAlive(r request) {
	if !slices.ContainsFunc(r.fs.files.all(), func(f *file) bool { _, name := f.hiddenPlace(); return name != "" }) {
		return
	}
	if err := t.use(r, func(dir nfs.Handle) error { _, err := touch(r, dir); return err }); err != nil {
		r.fs.log.Debug("could not touch the directory of unlinked files", "error", err)
	}
}

// sweep clears what crashed mounts left. If ownToo, this mount has no hidden files.
func (t *trash) sweep(r request, ownToo bool) {
	if r.fs.readOnly() {
		return
	}
	if err := r.run(func(ctx context.Context) error { return t.clear(ctx, r, ownToo) }); err != nil && !errors.Is(err, nfs.ErrNoEnt) {
		r.fs.log.Debug("could not clear the leftovers of unlinked files", "error", err)
	}
}

func (t *trash) clear(ctx context.Context, r request, ownToo bool) error {
	client := r.fs.client
	parent, err := client.Lookup(ctx, r.fs.nodes.root.handle(), metadir.Name)
	if err == nil {
		parent, err = client.Lookup(ctx, parent.Handle, trashParent)
	}
	if err != nil {
		return err
	}
	dirs, err := metadir.List(ctx, client, parent.Handle)
	// Ages go by the server's clock alone: by ours, a server that is a day behind would make
	// every mount look dead. If it will not tell the time, none does.
	now := sync.OnceValue(func() time.Time { now, _ := touch(r, parent.Handle); return now })
	for _, dir := range dirs {
		isDead := func(since nfs.Time) bool { return now().Sub(since.Std()) >= trashAbandoned }
		if dir.Name == t.name {
			isDead = func(nfs.Time) bool { return ownToo }
		}
		if isDead(dir.Attr.Mtime) {
			err = errors.Join(err, removeTrashDir(ctx, r, parent.Handle, dir, isDead))
		}
	}
	return err
}

func removeTrashDir(ctx context.Context, r request, parent nfs.Handle, dir nfs.DirEntry, isDead func(since nfs.Time) bool) error {
	leftovers, err := metadir.List(ctx, r.fs.client, dir.Handle)
	if err != nil {
		return err
	}
	// A mount that was only idle may have put a file there since the directory was judged.
	if attr, err := r.fs.client.GetAttr(ctx, dir.Handle); err != nil || !isDead(attr.Mtime) {
		return err
	}
	for _, leftover := range leftovers {
		lostName, err := (&victim{namedFile: namedFile{entry: leftover.Entry}}).losingName(r, false)
		if err != nil {
			return err
		}
		if _, err := r.fs.client.Remove(ctx, dir.Handle, leftover.Name); err != nil {
			return err
		}
		lostName(false)
	}
	_, err = r.fs.client.RemoveDir(ctx, parent, dir.Name)
	return err
}
