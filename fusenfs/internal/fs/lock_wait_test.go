package fs

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

const (
	readLock  = syscall.F_RDLCK
	writeLock = syscall.F_WRLCK
	noLock    = syscall.F_UNLCK
)

func wholeFile(kind uint32) fuse.FileLock { return fuse.FileLock{Typ: kind, End: math.MaxInt64} }

func byteAt(offset uint64, kind uint32) fuse.FileLock {
	return fuse.FileLock{Typ: kind, Start: offset, End: offset}
}

func (d *descriptor) waitFor(lock fuse.FileLock, flags uint32, signal <-chan struct{}) error {
	return tell(d.machine, d.id, func(fs *FS, header fuse.InHeader) fuse.Status {
		return fs.SetLkw(signal, &fuse.LkIn{InHeader: header, Fh: d.fh, Owner: d.fh, Lk: lock, LkFlags: flags})
	})
}

// lockRig is two nodes with one file, and notes who got a lock.
type lockRig struct {
	t      *testing.T
	server *nfstest.Server
	a, b   *machine

	mu      sync.Mutex
	granted []int
}

func withLockRig(t *testing.T, test func(*lockRig)) {
	simulate(t, func(t *testing.T) {
		r := &lockRig{t: t}
		r.server, r.a, r.b = twoMachines(t, nfstest.Config{})
		check(t, r.a.writeFile("file", ""))
		time.Sleep(2 * time.Minute) // until the new volume's background work is done
		test(r)
	})
}

// eachHolder runs a test with a holder on the waiters' node, and with one on another.
func eachHolder(t *testing.T, test func(r *lockRig, holder *machine)) {
	t.Run("here", func(t *testing.T) { withLockRig(t, func(r *lockRig) { test(r, r.a) }) })
	t.Run("there", func(t *testing.T) { withLockRig(t, func(r *lockRig) { test(r, r.b) }) })
}

func (r *lockRig) open(m *machine) *descriptor { return mustOpen(r.t, m, "file", syscall.O_RDWR) }

func (r *lockRig) hold(m *machine, lock fuse.FileLock) *descriptor {
	d := r.open(m)
	check(r.t, d.waitFor(lock, 0, nil))
	return d
}

// queue starts a waiter on node a, which unlocks at once.
func (r *lockRig) queue(number int, lock fuse.FileLock, signal <-chan struct{}) {
	d := r.open(r.a)
	go func() {
		err := d.waitFor(lock, 0, signal)
		if err == nil {
			r.mu.Lock()
			r.granted = append(r.granted, number)
			r.mu.Unlock()
			err = d.waitFor(wholeFile(noLock), 0, nil)
		}
		if signal == nil && err != nil || signal != nil && !errors.Is(err, syscall.EINTR) {
			r.t.Errorf("the wait of %d ended with %v", number, err)
		}
	}()
	time.Sleep(time.Millisecond)
}

func (r *lockRig) expect(want ...int) {
	r.t.Helper()
	time.Sleep(time.Second)
	r.expectNow(want...)
}

func (r *lockRig) expectNow(want ...int) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(r.granted, want) {
		r.t.Errorf("the lock went to %v; want %v", r.granted, want)
	}
	r.granted = nil
}

func (r *lockRig) lockCalls() int {
	counts := r.server.TakeCounts()
	return counts[nfstest.OpLock] + counts[nfstest.OpTestLock]
}

func TestLockWaitersAreServedInOrderAndOneAsks(t *testing.T) {
	const waiters = 50
	for name, lockOf := range map[string]func(int) fuse.FileLock{
		"writers": func(int) fuse.FileLock { return wholeFile(writeLock) },
		"readers": func(int) fuse.FileLock { return wholeFile(readLock) },
		"ranges": func(i int) fuse.FileLock {
			return fuse.FileLock{Typ: writeLock, Start: uint64(i), End: uint64(i + waiters)}
		},
	} {
		for _, restart := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/restart=", restart), func(t *testing.T) {
				eachHolder(t, func(r *lockRig, holder *machine) {
					r.server.Intercept(nfstest.OnReply(nfstest.Calls("a"), sleepFor(time.Millisecond)))
					d := r.hold(holder, wholeFile(writeLock))
					var order []int
					for i := range waiters {
						r.queue(i, lockOf(i), nil)
						order = append(order, i)
					}
					if restart {
						r.a.killAndResume()
					}
					time.Sleep(time.Second)
					r.lockCalls()
					r.expect()
					most := 20 // ten polls, which may each ask what is in the way
					if holder == r.a && !restart {
						most = 0
					}
					if calls := r.lockCalls(); calls > most {
						r.t.Errorf("a second's wait took %d calls; want at most %d", calls, most)
					}
					check(r.t, d.close())
					r.expect(order...)
					if calls := r.lockCalls(); calls > waiters+2 {
						r.t.Errorf("serving %d waiters took %d calls", waiters, calls)
					}
				})
			})
		}
	}
}

