package lab

import (
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

const (
	guestCache = "/var/cache/fusenfs/guest"
	agentPort  = 7000
)

// The kernels that a guest can have.
const (
	oldestLinux = "6.1"
	newerLinux  = "6.12"
)

// Guest is Debian's kernel under qemu. It sees the host's files, and keeps its changes to itself.
// It is emulated in software: trust what it counts, not how long it takes.
type Guest struct {
	Endpoint
	build string // what guest/build.sh made
	dir   string // its disk, console and scripts

	knfsdOnce sync.Once
	knfsdErr  error
}

// StartGuest returns the test binary's one guest with Linux 6.1, and boots it on first use.
func StartGuest(t testing.TB) *Guest {
	t.Helper()
	return startGuest(t, oldestLinux)
}

var guests = map[string]func() (*Guest, error){
	oldestLinux: sync.OnceValues(func() (*Guest, error) { return bootGuest(oldestLinux) }),
	newerLinux:  sync.OnceValues(func() (*Guest, error) { return bootGuest(newerLinux) }),
}

func startGuest(t testing.TB, linux string) *Guest {
	t.Helper()
	Require(t, "qemu-system-x86_64")
	if _, err := os.Stat(filepath.Join(guestCache, linux, "initrd")); err != nil {
		missing(t, "the qemu guest")
	}
	g, err := guests[linux]()
	Check(t, err)
	return g
}

func bootGuest(linux string) (*Guest, error) {
	build, err := filepath.EvalSymlinks(filepath.Join(guestCache, linux)) // a later build moves the link
	if err != nil {
		return nil, err
	}
	g := &Guest{Endpoint: newLoopback(), build: build, dir: scratch + "/guest-" + linux}
	prepare := `mkdir "$0"; mkfs.ext4 -q -Oquota -Eassume_storage_prezeroed=1 "$0/disk" 4G; cp "$1/test/lab/guest/knfsd.sh" "$0"`
	top, err := repository()
	if err == nil {
		_, err = output(exec.Command("sh", "-ec", prepare, g.dir, top))
	}
	if err != nil {
		return nil, err
	}
	network := "user,model=virtio-net-pci,ipv6=off,net=192.168.76.0/24"
	for _, port := range append([]int{agentPort}, serverPorts...) {
		network += fmt.Sprintf(",hostfwd=tcp:%s-:%d", g.Address(port), port)
	}
	qemu := exec.Command("qemu-system-x86_64", "-accel", "tcg", "-m", "2048", "-nodefaults", "-no-reboot",
		"-display", "none", "-serial", "file:"+g.dir+"/console", "-nic", network,
		"-kernel", build+"/vmlinuz", "-initrd", build+"/initrd",
		// With no periodic writeback, a crash loses uncommitted writes however slow the machine is.
		"-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check sysctl.vm.dirty_writeback_centisecs=0",
		"-drive", "file="+g.dir+"/disk,format=raw,if=virtio,cache=unsafe",
		"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
	exited := make(chan error, 1)
	go func() {
		_, err := output(qemu)
		exited <- errors.Join(errors.New("qemu exited"), err)
	}()
	for deadline := time.After(4 * Patience); !strings.Contains(g.Console(), agentReady); {
		select {
		case err := <-exited:
			return nil, fmt.Errorf("%w\n%s", err, g.Console())
		case <-deadline:
			return nil, fmt.Errorf("the guest did not boot:\n%s", g.Console())
		case <-time.After(100 * time.Millisecond):
		}
	}
	return g, nil
}

// Console returns what the guest's kernel has printed.
func (g *Guest) Console() string {
	console, _ := os.ReadFile(g.dir + "/console") // missing until qemu has started
	return string(console)
}

// Process starts a child of the guest's root. It has no Daemon, and exits when the test ends.
func (g *Guest) Process(t testing.TB) *Process {
	t.Helper()
	p, err := g.dial()
	Check(t, err)
	t.Cleanup(func() { p.client.Close() })
	return p
}

func (g *Guest) dial() (*Process, error) {
	client, err := rpc.Dial("tcp", g.Address(agentPort))
	return &Process{client: client}, err
}

var runBash = NewFunc(func(args []string) (string, error) {
	return output(exec.Command("bash", append([]string{"-eo", "pipefail", "-c"}, args...)...))
})

// Try runs a bash script with -e and pipefail as the guest's root.
func (g *Guest) Try(script string, args ...string) (string, error) {
	p, err := g.dial()
	if err != nil {
		return "", err
	}
	defer p.client.Close()
	return runBash.Call(p, append([]string{script, "bash"}, args...))
}

// Sh is Try, but a failure ends the test.
func (g *Guest) Sh(t testing.TB, script string, args ...string) string {
	t.Helper()
	out, err := g.Try(script, args...)
	Check(t, err)
	return out
}

// Upload copies a file of the host into the guest, and returns its path there.
func (g *Guest) Upload(t testing.TB, path string) string {
	t.Helper()
	// The guest caches what it has seen of the host, so the file gets a path that it has not.
	fresh := TempDir(t)
	Run(t, "cp", path, fresh)
	g.Sh(t, `mkdir "$1"; cp "/host$1"/* "$1"`, fresh)
	return filepath.Join(fresh, filepath.Base(path))
}

// Reach returns a proxy at which the guest finds a server on the host's loopback.
// It finds Ganesha at Ganesha's own address.
func (g *Guest) Reach(t testing.TB, server Endpoint) *Proxy {
	t.Helper()
	front := Endpoint{strings.Replace(NewLoopback(t).Host, "127.1.", "10.255.", 1)}
	Run(t, "ip", "address", "add", front.Host+"/32", "dev", "lo")
	return startProxy(t, front, server)
}

// MountNFS mounts source with the guest kernel's NFS client and returns the mount point.
// To the guest, its own knfsd is "localhost".
func (g *Guest) MountNFS(t testing.TB, source, options string) string {
	t.Helper()
	dir := g.Sh(t, `dir=$(mktemp -d); mount -t nfs -o "$2" "$1" "$dir"; echo "$dir"`, source, options)
	t.Cleanup(func() { g.Sh(t, `! grep -q " $1 " /proc/mounts || umount --no-canonicalize --force --lazy "$1"`, dir) })
	return dir
}

// RunTests runs those tests of this binary that match pattern inside the guest, harness
// and all, so that they use its kernel's FUSE. There, InGuest reports true.
func (g *Guest) RunTests(t testing.TB, pattern string, env ...string) {
	t.Helper()
	// The inner sandbox covers /run, so both programs move out of it.
	g.Sh(t, `cp "$@" /tmp`, testBinary, g.Upload(t, Binary(t)))
	env = append(env, "FUSENFS_BINARY=/tmp/fusenfs", "CI="+os.Getenv("CI"), inGuestVariable+"=1")
	// The sandbox must not keep a copy of knfsd's mounts, or its disk could not be released after a Crash.
	const withoutExports = `unshare --mount sh -ec '! mountpoint -q "$0" || umount --lazy "$0"; exec "$@"' ` + knfsdRoot
	out := g.Sh(t, withoutExports+` env -u "$1" "${@:3}" /tmp/test -test.v -test.run "$2"`,
		append([]string{roleVariable, pattern}, env...)...)
	if !strings.Contains(out, "--- PASS") {
		t.Errorf("no test that matches %s passed in the guest:\n%s", pattern, out)
	}
}

const inGuestVariable = "FUSENFS_LAB_IN_GUEST"

// InGuest reports whether RunTests started this test binary.
func InGuest() bool { return os.Getenv(inGuestVariable) != "" }

const agentReady = "the guest is ready"

// runAgent is the guest's pid 1. It gives each connection a worker process.
func runAgent() error {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{Port: agentPort})
	if err != nil {
		return err
	}
	fmt.Println(agentReady)
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			return err
		}
		socket, err := conn.File()
		if err != nil {
			return err
		}
		worker := self(testBinary, roleWorker)
		worker.ExtraFiles = []*os.File{socket}
		if err := worker.Start(); err != nil {
			return err
		}
		conn.Close()
		socket.Close()
		go func() { _ = worker.Wait() }() // its caller has seen how it fared
	}
}
