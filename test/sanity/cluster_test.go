// Package sanity drives the real controller and node plugin over gRPC, as Kubernetes would.
package sanity

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

type pairs = map[string]string

// with returns a class with more parameters.
func with(class, more pairs) pairs {
	merged := maps.Clone(class)
	maps.Copy(merged, more)
	return merged
}

func classOn(server lab.Endpoint, share string) pairs {
	return pairs{"server": server.Host, "share": share}
}

// plugin is a running controller or node.
type plugin struct {
	*lab.Daemon
	t      testing.TB
	user   lab.User
	args   []string
	socket string
	conn   *grpc.ClientConn
}

func startPlugin(t testing.TB, user lab.User, args ...string) *plugin {
	t.Helper()
	p := &plugin{t: t, user: user, socket: filepath.Join(lab.TempDir(t), "csi.sock")}
	p.args = append(args, "--endpoint", "unix://"+p.socket)
	p.start()
	var err error
	p.conn, err = grpc.NewClient("unix://"+p.socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	lab.Check(t, err)
	t.Cleanup(func() { lab.Check(t, p.conn.Close()) })
	return p
}

func (p *plugin) start() {
	p.Daemon = p.user.StartFusenfs(p.t, p.args...)
	p.AwaitLog("serving CSI")
	if p.conn != nil {
		p.conn.ResetConnectBackoff()
	}
}

func (p *plugin) killAndStart() {
	p.Kill()
	p.start()
}

func callContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	t.Cleanup(cancel)
	return ctx
}

// controller runs as a user with no capability. Its secrets go with every call that takes some.
type controller struct {
	*plugin
	csi.ControllerClient
	secrets pairs
}

func startController(t testing.TB, flags ...string) *controller {
	t.Helper()
	p := startPlugin(t, lab.NewNamespace(t).As(65532, 65532), append([]string{"controller"}, flags...)...)
	return &controller{plugin: p, ControllerClient: csi.NewControllerClient(p.conn)}
}

func capability(flags ...string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{MountFlags: flags}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
	}
}

// claim returns the request for a claim of 1 GiB.
func claim(name string, class pairs, mountFlags ...string) *csi.CreateVolumeRequest {
	return &csi.CreateVolumeRequest{
		Name:               name,
		Parameters:         class,
		CapacityRange:      &csi.CapacityRange{RequiredBytes: 1 << 30},
		VolumeCapabilities: []*csi.VolumeCapability{capability(mountFlags...)},
	}
}

func (c *controller) tryCreate(r *csi.CreateVolumeRequest) (*csi.Volume, error) {
	r.Secrets = c.secrets
	reply, err := c.CreateVolume(callContext(c.t), r)
	return reply.GetVolume(), err
}

func (c *controller) create(r *csi.CreateVolumeRequest) *csi.Volume {
	c.t.Helper()
	v, err := c.tryCreate(r)
	lab.Check(c.t, err)
	return v
}

func (c *controller) tryDelete(id string) error {
	_, err := c.DeleteVolume(callContext(c.t), &csi.DeleteVolumeRequest{VolumeId: id, Secrets: c.secrets})
	return err
}

func (c *controller) delete(v *csi.Volume) {
	c.t.Helper()
	lab.Check(c.t, c.tryDelete(v.GetVolumeId()))
}

// expectRefusal fails the test unless err has that code and mentions every text.
func expectRefusal(t testing.TB, err error, code codes.Code, texts ...string) {
	t.Helper()
	if status.Code(err) != code {
		t.Errorf("got %v, want the code %v", err, code)
		return
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("%v does not mention %q", err, text)
		}
	}
}

func namesIn(dir string) (names []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// expectNames fails the test unless a directory on the server's disk holds just those names.
func expectNames(t testing.TB, dir string, want ...string) {
	t.Helper()
	_, err := os.Stat(dir)
	lab.Check(t, err)
	if got := namesIn(dir); !slices.Equal(got, want) {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

// onDisk runs a script in a directory of the server's disk.
// Ganesha caches metadata, so this suits only directories that it has not yet seen.
func onDisk(t testing.TB, dir, script string) string {
	t.Helper()
	return strings.TrimSpace(lab.Run(t, "bash", "-ec", `cd "$0"; `+script, dir))
}
