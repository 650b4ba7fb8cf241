package lab

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// BuiltinUID is the host user, with no capability, that runs `fusenfs serve`.
const BuiltinUID = 4242

// BuiltinConfig is the built-in server's settings. The zero value suits most tests.
type BuiltinConfig struct {
	DiskSize int64    // 8 GiB by default
	Flags    []string // further arguments of `fusenfs serve`
}

// Builtin is `fusenfs serve` on a loopback address of its own. Its one export is "/".
type Builtin struct {
	Endpoint
	Dir    string // the exported directory
	Disk   *Disk
	Daemon *Daemon
	Config BuiltinConfig // read again by Start

	t testing.TB
}

// StartBuiltin starts the built-in server on a new disk.
func StartBuiltin(t testing.TB, config BuiltinConfig) *Builtin {
	t.Helper()
	b := &Builtin{t: t, Endpoint: NewLoopback(t), Config: config, Disk: NewDisk(t, cmp.Or(config.DiskSize, defaultDiskSize))}
	b.Dir = filepath.Join(b.Disk.Dir, "export")
	Check(t, os.Mkdir(b.Dir, 0o755))
	Check(t, os.Chown(b.Dir, BuiltinUID, BuiltinUID))
	b.Start()
	return b
}

// Start starts a server that was stopped or killed.
func (b *Builtin) Start() {
	b.t.Helper()
	args := append([]string{"serve", "--listen", b.Address(NFSPort)}, b.Config.Flags...)
	cmd := exec.Command(Binary(b.t), append(args, b.Dir)...)
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: BuiltinUID, Gid: BuiltinUID}}
	b.Daemon = Start(b.t, "fusenfs serve", cmd)
	b.Daemon.AwaitListening("tcp", b.Address(NFSPort))
}

// Kill ends the server with SIGKILL. What it wrote stays in the page cache.
func (b *Builtin) Kill() { b.Daemon.Kill() }

// Restart kills the server and starts it again. No data is lost.
func (b *Builtin) Restart() {
	b.t.Helper()
	b.Kill()
	b.Start()
}

// Crash kills the server, loses every write that was not committed, and starts it again.
func (b *Builtin) Crash() {
	b.t.Helper()
	b.Kill()
	b.Disk.PowerCut()
	b.Start()
}
