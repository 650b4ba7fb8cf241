//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// patience bounds each wait. It is long because machines are often loaded.
const patience = 4 * time.Minute

var nodes = []string{"node1", "node2"}

// running has room for as many clusters as two cores bear.
var running = make(chan struct{}, 2)

type cluster struct {
	platform
	dir        string // the cluster's own processes see it as /mnt
	repository string
	nas        *lab.Ganesha
	settings   []string // the arguments of the last install
}

// startCluster starts a platform's nodes, and a NAS outside them. settings are those of test/lab/k8s/env.sh.
func startCluster(t *testing.T, like platform, apiPort int, settings ...string) *cluster {
	running <- struct{}{}
	t.Cleanup(func() { <-running })
	c := &cluster{
		platform:   like,
		dir:        filepath.Join(lab.NewDisk(t, 8<<30).Dir, "cluster"),
		repository: lab.Repository(t),
		// The lease outlasts a slow restart of the plugin's pod.
		nas: lab.StartGanesha(t, lab.GaneshaConfig{Lease: 90 * time.Second}),
	}
	cmd := exec.Command(c.file("test/lab/k8s/cluster.sh"), c.dir, *cache)
	cmd.Env = append(append(os.Environ(), fmt.Sprint("API_PORT=", apiPort), "PLATFORM="+c.name, fmt.Sprint("NODES=", len(c.nodes))), settings...)
	daemon := lab.Start(t, "the cluster", cmd)
	t.Cleanup(func() {
		if t.Failed() {
			c.report(t)
		}
		lab.Check(t, daemon.Stop())
	})

	workload := filepath.Join(lab.TempDir(t), "workload.tar")
	lab.Run(t, c.file("dist/e2e/image"), "-tag", workloadImage, "-o", workload, c.file("dist/e2e/workload"), "/bin/busybox")
	images, err := filepath.Glob(filepath.Join(*cache, "sidecars/*.tar"))
	lab.Check(t, err)
	images = append(images, workload, c.file("dist/fusenfs-"+runtime.GOARCH+".tar"))
	var loads errgroup.Group
	for _, node := range c.nodes {
		eventually(t, node+"'s containerd", func() bool {
			if daemon.Exited() {
				t.Fatal("the cluster did not start")
			}
			_, err := os.Stat(c.containerd(node))
			return err == nil
		})
		for _, image := range images {
			loads.Go(func() error {
				_, err := run(c.ctr(node, "images", "import", image))
				return err
			})
		}
	}
	lab.Check(t, loads.Wait())
	for _, node := range c.nodes {
		c.await(t, "default", "node/"+node, "create", "condition=Ready")
	}
	if c.class != "" {
		c.addDefaultClass(t)
	}
	return c
}

func (c *cluster) file(path string) string { return filepath.Join(c.repository, path) }

func (c *cluster) containerd(node string) string {
	return filepath.Join(c.dir, node, "containerd.sock")
}

func (c *cluster) ctr(node string, args ...string) *exec.Cmd {
	return exec.Command("ctr", append([]string{"--address", c.containerd(node), "--namespace", "k8s.io"}, args...)...)
}

// tool returns kubectl or helm, aimed at this cluster.
func (c *cluster) tool(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(*cache, "kubernetes/bin", name), args...)
	cmd.Env = []string{"KUBECONFIG=" + filepath.Join(c.dir, "admin.conf"), "HOME=" + filepath.Join(c.dir, "home")}
	return cmd
}

func (c *cluster) kubectl(t *testing.T, namespace string, args ...string) string {
	t.Helper()
	return must(t, c.tool("kubectl", append([]string{"--namespace", namespace}, args...)...))
}

func (c *cluster) get(t *testing.T, namespace, object, jsonPath string) string {
	t.Helper()
	return c.kubectl(t, namespace, "get", object, "--output=jsonpath="+jsonPath)
}

func (c *cluster) create(t *testing.T, namespace, manifest string) {
	t.Helper()
	cmd := c.tool("kubectl", "--namespace", namespace, "create", "--validate=false", "--filename=-")
	cmd.Stdin = strings.NewReader(manifest)
	must(t, cmd)
}

// await waits for each condition of `kubectl wait` in turn.
func (c *cluster) await(t *testing.T, namespace, object string, conditions ...string) {
	t.Helper()
	for _, condition := range conditions {
		c.kubectl(t, namespace, "wait", object, "--for="+condition, "--timeout="+patience.String())
	}
}

// onNode runs a script as the node's root, in the kubelet's namespaces.
func (c *cluster) onNode(t *testing.T, node, script string, args ...string) string {
	t.Helper()
	conn, err := net.Dial("unix", c.containerd(node))
	lab.Check(t, err)
	defer conn.Close()
	socket, err := conn.(*net.UnixConn).File()
	lab.Check(t, err)
	defer socket.Close()
	containerd, err := unix.GetsockoptUcred(int(socket.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
	lab.Check(t, err)
	return must(t, exec.Command("nsenter", append([]string{"--all", "--target", fmt.Sprint(containerd.Pid), "sh", "-ec", script, "sh"}, args...)...))
}

// report logs what usually explains a failure.
func (c *cluster) report(t *testing.T) {
	for _, cmd := range []*exec.Cmd{
		c.tool("kubectl", "get", "pods", "--all-namespaces", "--output=wide"),
		c.tool("kubectl", "get", "events", "--all-namespaces", "--field-selector=type=Warning"),
		c.tool("kubectl", "logs", "--namespace", driverNamespace, "--selector=app.kubernetes.io/name=fusenfs", "--container=fusenfs", "--prefix", "--tail=30"),
		exec.Command("sh", "-c", `cd "$1" && tail -n 3 log/node?.log log/*kubelet.log log/*apiserver.log | cut -c -300`, "sh", c.dir),
	} {
		out, _ := cmd.CombinedOutput() // a cluster that is down says so
		t.Logf("%s", out)
	}
	if *pause > 0 {
		t.Logf("pausing; in this test's namespaces, use KUBECONFIG=%s/admin.conf", c.dir)
		time.Sleep(*pause)
	}
}

// run returns a command's trimmed output. The error holds what it printed.
func run(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	cmd.WaitDelay = time.Second
	err := cmd.Start()
	if err == nil {
		timer := time.AfterFunc(patience+10*time.Second, func() { _ = cmd.Process.Kill() })
		defer timer.Stop()
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", cmd, err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), err
}

func must(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := run(cmd)
	lab.Check(t, err)
	return out
}

// eventually polls slowly, since most questions cost a run of kubectl.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Second) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s", patience, what)
		}
	}
}

func equal(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n%s\nwant:\n%s", what, got, want)
	}
}

func contains(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("%q is missing from:\n%s", want, text)
		}
	}
}
