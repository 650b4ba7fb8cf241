// Package owners stores emulated owners. On the server every file belongs to one identity;
// the owner, group and mode that pods see are records in .fusenfs/owners, at a place
// computed from the file id. No two files share a byte, so nodes need no lock.
// docs/formats/owners.md has the layout.
package owners

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/state"
)

// MetaDir is the driver's directory in a volume's root.
const MetaDir = metadir.Name

// Config is what a Table needs.
type Config struct {
	Client nfs.Client
	// Root finds the volume's root afresh. It is called again after ErrStale.
	Root                 func(context.Context) (nfs.Entry, error)
	ReadOnly             bool
	ServerUID, ServerGID uint32
	// UIDMap and GIDMap translate the server's owner of a file that has no record.
	UIDMap, GIDMap options.IDMap
	// State keeps what a successor needs. It may be nil.
	State *state.Store
	// MaxAge is how long anything read from the server is used.
	MaxAge time.Duration
	Log    *slog.Logger
}

// Table is one mount's view of a volume's owners. It is safe for concurrent use.
type Table struct {
	// ProbedAt is the server's time at Open, or zero if that wrote nothing.
	ProbedAt nfs.Time

	config   Config
	identity identity
	era      uint32 // in which the probe found handles permanent, or zero

	background context.Context
	stop       context.CancelFunc
	workers    sync.WaitGroup

	directory atomic.Pointer[directory]
	current   atomic.Uint64 // an epoch, packed
	serial    turns[job]
	reading   turns[uint64] // by page
	changing  turns[uint64] // by file id
	pages     pageCache

	mu         sync.Mutex // never held while waiting for the server
	root       nfs.Entry  // zero until it is found
	epochRead  time.Time
	saved      state.Record
	pending    map[uint64]*pendingRecord
	tombstones tombstoneQueue
	complained bool
	suspecting bool // stays true after the warning
}

// job names the work of which one runs at a time.
type job int

const (
	openingDirectory job = iota
	readingEpoch
	writingTombstones
)

func newTable(config Config) *Table {
	if config.Log == nil {
		config.Log = slog.Default()
	}
	t := &Table{config: config, pending: map[uint64]*pendingRecord{}}
	t.background, t.stop = context.WithCancel(context.Background())
	return t
}

