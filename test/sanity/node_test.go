package sanity

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/test/lab"
)

func TestPodsShareOneMount(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	v := c.create(claim("pvc-1", classOn(g.Endpoint, lab.RootSquash), "vers=4.1"))
	writer, reader := n.newPod(v, "vers=4.1"), n.newPod(v, "vers=4.1")
	reader.request.Readonly = true
	var calls sync.WaitGroup
	for _, p := range []*pod{writer, reader, writer, reader, writer, reader} {
		calls.Go(func() {
			if err := errors.Join(p.stage(), p.publish()); err != nil {
				t.Error(err)
			}
		})
	}
	calls.Wait()
	n.ns.Expect(t, "grep fuse.fusenfs /proc/self/mountinfo | cut -d' ' -f3 | uniq -c | awk '{ print $1 }'", "3")

	writer.Sh(t, "echo data >file; chown 1234 file; chown 5678 file")
	reader.Expect(t, "cat file", "data")
	reader.ExpectFailure(t, "touch file", "Read-only file system")
	startNode(t).run(v).Expect(t, "stat -c %u file", "5678")

	reader.request.Readonly = false
	expectRefusal(t, reader.publish(), codes.AlreadyExists, "readonly")
	expectRefusal(t, writer.unstage(), codes.FailedPrecondition, "still published")
	lab.Check(t, reader.unpublish())
	writer.Expect(t, "cat file", "data")
	writer.stop()
	writer.stop()
}

func TestReadOnlyReachesTheKubeletsNamespace(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	n.ns.Sh(t, `mount --bind "$1" "$1"; mount --make-shared "$1"`, n.dir)
	kubelet := lab.Start(t, "kubelet", n.ns.Command("unshare", "--mount", "--propagation=unchanged", "sh", "-c", "echo ready; exec sleep 600"))
	kubelet.AwaitLog("ready")
	p := n.newPod(c.create(claim("pvc-1", classOn(g.Endpoint, lab.AllSquash))))
	p.request.Readonly = true
	p.start()
	if got := lab.Run(t, "findmnt", "--task", strconv.Itoa(kubelet.Pid()), "-rno", "VFS-OPTIONS,TARGET", "-t", "fuse.fusenfs"); !regexp.MustCompile(`(?m)^ro,.*pod`).MatchString(got) {
		t.Errorf("the kubelet sees\n%s\nwant the pod's mount read-only", got)
	}
}

func TestInlineVolumes(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	attributes := with(classOn(g.Endpoint, lab.AllSquash), pairs{
		"csi.storage.k8s.io/ephemeral": "true", "csi.storage.k8s.io/pod.name": "web", "mountOptions": "nfsvers=4.1,hard",
	})
	inline := func(n *node, more pairs) *pod {
		p := n.newPod(&csi.Volume{VolumeId: "csi-0123", VolumeContext: with(attributes, more)})
		p.request.StagingTargetPath = ""
		return p
	}
	expectRefusal(t, inline(startNode(t), nil).publish(), codes.InvalidArgument, "--inline-volumes")

	n := startNode(t, "--inline-volumes")
	expectRefusal(t, inline(n, pairs{"xprtsec": "tls", "tlsCA": n.dir + "/ca.crt"}).publish(), codes.InvalidArgument, "node's files")
	p := inline(n, nil)
	lab.Check(t, errors.Join(p.publish(), p.publish()))
	p.Sh(t, "echo data >file")
	lab.Check(t, p.unpublish())
	expectNames(t, n.dir)

	p = inline(n, nil)
	p.request.Readonly = true
	lab.Check(t, p.publish())
	p.ExpectFailure(t, "cat file; rm file", "data\nrm: cannot remove 'file': Read-only file system")
}

func TestPodsAreDeletedWhileTheServerIsGone(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	proxy := lab.StartProxy(t, g.Endpoint)
	healthy := n.run(c.create(claim("healthy", classOn(g.Endpoint, lab.AllSquash))))
	p := n.run(c.create(claim("doomed", classOn(proxy.Endpoint, lab.AllSquash))))
	if condition := p.stats().ProtoReflect().GetUnknown(); !bytes.Contains(condition, []byte("\x08\x00\x12")) || p.trouble() != "" {
		t.Errorf("a healthy volume has the condition %q and the trouble %q", condition, p.trouble())
	}
	file := p.Process(t).Open(t, "unsaved", os.O_RDWR|os.O_CREATE)
	lab.Check(t, file.Write([]byte("first")))

	proxy.BlackHole()
	lab.Check(t, file.Write([]byte("second")))
	synced := make(chan error, 1)
	go func() { synced <- file.Sync() }()
	reader := lab.Start(t, "reader", p.Command("cat", "missing"))
	lab.Eventually(t, "the outage to be reported", func() bool { return p.trouble() == "ServerNotAnswering" })
	if condition := p.stats().ProtoReflect().GetUnknown(); !bytes.Contains(condition, []byte("\x08\x01\x12")) {
		t.Errorf("the condition is %q, want it abnormal", condition)
	}
	reader.Kill()

	expectPrompt(t, "unpublish", p.unpublish)
	if err := <-synced; !errors.Is(err, syscall.EIO) {
		t.Errorf("the blocked fsync returned %v, want EIO", err)
	}
	unstaged := make(chan struct{})
	go func() {
		defer close(unstaged)
		expectPrompt(t, "unstage", p.unstage)
	}()
	healthy.Sh(t, "echo data >file; sync file")
	healthy.stop()
	<-unstaged
	p.stop()
	proxy.Heal()
	lab.Eventually(t, "the volume to be staged again", func() bool { return p.stage() == nil })
	p.start().Expect(t, "cat unsaved", "firstsecond")
}

