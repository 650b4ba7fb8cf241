package faults_test

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

var closeDuplicate = lab.NewFunc(func(fd int) (lab.None, error) {
	duplicate, err := unix.Dup(fd)
	if err != nil {
		return lab.None{}, err
	}
	return lab.None{}, unix.Close(duplicate)
})

// A forked child closes its copy of every descriptor at exec, and nobody sees the result.
func TestFsyncReportsWhatADuplicatesCloseFound(t *testing.T) {
	on(t, []kind{builtin42}, lab.GaneshaConfig{DiskSize: 24 << 20}, func(t *testing.T, s *server) {
		p := s.mount("").Process(t)
		f := p.Open(t, "file", os.O_RDWR|os.O_CREATE)
		lab.Check(t, f.Sync())
		lab.Run(t, "sh", "-c", `cat /dev/zero >"$0"; sync "$0"`, s.disk.Dir+"/filler")
		lab.Check(t, f.Write(lab.Data(1, 500<<10)))
		_, err := closeDuplicate.Call(p, f.FD)
		lab.ExpectError(t, "the duplicate's close", err, unix.ENOSPC)
		lab.ExpectError(t, "fsync", f.Sync(), unix.ENOSPC)
	})
}

// The truncate first commits the write, and only that finds the lock gone.
func TestTruncateThatWaitedWhileTheLockWasLost(t *testing.T) {
	on(t, []kind{builtin42}, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		f := newFile(t, s.mount("actimeo=60"), "file", nil)
		lab.Check(t, f.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
		s.proxy.BlackHoleAtCall(func(call lab.Call) bool { return call.Name == "WRITE" })
		truncating := lab.Go(func() error { return errors.Join(f.WriteAt(lab.Data(1, 5000), 0), f.Truncate(10)) })
		takeOver(t, s, lab.Data(2, 5000))
		s.proxy.Heal()
		lab.ExpectError(t, "ftruncate", truncating.Wait(t), unix.EIO)
		lab.ExpectData(t, "the rival's data", s.stored("file"), lab.Data(2, 5000))
	})
}

var closeManyLocked = lab.NewFunc(func(count int) (lab.None, error) {
	var files []*os.File
	for range count {
		f, err := os.Open("file")
		if err == nil {
			err = unix.Flock(int(f.Fd()), unix.LOCK_SH)
		}
		if err != nil {
			return lab.None{}, err
		}
		files = append(files, f)
	}
	user, err := os.OpenFile("file", os.O_RDWR, 0)
	if err != nil {
		return lab.None{}, err
	}
	var closed atomic.Bool
	ended := make(chan error)
	repeat := func(call func([]byte, int64) (int, error), offset int64) {
		var err error
		for page := make([]byte, 4096); err == nil && !closed.Load(); time.Sleep(time.Millisecond) {
			_, err = call(page, offset)
		}
		ended <- err
	}
	go repeat(user.ReadAt, 0)
	go repeat(user.WriteAt, 1<<20)
	for _, f := range files {
		err = errors.Join(err, f.Close())
	}
	err = errors.Join(err, unix.Flock(int(user.Fd()), unix.LOCK_EX))
	closed.Store(true)
	return lab.None{}, errors.Join(err, <-ended, <-ended, user.Close())
})

// RELEASE and the READ of a page share the kernel's limit on background requests.
func TestManyLockedDescriptorsCloseBesideIO(t *testing.T) {
	on(t, []kind{builtin42}, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m := s.mount("")
		lab.Check(t, newFile(t, m, "file", lab.Data(1, 4096)).Close())
		s.proxy.SetDelay(10 * time.Millisecond)
		p := m.Process(t)
		lab.Check(t, finishes(t, func() error {
			_, err := closeManyLocked.Call(p, 100)
			return err
		}))
	})
}

var appendAndLink = lab.NewFunc(func(count int) (lab.None, error) {
	f, err := os.OpenFile("log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	for i := 0; i < count && err == nil; i++ {
		_, err = f.Write([]byte{'x'})
		flushed := make(chan error)
		go func() {
			duplicate, err := unix.Dup(int(f.Fd()))
			flushed <- errors.Join(err, unix.Close(duplicate))
		}()
		time.Sleep(time.Duration(i%5) * 20 * time.Microsecond)
		err = errors.Join(err, os.Link("log", fmt.Sprint("link", i)), <-flushed)
	}
	return lab.None{}, errors.Join(err, f.Close())
})

// The reply to LINK has a size, which may be older than that of a WRITE answered before it.
func TestLinkBesideABufferedAppend(t *testing.T) {
	on(t, version4, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		const appends = 1000
		_, err := appendAndLink.Call(s.mountDirect().Process(t), appends)
		lab.Check(t, err)
		if size := len(s.stored("log")); size != appends {
			t.Errorf("%d appends of a byte left %d bytes", appends, size)
		}
	})
}

// A successor knows no attributes, and the kernel, which does, asks for none.
func TestNativeAccessAfterARestart(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{NoNLM: true})
	m := lab.NewNamespace(t).MountHeld(t, g.Source(lab.RootSquash), "vers=4.1,ownership=native,actimeo=60")
	m.As(1000, 1000).Sh(t, "echo text >private; chmod 600 private")
	m.Expect(t, "cat private; stat private >/dev/null", "text")
	m.KillAndResume()
	m.Expect(t, "cat private", "text")
}
