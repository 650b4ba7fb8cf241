package nfs4

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/record"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const both = nfs.ReadAccess | nfs.WriteAccess

var (
	private    = nfs.SetAttr{Mode: new(uint32(0o600))}
	everything = nfs.Lock{Owner: 1, End: nfs.ToEnd, Exclusive: true}
)

// rig is a client under test, with a resumable state and a proxy on its way to a real server.
type rig struct {
	*client
	config nfs.Config
	t      *testing.T
	ctx    context.Context //nolint:containedctx // bounds the test
	server lab.Endpoint
	proxy  *lab.Proxy
	root   nfs.Handle
	lost   chan nfs.File

	noReservations bool
}

func configFor(t *testing.T, server lab.Endpoint, share string) nfs.Config {
	return nfs.Config{
		Source: options.Source{Server: server.Host, Path: share}, Options: options.Defaults(),
		Log: slog.New(slog.NewTextHandler(t.Output(), nil)),
	}
}

func newRig(t *testing.T, server lab.Endpoint, share string, tweaks ...func(*nfs.Config)) *rig {
	t.Helper()
	store, err := state.New(t.Name())
	lab.Check(t, err)
	t.Cleanup(func() { store.Close() })
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	t.Cleanup(cancel)

	r := &rig{t: t, ctx: ctx, server: server, proxy: lab.StartProxy(t, server), lost: make(chan nfs.File, 16)}
	config := configFor(t, r.proxy.Endpoint, share)
	config.State, config.OnLockLost = store, func(f nfs.File) { r.lost <- f }
	for _, tweak := range tweaks {
		tweak(&config)
	}
	r.config, r.client = config, r.adoptClient(Dial(ctx, config))
	root, err := r.Root(ctx)
	lab.Check(t, err)
	r.root = root.Handle
	return r
}

// onGanesha starts a server for one parallel test.
func onGanesha(t *testing.T, config lab.GaneshaConfig, tweaks ...func(*nfs.Config)) (*lab.Ganesha, *rig) {
	t.Helper()
	t.Parallel()
	config.Protocols = "4"
	g := lab.StartGanesha(t, config)
	return g, newRig(t, g.Endpoint, lab.NoSquash, tweaks...)
}

func (r *rig) adoptClient(c nfs.Client, err error) *client {
	r.t.Helper()
	lab.Check(r.t, err)
	r.t.Cleanup(c.Detach)
	return c.(*client)
}

// rival returns another node's client, which reaches the server directly.
func (r *rig) rival() *rig {
	r.t.Helper()
	other := &rig{t: r.t, ctx: r.ctx, root: r.root, noReservations: r.noReservations}
	other.client = r.adoptClient(Dial(r.ctx, configFor(r.t, r.server, r.config.Source.Path)))
	return other
}

// takeOver replaces the client with its successor, as after a kill.
func (r *rig) takeOver() {
	r.t.Helper()
	r.Detach()
	r.proxy.Heal()
	r.client = r.adoptClient(Resume(r.config))
}

// cut says where a call is cut off from its answer.
type cut string

const (
	beforeServer cut = "before the server"
	afterServer  cut = "after the server"
)

func named(name string) func(lab.Call) bool { return func(c lab.Call) bool { return c.Name == name } }

// strand starts call, and returns once the network has died with its operation on the way.
func (r *rig) strand(where cut, operation string, call func() error) (wait func() error) {
	r.t.Helper()
	if where == beforeServer {
		r.proxy.BlackHoleAtCall(named(operation))
	} else {
		r.proxy.BlackHoleAtReply(named(operation))
	}
	result := make(chan error, 1)
	go func() { result <- call() }()
	lab.Eventually(r.t, operation+" is on its way", r.proxy.IsBlackHole)
	return func() error { return <-result }
}

func (r *rig) create(name string) nfs.File {
	r.t.Helper()
	made, err := r.Create(r.ctx, r.root, name, private)
	lab.Check(r.t, err)
	return made.File()
}

func (r *rig) open(h nfs.Handle) nfs.File {
	r.t.Helper()
	f, _, err := r.Open(r.ctx, nfs.File{Handle: h}, both)
	lab.Check(r.t, err)
	return f
}

func (r *rig) handleOf(name string) nfs.Handle {
	r.t.Helper()
	entry, err := r.Lookup(r.ctx, r.root, name)
	lab.Check(r.t, err)
	return entry.Handle
}

func (r *rig) write(f nfs.File, text string) error {
	_, err := r.Write(r.ctx, f, nfs.Write{Data: []byte(text), Stable: true})
	return err
}

