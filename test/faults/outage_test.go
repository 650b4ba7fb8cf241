package faults_test

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

var ganesha = []kind{ganesha3, ganesha41}

func TestSoftMountGivesUp(t *testing.T) {
	on(t, ganesha, lab.GaneshaConfig{Lease: time.Minute}, func(t *testing.T, s *server) {
		s.mountDirect().Sh(t, "echo text >file")
		m := s.mount("soft,timeo=15,retrans=1")
		p := m.Process(t)
		reading, writing := p.Open(t, "file", os.O_RDONLY|unix.O_DIRECT), newFile(t, m, "written", nil)
		s.proxy.BlackHole()
		read := lab.Go(func() error {
			_, err := reading.ReadAt(100, 0)
			return err
		})
		synced := lab.Go(func() error {
			if err := writing.Write([]byte("doomed")); err != nil {
				return err
			}
			return writing.Sync()
		})
		read.ExpectBlocked(t, time.Second)
		lab.ExpectError(t, "read", read.Wait(t), unix.EIO)
		lab.ExpectError(t, "fsync", synced.Wait(t), unix.EIO)

		s.proxy.Heal()
		lab.Eventually(t, "the mount to work again", func() bool {
			got, _ := m.Try("cat file")
			return got == "text"
		})
	})
}

func TestHardMountWaitsWithoutSpinning(t *testing.T) {
	on(t, ganesha, lab.GaneshaConfig{Graceless: true}, func(t *testing.T, s *server) {
		m := s.mount("timeo=5,retrans=1")
		s.kill()
		before, began := s.proxy.Connections(), time.Now()
		making := lab.Go(func() error {
			_, err := m.Try("mkdir dir")
			return err
		})
		making.ExpectBlocked(t, 5*time.Second)
		if tries, seconds := s.proxy.Connections()-before, time.Since(began).Seconds(); float64(tries) > 10*seconds {
			t.Errorf("%d connections in %.0f s", tries, seconds)
		}
		s.start()
		lab.Check(t, making.Wait(t))
	})
}

// blockReaders starts programs that each wait for the server in another call.
func blockReaders(t *testing.T, s *server) (*lab.Mount, []*lab.Daemon) {
	s.mountDirect().Sh(t, "mkdir dir; head -c 4M /dev/zero >file")
	m := s.mount("")
	var readers []*lab.Daemon
	for _, program := range []string{"cat <&3", "dd iflag=direct <&3", "cat file", "ls dir", "stat missing", "stat -f ."} {
		cmd := m.Command("bash", "-ec", "exec 3<file; echo open >&2; read -r; exec >/dev/null "+program)
		proceed, err := cmd.StdinPipe()
		lab.Check(t, err)
		reader := lab.Start(t, program, cmd)
		reader.AwaitLog("open")
		readers = append(readers, reader)
		defer func() { _, _ = proceed.Write([]byte("\n")) }() // a reader that died is found out below
	}
	s.proxy.BlackHole()
	return m, readers
}

func expectBlocked(t *testing.T, readers []*lab.Daemon) {
	t.Helper()
	time.Sleep(time.Second)
	for i, reader := range readers {
		if reader.Exited() {
			t.Fatalf("reader %d is not blocked: %v", i, reader.Wait())
		}
	}
}

func TestBlockedReadersCanBeKilled(t *testing.T) {
	on(t, ganesha, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m, readers := blockReaders(t, s)
		expectBlocked(t, readers)
		for _, reader := range readers {
			reader.Kill()
		}
		s.proxy.Heal()
		m.Expect(t, "wc -c <file; cmp -n 4M file /dev/zero", "4194304")
	})
}

func TestStoppingReleasesBlockedCalls(t *testing.T) {
	on(t, ganesha, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m, readers := blockReaders(t, s)
		expectBlocked(t, readers)
		m.Plugin.Signal(syscall.SIGTERM)
		if !m.Plugin.ExitsWithin(30 * time.Second) {
			t.Fatal("the mount still runs 30 s after SIGTERM")
		}
		for i, reader := range readers {
			if reader.Wait() == nil || !reader.Exited() {
				t.Errorf("reader %d did not fail", i)
			}
		}
	})
}

func TestUnsavedDataIsReported(t *testing.T) {
	on(t, ganesha, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m := s.mount("")
		syncing := s.stallCommit(newFile(t, m, "file", nil), lab.Data(1, fileSize))
		err := m.Plugin.Stop()
		if log := m.Plugin.Log(); err == nil || !strings.Contains(log, "not saved") {
			t.Errorf("the mount ended with %v; want a failure, and the unsaved data in its log", err)
		}
		lab.ExpectError(t, "fsync", syncing.Wait(t), unix.EIO, unix.ENOTCONN, unix.ECONNABORTED)
	})
}
