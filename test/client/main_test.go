// Package client tests the NFS clients through connect.Dial, against real servers and with no mount.
// The same conformance tests hold nfstest to what those servers do.
package client

import (
	"context"
	"crypto/rand"
	"flag"
	"log/slog"
	"os"
	"path"
	"slices"
	"strconv"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/connect"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, for timeouts and grace periods, so the number of cores is no guide.
	_ = flag.Set("test.parallel", "8")
	lab.Main(m)
}

// site is an empty directory on a server, and the version to reach it with.
type site struct {
	lab.Endpoint
	path    string
	version string
	memory  *memoryServer // in place of Endpoint
}

// proxy is the part of lab.Proxy that the conformance tests use.
type proxy interface {
	DropConnections()
	DropReply(func(lab.Call) bool)
	DroppedReplies() int
	BlackHole()
	BlackHoleAtCall(func(lab.Call) bool)
	BlackHoleAtReply(func(lab.Call) bool)
	IsBlackHole() bool
	Heal()
	TakeCounts() lab.Counts
}

// proxied returns the same directory behind a new proxy.
func (s site) proxied(t *testing.T) (site, proxy) {
	if s.memory != nil {
		s.memory = s.memory.proxied()
		return s, s.memory
	}
	proxy := lab.StartProxy(t, s.Endpoint)
	s.Endpoint = proxy.Endpoint
	return s, proxy
}

// newSite makes a directory in an export.
func newSite(t *testing.T, server lab.Endpoint, export, version string) site {
	t.Helper()
	return site{Endpoint: server, path: export, version: version}.subdirectory(t)
}

func (s site) subdirectory(t *testing.T) site {
	t.Helper()
	m, name := s.dial(t), rand.Text()
	m.make(name, nfs.Object{Type: nfs.Directory, Set: nfs.SetAttr{Mode: new(uint32(0o777))}})
	lab.Check(t, m.Shutdown(m.ctx))
	s.path = path.Join(s.path, name)
	return s
}

// mount is a client whose helpers end the test on an error.
type mount struct {
	nfs.Client
	t      *testing.T
	ctx    context.Context
	root   nfs.Handle
	config nfs.Config
	lost   chan nfs.File
	memory *memoryServer
}

func configOf(t *testing.T, source string, mountOptions ...string) nfs.Config {
	t.Helper()
	config := nfs.Config{Log: slog.New(slog.NewTextHandler(t.Output(), nil))}
	var err error
	config.Source, err = options.ParseSource(source)
	lab.Check(t, err)
	config.Options, err = options.Parse(mountOptions...)
	lab.Check(t, err)
	return config
}

func (s site) config(t *testing.T, mountOptions ...string) nfs.Config {
	t.Helper()
	config := configOf(t, s.Source(s.path), append(mountOptions, "vers="+s.version)...)
	config.ClientName = rand.Text()
	var err error
	config.State, err = state.New("test")
	lab.Check(t, err)
	t.Cleanup(func() { config.State.Close() })
	return config
}

func (s site) dial(t *testing.T, mountOptions ...string) *mount {
	t.Helper()
	return s.dialWith(t, s.config(t, mountOptions...))
}

func (s site) dialWith(t *testing.T, config nfs.Config) *mount {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*lab.Patience)
	t.Cleanup(cancel)
	m := &mount{t: t, ctx: ctx, lost: make(chan nfs.File, 16), memory: s.memory}
	config.OnLockLost = func(f nfs.File) { m.lost <- f }
	dial := connect.Dial
	if s.memory != nil {
		dial = s.memory.dial
	}
	client, root, err := dial(ctx, config)
	lab.Check(t, err)
	m.Client, m.root, m.config = client, root.Handle, config
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = m.Shutdown(ctx)
	})
	return m
}

// resume replaces the client with a successor that has only what a new process would.
func (m *mount) resume() {
	m.t.Helper()
	m.Detach()
	if m.memory != nil {
		m.Client = m.memory.Resume(m.config)
		return
	}
	file, err := os.OpenFile("/proc/self/fd/"+strconv.Itoa(int(m.config.State.File().Fd())), os.O_RDWR, 0)
	lab.Check(m.t, err)
	lab.Check(m.t, m.config.State.Close())
	m.config.State, err = state.Open(file)
	lab.Check(m.t, err)
	m.Client, err = connect.Resume(m.config)
	lab.Check(m.t, err)
}

func (m *mount) create(name string) nfs.File {
	m.t.Helper()
	created, err := m.Create(m.ctx, m.root, name, nfs.SetAttr{Mode: new(uint32(0o666))})
	lab.Check(m.t, err)
	return created.File()
}

func (m *mount) make(name string, what nfs.Object) nfs.Created {
	m.t.Helper()
	created, err := m.Make(m.ctx, m.root, name, what)
	lab.Check(m.t, err)
	return created
}

func (m *mount) lookup(name string) nfs.Entry {
	m.t.Helper()
	entry, err := m.Lookup(m.ctx, m.root, name)
	lab.Check(m.t, err)
	return entry
}

func (m *mount) open(name string) nfs.File {
	m.t.Helper()
	f, _, err := m.Open(m.ctx, nfs.File{Handle: m.lookup(name).Handle}, nfs.ReadAccess|nfs.WriteAccess)
	lab.Check(m.t, err)
	return f
}

func (m *mount) write(f nfs.File, data string) error {
	_, err := m.Write(m.ctx, f, nfs.Write{Data: []byte(data), Stable: true})
	return err
}

func (m *mount) expectContents(f nfs.File, want string) {
	m.t.Helper()
	buf := make([]byte, len(want)+1)
	n, _, err := m.Read(m.ctx, f, 0, buf)
	lab.Check(m.t, err)
	lab.ExpectData(m.t, "the file", buf[:n], []byte(want))
}

func (m *mount) expectMissing(name string) {
	m.t.Helper()
	_, err := m.Lookup(m.ctx, m.root, name)
	lab.ExpectError(m.t, "looking up "+name, err, nfs.ErrNoEnt)
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func named(names ...string) func(lab.Call) bool {
	return func(call lab.Call) bool { return slices.Contains(names, call.Name) }
}

var directory = nfs.Object{Type: nfs.Directory, Set: nfs.SetAttr{Mode: new(uint32(0o755))}}
