package nfs3

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/state"
)

// lockTable holds the files on which this client has locks, or may have.
type lockTable struct {
	client  *client
	life    context.Context // ends the background work at Detach
	cancel  context.CancelFunc
	worker  sync.WaitGroup
	wake    chan struct{}
	dialing chan struct{} // holds a token while nobody dials
	warned  atomic.Bool   // of ENOLCK
	manager atomic.Pointer[nlm]
	list    lockList

	mu      sync.Mutex
	files   map[nfs.Handle]*lockedFile
	boot    boot
	bootOn  connections // on which boot was read
	graceOn connections // on which a grace period was last met
}

// connections names the links to NFS and to the lock manager by their generations, or none if zero.
type connections struct{ nfs, nlm uint64 }

type lockedFile struct {
	handle nfs.Handle
	turn   chan struct{} // holds a token while nobody works on the file's locks

	// Guarded by turn.
	record  state.Record
	retired bool // no longer in the table

	// Written with both turn and lockTable.mu.
	heldLocks
	confirmed connections // on which the server was last seen to have the locks
	surplus   bool        // the server may hold more than heldLocks says

	// Guarded by lockTable.mu.
	closed []nfs.OpenID // whose locks are yet to be taken out of heldLocks
}

func newToken() chan struct{} {
	token := make(chan struct{}, 1)
	token <- struct{}{}
	return token
}

func newLockTable(c *client) *lockTable {
	t := &lockTable{client: c, wake: make(chan struct{}, 1), dialing: newToken(), files: map[nfs.Handle]*lockedFile{}}
	t.list.config = &c.config
	t.life, t.cancel = context.WithCancel(context.Background())
	return t
}

func newLockedFile(h nfs.Handle) *lockedFile { return &lockedFile{handle: h, turn: newToken()} }

func (t *lockTable) rpcConfig() rpc.Config {
	config := t.client.sideConfig(nlmProgram, 4, 0)
	config.OnReconnect = t.kick
	return config
}

// connect dials the lock manager when the first lock needs it. One that cannot be
// reached while NFS answers is taken to be absent.
func (t *lockTable) connect(ctx context.Context) error {
	if t.manager.Load() != nil {
		return nil
	}
	c := t.client
	if err := c.rpc.Wait(ctx, "a connection to the lock manager", t.dialing, true); err != nil {
		return err
	}
	defer func() { t.dialing <- struct{}{} }()
	ping := func() error { return c.rpc.Do(ctx, callOf(procNull, &xdr.Encoder{}, func(*xdr.Decoder) {})) }
	for t.manager.Load() == nil {
		if err := ping(); err != nil {
			return err
		}
		before := c.rpc.Generation()
		manager, dialErr := rpc.Dial(ctx, t.rpcConfig())
		if dialErr == nil {
			return t.start(manager)
		}
		if err := ping(); err != nil {
			return err
		}
		if c.rpc.Generation() == before {
			return fmt.Errorf("%w: its lock manager (NLM) cannot be reached: %v", nfs.ErrNoLocks, dialErr) //nolint:errorlint // only ErrNoLocks is the caller's business
		}
	}
	return nil
}

// resume starts work on the files that a predecessor left, be it resumed or dead.
func (t *lockTable) resume() error {
	if len(t.files) == 0 {
		return nil
	}
	for _, f := range t.files {
		t.list.add(f.handle, f.cred) // an earlier release kept no list
	}
	manager, err := rpc.New(t.rpcConfig())
	if err != nil {
		return err
	}
	return t.start(manager)
}

func (t *lockTable) start(manager *rpc.Client) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.life.Err() != nil {
		manager.Close()
		return rpc.ErrClosed
	}
	t.manager.Store(&nlm{rpc: manager, owner: ownerOf(t.client.config.ClientName)})
	t.worker.Go(t.watch)
	return nil
}

func (t *lockTable) stop() {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	if manager := t.manager.Load(); manager != nil {
		manager.rpc.Close()
	}
	t.worker.Wait()
	t.list.close()
}

func (t *lockTable) connections() connections {
	return connections{t.client.rpc.Generation(), t.manager.Load().rpc.Generation()}
}

func (t *lockTable) outage() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.files) == 0 {
		return nil
	}
	if err := t.manager.Load().rpc.Outage(); err != nil {
		return fmt.Errorf("the lock manager: %w", err)
	}
	return nil
}

func (t *lockTable) allFiles() []*lockedFile {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.files))
}

func (t *lockTable) has(h nfs.Handle) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.files[h] != nil
}

// withTurn runs work as the only one to touch a file's locks. The lock manager must be connected.
func (t *lockTable) withTurn(ctx context.Context, h nfs.Handle, work func(*lockedFile) error) error {
	for {
		t.mu.Lock()
		f := t.files[h]
		if f == nil {
			f = newLockedFile(h)
			t.files[h] = f
		}
		t.mu.Unlock()
		if err := t.manager.Load().rpc.Wait(ctx, "another lock call on its file", f.turn, true); err != nil {
			return err
		}
		if f.retired {
			f.turn <- struct{}{}
			continue
		}
		err := t.applyCloses(f)
		if err == nil {
			err = work(f)
		}
		t.endTurn(f)
		return err
	}
}

func (t *lockTable) endTurn(f *lockedFile) {
	t.mu.Lock()
	if f.retired = f.set.Empty() && !f.surplus; f.retired {
		f.record.Free()
		delete(t.files, f.handle)
	}
	t.mu.Unlock()
	f.turn <- struct{}{}
}

// update records what is held and then makes that the file's.
func (t *lockTable) update(f *lockedFile, held heldLocks, surplus bool) error {
	if err := t.save(f, &held); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	f.heldLocks, f.surplus = held, surplus
	return nil
}

// setGuarded writes a field that t.mu guards.
func setGuarded[T any](t *lockTable, field *T, value T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	*field = value
}

// close leaves the work to whoever next has the file's turn, since it must not block.
func (t *lockTable) close(file nfs.File) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f := t.files[file.Handle]; f != nil {
		f.closed = append(f.closed, file.Open)
		t.kick()
	}
}

func (t *lockTable) applyCloses(f *lockedFile) error {
	t.mu.Lock()
	closed := f.closed
	f.closed = nil
	t.mu.Unlock()
	if len(closed) == 0 {
		return nil
	}
	held, freed := f.clone(), false
	for _, open := range closed {
		freed = held.close(open) || freed
	}
	if !freed {
		return nil
	}
	return t.update(f, held, true)
}