func TestLockWaiterHoldsUpNoneThatCouldHaveItsLock(t *testing.T) {
	eachHolder(t, func(r *lockRig, holder *machine) {
		d := r.hold(holder, fuse.FileLock{Typ: readLock, End: 9})
		r.queue(0, wholeFile(writeLock), nil)
		r.queue(1, byteAt(5, writeLock), nil)
		r.queue(2, wholeFile(readLock), nil)
		r.queue(3, byteAt(10, writeLock), nil)
		r.expect(2, 3)
		check(r.t, d.close())
		r.expect(0, 1)
	})
}

func TestLockHolderDoesNotQueueBehindThoseWhoWaitForIt(t *testing.T) {
	for _, restart := range []bool{false, true} {
		withLockRig(t, func(r *lockRig) {
			d := r.hold(r.a, byteAt(0, writeLock))
			r.queue(0, byteAt(0, readLock), nil)
			if restart {
				r.a.killAndResume()
			}
			time.Sleep(time.Second)
			check(r.t, d.waitFor(wholeFile(writeLock), 0, nil))
			r.expect()
			check(r.t, d.waitFor(wholeFile(readLock), 0, nil))
			r.expect(0)
		})
	}
}

func TestInterruptedLockWaiterLeavesItsPlaceToTheNext(t *testing.T) {
	eachHolder(t, func(r *lockRig, holder *machine) {
		d, signal := r.hold(holder, wholeFile(writeLock)), make(chan struct{})
		for i, s := range []chan struct{}{signal, nil, signal, nil} {
			r.queue(i, wholeFile(writeLock), s)
		}
		close(signal)
		r.expect()
		check(r.t, d.close())
		r.expect(1, 3)
	})
}

func TestSignalDoesNotFailALockThatIsFree(t *testing.T) {
	withLockRig(t, func(r *lockRig) {
		r.server.Intercept(nfstest.OnReply(nfstest.Calls("a", nfstest.OpLock), sleepFor(time.Second)))
		d, signal := r.open(r.a), make(chan struct{})
		r.queue(0, byteAt(0, writeLock), nil)
		close(signal)
		check(r.t, d.waitFor(byteAt(1, writeLock), 0, signal))
		r.expect(0)
	})
}

func TestTwoUpgradesOfAFlockDoNotDeadlock(t *testing.T) {
	eachHolder(t, func(r *lockRig, holder *machine) {
		var both sync.WaitGroup
		for _, d := range []*descriptor{r.hold(r.a, wholeFile(readLock)), r.hold(holder, wholeFile(readLock))} {
			both.Go(func() {
				if err := errors.Join(d.waitFor(wholeFile(writeLock), fuse.LK_FLOCK, nil), d.close()); err != nil {
					r.t.Error(err)
				}
			})
		}
		both.Wait()
	})
}

func TestLostLockWakesItsWaiters(t *testing.T) {
	withLockRig(t, func(r *lockRig) {
		r.hold(r.a, wholeFile(writeLock))
		r.queue(0, wholeFile(writeLock), nil)
		r.server.ExpireLease("a")
		r.expect(0)
	})
}

func TestNoticeOfAFreeLockSparesTheWaitForAPoll(t *testing.T) {
	for _, beforeRefusal := range []bool{false, true} {
		withLockRig(t, func(r *lockRig) {
			d, refused := r.hold(r.b, wholeFile(writeLock)), make(chan nfs.OpenID)
			r.queue(0, wholeFile(writeLock), nil)
			time.Sleep(time.Second)
			poll := nfstest.Calls("a", nfstest.OpLock).Once()
			r.server.Intercept(func(ctx context.Context, call nfstest.Call, execute func() error) error {
				err := execute()
				if poll(call) {
					if refused <- call.Open; beforeRefusal {
						_ = nfstest.Sleep(ctx, 5*time.Millisecond)
					}
				}
				return err
			})
			open := <-refused
			check(r.t, d.close())
			r.a.plugin.fs.lockMayBeFree(open)
			time.Sleep(10 * time.Millisecond)
			r.expectNow(0)
		})
	}
}

