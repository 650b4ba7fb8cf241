//go:build bench

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"fusenfs.io/csi/test/lab"
)

func capability(group string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{VolumeMountGroup: group}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
	}
}

func dial(t *testing.T, d *lab.Daemon, socket string) *grpc.ClientConn {
	t.Helper()
	d.AwaitListening("unix", socket)
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	lab.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// driver is a controller and a node plugin with its holder, on one server.
type driver struct {
	ganesha    *lab.Ganesha
	ns         *lab.Namespace
	dir        string
	controller csi.ControllerClient
	plugin     *lab.Daemon
	node       csi.NodeClient
}

func startDriver(t *testing.T) *driver {
	t.Helper()
	d := &driver{ganesha: lab.StartGanesha(t, lab.GaneshaConfig{}), ns: lab.NewNamespace(t), dir: lab.TempDir(t)}
	socket := d.dir + "/controller"
	d.controller = csi.NewControllerClient(dial(t, d.ns.StartFusenfs(t, "controller", "--endpoint", "unix://"+socket), socket))
	d.ns.StartFusenfs(t, "hold", "--socket", d.dir+"/holder").AwaitLog("holding")
	d.startPlugin(t)
	d.node = csi.NewNodeClient(dial(t, d.plugin, d.dir+"/node"))
	return d
}

func (d *driver) startPlugin(t *testing.T) {
	t.Helper()
	d.plugin = d.ns.StartFusenfs(t, "node", "--endpoint", "unix://"+d.dir+"/node", "--node-id", "bench", "--holder", d.dir+"/holder")
}

func (d *driver) create(t *testing.T, i int) (*csi.Volume, error) {
	reply, err := d.controller.CreateVolume(t.Context(), &csi.CreateVolumeRequest{
		Name:               fmt.Sprint("pvc-", i),
		CapacityRange:      &csi.CapacityRange{RequiredBytes: 1 << 30},
		VolumeCapabilities: []*csi.VolumeCapability{capability("")},
		Parameters:         map[string]string{"server": d.ganesha.Host, "share": lab.RootSquash},
	})
	return reply.GetVolume(), err
}

func (d *driver) stage(t *testing.T, volume *csi.Volume, i int, group string) string {
	t.Helper()
	path := filepath.Join(d.dir, fmt.Sprint("stage-", i))
	_, err := d.node.NodeStageVolume(t.Context(), &csi.NodeStageVolumeRequest{
		VolumeId: volume.GetVolumeId(), VolumeContext: volume.GetVolumeContext(), StagingTargetPath: path, VolumeCapability: capability(group),
	})
	lab.Check(t, err)
	return path
}

var statAll = lab.NewFunc(func(paths []string) (time.Time, error) {
	var all errgroup.Group
	for _, path := range paths {
		all.Go(func() error {
			return unix.Statx(0, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &unix.Statx_t{})
		})
	}
	err := all.Wait()
	return time.Now(), err
})

// pause is the median time from the start of a successor until every volume has answered a stat.
func (d *driver) pause(t *testing.T, paths []string) string {
	t.Helper()
	caller := d.ns.Process(t)
	var pauses []float64
	for range 5 {
		d.plugin.Kill()
		began := time.Now()
		d.startPlugin(t)
		answered, err := statAll.Call(caller, paths)
		lab.Check(t, err)
		pauses = append(pauses, answered.Sub(began).Seconds()*1000)
		d.plugin.AwaitLog("serving CSI")
	}
	return figure(median(pauses))
}

func TestMeasureVolumes(t *testing.T) {
	const volumes = 100
	d := startDriver(t)
	var out table
	out.head("node plugin", "result")
	var paths []string
	var withOne float64
	for i := range volumes {
		volume, err := d.create(t, i)
		lab.Check(t, err)
		paths = append(paths, d.stage(t, volume, i, ""))
		if i == 0 {
			out.row("pause after kill -9, 1 volume, ms", d.pause(t, paths))
			d.node = csi.NewNodeClient(dial(t, d.plugin, d.dir+"/node"))
			withOne, _ = memoryMiB(t, d.plugin)
		}
		d.ns.In(paths[i]).Sh(t, `head -c 4M /dev/zero >data; cat data >/dev/null; ls -l`)
	}
	time.Sleep(10 * time.Second)
	withAll, _ := memoryMiB(t, d.plugin)
	out.row("pause after kill -9, 100 volumes, ms", d.pause(t, paths))
	out.row("memory with 1 volume, MiB", figure(withOne))
	out.row("memory with 100 used and now idle, MiB", figure(withAll))
	out.row("memory for each of them, MiB", figure(withAll/volumes))
	publish(t, "volumes.md", out.String())
}

func TestMeasureClaims(t *testing.T) {
	const claims = 200
	d := startDriver(t)
	volumes := make([]*csi.Volume, claims)
	atOnce := func(call func(i int) error) string {
		var all errgroup.Group
		began := time.Now()
		for i := range claims {
			all.Go(func() error { return call(i) })
		}
		lab.Check(t, all.Wait())
		return figure(claims / time.Since(began).Seconds())
	}
	var out table
	out.head("claims", "result")
	out.row("200 created at once, each second", atOnce(func(i int) (err error) {
		volumes[i], err = d.create(t, i)
		return err
	}))
	out.row("200 deleted at once, each second", atOnce(func(i int) error {
		_, err := d.controller.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: volumes[i].GetVolumeId()})
		return err
	}))

	directory := d.ganesha.Path(lab.NoSquash, "full")
	fill(t, directory, 100_000)
	lab.Check(t, os.Chmod(directory, 0o777))
	static := &csi.Volume{VolumeId: "full", VolumeContext: map[string]string{"server": d.ganesha.Host, "share": lab.NoSquash, "subDir": "full"}}
	began := time.Now()
	path := d.stage(t, static, 0, "3001")
	target := filepath.Join(d.dir, "pod")
	_, err := d.node.NodePublishVolume(t.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: static.GetVolumeId(), VolumeContext: static.GetVolumeContext(),
		StagingTargetPath: path, TargetPath: target, VolumeCapability: capability("3001"),
	})
	lab.Check(t, err)
	out.row("staging and publishing 100,000 files with a new fsGroup, ms", figure(time.Since(began).Seconds()*1000))
	d.ns.In(target).Expect(t, `stat -c %g f99999`, "3001")
	publish(t, "claims.md", out.String())
}
