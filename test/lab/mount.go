package lab

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Mount is a running `fusenfs mount`. Its embedded User is the namespace's root, in the mount.
// The test's own process cannot reach the files: use Sh or a Process.
type Mount struct {
	User
	Dir             string
	Source, Options string   // read again by Remount and Resume
	Flags           []string // further arguments, likewise
	Plugin          *Daemon  // the process that serves the mount
	Holder          *Daemon  // nil without a holder
	HolderSocket    string

	t testing.TB
}

// Mount mounts source on a new directory. flags are further arguments of `fusenfs mount`.
func (ns *Namespace) Mount(t testing.TB, source, options string, flags ...string) *Mount {
	t.Helper()
	m, err := ns.TryMount(t, source, options, flags...)
	Check(t, err)
	return m
}

// TryMount is Mount for one that may fail. The error holds what the command printed.
func (ns *Namespace) TryMount(t testing.TB, source, options string, flags ...string) (*Mount, error) {
	t.Helper()
	m := ns.newMount(t, source, options, flags)
	return m, m.mount()
}

// MountHeld is Mount with a holder of its own, so that Plugin can be killed and resumed.
func (ns *Namespace) MountHeld(t testing.TB, source, options string, flags ...string) *Mount {
	t.Helper()
	m := ns.newMount(t, source, options, flags)
	m.HolderSocket = filepath.Join(TempDir(t), "holder.sock")
	m.StartHolder()
	Check(t, m.mount())
	return m
}

func (ns *Namespace) newMount(t testing.TB, source, options string, flags []string) *Mount {
	dir := TempDir(t)
	return &Mount{t: t, User: ns.In(dir), Dir: dir, Source: source, Options: options, Flags: flags}
}

func (m *Mount) mount() error {
	m.Resume()
	plugin := m.Plugin
	m.t.Cleanup(func() {
		if !m.ns.Mounted(m.Dir) {
			return
		}
		// Leaving in good order gives the server its locks and client id back.
		_ = m.ns.Command("umount", "--no-canonicalize", "--lazy", m.Dir).Run()
		plugin.ExitsWithin(2 * time.Second)
	})
	// The mount table shows it earlier, before the holder has it.
	return plugin.await(func() bool { return strings.Contains(plugin.Log(), "mounted") && m.ns.Mounted(m.Dir) })
}

// Path joins elements to the mount point.
func (m *Mount) Path(elements ...string) string {
	return filepath.Join(m.Dir, filepath.Join(elements...))
}

// StartHolder starts the holder again, after the test has ended it.
func (m *Mount) StartHolder() {
	m.t.Helper()
	m.Holder = m.ns.StartFusenfs(m.t, "hold", "--socket", m.HolderSocket)
	m.Holder.AwaitListening("unix", m.HolderSocket)
}

// Resume starts the mount command again, after the test has ended Plugin. It does not wait.
func (m *Mount) Resume() {
	m.t.Helper()
	args := append([]string{"mount"}, m.Flags...)
	if m.Options != "" {
		args = append(args, "-o", m.Options)
	}
	if m.HolderSocket != "" {
		args = append(args, "--holder", m.HolderSocket)
	}
	m.Plugin = m.ns.StartFusenfs(m.t, append(args, m.Source, m.Dir)...)
}

// KillAndResume ends Plugin with SIGKILL and starts its successor.
func (m *Mount) KillAndResume() {
	m.t.Helper()
	m.Plugin.Kill()
	m.Resume()
}

// Unmount unmounts and expects Plugin to exit with status 0. No Process may be using the mount.
func (m *Mount) Unmount() {
	m.t.Helper()
	m.ns.Sh(m.t, `umount --no-canonicalize "$1"`, m.Dir)
	if err := m.Plugin.Wait(); err != nil {
		m.Plugin.Signal(syscall.SIGQUIT) // its goroutines go to the log
		m.Plugin.ExitsWithin(time.Second)
		m.t.Fatal(err)
	}
}

// Remount unmounts and mounts again in a new process, so that nothing is cached.
func (m *Mount) Remount() {
	m.t.Helper()
	m.Unmount()
	Check(m.t, m.mount())
}
