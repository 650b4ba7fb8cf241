// Package fs is the filesystem: it answers the kernel's FUSE requests with NFS calls.
// docs/semantics.md states what it promises.
//
// FS has a handler for each request. A handler makes a request value, through which all of
// its NFS calls and waits go, and works on three kinds of object: a node for each file that
// the kernel knows, a file for each regular file in use, and a handle for each open file
// description. Each has a state record, so that a successor process can carry on. What is
// still valid of a node is for package coherence to say; writeback, readahead and dircache
// hold the data, and journal makes a replayed request take effect once.
//
// Locks are taken in this order:
//
//  1. file.gate, the only one that is held while waiting for the server or the kernel. It
//     orders a file's opens, unlinks, lock calls and the notices that follow them. Reads and
//     writes never take it, since a notice waits for them.
//  2. A handle's readahead.Window, which starts its fetches under its own lock.
//  3. node.mu, which guards the node's cache, its file, and that file's write queue, locks
//     and handles. They change together: a write's answer raises the cached size before the
//     queue lets go of it. No two nodes are locked at once.
//  4. dentries, then nodeTable or secondTries, then the state store; or any one of the leaves: a table, the
//     janitor, the budget, the quota, the journal, and the NFS client's Close.
package fs

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/journal"
	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/crossing"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// maxRequest is the largest read or write that the kernel sends.
const maxRequest = 1 << 20

// Config describes one mount.
type Config struct {
	// NFS needs Source, Options, ClientName, State, Volume and Log.
	NFS    nfs.Config
	Budget *budget.Budget
	User   *User // nil in a privileged mount
}

// Kernel is what the filesystem needs of the FUSE connection.
type Kernel interface {
	// Replayed reports whether an earlier process may have begun this request.
	Replayed(unique uint64) bool
	// InvalidateAttr never waits.
	InvalidateAttr(node uint64) error
	// InvalidateData also writes out mapped pages, so it waits for other requests.
	// A length of zero reaches to the end.
	InvalidateData(node, offset, length uint64) error
	// Extend grows the size that the kernel knows. It too waits for other requests.
	Extend(node, size uint64) error
}

// FS is one mounted export.
type FS struct {
	fuse.RawFileSystem // answers ENOSYS to what FS leaves out

	options   options.Mount
	meter     *metrics.Meter
	log       *slog.Logger
	store     *state.Store
	client    nfs.Client
	info      nfs.Info
	namespace shownIDs
	owners    ownership.Model
	keeping   keeping
	quota     tracker
	clock     *coherence.Clock
	caches    dircache.Mount
	buffers   writeback.Mount
	janitor   janitor
	trash     trash

	nodes    nodeTable
	files    table[uint64, *file] // by node id
	opens    table[nfs.OpenID, *file]
	listings table[uint64, *dircache.Listing]
	// A handle's id is that of the request that opened it, so a replayed open finds the first run's.
	handles  table[uint64, *handle]
	orphans  table[uint64, chan struct{}] // creates whose callers have gone; closed when they are done
	tries    secondTries
	dentries *dentries // nil on a hard mount
	callOf   func(thread uint32) systemCall

	departures table[departureKey, departure] // of the requests that are being replayed
	leaving    state.Typed[leavingRecord]
	lastChown  atomic.Pointer[chown]
	unanswered atomic.Int32 // writes and commits

	started chan struct{} // closed once the two below are set
	kernel  Kernel
	journal *journal.Journal

	life     context.Context // of work that no caller waits for
	endLife  context.CancelFunc
	requests atomic.Pointer[generation]
	outageAt atomic.Int64 // a coherence.Time at which the present outage was noticed, or zero
	detached atomic.Bool
	exited   chan struct{} // stands for the end of the process, so only a simulated one closes it
}

// New connects to the export with dial, and returns its filesystem.
func New(ctx context.Context, config Config, dial func(context.Context, nfs.Config) (nfs.Client, nfs.Entry, error)) (*FS, error) {
	fs, nfsConfig, err := newFS(config)
	if err != nil {
		return nil, err
	}
	client, root, err := dial(ctx, nfsConfig)
	if err != nil {
		return nil, err
	}
	ids, err := fs.chooseIDs(ctx, client, root)
	fs.useClient(crossing.New(fs.delegating(client), root, ids))
	fs.clock.Saw(root.Attr.Ctime, fs.clock.Now())
	mount := mountRecord{nonce: rand.Uint64()}
	mount.lastNode.Store(fuse.FUSE_ROOT_ID)
	mount.setFSID(root.Attr.FSID)
	if err == nil {
		fs.nodes.mount, err = state.Put(fs.store, mountKind, &mount, "")
	}
	if err == nil {
		fs.nodes.root, err = fs.nodes.add(fuse.FUSE_ROOT_ID, root)
	}
	if err == nil {
		fs.leaving, err = openLeavingRecord(fs.store)
	}
	if err == nil {
		err = fs.openOwners(ctx, root)
	}
	if err != nil {
		fs.endLife()
		_ = client.Shutdown(ctx) // the server holds nothing of ours yet but the session
		return nil, fmt.Errorf("mounting %s: %w", nfsConfig.Source, err)
	}
	_ = fs.quota.Load(ctx) // it logs a failure and keeps trying; the data is usable meanwhile
	fs.trash.sweep(fs.background(ctx), true)
	return fs, nil
}

