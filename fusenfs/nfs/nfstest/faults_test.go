package nfstest_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// mount is a client with one file of its own name open.
type mount struct {
	nfs.Client
	t    *testing.T
	root nfs.Handle
	file nfs.File
}

func dial(t *testing.T, server *nfstest.Server, config nfs.Config) *mount {
	t.Helper()
	m := &mount{Client: server.Dial(config), t: t}
	t.Cleanup(func() { m.Detach() })
	root, err := m.Root(t.Context())
	expectError(t, err, nil)
	created, err := m.Create(t.Context(), root.Handle, config.ClientName, nfs.SetAttr{Mode: new(uint32(0o666))})
	expectError(t, err, nil)
	m.root, m.file = root.Handle, created.File()
	return m
}

// bubble runs test with the client "a" of a new server.
func bubble(t *testing.T, config nfstest.Config, test func(*testing.T, *nfstest.Server, *mount)) {
	synctest.Test(t, func(t *testing.T) {
		server := nfstest.NewServer(config)
		test(t, server, dial(t, server, nfs.Config{ClientName: "a"}))
	})
}

func (m *mount) write(offset uint64, data string, stable bool) error {
	_, err := m.Write(m.t.Context(), m.file, nfs.Write{Offset: offset, Data: []byte(data), Stable: stable})
	return err
}

func (m *mount) contents() string {
	m.t.Helper()
	buf := make([]byte, 100)
	n, _, err := m.Read(m.t.Context(), nfs.File{Handle: m.file.Handle}, 0, buf)
	expectError(m.t, err, nil)
	return string(buf[:n])
}

func (m *mount) mkdir(ctx context.Context, name string) error {
	_, err := m.Make(ctx, m.root, name, nfs.Object{Type: nfs.Directory})
	return err
}

// start runs call until it returns or blocks.
func start(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	synctest.Wait()
	return done
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

func expectError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("the error is %v, want %v", got, want)
	}
}

var wholeFile = nfs.Lock{Owner: 1, End: nfs.ToEnd, Exclusive: true}

func TestHeldRequestIsOvertaken(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
		release := make(chan struct{})
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite).Once(), nfstest.Hold(release)))
		first := start(func() error { return a.write(0, "first", false) })
		expectError(t, a.write(0, "second", false), nil)
		close(release)
		expectError(t, <-first, nil)
		expect(t, "the file", a.contents(), "firstd")
	})
}

func TestFailureBeforeAndAfterTheEffect(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
		remove := server.Intercept(nfstest.OnRequest(nfstest.Calls("", nfstest.OpWrite), nfstest.Fail(nfs.ErrIO)))
		expectError(t, a.write(0, "never", true), nfs.ErrIO)
		remove()
		server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpWrite, nfstest.OpLock), nfstest.Fail(nfs.ErrDQuot)))
		expectError(t, a.write(0, "yes", true), nfs.ErrDQuot)
		expect(t, "the file", a.contents(), "yes")

		expectError(t, a.Lock(t.Context(), a.file, wholeFile), nfs.ErrDQuot)
		held, err := a.TestLock(t.Context(), a.file, nfs.Lock{Owner: 2})
		expectError(t, err, nil)
		expect(t, "what a failed Lock holds", held, nil)
	})
}

func TestLostReply(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, hard *mount) {
		soft := dial(t, server, nfs.Config{ClientName: "b", Options: options.Mount{Soft: true}})
		server.TakeCounts()
		server.Intercept(nfstest.OnReply(func(call nfstest.Call) bool { return !call.Resent }, nfstest.Fail(nfstest.ErrLost)))
		expectError(t, hard.mkdir(t.Context(), "hard"), nil)
		expectError(t, soft.mkdir(t.Context(), "soft"), nfs.ErrTimeout)
		expectError(t, hard.mkdir(t.Context(), "soft"), nfs.ErrExist)
		expect(t, "the counts", fmt.Sprint(server.TakeCounts()), "map[Make:3]")
	})
}

func TestAbandonedWriteLandsLate(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
		release, data := make(chan struct{}), []byte("late")
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpWrite), nfstest.Hold(release)))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := a.Write(ctx, a.file, nfs.Write{Data: data})
		expectError(t, err, context.DeadlineExceeded)
		clear(data)
		close(release)
		synctest.Wait()
		expect(t, "the file", a.contents(), "late")
	})
}

