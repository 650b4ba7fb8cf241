package posix_test

import (
	"os"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// lockKind hides which system call takes a lock on the whole file.
type lockKind func(f lab.File, kind int16, wait bool) error

func fcntlLocks(try, block int) lockKind {
	return func(f lab.File, kind int16, wait bool) error {
		if wait {
			return f.Lock(block, kind, 0, 0)
		}
		return f.Lock(try, kind, 0, 0)
	}
}

func flockLocks(f lab.File, kind int16, wait bool) error {
	how := map[int16]int{unix.F_RDLCK: unix.LOCK_SH, unix.F_WRLCK: unix.LOCK_EX, unix.F_UNLCK: unix.LOCK_UN}[kind]
	if !wait {
		how |= unix.LOCK_NB
	}
	return f.Flock(how)
}

var lockKinds = map[string]lockKind{
	"fcntl": fcntlLocks(unix.F_SETLK, unix.F_SETLKW),
	"ofd":   fcntlLocks(unix.F_OFD_SETLK, unix.F_OFD_SETLKW),
	"flock": flockLocks,
}

const moment = 200 * time.Millisecond

// eachLockKind gives test two users, once on one node and once on two, and a file's name.
func eachLockKind(t *testing.T, v volume, test func(t *testing.T, lock lockKind, a, b lab.User, name string)) {
	here, there := v.mount(), v.mountWith("lookupcache=positive")
	for kind, lock := range lockKinds {
		for where, other := range map[string]*lab.Mount{"one-node": here, "two-nodes": there} {
			t.Run(kind+"-"+where, func(t *testing.T) {
				here.Sh(t, `touch "$1"`, kind+where)
				test(t, lock, here.User, other.User, kind+where)
			})
		}
	}
}

func TestLocksExclude(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		eachLockKind(t, v, func(t *testing.T, lock lockKind, userA, userB lab.User, name string) {
			a, b := userA.Process(t).Open(t, name, os.O_RDWR), userB.Process(t).Open(t, name, os.O_RDWR)
			lab.Check(t, lock(a, unix.F_WRLCK, false))
			lab.ExpectError(t, "exclusive against exclusive", lock(b, unix.F_WRLCK, false), unix.EAGAIN)
			lab.ExpectError(t, "shared against exclusive", lock(b, unix.F_RDLCK, false), unix.EAGAIN)
			lab.Check(t, lock(a, unix.F_RDLCK, false))
			lab.Check(t, lock(b, unix.F_RDLCK, false))
			lab.Check(t, lock(a, unix.F_UNLCK, false))
			lab.ExpectError(t, "exclusive against shared", lock(a, unix.F_WRLCK, false), unix.EAGAIN)

			waiting := lab.Go(func() error { return lock(a, unix.F_WRLCK, true) })
			waiting.ExpectBlocked(t, moment)
			lab.Check(t, b.Close())
			lab.Check(t, waiting.Wait(t))
		})
	})
}

func TestLocksGoWithTheirOwner(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		eachLockKind(t, v, func(t *testing.T, lock lockKind, userA, userB lab.User, name string) {
			holder, waiter := userA.Process(t), userB.Process(t)
			lab.Check(t, lock(holder.Open(t, name, os.O_RDWR), unix.F_WRLCK, false))
			f := waiter.Open(t, name, os.O_RDWR)
			lab.Go(func() error { return lock(f, unix.F_WRLCK, true) }).ExpectBlocked(t, moment)
			waiter.Kill() // its wait must end, and must not win the lock later
			holder.Kill()
			last := userB.Process(t).Open(t, name, os.O_RDWR)
			lab.Check(t, lab.Go(func() error { return lock(last, unix.F_WRLCK, true) }).Wait(t))
		})
	})
}

func TestLockWaitCanBeInterrupted(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		f := v.mount().Process(t).Open(t, "file", os.O_RDWR|os.O_CREATE)
		lab.Check(t, f.Flock(unix.LOCK_EX))
		// flock(1) gives up when its timer's signal makes the call fail with EINTR.
		v.mount().Expect(t, "flock --timeout 0.3 --conflict-exit-code 42 file true || echo $?", "42")
	})
}

