package sanity

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/test/lab"
)

// upgrade restarts the plugin in good order with more flags, as `helm upgrade` does.
func (p *plugin) upgrade(flags ...string) {
	p.t.Helper()
	lab.Check(p.t, p.Stop())
	p.args = append(p.args, flags...)
	p.start()
}

// startHeldNode starts a node whose mounts outlive its plugin.
func startHeldNode(t *testing.T, flags ...string) *node {
	t.Helper()
	ns, holder := lab.NewNamespace(t), filepath.Join(lab.TempDir(t), "hold.sock")
	ns.StartFusenfs(t, "hold", "--socket", holder).AwaitListening("unix", holder)
	return startNodeIn(t, ns, append(flags, "--holder", holder)...)
}

func TestEveryCallFollowsAMovedServer(t *testing.T) {
	t.Parallel()
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true}), startController(t)
	old, class := g.Host, classOn(g.Endpoint, lab.AllSquash)
	v := c.create(claim("pvc-1", class))
	p := startNode(t).run(v)
	p.Sh(t, "echo data >file; chown 12:34 file")
	p.stop()
	before := c.snapshot("before", v, nil)

	g.Kill()
	g.ChangeAddress()
	g.Start()
	name := "nas-" + g.Host + ".test"
	lab.SetHostName(t, name, g.Host)
	c.upgrade("--moved-server", " "+old+" = Between.invalid.", "--moved-server", "between.invalid="+strings.ToUpper(name))
	n := startNode(t, "--moved-server", old+"=["+g.IPv6.Host+"]", "--inline-volumes")

	_, err := c.ControllerExpandVolume(callContext(t),
		&csi.ControllerExpandVolumeRequest{VolumeId: v.GetVolumeId(), CapacityRange: &csi.CapacityRange{RequiredBytes: 2 << 30}})
	lab.Check(t, err)
	after, newClass := c.snapshot("after", v, nil), with(class, pairs{"server": name})
	clone := cloned(claim("clone", class, "vers=3"), v)
	clone.CapacityRange.RequiredBytes = 2 << 30
	provisioned := []*csi.Volume{v, c.create(restored(claim("restored", newClass), before)), c.create(clone)}
	attributes := with(class, pairs{"subDir": "pvc-1"})
	inline := n.newPod(&csi.Volume{VolumeId: "csi-0123", VolumeContext: with(attributes, pairs{"csi.storage.k8s.io/ephemeral": "true"})})
	lab.Check(t, inline.publish())
	inline.Expect(t, "cat file", "data")
	lab.Check(t, inline.unpublish())
	for _, v := range append(provisioned,
		&csi.Volume{VolumeId: "static", VolumeContext: attributes},
		&csi.Volume{VolumeId: old + "#all#pvc-1", VolumeContext: pairs{"ownership": "emulated"}},
	) {
		p := n.run(v)
		p.Expect(t, "cat file; stat -c %u:%g file", "data\n12:34")
		p.stop()
	}

	_, err = c.trySnapshot("inside", v, pairs{"server": name, "share": "/all/pvc-1"})
	expectRefusal(t, err, codes.FailedPrecondition, "inside")
	whole := &csi.Volume{VolumeId: old + "#all#"}
	_, err = c.trySnapshot("of-itself", whole, pairs{"server": name})
	expectRefusal(t, err, codes.InvalidArgument, "inside its source")

	c.deleteSnapshot(before)
	c.deleteSnapshot(after)
	for _, v := range provisioned {
		c.delete(v)
	}
	expectNames(t, g.Path(lab.AllSquash))
}

func TestAHangingMountFollowsAMovedServer(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"vers=3", "vers=4.1", "vers=3 restarted", "vers=4.1 restarted"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			version, restarted := strings.CutSuffix(name, " restarted")
			g, n := lab.StartGanesha(t, lab.GaneshaConfig{Lease: time.Minute, Grace: 10 * time.Second}), startHeldNode(t)
			old, v := g.Host, &csi.Volume{VolumeId: "static", VolumeContext: classOn(g.Endpoint, lab.AllSquash)}
			file := n.run(v, version).Process(t).Open(t, "file", os.O_RDWR|os.O_CREATE)
			lab.Check(t, errors.Join(file.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0), file.Write([]byte("before"))))

			g.Renumber()
			saving := lab.Go(func() error { return errors.Join(file.Write([]byte(" and after")), file.Sync()) })
			saving.ExpectBlocked(t, time.Second)
			move := "--moved-server=" + old + "=" + g.Host
			if restarted {
				g.Kill()
			}
			n.upgrade(move)
			if restarted {
				g.Start()
			}

			lab.Check(t, saving.Wait(t))
			other := startNode(t, move).run(v, version)
			other.Expect(t, "cat file", "before and after")
			err := other.Process(t).Open(t, "file", os.O_RDWR).Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0)
			lab.ExpectError(t, "another node's lock", err, unix.EAGAIN)
		})
	}
}

func TestAMovedServerMayShowItsOldNameOrItsNew(t *testing.T) {
	t.Parallel()
	secret, dir := newSecret(t), lab.TempDir(t) // for the name "nfs"
	for name, text := range secret {
		lab.Check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	b := lab.StartBuiltin(t, lab.BuiltinConfig{Flags: []string{"--tls-cert", dir + "/tls.crt", "--tls-key", dir + "/tls.key", "--tls-client-ca", dir + "/ca.crt"}})
	c := startController(t, "--moved-server=old.invalid=nfs", "--moved-server=nfs="+b.Host, "--moved-server=stranger.invalid="+b.Host)
	create := func(class pairs) error {
		_, err := c.tryCreate(claim("pvc-1", with(pairs{"share": "/", "xprtsec": "mtls"}, class)))
		return err
	}
	c.secrets = secret
	lab.Check(t, create(pairs{"server": "nfs"}))
	lab.Check(t, create(pairs{"server": "old.invalid"}))
	lab.Check(t, create(pairs{"server": b.Host, "tlsServerName": "old.invalid"}))
	expectRefusal(t, create(pairs{"server": "stranger.invalid"}), codes.FailedPrecondition, "certificate", "tlsServerName")
	c.secrets = with(secret, pairs{"ca.crt": newSecret(t)["ca.crt"]})
	expectRefusal(t, create(pairs{"server": "old.invalid"}), codes.FailedPrecondition, "unknown authority")
}
