package fusedev

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/state"
)

const (
	rescuerName = "fusenfs-rescuer"
	parentDied  = unix.SIGUSR1
)

// The descriptors of a rescuer.
const (
	rescuerDevice = iota
	rescuerReady
	rescuerLog
	rescuerState
	rescuerSlots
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

// Whatever program has this package can be its own rescuer.
func init() {
	if len(os.Args) != 1 || os.Args[0] != rescuerName {
		return
	}
	if err := rescue(); err != nil {
		fmt.Fprintln(os.Stderr, rescuerName+":", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// rescue waits for the parent to be killed, and then fails requests until its last thread has ended.
func rescue() error {
	const round = 50 * time.Millisecond
	parent, died := os.Getppid(), make(chan os.Signal, 1)
	signal.Notify(died, parentDied)
	signal.Ignore(unix.SIGTERM) // a service manager sends it to every process of a service
	if _, err := unix.Write(rescuerReady, []byte{0}); err != nil {
		return err
	}
	<-died

	saved := os.NewFile(rescuerState, "fusenfs state")
	for time.Sleep(round); os.Getppid() == parent; time.Sleep(round) {
		// Anew each time, since a thread may have been slow to die.
		if err := failTaken(saved); err != nil {
			return err
		}
		failQueued(round)
	}
	return nil
}

func fail(request header) {
	if request.awaitsReply() {
		_, _ = unix.Write(rescuerDevice, errorReply(request.unique(), unix.ENOTCONN)) // it may have had its answer
	}
}

// failTaken answers the requests that the parent had read.
func failTaken(saved *os.File) error {
	store, err := state.Open(saved)
	if err != nil {
		return err
	}
	for record := range store.Records(requestKind) {
		fail(record.Bytes())
	}
	for connection := range store.Records(connectionKind) {
		inSlots, err := readSlots(rescuerSlots, tagOf(connection))
		if err != nil {
			return err
		}
		for _, request := range inSlots {
			fail(request)
		}
	}
	return nil
}

// failQueued answers new requests until there is a pause, or the time is up.
func failQueued(limit time.Duration) {
	const pauseInMilliseconds = 5
	buffer := make([]byte, maxRequest)
	for end := time.Now().Add(limit); time.Now().Before(end); {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: rescuerDevice, Events: unix.POLLIN}}, pauseInMilliseconds); n == 0 {
			return
		}
		if n, err := unix.Read(rescuerDevice, buffer); err == nil {
			fail(buffer[:n])
		}
	}
}