// Resume returns the filesystem that an earlier process left in config.NFS.State, with the
// client that reconnect makes of that. It does not wait for the server. Caches start empty.
func Resume(config Config, reconnect func(nfs.Config) (nfs.Client, error)) (*FS, error) {
	fs, nfsConfig, err := newFS(config)
	if err != nil {
		return nil, err
	}
	if err := fs.nodes.restore(); err != nil {
		return nil, err
	}
	if fs.leaving, err = openLeavingRecord(fs.store); err != nil {
		return nil, err
	}
	client, err := reconnect(nfsConfig)
	if err != nil {
		return nil, err
	}
	fs.useClient(fs.resumeCrossing(client))
	if err := fs.resumeOwners(); err != nil {
		client.Detach()
		return nil, err
	}
	restoreFiles(fs)
	restoreListings(fs)
	return fs, nil
}

func newFS(config Config) (*FS, nfs.Config, error) {
	nfsConfig, o := config.NFS, config.NFS.Options
	namespace, err := ownership.ReadNamespace()
	fs := &FS{
		callOf:        systemCallOf,
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		options:       o,
		meter:         cmp.Or(nfsConfig.Meter, new(metrics.Meter)),
		log:           nfsConfig.Log,
		store:         nfsConfig.State,
		clock:         coherence.NewClock(),
		trash:         trash{name: trashName(nfsConfig.ClientName)},
		started:       make(chan struct{}),
		exited:        make(chan struct{}),
	}
	fs.namespace = shownIDs{namespace, fs, config.User}
	fs.caches.LookupCache = o.LookupCache
	fs.caches.Mount = &coherence.Mount{
		Clock:         fs.clock,
		Files:         coherence.Lifetime{Min: o.FileAttrMin, Max: o.FileAttrMax},
		Directories:   coherence.Lifetime{Min: o.DirAttrMin, Max: o.DirAttrMax},
		NoCloseToOpen: o.NoCloseToOpen,
		PageSize:      uint64(os.Getpagesize()),
	}
	fs.buffers = writeback.Mount{
		Store: fs.store, Budget: config.Budget.Open(fs.freeBuffers), Uncommitted: &fs.meter.Uncommitted,
	}
	fs.nodes = nodeTable{fs: fs, byID: map[uint64]*node{}, byHandle: map[nfs.Handle]*node{}, byName: map[uint64]state.Record{}}
	if o.Soft {
		fs.dentries = &dentries{seed: maphash.MakeSeed()}
	}
	fs.life, fs.endLife = context.WithCancel(context.Background())
	fs.requests.Store(newGeneration(fs.life))
	nfsConfig.Cred = auth.Cred{UID: o.ServerUID, GID: o.ServerGID}
	nfsConfig.OnLockLost = func(lost nfs.File) { go fs.locksLost(lost.Open) }
	nfsConfig.Callbacks, nfsConfig.OnLockFree = true, func(f nfs.File) { go fs.lockMayBeFree(f.Open) }
	return fs, nfsConfig, err
}

func (fs *FS) useClient(client nfs.Client) {
	fs.client, fs.info = client, client.Info()
	fs.info.MaxName = min(fs.info.MaxName, unix.NAME_MAX) // Ganesha claims 1024 whatever its disk takes
	fs.buffers.MaxWrite = fs.info.MaxWrite
}

func (fs *FS) String() string { return "fusenfs" }

// FUSEOptions returns what to agree with the kernel.
func (fs *FS) FUSEOptions() *fuse.MountOptions {
	// With this the kernel would drop a file's pages after our own writes too.
	disabled := uint64(fuse.CAP_AUTO_INVAL_DATA | fuse.CAP_PASSTHROUGH)
	if fs.info.Version == options.V3 && fs.options.LocalFlock {
		disabled |= fuse.CAP_FLOCK_LOCKS
	}
	if fs.info.Version == options.V3 && fs.options.LocalPOSIX {
		disabled |= fuse.CAP_POSIX_LOCKS
	}
	return &fuse.MountOptions{
		Name:                 "fusenfs",
		Logger:               slog.NewLogLogger(fs.log.Handler(), slog.LevelWarn),
		MaxWrite:             maxRequest,
		MaxBackground:        64,
		EnableLocks:          true,
		EnableSymlinkCaching: true,
		// Through an idmapped mount, only creates name their caller.
		IDMappedMount:        !fs.owners.ActsAsCallers(),
		DisabledCapabilities: disabled,
	}
}
