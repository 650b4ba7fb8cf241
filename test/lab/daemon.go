package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Daemon is a process that runs in the background until it is stopped or its test ends.
type Daemon struct {
	t        testing.TB
	name     string
	cmd      *exec.Cmd
	logPath  string
	preamble int // how much of the log is never worth showing
	exited   chan struct{}
	err      error // valid once exited is closed
}

// Start starts cmd. The end of its output is shown if the test fails, and a Go panic or a
// data race in it fails the test.
func Start(t testing.TB, name string, cmd *exec.Cmd) *Daemon {
	t.Helper()
	d := &Daemon{t: t, name: name, cmd: cmd, logPath: filepath.Join(TempDir(t), "log"), exited: make(chan struct{})}
	log, err := os.OpenFile(d.logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	Check(t, err)
	defer log.Close()
	if cmd.Stdout == nil {
		cmd.Stdout = log
	}
	cmd.Stderr = log
	Check(t, cmd.Start())
	go func() {
		d.err = cmd.Wait()
		close(d.exited)
	}()
	t.Cleanup(d.finish)
	return d
}

func (d *Daemon) finish() {
	fate := "ran until the end of the test"
	if d.Exited() {
		fate = "had ended: " + d.cmd.ProcessState.String()
	}
	// A process that waits on a FUSE mount may die only when a later cleanup ends that mount.
	d.Signal(syscall.SIGKILL)
	d.ExitsWithin(2 * time.Second)
	log := "\n" + d.Log()
	for _, sign := range []string{"\npanic: ", "\nfatal error: ", "\nWARNING: DATA RACE"} {
		if at := strings.Index(log, sign); at >= 0 {
			d.t.Errorf("%s crashed:%s", d.name, log[at:min(len(log), at+4000)])
			return
		}
	}
	if tail := strings.TrimSpace(log[max(d.preamble, len(log)-3000):]); d.t.Failed() && tail != "" {
		d.t.Logf("output of %s, which %s\n%s", d.name, fate, tail)
	}
}

// Pid returns the process id.
func (d *Daemon) Pid() int { return d.cmd.Process.Pid }

// Log returns all that the process has printed.
func (d *Daemon) Log() string {
	log, _ := os.ReadFile(d.logPath) // only missing once the test has ended
	return string(log)
}

// Signal sends a signal, unless the process has exited.
func (d *Daemon) Signal(signal syscall.Signal) { _ = d.cmd.Process.Signal(signal) }

// Exited reports whether the process has ended.
func (d *Daemon) Exited() bool {
	select {
	case <-d.exited:
		return true
	default:
		return false
	}
}

// ExitsWithin waits up to limit for the process to end.
func (d *Daemon) ExitsWithin(limit time.Duration) bool {
	select {
	case <-d.exited:
		return true
	case <-time.After(limit):
		return false
	}
}

// Wait waits for the process to end, and returns an error unless its status was 0.
func (d *Daemon) Wait() error {
	if !d.ExitsWithin(Patience) {
		return fmt.Errorf("%s still runs after %v", d.name, Patience)
	}
	if d.err != nil {
		return fmt.Errorf("%s: %w", d.name, d.err)
	}
	return nil
}

// Stop sends SIGTERM and waits.
func (d *Daemon) Stop() error {
	d.Signal(syscall.SIGTERM)
	return d.Wait()
}

// Kill sends SIGKILL and waits.
func (d *Daemon) Kill() {
	d.t.Helper()
	d.Signal(syscall.SIGKILL)
	if !d.ExitsWithin(Patience) {
		stack, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stack", d.Pid())) // not every kernel has it
		d.t.Errorf("%s outlived SIGKILL by %v, in:\n%s", d.name, Patience, stack)
	}
}

// Await polls until ready reports true. It ends the test if the process exits first.
func (d *Daemon) Await(ready func() bool) {
	d.t.Helper()
	Check(d.t, d.await(ready))
}

// AwaitLog waits until the process has printed text.
func (d *Daemon) AwaitLog(text string) {
	d.t.Helper()
	d.Await(func() bool { return strings.Contains(d.Log(), text) })
}

// awaitPreamble is AwaitLog for a program whose start-up messages explain no failure.
func (d *Daemon) awaitPreamble(text string) {
	d.t.Helper()
	d.AwaitLog(text)
	d.preamble = len(d.Log())
}

// AwaitListening waits until the process accepts connections on a "tcp" or "unix" address.
func (d *Daemon) AwaitListening(network, address string) {
	d.t.Helper()
	d.Await(func() bool { return listening(network, address) })
}

func (d *Daemon) await(ready func() bool) error {
	var ok bool
	poll(func() bool {
		exited := d.Exited()
		ok = ready()
		return ok || exited
	})
	switch {
	case ok:
		return nil
	case d.Exited():
		return fmt.Errorf("%s exited (%v):\n%s", d.name, d.cmd.ProcessState, d.Log())
	default:
		return fmt.Errorf("%s is not ready after %v", d.name, Patience)
	}
}
