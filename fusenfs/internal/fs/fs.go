// Package fs is the filesystem: it answers the kernel's FUSE requests with NFS calls.
// docs/semantics.md states what it promises.
//
// A write(2) arrives in write.go, waits in write_queue.go, and goes to the server
// from write_pump.go. Whatever a successor process needs is also kept in a
// state.Store, in the layouts of records.go.
//
// Locks are taken in this order: file.gate, readAhead.mu, node.mu, and last any one
// of nodeTable.mu, openTable.mu, Budget.mu and FS.mu. Only file.gate is held across
// a call to the server.
package fs

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/connect"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/quota"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// maxRequest is the largest read or write that the kernel sends.
const maxRequest = 1 << 20

// Config describes one mount.
type Config struct {
	// NFS needs Source, Options, ClientName, State, Volume and Log.
	NFS    nfs.Config
	Budget *Budget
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
	volume    string
	log       *slog.Logger
	store     *state.Store
	client    nfs.Client
	info      nfs.Info
	kernel    Kernel
	namespace owners.Namespace
	owners    *owners.Table // nil with native ownership
	buffers   *account
	trash     trash
	claim     *quota.Tracker

	uncommitted prometheus.Gauge
	started     chan struct{} // closed once kernel is set

	mount record
	root  *node
	nodes nodeTable
	opens openTable
	bulk  bulkCreation

	life     context.Context // of work that no caller waits for
	endLife  context.CancelFunc
	requests atomic.Pointer[generation]
	detached atomic.Bool
	followUp followUps

	mu     sync.Mutex
	cached []*node // those with a cache, for the janitor; guarded by mu
}

// New connects to the export and returns its filesystem.
func New(ctx context.Context, config Config) (*FS, error) {
	fs, nfsConfig, err := newFS(config)
	if err != nil {
		return nil, err
	}
	client, root, err := connect.Dial(ctx, nfsConfig)
	if err != nil {
		return nil, err
	}
	fs.useClient(client)
	if err := fs.adopt(ctx, root); err != nil {
		_ = fs.Shutdown(ctx) // nothing is buffered yet
		return nil, fmt.Errorf("mounting %s: %w", nfsConfig.Source, err)
	}
	return fs, nil
}

// Resume returns the filesystem that an earlier process left in config.NFS.State.
// It does not wait for the server.
func Resume(config Config) (*FS, error) {
	fs, nfsConfig, err := newFS(config)
	if err != nil {
		return nil, err
	}
	if err := fs.resume(nfsConfig); err != nil {
		fs.buffers.close()
		return nil, err
	}
	return fs, nil
}

func (fs *FS) resume(nfsConfig nfs.Config) (err error) {
	if err := fs.restore(); err != nil {
		return err
	}
	client, err := connect.Resume(nfsConfig)
	if err != nil {
		return err
	}
	fs.useClient(client)
	if fs.options.Ownership == options.Emulated {
		if fs.owners, err = owners.Resume(fs.ownersConfig()); err != nil {
			fs.client.Detach()
			return err
		}
	}
	fs.trackClaim()
	return nil
}

func newFS(config Config) (*FS, nfs.Config, error) {
	namespace, err := owners.ReadNamespace()
	if err != nil {
		return nil, nfs.Config{}, err
	}
	nfsConfig := config.NFS
	fs := &FS{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		options:       nfsConfig.Options,
		volume:        nfsConfig.Volume,
		log:           nfsConfig.Log,
		store:         nfsConfig.State,
		namespace:     namespace,
		buffers:       config.Budget.open(),
		trash:         trash{name: trashName(nfsConfig.ClientName)},
		uncommitted:   metrics.Uncommitted.WithLabelValues(nfsConfig.Volume),
		started:       make(chan struct{}),
	}
	fs.nodes.init()
	fs.opens.init()
	fs.life, fs.endLife = context.WithCancel(context.Background())
	fs.requests.Store(newGeneration(fs.life))
	nfsConfig.Cred = auth.Cred{UID: fs.options.ServerUID, GID: fs.options.ServerGID}
	nfsConfig.OnLockLost = func(lost nfs.File) { go fs.locksLost(lost.Open) }
	return fs, nfsConfig, nil
}

func (fs *FS) useClient(client nfs.Client) {
	fs.client, fs.info = client, client.Info()
	fs.info.MaxName = min(fs.info.MaxName, unix.NAME_MAX) // Ganesha claims 1024 whatever its disk takes
}

func (fs *FS) adopt(ctx context.Context, root nfs.Entry) (err error) {
	fsid := root.Attr.FSID
	if fs.mount, err = fs.put(mountRecord, nil, fuse.FUSE_ROOT_ID, rand.Uint64(), fsid.Major, fsid.Minor); err != nil {
		return err
	}
	if fs.root, err = fs.addNode(fuse.FUSE_ROOT_ID, root); err != nil {
		return err
	}
	if fs.options.Ownership == options.Emulated {
		if fs.owners, err = owners.Open(ctx, fs.ownersConfig(), root); err != nil {
			return err
		}
	}
	fs.trackClaim()
	_ = fs.claim.Load(ctx) // it logs a failure and keeps trying; the data is usable meanwhile
	fs.sweepTrash(ctx, true)
	return nil
}

func (fs *FS) ownersConfig() owners.Config {
	return owners.Config{
		Client:    fs.client,
		Root:      fs.findRoot,
		ReadOnly:  fs.options.ReadOnly,
		ServerUID: fs.options.ServerUID,
		ServerGID: fs.options.ServerGID,
		UIDMap:    fs.options.UIDMap,
		GIDMap:    fs.options.GIDMap,
		State:     fs.store,
		MaxAge:    fs.options.DirAttrMax,
		Log:       fs.log,
	}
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
		// Through an idmapped mount only creates name their caller, and native ownership needs every one.
		IDMappedMount:        fs.owners != nil,
		DisabledCapabilities: disabled,
	}
}

// Outage says why the server is not answering, or is nil while it is.
func (fs *FS) Outage() error { return fs.client.Outage() }
