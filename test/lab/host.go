package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

// Patience bounds each wait of the harness. It is long because machines are often loaded.
const Patience = 90 * time.Second

// TempDir returns a new in-memory directory that every user of every namespace can write.
func TempDir(t testing.TB) string {
	t.Helper()
	needSandbox(t)
	dir, err := os.MkdirTemp(scratch, "")
	Check(t, err)
	Check(t, os.Chmod(dir, 0o777))
	t.Cleanup(func() { _ = os.RemoveAll(dir) }) // what is left goes with the sandbox
	return dir
}

// Check ends the test if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually polls until done reports true, and ends the test if it never does.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	if !poll(done) {
		t.Fatalf("waited %v for %s", Patience, what)
	}
}

func poll(done func() bool) bool {
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !done(); pause = min(2*pause, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// Require skips the test if a program is missing, or fails it under CI=true.
func Require(t testing.TB, programs ...string) {
	t.Helper()
	needSandbox(t)
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			missing(t, program)
		}
	}
}

func missing(t testing.TB, what string) {
	t.Helper()
	skipOrFail(t, what+" is missing: `make setup` installs it")
}

// Run runs a command as the host's root and returns its output. A failure ends the test.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	needSandbox(t)
	out, err := output(exec.Command(name, args...))
	Check(t, err)
	return out
}

// output returns what cmd prints on both streams, without the white space around it.
func output(cmd *exec.Cmd) (string, error) {
	cmd.WaitDelay = time.Second // a background child may keep the pipe open
	raw, err := cmd.CombinedOutput()
	out := strings.TrimSpace(string(raw))
	if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return out, fmt.Errorf("%s: %w\n%s", cmd, err, out)
	}
	return out, nil
}

var repository = sync.OnceValues(func() (string, error) {
	goMod, err := output(exec.Command("go", "env", "GOMOD"))
	return filepath.Dir(goMod), err
})

// Repository returns the top directory of the source tree.
func Repository(t testing.TB) string {
	t.Helper()
	dir, err := repository()
	Check(t, err)
	return dir
}

// The copy in bin saves linking again when nothing has changed.
const buildScript = `
mkdir -p bin
exec 9<bin
flock 9
CGO_ENABLED=0 go build -trimpath -buildvcs=false -o bin/fusenfs-under-test ./cmd/fusenfs
install -m 755 bin/fusenfs-under-test "$1"
`

var product = sync.OnceValues(func() (string, error) {
	const path = scratch + "/bin/fusenfs"
	if prebuilt := os.Getenv("FUSENFS_BINARY"); prebuilt != "" {
		_, err := output(exec.Command("install", "-m", "755", prebuilt, path))
		return path, err
	}
	cmd := exec.Command("sh", "-ec", buildScript, "sh", path)
	var err error
	if cmd.Dir, err = repository(); err != nil {
		return "", err
	}
	// go test reuses a result until something that the test has read changes, so list the sources.
	for _, sources := range []string{"cmd", "driver", "fusenfs"} {
		_ = filepath.WalkDir(filepath.Join(cmd.Dir, sources), func(string, fs.DirEntry, error) error { return nil })
	}
	_, err = output(cmd)
	return path, err
})

// Binary builds fusenfs once and returns a path that every user can run.
// FUSENFS_BINARY names one to use instead, such as a build with the race detector.
func Binary(t testing.TB) string {
	t.Helper()
	needSandbox(t)
	path, err := product()
	Check(t, err)
	return path
}

var hostsMu sync.Mutex

// SetHostName makes name resolve to address alone, in the sandbox's private /etc/hosts.
// A running Go program notices within 5 s.
func SetHostName(t testing.TB, name, address string) {
	t.Helper()
	needSandbox(t)
	hostsMu.Lock()
	defer hostsMu.Unlock()
	old, err := os.ReadFile("/etc/hosts")
	Check(t, err)
	hosts := fmt.Appendln(nil, address, name)
	for line := range strings.Lines(string(old)) {
		if !strings.HasSuffix(line, " "+name+"\n") {
			hosts = append(hosts, line...)
		}
	}
	Check(t, os.WriteFile(scratch+"/hosts", hosts, 0o644))
}
