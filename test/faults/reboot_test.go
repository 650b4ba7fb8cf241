package faults_test

import (
	"bytes"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// stallCommit overwrites f, and returns its fsync once a black hole has swallowed the COMMIT.
func (s *server) stallCommit(f lab.File, data []byte) *lab.Pending {
	s.t.Helper()
	s.proxy.BlackHoleAtCall(func(c lab.Call) bool { return c.Name == "COMMIT" })
	syncing := lab.Go(func() error {
		if err := f.WriteAt(data, 0); err != nil {
			return err
		}
		return f.Sync()
	})
	lab.Eventually(s.t, "the COMMIT", s.proxy.IsBlackHole)
	return syncing
}

func (s *server) expectLost(data []byte) {
	s.t.Helper()
	if bytes.Equal(s.stored("file"), data) {
		s.t.Fatal("the crash lost nothing, so it tests nothing")
	}
}

// crashDuringSync crashes the server between the writes of data and their commit.
func (s *server) crashDuringSync(f lab.File, data []byte) error {
	s.t.Helper()
	syncing := s.stallCommit(f, data)
	s.crash()
	s.expectLost(data)
	s.proxy.Heal()
	return syncing.Wait(s.t)
}

const fileSize = 4<<20 + 777

func TestLostWritesAreSentAgain(t *testing.T) {
	on(t, local, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		f := newFile(t, s.mount(""), "file", lab.Data(1, fileSize/2))
		lab.Check(t, s.crashDuringSync(f, lab.Data(2, fileSize)))
		s.crash() // what fsync acknowledged is stable
		lab.ExpectData(t, "the file on the server", s.stored("file"), lab.Data(2, fileSize))
	})
}

func TestCloseAndChownAreStable(t *testing.T) {
	on(t, local, lab.GaneshaConfig{Graceless: true}, func(t *testing.T, s *server) {
		m := s.mount("")
		m.Sh(t, "install -d -o 7 -g 8 dir; touch old; chown 3:4 old; chmod 604 old")
		m.As(7, 8).Sh(t, "echo text >dir/file; ln -s file dir/link")
		s.crash()
		m.Remount()
		m.Expect(t, "cat dir/link; stat -c '%u:%g %a' old dir dir/file dir/link", "text\n3:4 604\n7:8 755\n7:8 644\n7:8 777")
	})
}

func TestOpenFilesOutliveRebootWithoutGrace(t *testing.T) {
	on(t, []kind{ganesha3, ganesha41}, lab.GaneshaConfig{Graceless: true}, func(t *testing.T, s *server) {
		f := newFile(t, s.mount(""), "file", nil)
		for round := range byte(3) {
			lab.Check(t, s.crashDuringSync(f, lab.Data(round, fileSize)))
			lab.ExpectData(t, "the file on the server", s.stored("file"), lab.Data(round, fileSize))
		}
	})
}

// The holder of the lock makes no call after the crash: its mount must notice by itself.
func TestLocksAreReclaimed(t *testing.T) {
	on(t, local, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m := s.mount("")
		ranged, whole := newFile(t, m, "ranged", nil), newFile(t, m, "whole", nil)
		lab.Check(t, ranged.Lock(unix.F_SETLK, unix.F_WRLCK, 10, 10))
		lab.Check(t, whole.Flock(unix.LOCK_EX))
		s.crash()

		other := s.mountDirect().Process(t)
		rival := other.Open(t, "ranged", os.O_RDWR)
		lab.Check(t, finishes(t, func() error { return rival.Lock(unix.F_SETLKW, unix.F_WRLCK, 0, 10) }))
		lab.ExpectError(t, "the reclaimed range", rival.Lock(unix.F_SETLK, unix.F_WRLCK, 19, 1), unix.EAGAIN)
		err := other.Open(t, "whole", os.O_RDWR).Flock(unix.LOCK_SH | unix.LOCK_NB)
		lab.ExpectError(t, "the reclaimed flock", err, unix.EAGAIN)

		lab.Check(t, ranged.WriteAt([]byte("still mine"), 10))
		lab.Check(t, ranged.Lock(unix.F_SETLK, unix.F_UNLCK, 0, 0))
		lab.Check(t, rival.Lock(unix.F_SETLK, unix.F_WRLCK, 10, 10))
		rival.ExpectAt(t, []byte("still mine"), 10)
	})
}
