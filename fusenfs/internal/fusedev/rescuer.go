package fusedev

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"
	"syscall"
)

// rescuer is a child process that stands by for a process with no holder. Killed while
// it waits for pages, that process would keep the device open, and so wait for ever for
// its own answers. The child then fails every request: see rescue.
type rescuer struct {
	start   sync.Once
	process *os.Process
	running sync.WaitGroup
}

func (c *Conn) startRescuer(device int) error {
	ready, childsEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = ready.Close() }()
	attributes := &syscall.ProcAttr{
		Dir: "/",
		Files: []uintptr{
			rescuerDevice: uintptr(device), rescuerReady: childsEnd.Fd(), rescuerLog: os.Stderr.Fd(),
			rescuerState: c.config.State.File().Fd(), rescuerSlots: uintptr(c.readers.slots.fd),
		},
		// A signal to the whole process group must not reach it.
		Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: parentDied},
	}
	r, started := &c.rescuer, make(chan error)
	r.running.Go(func() {
		// Pdeathsig comes when this thread ends, so it must be one that does nothing else.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		pid, err := syscall.ForkExec("/proc/self/exe", []string{rescuerName}, attributes)
		if err == nil {
			r.process, err = os.FindProcess(pid)
		}
		_ = childsEnd.Close()
		if started <- err; err == nil {
			_, _ = r.process.Wait()
		}
	})
	if err = <-started; err == nil {
		_, err = io.ReadFull(ready, make([]byte, 1))
	}
	if err != nil {
		return fmt.Errorf("run /proc/self/exe: %w", err)
	}
	return nil
}

// dismiss returns once no child has the device, or ever will.
func (r *rescuer) dismiss() {
	r.start.Do(func() {})
	if r.process != nil {
		_ = r.process.Kill() // it may have ended
	}
	r.running.Wait()
}
