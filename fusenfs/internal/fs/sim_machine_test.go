package fs

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/test/model"
)

// machine is a node in a synctest bubble, as one thread sees it.
type machine struct {
	*kernel
	user   model.User
	thread uint32 // zero is one outside the plugin's pid namespace
	making bool   // its request makes a file
}

// kernel is a model of a node's kernel, under a plugin that can be killed.
type kernel struct {
	t       *testing.T
	server  *nfstest.Server
	config  nfs.Config
	root    *inode
	aborted chan struct{} // closed when the plugin has died with no holder

	holdsRemovals atomic.Bool // see held
	hidesCallers  bool        // it has idmapped mounts, so only a request that makes a file tells whose it is

	mu       sync.Mutex // never held while waiting
	changed  sync.Cond  // an inode's lock, or the names that are being looked up
	plugin   *plugin
	unique   uint64
	pending  map[uint64]bool // requests that the kernel waits for
	inodes   map[uint64]*inode
	version  uint64
	busy     map[uint32]bool       // threads
	inCall   map[uint32]systemCall // what /proc says of them
	calls    int                   // that are walking paths
	mayEvict bool                  // an inode may have lost its last name or descriptor
}

// as returns a thread of a user, which is one that has made earlier calls if any is idle. Its id is
// above all that Linux gives, since the plugin looks in /proc.
func (k *kernel) as(user model.User) (_ *machine, done func()) {
	const pidLimit = 1 << 22
	k.mu.Lock()
	defer k.mu.Unlock()
	thread := pidLimit + user.UID<<8
	for k.busy[thread] {
		thread++
	}
	k.busy[thread] = true
	return &machine{kernel: k, user: user, thread: thread}, func() { k.locked(func() { delete(k.busy, thread) }) }
}

// enter shows only the flags in the registers, as with a program that has one buffer for all its paths.
// Of the other calls, only stat enters.
func (m *machine) enter(kind callKind, flags uint32) (leave func()) {
	call := systemCall{kind: kind, registers: fmt.Sprint(flags), trustsCache: kind == otherCall || kind == openCall && flags&syscall.O_CREAT == 0}
	call.trustsDirectories = call.trustsCache
	m.locked(func() { m.inCall[m.thread] = call })
	return func() { m.locked(func() { delete(m.inCall, m.thread) }) }
}

func (k *kernel) callOf(thread uint32) (call systemCall) {
	if thread != 0 {
		k.locked(func() { call = cmp.Or(k.inCall[thread], systemCall{kind: otherCall}) })
	}
	return call
}

func (m *machine) asMaker() *machine {
	maker := *m
	maker.making = true
	return &maker
}

func (m *machine) caller() fuse.Caller {
	if m.hidesCallers && !m.making {
		return fuse.Caller{Owner: fuse.Owner{Uid: math.MaxUint32, Gid: math.MaxUint32}, Pid: m.thread}
	}
	return fuse.Caller{Owner: fuse.Owner{Uid: m.user.UID, Gid: m.user.GID}, Pid: m.thread}
}

// plugin is one process that serves the mount. It is the filesystem's Kernel.
type plugin struct {
	*kernel
	fs       *FS
	replayed map[uint64]bool
	dead     atomic.Bool
	replaced chan struct{} // closed once its successor serves
	silenced func()        // set by abort, to let the node's next mount speak
}

// simulate runs a test in a bubble, and then lets the last timers run out.
func simulate(t *testing.T, test func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) })
		test(t)
	})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mount(t *testing.T, server *nfstest.Server, name string, optionLists ...string) *machine {
	store, err := state.New(name)
	check(t, err)
	parsed, err := options.Parse(optionLists...)
	check(t, err)
	root := newInode(fuse.FUSE_ROOT_ID)
	m := &machine{kernel: &kernel{
		t: t, server: server, root: root, aborted: make(chan struct{}),
		pending: map[uint64]bool{}, busy: map[uint32]bool{}, inCall: map[uint32]systemCall{},
		inodes: map[uint64]*inode{root.id: root},
		config: nfs.Config{
			Options: parsed, ClientName: name, State: store,
			Log: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
		},
	}}
	m.changed.L = &m.mu
	fs, err := New(t.Context(), Config{NFS: m.config, Budget: budget.New(64 << 20)},
		func(ctx context.Context, config nfs.Config) (nfs.Client, nfs.Entry, error) {
			client := server.Dial(config)
			root, err := client.Root(ctx)
			return client, root, err
		})
	check(t, err)
	m.serve(fs)
	return m
}

