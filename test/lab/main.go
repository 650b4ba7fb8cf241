// Package lab runs tests against real parts: NFS servers, FUSE mounts and an unprivileged
// user namespace. A package that uses it declares
//
//	func TestMain(m *testing.M) { lab.Main(m) }
//
// Whatever a test starts ends with that test, and nothing outlives the test binary. Real parts
// need root: without it, or with -short, a test is skipped at its first call for one, and the
// package's other tests run. docs/testing.md has a tour.
package lab

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// The test binary runs itself again in several roles, which roleVariable names.
const (
	roleVariable = "FUSENFS_LAB_ROLE"
	roleInit     = "init"
	roleTests    = "tests"
	roleWorker   = "worker"
	roleGuest    = "guest"
)

const (
	// scratch is in memory, and its short name leaves room in the path of a Unix socket.
	scratch = "/run/lab"
	// testBinary is this program, at a path that every user can reach.
	testBinary = scratch + "/bin/test"
)

// Main runs the tests in the sandbox, which is private network, mount and pid namespaces, and
// exits. Without root, or with -short, it runs them with no sandbox.
func Main(m *testing.M) {
	var code int
	var err error
	switch os.Getenv(roleVariable) {
	case roleTests:
		code = m.Run()
	case roleWorker:
		serveCalls()
	case roleGuest:
		err = runAgent()
	case roleInit:
		code, err = runInit()
	default:
		if flag.Parse(); testing.Short() || os.Geteuid() != 0 {
			noSandbox = true
			code = m.Run()
		} else {
			code, err = enterSandbox()
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		code = 1
	}
	os.Exit(code)
}

// noSandbox is set when Main runs the tests in the machine's own namespaces.
var noSandbox bool

// needSandbox begins every call that would otherwise act on the machine itself.
func needSandbox(t testing.TB) {
	t.Helper()
	switch {
	case os.Getenv(roleVariable) == roleTests:
	case !noSandbox:
		t.Fatal("this package's TestMain must call lab.Main")
	case testing.Short():
		t.Skip("this test needs real servers or mounts, which -short leaves out")
	default:
		skipOrFail(t, "this test needs root, to start servers and mounts in private namespaces: run `make test`, or add -short")
	}
}

// skipOrFail ends a test that lacks a prerequisite. CI must have them all.
func skipOrFail(t testing.TB, why string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatal(why)
	}
	t.Skip(why)
}

func enterSandbox() (int, error) {
	runtime.LockOSThread() // Pdeathsig follows the thread, not the process
	cmd := self("/proc/self/exe", roleInit)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
		// A shell's job becomes an orphaned process group when that shell exits. If a test has
		// a process stopped just then, the kernel sends it SIGHUP. This group always has its parent.
		Setpgid: true,
	}
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return exit.ExitCode(), nil
	}
	return 0, err
}

func self(path, role string) *exec.Cmd {
	cmd := exec.Command(path, os.Args[1:]...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

// The mounts are cut off from the host's and then shared again, so that a disk which a
// test mounts or unmounts later comes and goes in every namespace below this one.
const sandboxScript = `
mount --make-rprivate /
mount --make-rshared /
mount -t proc proc /proc
mount -t tmpfs -o mode=755,size=75% tmpfs /run
mkdir -p -m 755 /run/lab /run/lab/bin
install -m 755 "$1" /run/lab/bin/test
mknod -m 666 /run/lab/fuse c 10 229
mount --bind /run/lab/fuse /dev/fuse
printf '127.0.0.1 localhost %s\n::1 localhost\n' "$(uname -n)" >/run/lab/hosts
mount --bind /run/lab/hosts /etc/hosts
ip link set lo up
`

// runInit is pid 1: it reaps orphans, and its exit kills whatever the tests left.
func runInit() (int, error) {
	unix.Umask(0o022)
	executable, err := os.Executable()
	if err != nil {
		return 0, err
	}
	if out, err := exec.Command("sh", "-ec", sandboxScript, "sh", executable).CombinedOutput(); err != nil {
		return 0, fmt.Errorf("setting up the sandbox: %w: %s", err, out)
	}
	tests := self(testBinary, roleTests)
	if err := tests.Start(); err != nil {
		return 0, err
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 0, err
		case pid == tests.Process.Pid && status.Exited():
			return status.ExitStatus(), nil
		case pid == tests.Process.Pid:
			return 0, fmt.Errorf("the tests died of %v", status.Signal())
		}
	}
}
