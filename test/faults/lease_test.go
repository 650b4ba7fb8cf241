package faults_test

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func TestIdlePastTheLease(t *testing.T) {
	on(t, version4, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		f := newFile(t, s.mount(""), "file", nil)
		lab.Check(t, f.Flock(unix.LOCK_EX))
		time.Sleep(2 * lease)
		rival := s.mountDirect().Process(t).Open(t, "file", os.O_RDWR)
		lab.ExpectError(t, "a rival's lock", rival.Flock(unix.LOCK_EX|unix.LOCK_NB), unix.EAGAIN)
		lab.Check(t, f.Write([]byte("awake")))
		lab.Check(t, f.Close())
		lab.ExpectData(t, "the file on the server", s.stored("file"), []byte("awake"))
	})
}

// takeOver waits for the lease of a node that is cut off to run out, and writes under its lock.
func takeOver(t *testing.T, s *server, data []byte) {
	t.Helper()
	rival := s.mountDirect().Process(t).Open(t, "file", os.O_RDWR)
	lab.Check(t, finishes(t, func() error { return rival.Lock(unix.F_SETLKW, unix.F_WRLCK, 0, 0) }))
	lab.Check(t, rival.WriteAt(data, 0))
	lab.Check(t, rival.Close())
}

func TestExpiredLeaseFailsOnlyLockedFiles(t *testing.T) {
	on(t, version4, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m := s.mount("")
		locked, plain := newFile(t, m, "file", lab.Data(1, 5000)), newFile(t, m, "plain", nil)
		lab.Check(t, locked.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
		locked.ExpectAt(t, lab.Data(1, 5000), 0) // now cached
		s.proxy.BlackHole()
		writes := []*lab.Pending{
			lab.Go(func() error { return locked.WriteAt(lab.Data(2, 5000), 0) }),
			lab.Go(func() error { return plain.Write([]byte("plain")) }),
		}
		takeOver(t, s, lab.Data(3, 5000))
		s.proxy.Heal()

		lab.ExpectError(t, "the write in the outage", writes[0].Wait(t), nil, unix.EIO)
		lab.Check(t, writes[1].Wait(t))
		lab.Check(t, finishes(t, plain.Sync))
		lab.ExpectData(t, "the file with no lock", s.stored("plain"), []byte("plain"))
		expectFenced(t, locked)
		lab.ExpectData(t, "the rival's data", s.stored("file"), lab.Data(3, 5000))

		again := m.Process(t).Open(t, "file", os.O_RDWR)
		lab.Check(t, again.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
		again.ExpectAt(t, lab.Data(3, 5000), 0)
		lab.Check(t, again.WriteAt(lab.Data(4, 5000), 0))
		lab.Check(t, again.Close())
		lab.ExpectData(t, "data through a new descriptor", s.stored("file"), lab.Data(4, 5000))
	})
}

// The changed verifier asks for the writes again, and the lost lock forbids it.
func TestLostWritesUnderLostLockAreNotSentAgain(t *testing.T) {
	on(t, local, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		f := newFile(t, s.mount(""), "file", nil)
		lab.Check(t, f.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
		syncing := s.stallCommit(f, lab.Data(1, fileSize))
		s.crash()
		takeOver(t, s, lab.Data(2, fileSize))
		s.proxy.Heal()

		lab.ExpectError(t, "the fsync in the outage", syncing.Wait(t), unix.EIO)
		expectFenced(t, f)
		lab.ExpectData(t, "the rival's data", s.stored("file"), lab.Data(2, fileSize))
	})
}

// expectFenced checks a descriptor that has lost its lock, and closes it.
func expectFenced(t *testing.T, f lab.File) {
	t.Helper()
	lab.ExpectError(t, "fsync", finishes(t, f.Sync), unix.EIO)
	lab.ExpectError(t, "write", f.WriteAt([]byte("late"), 0), unix.EIO)
	_, err := f.ReadAt(100, 0)
	lab.ExpectError(t, "read", err, unix.EIO)
	lab.ExpectError(t, "ftruncate", f.Truncate(0), unix.EIO)
	lab.ExpectError(t, "close", f.Close(), nil, unix.EIO)
}