func TestManyPollsDoNotKeepALaterWaiterFromAsking(t *testing.T) {
	withLockRig(t, func(r *lockRig) {
		const waiters = 40
		var holders []*descriptor
		for i := range waiters {
			holders = append(holders, r.hold(r.b, byteAt(uint64(i), writeLock)))
			r.queue(i, byteAt(uint64(i), writeLock), nil)
		}
		prompt := r.server.Intercept(nfstest.OnReply(nfstest.Calls("a"), sleepFor(5*time.Millisecond)))
		time.Sleep(time.Second)
		check(r.t, holders[waiters-1].close())
		r.expect(waiters - 1)
		prompt()
		for _, d := range holders[:waiters-1] {
			check(r.t, d.close())
		}
		time.Sleep(time.Second)
	})
}

func TestLockThatIsPassedOnDoesNotStarveAnotherNode(t *testing.T) {
	for _, threads := range []int{2, 10} {
		withLockRig(t, func(r *lockRig) {
			var stop atomic.Bool
			var all sync.WaitGroup
			for range threads {
				d := r.open(r.a)
				all.Go(func() {
					for !stop.Load() {
						// The lock of another byte must not restart the count of the first one's time.
						err := errors.Join(d.waitFor(byteAt(0, writeLock), 0, nil), d.waitFor(byteAt(1, writeLock), 0, nil))
						time.Sleep(50 * time.Millisecond)
						if err = errors.Join(err, d.waitFor(wholeFile(noLock), 0, nil)); err != nil {
							r.t.Error(err)
						}
					}
				})
			}
			other := r.open(r.b)
			for range 5 {
				time.Sleep(300 * time.Millisecond)
				patience := make(chan struct{})
				time.AfterFunc(2500*time.Millisecond, func() { close(patience) })
				if err := other.waitFor(byteAt(0, writeLock), 0, patience); err != nil {
					r.t.Errorf("against %d threads the other node's wait ended with %v", threads, err)
				}
				check(r.t, other.waitFor(wholeFile(noLock), 0, nil))
			}
			stop.Store(true)
			all.Wait()
		})
	}
}

func TestRandomLockWaitersAllFinishAndExcludeEachOther(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			withLockRig(t, func(r *lockRig) {
				r.server.Intercept(nfstest.Jitter(seed, 5*time.Millisecond, 0.01))
				var all sync.WaitGroup
				var held lockset.Set
				for owner := range uint64(12) {
					d, random := r.open([]*machine{r.a, r.a, r.b}[owner%3]), rand.New(rand.NewPCG(seed, owner))
					all.Go(func() {
						for range 20 {
							r.lockAtRandom(d, owner, random, &held)
						}
					})
				}
				for range 4 {
					time.Sleep(333 * time.Millisecond)
					r.a.killAndResume()
				}
				done := make(chan struct{})
				go func() { all.Wait(); close(done) }()
				select {
				case <-done:
				case <-time.After(5 * time.Minute):
					r.t.Error("some still wait")
				}
			})
		})
	}
}

func (r *lockRig) lockAtRandom(d *descriptor, owner uint64, random *rand.Rand, held *lockset.Set) {
	start := random.Uint64N(4)
	lock := nfs.Lock{Owner: owner, Start: start, End: start + random.Uint64N(3), Exclusive: random.IntN(2) == 0}
	kind, signal := map[bool]uint32{false: readLock, true: writeLock}[lock.Exclusive], make(chan struct{})
	if random.IntN(4) == 0 {
		time.AfterFunc(time.Duration(random.IntN(100))*time.Millisecond, func() { close(signal) })
	}
	err := d.waitFor(fuse.FileLock{Typ: kind, Start: lock.Start, End: lock.End}, 0, signal)
	if errors.Is(err, syscall.EINTR) {
		return
	}
	r.mu.Lock()
	other, conflict := held.Conflict(lock)
	held.Lock(lock)
	r.mu.Unlock()
	time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
	r.mu.Lock()
	held.Unlock(lock)
	r.mu.Unlock()
	if err = errors.Join(err, d.waitFor(wholeFile(noLock), 0, nil)); err != nil || conflict {
		r.t.Errorf("%+v ended with %v, beside %+v", lock, err, other)
	}
}

