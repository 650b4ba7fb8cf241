// Package faults_test breaks the server and the network under real mounts.
package faults_test

import (
	"cmp"
	"flag"
	"os"
	"path/filepath"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for leases and grace periods.
	if err := flag.Set("test.parallel", "12"); err != nil {
		panic(err)
	}
	lab.Main(m)
}

// lease is short for the tests' sake, and long enough for a loaded machine to renew in time.
const lease = 8 * time.Second

// server is a volume on a server that the test may break.
type server struct {
	t       *testing.T
	version string
	direct  lab.Endpoint
	proxy   *lab.Proxy
	path    string

	disk               *lab.Disk // nil for knfsd
	kill, start, crash func()
	stored             func(name string) []byte // reads a file behind the server's back
}

// kind starts a server. Only Ganesha heeds more of the settings than DiskSize.
type kind struct {
	name, version string
	start         func(*server, lab.GaneshaConfig)
}

var (
	ganesha3  = kind{"ganesha", "3", startGanesha}
	ganesha41 = kind{"ganesha", "4.1", startGanesha}
	builtin42 = kind{"builtin", "4.2", startBuiltin}
	knfsd3    = kind{"knfsd", "3", startKnfsd}
	knfsd42   = kind{"knfsd", "4.2", startKnfsd}

	local    = []kind{ganesha3, ganesha41, builtin42}
	version4 = []kind{ganesha41, builtin42}
)

func on(t *testing.T, kinds []kind, config lab.GaneshaConfig, test func(*testing.T, *server)) {
	t.Parallel()
	for _, k := range kinds {
		t.Run(k.name+"-"+k.version, func(t *testing.T) {
			t.Parallel()
			test(t, k.newServer(t, config))
		})
	}
}

func (k kind) newServer(t *testing.T, config lab.GaneshaConfig) *server {
	s := &server{t: t, version: k.version}
	k.start(s, config)
	s.proxy = lab.StartProxy(t, s.direct)
	return s
}

func startGanesha(s *server, config lab.GaneshaConfig) {
	config.Lease = cmp.Or(config.Lease, lease)
	config.NoNLM = s.version != "3" // with a lock manager, the grace period never ends early
	g := lab.StartGanesha(s.t, config)
	s.direct, s.path, s.disk = g.Endpoint, lab.AllSquash, g.Disk
	s.kill, s.start, s.crash, s.stored = g.Kill, g.Start, g.Crash, storedIn(s.t, g.Path(lab.AllSquash))
}

func startBuiltin(s *server, config lab.GaneshaConfig) {
	b := lab.StartBuiltin(s.t, lab.BuiltinConfig{DiskSize: config.DiskSize, Flags: []string{"--lease", lease.String()}})
	s.direct, s.path, s.disk = b.Endpoint, "/", b.Disk
	s.kill, s.start, s.crash, s.stored = b.Kill, b.Start, b.Crash, storedIn(s.t, b.Dir)
}

var readFile = lab.NewFunc(os.ReadFile)

func startKnfsd(s *server, _ lab.GaneshaConfig) {
	k := lab.StartKnfsd(s.t)
	s.direct, s.path = k.Endpoint, k.NewDirectory(s.t, lab.AllSquash)
	s.crash = func() { k.Crash(s.t) }
	s.stored = func(name string) []byte {
		data, err := readFile.Call(k.Process(s.t), k.Path(s.path, name))
		lab.Check(s.t, err)
		return data
	}
}

func storedIn(t *testing.T, dir string) func(string) []byte {
	return func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(dir, name))
		lab.Check(t, err)
		return data
	}
}

// mount mounts the volume on a new node, through the proxy.
func (s *server) mount(options string, flags ...string) *lab.Mount {
	s.t.Helper()
	return lab.NewNamespace(s.t).Mount(s.t, s.proxy.Source(s.path), "vers="+s.version+","+options, flags...)
}

// mountDirect mounts it on a node that the proxy's faults do not touch.
func (s *server) mountDirect() *lab.Mount {
	s.t.Helper()
	return lab.NewNamespace(s.t).Mount(s.t, s.direct.Source(s.path), "vers="+s.version)
}

// newFile returns an open file whose contents and owner are on stable storage.
func newFile(t *testing.T, m *lab.Mount, name string, data []byte) lab.File {
	t.Helper()
	f := m.Process(t).Open(t, name, os.O_RDWR|os.O_CREATE)
	lab.Check(t, f.Write(data))
	lab.Check(t, f.Sync())
	return f
}

// finishes runs a call that may have to wait for the server, and returns its error.
func finishes(t *testing.T, call func() error) error {
	t.Helper()
	return lab.Go(call).Wait(t)
}