func TestCrashLosesOnlyUnstableWrites(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
		expectError(t, a.write(0, "aaaa", false), nil)
		before, err := a.Commit(t.Context(), a.file)
		expectError(t, errors.Join(err, a.write(1, "bbbbbb", false), a.write(2, "c", true)), nil)
		expect(t, "the file", a.contents(), "abcbbbb")
		server.Crash()
		expect(t, "the file", a.contents(), "aaca")
		after, err := a.Commit(t.Context(), a.file)
		expectError(t, err, nil)
		expect(t, "the verifier being the same", after.Verifier == before.Verifier, false)
	})
}

func TestSignalsDuringAnOutage(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
		signal, release := make(chan struct{}), make(chan struct{})
		close(signal)
		ctx := interrupt.With(t.Context(), signal)
		server.Intercept(nfstest.OnReply(nfstest.Calls("a"), nfstest.Hold(release)))
		sent := start(func() error { return a.mkdir(ctx, "sent") })
		read := start(func() error { _, err := a.GetAttr(ctx, a.root); return err })
		time.Sleep(time.Minute)
		expect(t, "the number of calls that ended", len(sent)+len(read), 0)

		server.Disconnect("a")
		close(release)
		expectError(t, <-read, interrupt.Err)
		expectError(t, a.mkdir(ctx, "unsent"), interrupt.Err)
		time.Sleep(time.Minute)
		expect(t, "the number of mutations that ended", len(sent), 0)
		server.Reconnect("a")
		expectError(t, errors.Join(<-sent, a.Outage(), a.mkdir(ctx, "unsent")), nil)
	})
}

func TestExpiredLease(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
		lost := make(chan nfs.File, 2)
		b := dial(t, server, nfs.Config{ClientName: "b", OnLockLost: func(f nfs.File) { lost <- f }})
		rival, _, err := a.Open(t.Context(), nfs.File{Handle: b.file.Handle}, nfs.WriteAccess)
		expectError(t, errors.Join(err, b.Lock(t.Context(), b.file, wholeFile)), nil)
		server.Disconnect("b")
		waiting := start(func() error { return b.write(0, "stale", true) })
		server.ExpireLease("b")
		expectError(t, a.Lock(t.Context(), rival, wholeFile), nil)
		expect(t, "the number of reports while cut off", len(lost), 0)
		server.Reconnect("b")
		expectError(t, <-waiting, nfs.ErrLockLost)
		expect(t, "the lost file", <-lost, b.file)
		expect(t, "the file", b.contents(), "")
	})
}

func TestSuccessorGetsTheFirstOutcome(t *testing.T) {
	bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
		create := func() error {
			created, err := a.Create(nfs.WithKey(t.Context(), 7), a.root, "new", nfs.SetAttr{})
			a.file = created.File()
			return err
		}
		server.Intercept(nfstest.OnReply(nfstest.Calls("a").Once(), nfstest.Hold(nil)))
		first := start(create)
		a.Detach()
		expectError(t, <-first, rpc.ErrClosed)
		a.Client = server.Resume(nfs.Config{ClientName: "a"})
		a.Prune(func(nfs.OpenID) bool { return false }, func(uint64) bool { return true })
		expectError(t, create(), nil)
		expectError(t, a.write(0, "open", true), nil)
		a.Settle(7)
		expectError(t, create(), nfs.ErrExist)
	})
}

func TestJitterRepeatsItsSchedule(t *testing.T) {
	order := func(seed uint64) (offsets []uint64) {
		bubble(t, nfstest.Config{}, func(t *testing.T, server *nfstest.Server, a *mount) {
			server.Intercept(nfstest.Jitter(seed, time.Second, 0.3))
			var calls sync.WaitGroup
			done := make(chan uint64, 20)
			for offset := range uint64(cap(done)) {
				calls.Go(func() {
					expect(t, "the error", a.write(offset, "x", false), nil)
					done <- offset
				})
			}
			calls.Wait()
			for len(done) > 0 {
				offsets = append(offsets, <-done)
			}
		})
		return offsets
	}
	expect(t, "one seed giving one order", slices.Equal(order(1), order(1)), true)
	expect(t, "two seeds giving one order", slices.Equal(order(1), order(2)), false)
}