func sleepFor(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error { return nfstest.Sleep(ctx, d) }
}

// The other node holds one byte, and waits for the next, which is being passed on here.
func TestARefusalOverOtherBytesDoesNotStarveAnotherNode(t *testing.T) {
	withLockRig(t, func(r *lockRig) {
		other := r.hold(r.b, byteAt(1, writeLock))
		r.queue(1, wholeFile(writeLock), nil)
		var stop atomic.Bool
		var all sync.WaitGroup
		for range 3 {
			d := r.open(r.a)
			all.Go(func() {
				for !stop.Load() {
					err := d.waitFor(byteAt(0, writeLock), 0, nil)
					time.Sleep(500 * time.Millisecond)
					if err = errors.Join(err, d.waitFor(wholeFile(noLock), 0, nil)); err != nil {
						r.t.Error(err)
					}
				}
			})
		}
		time.Sleep(300 * time.Millisecond)
		patience := make(chan struct{})
		time.AfterFunc(5*time.Second, func() { close(patience) })
		if err := other.waitFor(byteAt(0, writeLock), 0, patience); err != nil {
			r.t.Errorf("the other node's wait ended with %v", err)
		}
		stop.Store(true)
		check(r.t, other.waitFor(wholeFile(noLock), 0, nil))
		all.Wait()
		r.expect(1)
	})
}

// relock has one thread on node a hold a lock and pause, in turn, until stop. That returns its longest wait.
func (r *lockRig) relock(kind uint32, hold, pause time.Duration, reopens bool) (stop func() time.Duration) {
	var stopped atomic.Bool
	longest := make(chan time.Duration)
	go func() {
		d, wait := r.open(r.a), time.Duration(0)
		for ; !stopped.Load(); time.Sleep(pause) {
			began := time.Now()
			err := d.waitFor(wholeFile(kind), 0, nil)
			wait = max(wait, time.Since(began))
			time.Sleep(hold)
			if reopens {
				err, d = errors.Join(err, d.close()), r.open(r.a)
			} else {
				err = errors.Join(err, d.waitFor(wholeFile(noLock), 0, nil))
			}
			if err != nil {
				r.t.Error(err)
			}
		}
		longest <- wait
	}()
	return func() time.Duration { stopped.Store(true); return <-longest }
}

func TestOneThreadThatLocksAgainDoesNotStarveAnotherNode(t *testing.T) {
	for _, kind := range []uint32{writeLock, readLock} {
		for _, reopens := range []bool{false, true} {
			withLockRig(t, func(r *lockRig) {
				stop, other := r.relock(kind, 70*time.Millisecond+time.Microsecond, 0, reopens), r.open(r.b)
				for range 5 {
					time.Sleep(300 * time.Millisecond)
					patience := make(chan struct{})
					time.AfterFunc(2500*time.Millisecond, func() { close(patience) })
					if err := other.waitFor(wholeFile(writeLock), 0, patience); err != nil {
						r.t.Errorf("kind %d, reopens=%v: the other node's wait ended with %v", kind, reopens, err)
					}
					check(r.t, other.waitFor(wholeFile(noLock), 0, nil))
				}
				stop()
			})
		}
	}
}

func TestAThreadThatLeavesItsLockFreeOftenEnoughNeverRests(t *testing.T) {
	const roundTrip = time.Millisecond
	for _, c := range []struct{ hold, pause time.Duration }{{0, 0}, {5 * roundTrip, 0}, {50 * roundTrip, 10 * roundTrip}, {3 * time.Second, time.Second}} {
		withLockRig(t, func(r *lockRig) {
			r.server.Intercept(nfstest.OnReply(nfstest.Calls("a"), sleepFor(roundTrip)))
			stop := r.relock(writeLock, c.hold, c.pause, false)
			time.Sleep(10 * time.Second)
			if wait := stop(); wait > 5*roundTrip {
				r.t.Errorf("with %+v a lock took %v", c, wait)
			}
		})
	}
}