func TestByteRanges(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		p := v.mount().Process(t)
		a := p.Open(t, "file", os.O_RDWR|os.O_CREATE)
		b := v.mount().Process(t).Open(t, "file", os.O_RDWR)
		lab.Check(t, a.Lock(unix.F_SETLK, unix.F_WRLCK, 100, 100))
		lab.Check(t, a.Lock(unix.F_SETLK, unix.F_UNLCK, 140, 20))
		lab.Check(t, a.Lock(unix.F_SETLK, unix.F_RDLCK, 1<<40, 0))
		for start, want := range map[int64]error{
			99: nil, 100: unix.EAGAIN, 139: unix.EAGAIN, 140: nil, 159: nil, 160: unix.EAGAIN, 199: unix.EAGAIN, 200: nil,
			1<<40 - 1: nil, 1 << 62: unix.EAGAIN,
		} {
			lab.ExpectError(t, "byte "+strconv.FormatInt(start, 10), b.Lock(unix.F_SETLK, unix.F_WRLCK, start, 1), want)
		}
		conflict, err := b.Conflict(unix.F_RDLCK, 150, 20)
		lab.Check(t, err)
		if conflict.Type != unix.F_WRLCK || conflict.Start != 160 || conflict.Len != 40 {
			t.Errorf("F_GETLK found %+v, want a write lock of 40 bytes from 160", conflict)
		}

		// POSIX: closing any descriptor of a file drops all of the process's locks on it.
		lab.Check(t, p.Open(t, "file", os.O_RDONLY).Close())
		lab.Check(t, b.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
	})
}

func TestDescriptionLocksOutlastOtherCloses(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		p, other := v.mount().Process(t), v.mountWith("lookupcache=positive").Process(t)
		for _, kind := range []string{"ofd", "flock"} {
			lock := lockKinds[kind]
			lab.Check(t, lock(p.Open(t, kind, os.O_RDWR|os.O_CREATE), unix.F_WRLCK, false))
			second := p.Open(t, kind, os.O_RDWR)
			lab.ExpectError(t, kind+" in the same process", lock(second, unix.F_WRLCK, false), unix.EAGAIN)
			lab.Check(t, second.Close())
			lab.ExpectError(t, kind+" on another node", lock(other.Open(t, kind, os.O_RDWR), unix.F_WRLCK, false), unix.EAGAIN)
		}
	})
}

// Taking a lock refreshes the caches and releasing it flushes them, with no close or open.
func TestLocksCarryData(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		here, there := v.mountWith(longCache), v.mountWith(longCache)
		for kind, lock := range lockKinds {
			files := []lab.File{
				here.Process(t).Open(t, kind, os.O_RDWR|os.O_CREATE),
				there.Process(t).Open(t, kind, os.O_RDWR|os.O_CREATE),
			}
			var want []byte
			for turn := range 8 {
				f := files[turn%2]
				lab.Check(t, lock(f, unix.F_WRLCK, true))
				got, err := f.ReadAt(100, 0)
				lab.Check(t, err)
				lab.ExpectData(t, kind, got, want)
				want = lab.Data(byte(turn), 10+turn/3) // some turns keep the size
				lab.Check(t, f.WriteAt(want, 0))
				lab.Check(t, lock(f, unix.F_UNLCK, false))
			}
		}
	})
}

func TestVersion3WithoutLockManager(t *testing.T) {
	t.Parallel()
	source := lab.StartGanesha(t, lab.GaneshaConfig{NoNLM: true}).Source(lab.AllSquash)
	ns := lab.NewNamespace(t)
	for kind, lock := range lockKinds {
		f := ns.Mount(t, source, "vers=3").Process(t).Open(t, kind, os.O_RDWR|os.O_CREATE)
		lab.ExpectError(t, kind, lock(f, unix.F_WRLCK, false), unix.ENOLCK)

		local := ns.Mount(t, source, "vers=3,nolock")
		lab.Check(t, lock(local.Process(t).Open(t, kind, os.O_RDWR), unix.F_WRLCK, false))
		err := lock(local.Process(t).Open(t, kind, os.O_RDWR), unix.F_WRLCK, false)
		lab.ExpectError(t, kind+" with nolock", err, unix.EAGAIN)
	}
}
