package owners_test

import (
	"flag"
	"fmt"
	"hash/crc32"
	"os"
	"path"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// share is a directory of volumes on one kind of server, with two nodes that reach it over one version.
type share struct {
	lab.Endpoint
	server interface {
		Kill()
		Start()
		Crash()
	}
	export, dir string // its path for clients, and on the server's disk
	version     string
	identity    int // to whom the server gives every file
	a, b        *lab.Namespace
}

var scale = flag.Int("owners.scale", 1, "multiplies the rounds of races and the points at which mounts are killed; above 1, every test runs on every kind of share")

var shareKinds = []string{"ganesha-3", "ganesha-4.1", "builtin-4.2"}

// newShare takes a disk size of zero for a roomy one.
func newShare(t *testing.T, kind string, diskSize int64) share {
	t.Helper()
	s := share{a: lab.NewNamespace(t), b: lab.NewNamespace(t), version: kind[len("ganesha-"):]}
	if kind == "builtin-4.2" {
		// After a crash, the grace period waits this long for a client that was killed or cut off.
		b := lab.StartBuiltin(t, lab.BuiltinConfig{DiskSize: diskSize, Flags: []string{"--lease", "3s"}})
		s.Endpoint, s.server, s.export, s.dir, s.identity = b.Endpoint, b, "/", b.Dir, lab.BuiltinUID
		return s
	}
	g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true, DiskSize: diskSize})
	s.Endpoint, s.server, s.export, s.dir, s.identity = g.Endpoint, g, lab.AllSquash, g.Path(lab.AllSquash), 65534
	return s
}

// onEachShare runs test on each kind of share. Each has an empty directory "volume".
func onEachShare(t *testing.T, test func(*testing.T, share)) { onShares(t, shareKinds, 0, test) }

// onAShare is onEachShare for a test in which the server matters little. To save time, it takes
// the one kind that the test's name leads to, unless -owners.scale is given.
func onAShare(t *testing.T, test func(*testing.T, share)) {
	kinds := shareKinds
	if *scale == 1 {
		kinds = kinds[crc32.ChecksumIEEE([]byte(t.Name()))%uint32(len(kinds)):][:1]
	}
	onShares(t, kinds, 0, test)
}

func onShares(t *testing.T, kinds []string, diskSize int64, test func(*testing.T, share)) {
	t.Parallel()
	for _, kind := range kinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			s := newShare(t, kind, diskSize)
			s.provision(t, "volume")
			test(t, s)
		})
	}
}

// onDisk runs a script as root in the share, behind the back of the server's cache.
// $identity in it is the server identity, as chown takes it.
func (s share) onDisk(t *testing.T, script string) string {
	t.Helper()
	return lab.Run(t, "bash", "-eo", "pipefail", "-c", fmt.Sprintf(`cd "$0"; identity=%d:%[1]d; %s`, s.identity, script), s.dir)
}

// whileStopped is onDisk for files that the server may have cached.
func (s share) whileStopped(t *testing.T, script string) string {
	t.Helper()
	s.server.Kill()
	defer s.server.Start()
	return s.onDisk(t, script)
}

func (s share) has(file string) bool {
	_, err := os.Lstat(path.Join(s.dir, file))
	return err == nil
}

func (s share) provision(t *testing.T, volume string) {
	t.Helper()
	s.onDisk(t, fmt.Sprintf("mkdir %s; chown $identity %[1]s", volume))
}

func (s share) source(volume string) string { return s.Source(path.Join(s.export, volume)) }

// behindProxy returns the same share as a new proxy shows it.
func (s share) behindProxy(t *testing.T) (share, *lab.Proxy) {
	t.Helper()
	proxy := lab.StartProxy(t, s.Endpoint)
	s.Endpoint = proxy.Endpoint
	return s, proxy
}

func (s share) options(more []string) string {
	options := "vers=" + s.version
	for _, option := range more {
		options += "," + option
	}
	return options
}

func (s share) mount(t *testing.T, node *lab.Namespace, volume string, options ...string) *lab.Mount {
	t.Helper()
	return node.Mount(t, s.source(volume), s.options(options))
}

func (s share) tryMount(t *testing.T, node *lab.Namespace, volume string, options ...string) (*lab.Mount, error) {
	t.Helper()
	return node.TryMount(t, s.source(volume), s.options(options))
}

// expectListing mounts a volume afresh, and fails the test unless listAll prints want there.
func (s share) expectListing(t *testing.T, volume, want string, options ...string) {
	t.Helper()
	m := s.mount(t, s.b, volume, options...)
	expect(t, fmt.Sprintf("%s mounted with %s", volume, m.Options), m.Sh(t, listAll), want)
	m.Unmount()
}

// ownersCommand runs `fusenfs owners` on a volume, with input for it to read.
func (s share) ownersCommand(t *testing.T, volume, input string, args ...string) (string, error) {
	t.Helper()
	args = append([]string{input, lab.Binary(t), "owners"}, args...)
	return s.a.Try(`"${@:2}" <<< "$1"`, append(args, "-o", s.options(nil), s.source(volume))...)
}

// walk has a mount on node make one background walk of a volume that nothing else has mounted.
func (s share) walk(t *testing.T, node *lab.Namespace, volume string) {
	t.Helper()
	// A volume with a size and no count is walked at once.
	s.whileStopped(t, `cd `+volume+`/.fusenfs; rm -f usage*; echo '{"version":1,"bytes":1000000}' > size`)
	m := s.mount(t, node, volume)
	lab.Eventually(t, "the walk to end", func() bool { return s.has(volume + "/.fusenfs/usage") })
	m.Unmount()
}

// inBackground runs a script that may have to wait for a call that a proxy holds.
func inBackground(u lab.User, script string, args ...string) *lab.Pending {
	return lab.Go(func() error {
		_, err := u.Try(script, args...)
		return err
	})
}