// Open sets up or checks the owners of the volume at root. It returns a *RestoredError
// if they belong to other files, and writes nothing if the mount is read-only.
func Open(ctx context.Context, config Config, root nfs.Entry) (*Table, error) {
	t := newTable(config)
	t.root = root
	if err := t.setUp(nfs.WithKey(ctx, 0), root); err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

func (t *Table) setUp(ctx context.Context, root nfs.Entry) error {
	t.identity = identity{t.config.ServerUID, t.config.ServerGID}
	writable := !t.config.ReadOnly
	f, err := t.openedDirectory(ctx, writable)
	if f != nil {
		t.identity = identity{f.header.Attr.UID, f.header.Attr.GID}
		if writable {
			t.identity, t.era, err = f.probe(ctx, root.Handle)
			t.pages.sawTime(f.newest)
			t.ProbedAt = f.probedAt
		}
	}
	switch {
	case errors.Is(err, nfs.ErrAccess), errors.Is(err, nfs.ErrPerm):
		return fmt.Errorf("cannot keep owners in %s as serverUID=%d, serverGID=%d (which the server may squash): %w. "+
			"The volume's root belongs to %d:%d and has mode %04o. Set serverUID and serverGID to an identity that may write there, "+
			"or change the directory's owner or mode on the server; for data that is only read, mount with ro",
			directoryPath, t.config.ServerUID, t.config.ServerGID, err, root.Attr.UID, root.Attr.GID, root.Attr.Mode)
	case errors.Is(err, nfs.ErrNoSpc), errors.Is(err, nfs.ErrDQuot), errors.Is(err, nfs.ErrROFS):
		// A full share must still mount, so that someone can make room.
		t.config.Log.Warn("cannot write to the volume now", "error", err)
	case err != nil && !errors.Is(err, errAbsent):
		return err
	}
	if err := t.readEpoch(ctx, time.Now()); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.saveSettings()
}

// openedDirectory returns the verified directory, or errAbsent.
func (t *Table) openedDirectory(ctx context.Context, create bool) (*directory, error) {
	if f := t.directory.Load(); f != nil {
		return f, nil
	}
	done, err := t.serial.take(ctx, t.config.Client, openingDirectory)
	if err != nil {
		return nil, err
	}
	defer done()
	if f := t.directory.Load(); f != nil {
		return f, nil
	}
	root, err := t.findRoot(ctx)
	if err != nil {
		return nil, err
	}
	dir, err := findDirectory(ctx, t.config.Client, root.Handle, create)
	if err != nil {
		return nil, err
	}
	f, err := openDirectory(ctx, t.config.Client, root.Attr.FileID, dir.Handle, create)
	if err != nil {
		return nil, err
	}
	t.pages.sawTime(f.newest)
	t.directory.Store(f)
	return f, nil
}

func (t *Table) findRoot(ctx context.Context) (nfs.Entry, error) {
	t.mu.Lock()
	root := t.root
	t.mu.Unlock()
	if root.Handle != "" {
		return root, nil
	}
	root, err := t.config.Root(ctx)
	if err == nil {
		t.mu.Lock()
		t.root = root
		t.mu.Unlock()
	}
	return root, err
}

func findDirectory(ctx context.Context, c nfs.Client, root nfs.Handle, create bool) (nfs.Entry, error) {
	meta, err := metadir.Directory(ctx, c, root, MetaDir)
	if errors.Is(err, nfs.ErrNoEnt) && create {
		meta, err = metadir.EnsureDirectory(ctx, c, root, MetaDir)
	}
	if err != nil {
		return nfs.Entry{}, absentIfMissing(err)
	}
	dir, err := metadir.Directory(ctx, c, meta.Handle, directoryName)
	if !errors.Is(err, nfs.ErrNoEnt) {
		return dir, err
	}
	switch _, err := c.Lookup(ctx, meta.Handle, retiredName); {
	case err == nil:
		return nfs.Entry{}, &RestoredError{"`fusenfs owners` was stopped before it finished"}
	case !errors.Is(err, nfs.ErrNoEnt):
		return nfs.Entry{}, err
	case !create:
		return nfs.Entry{}, errAbsent
	}
	return metadir.EnsureDirectory(ctx, c, meta.Handle, directoryName)
}

// inDirectory runs use, and once more by path if the handles went stale.
func (t *Table) inDirectory(ctx context.Context, writing bool, use func(context.Context, *directory) error) (err error) {
	if writing && t.config.ReadOnly {
		return nfs.ErrROFS
	}
	ctx = nfs.WithKey(ctx, 0)
	for range 2 {
		var f *directory
		if f, err = t.openedDirectory(ctx, writing); err == nil {
			err = use(ctx, f)
		}
		if !errors.Is(err, nfs.ErrStale) && !errors.Is(err, nfs.ErrNoEnt) {
			break
		}
		t.directory.CompareAndSwap(f, nil)
		t.mu.Lock()
		t.root = nfs.Entry{}
		t.mu.Unlock()
	}
	if restored, ok := errors.AsType[*RestoredError](err); ok {
		t.complainOnce(restored)
	}
	return err
}

// complainOnce explains the EIO that programs get from now on.
func (t *Table) complainOnce(err *RestoredError) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.complained {
		t.complained = true
		t.config.Log.Error("the stored owners cannot be used", "error", err)
	}
}

// write makes bytes of a page stable, and then visible to this mount.
func (t *Table) write(ctx context.Context, page uint64, offset int, bytesFor func(*directory) []byte) error {
	var data []byte
	err := t.inDirectory(ctx, true, func(ctx context.Context, f *directory) error {
		data = bytesFor(f)
		return f.write(ctx, page, offset, data)
	})
	if err == nil {
		t.pages.patch(page, offset, data)
	} else {
		t.pages.forget(page)
	}
	return err
}

// spawn runs work in the background, unless the table is closed. It needs t.mu.
func (t *Table) spawn(work func()) bool {
	if t.background.Err() != nil {
		return false
	}
	t.workers.Go(work)
	return true
}

// Close stops the background work, and leaves Config.State to a successor.
func (t *Table) Close() {
	t.mu.Lock()
	t.stop()
	t.mu.Unlock()
	t.workers.Wait()
}

// Client returns the mount's client.
func (t *Table) Client() nfs.Client { return t.config.Client }
