package faults_test

import (
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// callUnderSignals makes one system call, and does not repeat it after EINTR.
var callUnderSignals = lab.NewFunc(func(call string) (lab.None, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, done := unix.Gettid(), make(chan struct{})
	defer close(done)
	go func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
				_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			}
		}
	}()
	var err error
	switch call {
	case "mkdir":
		err = unix.Mkdir("dir/new", 0o755)
	case "open":
		_, err = unix.Open("file", unix.O_RDONLY, 0)
	case "statfs":
		err = unix.Statfs(".", &unix.Statfs_t{})
	}
	return lab.None{}, err
})

func TestHarmlessSignalsDoNotEndAWait(t *testing.T) {
	on(t, ganesha, lab.GaneshaConfig{Lease: time.Minute}, func(t *testing.T, s *server) {
		m := s.mount("")
		m.Sh(t, "mkdir dir; touch file")
		caller := m.Process(t)
		s.proxy.BlackHole()
		var calls []*lab.Pending
		for _, call := range []string{"mkdir", "open", "statfs"} {
			calls = append(calls, lab.Go(func() error {
				_, err := callUnderSignals.Call(caller, call)
				return err
			}))
		}
		m.Plugin.AwaitLog("the server is not answering")
		calls[0].ExpectBlocked(t, time.Second)
		s.proxy.Heal()
		for _, call := range calls {
			lab.Check(t, call.Wait(t))
		}
	})
}

// The server runs each change, and its reply is lost.
func TestCallerOfAChangeThatWasSentCanBeKilled(t *testing.T) {
	on(t, ganesha, lab.GaneshaConfig{Lease: time.Minute}, func(t *testing.T, s *server) {
		m := s.mount("")
		m.Sh(t, "install -d -m 777 dir; install -o 1234 /dev/null dir/old")
		for _, c := range []struct{ v3, v4, program, check, want string }{
			{"CREATE", "OPEN", "exec 3>dir/file", "stat -c %u dir/file", "1234"},
			{"MKDIR", "CREATE", "exec mkdir dir/dir", "stat -c %u dir/dir", "1234"},
			{"RENAME", "RENAME", "exec mv dir/old dir/new", "ls dir", "dir\nfile\nnew"},
		} {
			s.proxy.BlackHoleAtReply(func(call lab.Call) bool {
				return call.Name == c.v4 && s.version != "3" || call.Name == c.v3 && s.version == "3"
			})
			caller := lab.Start(t, c.program, m.As(1234, 1234).Command("bash", "-c", c.program))
			caller.Await(s.proxy.IsBlackHole)
			if caller.Signal(syscall.SIGKILL); !caller.ExitsWithin(30 * time.Second) {
				t.Errorf("%q outlived SIGKILL", c.program)
			}
			s.proxy.Heal()
			other := s.mountDirect()
			lab.Eventually(t, "the result of "+c.program, func() bool {
				got, _ := other.Try(c.check)
				return got == c.want
			})
		}
	})
}

var exitWithoutClosing = lab.NewFunc(func(lab.None) (lab.None, error) {
	os.Exit(0)
	return lab.None{}, nil
})

// No signal reaches a process that is exiting, so it cannot be left to wait for ever.
func TestExitingWriterEndsInAnOutageAndLosesNothing(t *testing.T) {
	on(t, []kind{ganesha41}, lab.GaneshaConfig{Lease: time.Minute}, func(t *testing.T, s *server) {
		m := s.mount("")
		writer := m.Process(t)
		var files []lab.File
		for _, name := range []string{"a", "b", "c", "d", "e", "f", "g", "h", "i", "j"} {
			files = append(files, writer.Open(t, name, os.O_WRONLY|os.O_CREATE))
		}
		s.proxy.BlackHole()
		for _, file := range files {
			lab.Check(t, file.Write([]byte("text")))
		}
		go func() { _, _ = exitWithoutClosing.Call(writer, lab.None{}) }()
		if !writer.ExitsWithin(time.Minute) {
			t.Error("the writer is still exiting")
		}
		s.proxy.Heal()
		m.Remount()
		m.Expect(t, "cat a j", "texttext")
	})
}