func (r *rig) expectText(h nfs.Handle, want string) {
	r.t.Helper()
	buf := make([]byte, len(want)+1)
	n, _, err := r.Read(r.ctx, nfs.File{Handle: h}, 0, buf)
	lab.Check(r.t, err)
	if string(buf[:n]) != want {
		r.t.Fatalf("the file holds %q, want %q", buf[:n], want)
	}
}

// lockMap draws others' locks on the first bytes of a file: x exclusive, s shared, . none.
func (r *rig) lockMap(h nfs.Handle, size int) string {
	r.t.Helper()
	drawn := make([]byte, size)
	for i := range drawn {
		conflict, err := r.TestLock(r.ctx, nfs.File{Handle: h}, nfs.Lock{Owner: 99, Start: uint64(i), End: uint64(i), Exclusive: true})
		lab.Check(r.t, err)
		switch {
		case conflict == nil:
			drawn[i] = '.'
		case conflict.Exclusive:
			drawn[i] = 'x'
		default:
			drawn[i] = 's'
		}
	}
	return string(drawn)
}

func (r *rig) awaitLocks(h nfs.Handle, want string) {
	r.t.Helper()
	lab.Eventually(r.t, "the locks are "+want, func() bool { return r.lockMap(h, len(want)) == want })
}

// isOpen says whether anyone has the file open, by asking for a share reservation.
// The built-in server has none, and so agrees with whatever is expected.
func (r *rig) isOpen(h nfs.Handle, expected bool) bool {
	r.t.Helper()
	op := &wire.Open{Access: wire.ShareRead, Deny: wire.ShareBoth, Owner: wire.Owner{Name: "probe"}, Claim: wire.ClaimFH}
	err := r.opens.Do(r.ctx, &session.Request{Ops: []wire.Op{&wire.PutFH{Handle: h}, op, &wire.Close{StateID: wire.CurrentStateID}}})
	if errors.Is(err, nfs.ErrNotSupp) && r.noReservations {
		return expected
	}
	if !errors.Is(err, nfs.ErrShareDenied) {
		lab.Check(r.t, err)
	}
	return err != nil
}

func (r *rig) awaitClosed(h nfs.Handle) {
	r.t.Helper()
	lab.Eventually(r.t, "the file is closed", func() bool { return !r.isOpen(h, false) })
}

func (r *rig) expectLost(f nfs.File) {
	r.t.Helper()
	select {
	case got := <-r.lost:
		if got != f {
			r.t.Fatalf("the lock on %v was reported lost, want %v", got, f)
		}
	case <-r.ctx.Done():
		r.t.Fatal("the lost lock was not reported")
	}
	lab.ExpectError(r.t, "a write", r.write(f, "late"), nfs.ErrLockLost)
}

// destroySession ends the client's session behind its back, and leaves its other state.
func (r *rig) destroySession() {
	r.t.Helper()
	id := r.currentSession()
	direct, err := rpc.Dial(r.ctx, configFor(r.t, r.server, "/").RPC(wire.Version))
	lab.Check(r.t, err)
	defer direct.Close()
	for _, op := range []wire.Op{
		&wire.BindConnToSession{Binding: wire.Binding{Session: id, Direction: wire.BindFore}},
		&wire.DestroySession{Session: id},
	} {
		var m wire.Message
		m.Call(2, op)
		call := rpc.Call{Procedure: wire.ProcCompound, Args: m.Bytes(), Decode: func(d *xdr.Decoder) error {
			if _, status := wire.DecodeReply(d, op); status != wire.OK {
				return status
			}
			return nil
		}}
		err := direct.Do(r.ctx, &call)
		for ; errors.Is(err, wire.ErrDelay); err = direct.Do(r.ctx, &call) {
			time.Sleep(10 * time.Millisecond)
		}
		lab.Check(r.t, err)
	}
}

// currentSession reads the session's id from the start of its record.
func (r *rig) currentSession() wire.SessionID {
	r.t.Helper()
	for saved := range r.config.State.Records(record.Session) {
		return wire.SessionID(saved.Bytes())
	}
	r.t.Fatal("no session is recorded")
	return wire.SessionID{}
}

func (r *rig) records() (n int) {
	for _, kind := range []state.Kind{record.Open, record.Journal} {
		for range r.config.State.Records(kind) {
			n++
		}
	}
	return n
}

func bytesLock(start, end uint64, exclusive bool) nfs.Lock {
	return nfs.Lock{Owner: 1, Start: start, End: end, Exclusive: exclusive}
}