func (m *machine) serve(fs *FS) {
	m.mu.Lock()
	p := &plugin{kernel: m.kernel, fs: fs, replayed: maps.Clone(m.pending), replaced: make(chan struct{})}
	m.mu.Unlock()
	fs.callOf = m.callOf
	fs.Start(p)
	m.mu.Lock()
	m.plugin = p
	m.mu.Unlock()
	m.t.Cleanup(func() {
		p.kill()
		close(fs.exited)
	})
}

// kill stops the process wherever its goroutines wait. What they store from now on goes nowhere.
func (p *plugin) kill() { p.end(p.fs.client.Detach) }

func (p *plugin) end(disconnect func()) {
	if !p.dead.Swap(true) {
		_ = p.fs.store.Close()
		p.fs.detached.Store(true)
		disconnect()
		p.fs.quota.Close()
		p.fs.stop()
	}
}

// killAndResume must be called by the test's own goroutine.
func (m *machine) killAndResume() {
	synctest.Wait()
	held, err := unix.Dup(int(m.config.State.File().Fd()))
	check(m.t, err)
	old := m.plugin
	old.kill()
	m.config.State, err = state.Open(os.NewFile(uintptr(held), "state"))
	check(m.t, err)
	fs, err := Resume(Config{NFS: m.config, Budget: budget.New(64 << 20)},
		func(config nfs.Config) (nfs.Client, error) { return m.server.Resume(config), nil })
	check(m.t, err)
	m.serve(fs)
	close(old.replaced)
}

// abort kills a plugin that has no holder. What it has sent may still reach the server, until
// the node mounts again. It must be called by the test's own goroutine.
func (m *machine) abort() {
	synctest.Wait()
	p := m.plugin
	p.end(func() {
		p.silenced = m.server.Intercept(nfstest.OnRequest(nfstest.Calls(m.config.ClientName), nfstest.Hold(nil)))
	})
	m.t.Cleanup(p.fs.client.Detach)
	close(m.aborted)
}

// remount follows an abort or an unmount.
func (m *machine) remount() *machine {
	if p := m.plugin; p.silenced != nil {
		p.fs.client.Detach()
		p.silenced()
	}
	m.plugin.kill()
	return mount(m.t, m.server, m.config.ClientName)
}

func (m *machine) unmount() error { return m.plugin.fs.Shutdown(context.Background()) }

func (p *plugin) Replayed(unique uint64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.replayed[unique] && p.pending[unique]
}

// replyDelay lets a kill fall between a handler's end and the kernel's receipt of its reply.
const replyDelay = 200 * time.Microsecond

// send has a request answered, by a successor if need be.
func send[T any](m *machine, node uint64, handle func(*FS, fuse.InHeader) (T, fuse.Status)) (T, error) {
	m.mu.Lock()
	m.unique += 2
	header := fuse.InHeader{Unique: m.unique, NodeId: node, Caller: m.caller()}
	m.pending[header.Unique] = true
	m.mu.Unlock()
	type reply struct {
		out    T
		status fuse.Status
	}
	for {
		m.mu.Lock()
		p, replies := m.plugin, make(chan reply, 1)
		m.mu.Unlock()
		go func() {
			if p.dead.Load() {
				return
			}
			out, status := handle(p.fs, header)
			time.Sleep(replyDelay)
			if !p.dead.Load() {
				replies <- reply{out, status}
			}
		}()
		select {
		case <-p.replaced:
		case <-m.aborted:
			return *new(T), syscall.ECONNABORTED
		case r := <-replies:
			m.mu.Lock()
			delete(m.pending, header.Unique)
			m.mu.Unlock()
			p.fs.Replied(header.Unique)
			if !r.status.Ok() {
				return r.out, syscall.Errno(r.status)
			}
			return r.out, nil
		}
	}
}

// held keeps back the answer to an unlink or a rename until the plugin dies, if a test has asked for that.
func (k *kernel) held(fs *FS, status fuse.Status) fuse.Status {
	if k.holdsRemovals.Load() {
		<-fs.life.Done()
	}
	return status
}

// tell is send for a request whose reply is only a status.
func tell(m *machine, node uint64, handle func(*FS, fuse.InHeader) fuse.Status) error {
	_, err := send(m, node, func(fs *FS, header fuse.InHeader) (none struct{}, _ fuse.Status) { return none, handle(fs, header) })
	return err
}
