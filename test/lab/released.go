package lab

import (
	"os"
	"os/exec"
	"sync"
	"testing"
)

const releasedProgram = "/var/cache/fusenfs/released/bin/fusenfs"

var released = sync.OnceValues(func() (string, error) {
	const path = scratch + "/bin/fusenfs-released"
	_, err := output(exec.Command("install", "-m", "755", releasedProgram, path))
	return path, err
})

// ReleasedBinary returns the last release's fusenfs, at a path that every user can run.
// If that was not built, it skips the test, or fails it under CI=true.
func ReleasedBinary(t testing.TB) string {
	t.Helper()
	needSandbox(t)
	if _, err := os.Stat(releasedProgram); err != nil {
		skipOrFail(t, "the last release is missing: `make released` builds it")
	}
	path, err := released()
	Check(t, err)
	return path
}

// Released returns the same node, with the last release for its mounts and subcommands.
func (ns *Namespace) Released(t testing.TB) *Namespace {
	t.Helper()
	return ns.running(ReleasedBinary(t))
}

// Upgrade has the plugins and holders that m starts from now on run Binary.
func (m *Mount) Upgrade() { m.ns = m.ns.running("") }

func (ns *Namespace) running(binary string) *Namespace {
	same := *ns
	same.ns, same.binary = &same, binary
	return &same
}

func (ns *Namespace) fusenfs(t testing.TB) string {
	t.Helper()
	if ns.binary != "" {
		return ns.binary
	}
	return Binary(t)
}