// expectPrompt fails the test unless call succeeds within the 30 s that the driver promises.
func expectPrompt(t *testing.T, name string, call func() error) {
	t.Helper()
	start := time.Now()
	if err := call(); err != nil || time.Since(start) > 30*time.Second {
		t.Errorf("%s returned %v after %v", name, err, time.Since(start))
	}
}

func TestADeadMountIsRepaired(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	v := c.create(claim("pvc-1", classOn(g.Endpoint, lab.AllSquash)))
	writer, reader := n.run(v), n.newPod(v)
	reader.request.Readonly = true
	reader.start()
	writer.Sh(t, "echo data >file")

	for _, repair := range []func() error{writer.stage, writer.publish} {
		n.killAndStart()
		if trouble := reader.trouble(); trouble != "DeadMount" || !strings.Contains(string(reader.stats().ProtoReflect().GetUnknown()), "no process") {
			t.Errorf("a dead mount has the trouble %q and the stats %v", trouble, reader.stats())
		}
		lab.Check(t, repair())
		writer.Expect(t, "cat file; touch file", "data")
		reader.ExpectFailure(t, "cat file; touch file", "data\ntouch: cannot touch 'file': Read-only")
	}
	n.killAndStart()
	lab.Check(t, reader.unpublish())
	writer.stop()
}

func TestADeadMountStaysUntilItCanBeReplaced(t *testing.T) {
	t.Parallel()
	b, n := lab.StartBuiltin(t, lab.BuiltinConfig{}), startNode(t, "--inline-volumes")
	p := n.newPod(&csi.Volume{VolumeId: "csi-0123", VolumeContext: with(classOn(b.Endpoint, "/"), pairs{"csi.storage.k8s.io/ephemeral": "true"})})
	lab.Check(t, p.publish())
	p.Sh(t, "echo data >file")
	b.Kill()
	n.killAndStart()
	n.AwaitLog("reason=DeadMount")
	expectRefusal(t, p.publish(), codes.Unavailable)
	if !n.ns.Mounted(p.request.GetTargetPath()) {
		t.Error("a container that restarts would get the bare directory")
	}
	b.Start()
	lab.Check(t, p.publish())
	p.Expect(t, "cat file", "data")
}

func TestTheNodeResumesItsVolumes(t *testing.T) {
	t.Parallel()
	g, c, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), lab.NewNamespace(t)
	holder := filepath.Join(lab.TempDir(t), "hold.sock")
	ns.StartFusenfs(t, "hold", "--socket", holder).AwaitListening("unix", holder)
	n := startNodeIn(t, ns, "--holder", holder)
	v := c.create(claim("pvc-1", classOn(g.Endpoint, lab.AllSquash)))
	p, second := n.run(v), n.newPod(v)
	second.request.GetVolumeCapability().GetAccessMode().Mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	process := p.Process(t)
	file := process.Open(t, "file", os.O_RDWR|os.O_CREATE)

	lab.Check(t, file.Write([]byte("one ")))
	lab.Check(t, n.Stop())
	n.start()
	lab.Check(t, file.Write([]byte("two ")))
	n.killAndStart()
	lab.Check(t, errors.Join(p.stage(), p.publish(), file.Write([]byte("three")), file.Close()))
	p.Expect(t, "cat file", "one two three")

	expectRefusal(t, second.publish(), codes.FailedPrecondition, "ReadWriteOncePod")
	process.Kill()
	lab.Check(t, p.unpublish())
	second.start().stop()
	n.killAndStart()
	n.ns.Expect(t, "grep -c fuse.fusenfs /proc/self/mountinfo || true", "0")
}

func TestPodsCannotStartWhileTheServerIsGone(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	proxy := lab.StartProxy(t, g.Endpoint)
	class := classOn(proxy.Endpoint, lab.AllSquash)
	staged, unstaged := n.newPod(c.create(claim("staged", class))).withGroup("3001"), n.newPod(c.create(claim("unstaged", class)))
	lab.Check(t, staged.stage())

	proxy.BlackHole()
	var calls sync.WaitGroup
	for name, call := range map[string]func() error{
		"publish": staged.publish,
		"stage":   unstaged.stage,
		"delete":  func() error { return c.tryDelete(unstaged.request.GetVolumeId()) },
	} {
		calls.Go(func() {
			expectPrompt(t, name, func() error {
				expectRefusal(t, call(), codes.Unavailable)
				return nil
			})
		})
	}
	calls.Wait()
	proxy.Heal()
	staged.start().As(1, 3001).Sh(t, "touch file")
	unstaged.start().Sh(t, "touch file")
}

func TestEachPodHasItsOwnNoexec(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	v := c.create(claim("pvc-1", classOn(g.Endpoint, lab.AllSquash)))
	first := n.run(v, "noexec")
	n.run(v).Sh(t, "cp /bin/true .; ./true")
	first.ExpectFailure(t, "./true", "Permission denied")
	n.run(v, "noexec").ExpectFailure(t, "./true", "Permission denied")
}
