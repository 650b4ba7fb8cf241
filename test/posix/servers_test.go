// Package posix_test holds the filesystem to POSIX, through real mounts of three servers.
package posix_test

import (
	"flag"
	"os"
	"slices"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// server is a server and version to test against, and what that pair offers.
type server struct {
	name, version string
	options       string
	newDirectory  func(*testing.T) string // returns an empty directory as SERVER:/PATH
	sparse        bool                    // SEEK, ALLOCATE and DEALLOCATE
	xattrs        bool
}

var (
	ganesha3  = server{name: "ganesha", version: "3", newDirectory: ganeshaDirectory}
	ganesha41 = server{name: "ganesha", version: "4.1", newDirectory: ganeshaDirectory}
	knfsd3    = server{name: "knfsd", version: "3", newDirectory: knfsdDirectory}
	knfsd42   = server{name: "knfsd", version: "4.2", newDirectory: knfsdDirectory, sparse: true, xattrs: true}
	builtin42 = server{name: "builtin", version: "4.2", newDirectory: builtinDirectory, sparse: true}
	krb5p41   = server{name: "krb5p", version: "4.1"}
	native41  = server{name: "native", version: "4.1", options: "ownership=native,nativeSetID", newDirectory: unsquashedDirectory}

	allServers = []server{ganesha3, ganesha41, knfsd3, knfsd42, builtin42}
	// Where owners and permissions matter, the server's own are tested too.
	bothOwnerships = append(slices.Clone(allServers), native41)
)

// Ganesha's VFS back end accepts new times for a symlink, and drops them.
func (s server) setsSymlinkTimes() bool { return s.name == "knfsd" || s.name == "builtin" }

const nobody = 65534

func ganeshaDirectory(t *testing.T) string {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	lab.Check(t, os.Mkdir(g.Path(lab.AllSquash, "volume"), 0o755))
	lab.Check(t, os.Chown(g.Path(lab.AllSquash, "volume"), nobody, nobody))
	return g.Source(lab.AllSquash + "/volume")
}

func unsquashedDirectory(t *testing.T) string {
	return lab.StartGanesha(t, lab.GaneshaConfig{}).Source(lab.NoSquash)
}

var newerKnfsd = flag.Bool("knfsd.newer", false, "run knfsd's subtests on Linux 6.12, not 6.1")

func knfsdDirectory(t *testing.T) string {
	start := lab.StartKnfsd
	if *newerKnfsd {
		start = lab.StartNewerKnfsd
	}
	k := start(t)
	return k.Source(k.NewDirectory(t, lab.AllSquash))
}

func builtinDirectory(t *testing.T) string {
	return lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/")
}

// volume is an empty directory on a server.
type volume struct {
	server
	t      *testing.T
	source string
}

// mount mounts the volume on a new node.
func (v volume) mount() *lab.Mount { return v.mountWith("") }

func (v volume) mountWith(options string) *lab.Mount {
	v.t.Helper()
	return lab.NewNamespace(v.t).Mount(v.t, v.source, "vers="+v.version+","+v.options+","+options)
}

func onEachServer(t *testing.T, test func(*testing.T, volume)) { on(t, allServers, test) }

// newVolume makes an empty one.
func (s server) newVolume(t *testing.T) volume {
	if s.name != krb5p41.name {
		return volume{s, t, s.newDirectory(t)}
	}
	kdc := lab.StartKDC(t, lab.KDCConfig{})
	g := lab.StartGanesha(t, lab.GaneshaConfig{KDC: kdc, OwnerNames: true})
	lab.Check(t, os.Mkdir(g.Path(lab.RootSquash, "volume"), 0o755))
	lab.Check(t, os.Chown(g.Path(lab.RootSquash, "volume"), lab.AliceUID, lab.AliceUID))
	s.options = kdc.Options("krb5p")
	return volume{s, t, g.Source(lab.RootSquash + "/volume")}
}

func on(t *testing.T, servers []server, test func(*testing.T, volume)) {
	t.Parallel()
	// A test that includes the built-in server relies on no one server's ways.
	if lab.Long() && slices.ContainsFunc(servers, func(s server) bool { return s.name == builtin42.name }) {
		servers = append(slices.Clip(servers), krb5p41)
	}
	for _, s := range servers {
		t.Run(s.name+"-"+s.version, func(t *testing.T) {
			if s.name == knfsd3.name && s.version == knfsd3.version {
				lab.NeedLong(t) // the guest is emulated. test/client and test/faults keep this pair in the quick run
			}
			t.Parallel()
			test(t, s.newVolume(t))
		})
	}
}
