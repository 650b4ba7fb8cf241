// Package owners stores emulated owners. On the server every file belongs to one identity;
// the owner, group and mode that pods see are records in .fusenfs/owners, at a place
// computed from the file id. No two files share a byte, and a chown or chmod writes only its
// own fields. A file with no record is found by its name, through package names.
//
// find.go and seek.go read an owner. create.go and pending.go give a new file its record,
// first_record.go any other, and change.go changes one. After a file-level copy, former.go
// reads what is there and rebuild.go replaces it. docs/formats/owners.md has the layout.
package owners

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership/names"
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

	directory  atomic.Pointer[directory]
	rootID     atomic.Pointer[uint64] // of the last directory, which may have gone stale since
	current    atomic.Uint64          // an epoch, packed
	serial     turns[job]
	reading    turns[uint64] // by page
	changing   turns[uint64] // by file id
	pages      pageCache
	clock      *coherence.Clock
	journal    *names.Journal
	incomplete atomic.Bool // some files may have no entry

	mu         sync.Mutex // never held while waiting for the server
	root       nfs.Entry  // zero until it is found
	epochRead  time.Time
	changedAt  int64 // the time in the entry of the last chown or chmod
	saved      state.Record
	pending    map[uint64]*pendingRecord
	tombstones tombstoneQueue
	backlog    backlog
	ties       ties
	complained bool
}

// job names the work of which one runs at a time.
type job int

const (
	openingDirectory job = iota
	readingEpoch
	writingBacklog
	folding
)

func newTable(config Config) *Table {
	if config.Log == nil {
		config.Log = slog.Default()
	}
	t := &Table{config: config, pending: map[uint64]*pendingRecord{}, clock: coherence.NewClock()}
	t.journal = names.NewJournal(config.Client, t.clock, config.State)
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
	t.identity = identity{uid: t.config.ServerUID, gid: t.config.ServerGID}
	writable := !t.config.ReadOnly
	t.incomplete.Store(true)
	f, err := t.openedDirectory(ctx, writable)
	if f != nil {
		t.identity = identityOf(f.header.Attr)
		if writable {
			t.identity, t.era, err = f.probe(ctx, root.Handle)
			if t.ProbedAt = f.probedAt; err == nil {
				err = t.checkIDs(ctx, f)
			}
		}
		if err == nil {
			err = t.takeStock(ctx, f, root)
		}
	}
	switch {
	case errors.Is(err, nfs.ErrAccess), errors.Is(err, nfs.ErrPerm):
		return t.config.ExplainDenial(root, err)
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

// Stores reports whether the volume has been seen to have stored owners.
func (t *Table) Stores() bool { return t.rootID.Load() != nil }

func (t *Table) isRoot(fileID uint64) bool {
	id := t.rootID.Load()
	return id != nil && *id == fileID
}

// ExplainDenial says what to do when the server identity may not write the stored owners.
func (c Config) ExplainDenial(root nfs.Entry, err error) error {
	return fmt.Errorf("cannot keep owners in %s as serverUID=%d, serverGID=%d (which the server may squash, and which a Kerberos principal replaces): %w. "+
		"The volume's root belongs to %d:%d and has mode %04o. Set serverUID and serverGID to an identity that may write there, "+
		"or change the directory's owner or mode on the server; for data that is only read, mount with ro",
		directoryPath, c.ServerUID, c.ServerGID, err, root.Attr.UID, root.Attr.GID, root.Attr.Mode)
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
	dir, made, err := findDirectory(ctx, t.config.Client, root, create)
	if err != nil {
		return nil, err
	}
	f := newDirectory(t.config.Client, t.clock, root.Attr.FileID, dir.Handle)
	if err := f.open(ctx, create, made); err != nil {
		return nil, err
	}
	t.directory.Store(f)
	t.rootID.Store(&f.rootID)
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

// findDirectory also says whether the directory has been complete before.
func findDirectory(ctx context.Context, c nfs.Client, root nfs.Entry, create bool) (dir nfs.Entry, made bool, err error) {
	meta, err := metadir.Directory(ctx, c, root.Handle, MetaDir)
	if errors.Is(err, nfs.ErrNoEnt) && create {
		meta, err = metadir.EnsureDirectory(ctx, c, root.Handle, MetaDir)
	}
	if err == nil {
		made, err = wasMade(ctx, c, meta.Handle, witnessName)
	}
	if err != nil {
		return dir, false, absentIfMissing(err)
	}
	if dir, err = metadir.Directory(ctx, c, meta.Handle, directoryName); !errors.Is(err, nfs.ErrNoEnt) {
		return dir, made, err
	}
	if !made {
		made, err = wasMade(ctx, c, meta.Handle, retiredName, ListName)
	}
	switch {
	case made:
		return dir, true, &RestoredError{Evidence: directoryPath + " is missing"}
	case err != nil:
		return dir, false, err
	case !create:
		return dir, false, errAbsent
	}
	traits, err := Examine(ctx, c, meta.Handle)
	if err == nil && traits.layout() != paged {
		err = setUpApart(ctx, c, root.Attr.FileID, meta.Handle, traits.layout())
	}
	if err == nil {
		dir, err = metadir.EnsureDirectory(ctx, c, meta.Handle, directoryName)
	}
	return dir, false, err
}

// setUpApart puts a directory in place with its header, unless another node's is there first.
// Whoever meets one with no header, as release 0.1.0 might at this moment, writes a paged one.
func setUpApart(ctx context.Context, c nfs.Client, rootID uint64, meta nfs.Handle, l layout) error {
	name := newProbeName(meta).name
	dir, err := metadir.EnsureDirectory(ctx, c, meta, name)
	if err != nil {
		return err
	}
	f := newDirectory(c, coherence.NewClock(), rootID, dir.Handle)
	f.layout = l
	if err = f.writeHeader(ctx); err == nil {
		_, _, err = c.Rename(ctx, meta, name, meta, directoryName)
	}
	if err != nil {
		_ = removeTree(ctx, c, meta, nfs.DirEntry{Name: name, Entry: dir})
	}
	if errors.Is(err, nfs.ErrNotEmpty) || errors.Is(err, nfs.ErrExist) {
		return nil
	}
	return err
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
	if timer := t.backlog.timer; timer != nil {
		timer.Stop()
	}
	t.mu.Unlock()
	t.workers.Wait()
}
