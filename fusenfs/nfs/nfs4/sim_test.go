package nfs4

import (
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/internal/delegation"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/state"
	"fusenfs.io/csi/test/lab"
)

var seeds = flag.Int("seeds", 30, "how many schedules the simulation of faults runs")

const (
	simRounds = 12
	// simPatience outlasts all faults of a round and the recovery from them.
	simPatience = 10 * time.Minute
)

// simulation is a client with delegations, on a simServer and in simulated time.
type simulation struct {
	*simServer
	t       *testing.T
	config  nfs.Config
	log     simLog
	process atomic.Pointer[simProcess]
}

// simProcess is the client from one kill to the next.
type simProcess struct {
	nfs.Client
	killed   atomic.Bool
	replaced chan struct{}
	end      context.CancelFunc
}

type simLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *simLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *simLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func simulate(t *testing.T, seed uint64, test func(*simulation)) {
	store, err := state.New(t.Name())
	lab.Check(t, err)
	defer store.Close()
	synctest.Test(t, func(t *testing.T) {
		network := &simNetwork{dice: &dice{source: rand.New(rand.NewPCG(seed, 0))}}
		server := &simServer{simNetwork: network, slots: []int{1, 2, 30, 30}[seed%4], files: map[nfs.Handle]*simFile{simRoot: {id: 1}}}
		network.deliver = server.receive
		s := &simulation{simServer: server, t: t}
		s.config = nfs.Config{
			Source: options.Source{Server: "127.0.0.1", Path: "/"}, Options: options.Defaults(), Connect: network.connect,
			State: store, Callbacks: true, Log: slog.New(slog.NewTextHandler(&s.log, nil)),
		}
		s.config.Options.Connections = 1 + s.roll(2)
		go func() {
			for ; t.Context().Err() == nil; time.Sleep(time.Second) {
				s.launder()
			}
		}()
		t.Cleanup(func() {
			s.stop()
			s.cut(0)
			s.workers.Wait()
			time.Sleep(time.Minute) // for the sleepers to see the end
		})
		s.start(Dial(t.Context(), s.config))
		test(s)
		s.await("the unmount", lab.Go(func() error { return s.process.Load().Shutdown(t.Context()) }))
	})
}

func (s *simulation) start(client nfs.Client, err error) {
	lab.Check(s.t, err)
	client.Prune(func(nfs.OpenID) bool { return false }, func(uint64) bool { return false })
	life, end := context.WithCancel(s.t.Context())
	client = delegation.New(life, client, budget.New(budget.DefaultBytes).Open(nil))
	if former := s.process.Swap(&simProcess{Client: client, end: end, replaced: make(chan struct{})}); former != nil {
		close(former.replaced)
	}
}

func (s *simulation) stop() {
	p := s.process.Load()
	p.killed.Store(true)
	p.Detach()
	p.end()
}

func (s *simulation) kill(downFor time.Duration) {
	s.stop()
	time.Sleep(downFor)
	s.start(Resume(s.config))
}

func (s *simulation) await(what string, call *lab.Pending) {
	s.t.Helper()
	if !call.EndsWithin(simPatience) {
		var stacks strings.Builder
		_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1)
		s.t.Fatalf("%s is blocked\n%s\n%s", what, &s.log, &stacks)
	}
	if err := call.Wait(s.t); err != nil {
		s.t.Fatalf("%s: %v\n%s", what, err, &s.log)
	}
}

func (s *simulation) newFile() (file nfs.Expectation) {
	s.with(func() {
		id := s.newID() + 1
		file = nfs.Expectation{Dir: simRoot, Name: fmt.Sprint(id), File: nfs.Handle(fmt.Sprint(id)), FileID: id}
		s.files[file.File] = &simFile{id: id}
	})
	return file
}

// replayed runs work until a process has lived to its end, or its caller has given up.
func (s *simulation) replayed(ctx context.Context, work func(nfs.Client) error) error {
	for ctx.Err() == nil {
		p := s.process.Load()
		if err := work(p); !p.killed.Load() && ctx.Err() == nil {
			return err
		}
		select {
		case <-p.replaced:
		case <-ctx.Done():
		}
	}
	return nil
}

// read is a program's open, read and close. It must miss no change that came before it.
func (s *simulation) read(ctx context.Context, file nfs.Expectation) error {
	var least uint64
	s.with(func() { least = s.files[file.File].version })
	return s.replayed(ctx, func(client nfs.Client) error {
		steps := nfs.Piggyback{Expect: []nfs.Expectation{file}}
		if s.roll(2) == 0 {
			steps.Contents = &nfs.Contents{Limit: 4096} // the server cannot keep such a reply
		}
		f, attr, err := client.Open(nfs.WithPiggyback(ctx, steps), nfs.File{Handle: file.File}, nfs.ReadAccess)
		if err != nil {
			return err
		}
		defer client.Close(f)
		time.Sleep(s.upTo(3 * time.Millisecond))
		data := make([]byte, 8)
		if _, _, err := client.Read(ctx, f, 0, data); err != nil {
			return err
		}
		if version := min(attr.Change, binary.BigEndian.Uint64(data)); version < least {
			return fmt.Errorf("file %s shows version %d after version %d", file.Name, version, least)
		}
		return nil
	})
}

func (s *simulation) write(ctx context.Context, file nfs.Expectation) error {
	return s.replayed(ctx, func(client nfs.Client) error {
		f, _, err := client.Open(ctx, nfs.File{Handle: file.File}, both)
		if err != nil {
			return err
		}
		defer client.Close(f)
		_, err = client.Write(ctx, f, nfs.Write{Data: []byte("data"), Stable: true})
		return err
	})
}

// race makes calls in the moments around a fault. The callers of some give up.
func (s *simulation) race(call func(context.Context, nfs.Expectation) error, file nfs.Expectation) *lab.Pending {
	return lab.Go(func() (err error) {
		for i := 0; i < 8 && err == nil; i++ {
			time.Sleep(s.upTo(5 * time.Millisecond))
			ctx, cancel := context.WithTimeout(s.t.Context(), []time.Duration{s.upTo(10 * time.Millisecond), time.Hour, time.Hour}[s.roll(3)])
			err = call(ctx, file)
			cancel()
		}
		return err
	})
}

// strike brings about one fault. Those that last end before, about or after the end of a lease.
func (s *simulation) strike() {
	lasts := []time.Duration{0, s.upTo(50 * time.Millisecond), simLease - time.Second + s.upTo(3*time.Second), s.upTo(3 * simLease)}[s.roll(4)]
	faults := []struct {
		name  string
		begin func(time.Duration)
	}{
		{"kill", s.kill}, {"kill", s.kill}, {"cut", s.cut}, {"freeze", s.freeze}, {"restart", s.restart},
		{"delays", s.delay}, {"slow request", s.slowDown}, {"lost session", s.loseSession}, {"lost opens", s.loseOpens},
	}
	fault := faults[s.roll(len(faults))]
	s.config.Log.Info("fault: "+fault.name, "for", lasts)
	fault.begin(lasts)
}

func (s *simulation) delay(while time.Duration) {
	s.with(func() { s.delayUntil = time.Now().Add(while) })
}

func (s *simulation) slowDown(by time.Duration) { s.with(func() { s.nextTakes = by }) }

func (s *simulation) loseSession(time.Duration) {
	s.with(func() {
		if s.client != nil {
			clear(s.client.sessions)
		}
	})
}

func (s *simulation) loseOpens(time.Duration) {
	s.with(func() {
		if s.client != nil {
			maps.DeleteFunc(s.client.states, func(_ [12]byte, state *simState) bool { return state.owner != "" })
		}
	})
}

// round races another client's change of a delegated file, and calls on it, with up to three faults.
func (s *simulation) round() {
	ctx, file := s.t.Context(), s.newFile()
	s.await("the first read", lab.Go(func() error { return s.read(ctx, file) }))
	time.Sleep(s.upTo([]time.Duration{time.Millisecond, 1200 * time.Millisecond}[s.roll(2)]))
	racers := []*lab.Pending{s.race(s.read, s.newFile()), s.race(s.write, s.newFile())}
	for range []int{1, 1, 2, 10}[s.roll(4)] { // ten are more than a file has open-owners
		racers = append(racers, s.race(s.read, file))
	}
	changing := lab.Go(func() error {
		for time.Sleep(s.upTo(20 * time.Millisecond)); !s.tryChange(file.File) && ctx.Err() == nil; {
			time.Sleep(100 * time.Millisecond)
		}
		return s.read(ctx, file)
	})
	for range 1 + s.roll(3) {
		time.Sleep(s.upTo(20 * time.Millisecond))
		s.strike()
	}
	s.await("the read after the change", changing)
	for _, racer := range racers {
		s.await("a racing call", racer)
	}
}

func TestEveryCallEndsWhateverRacesARecall(t *testing.T) {
	for seed := range uint64(*seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			simulate(t, seed, func(s *simulation) {
				for range simRounds {
					s.round()
				}
			})
		})
	}
}

// The server answers all through these, so none of them is an outage.
func TestALongWaitIsLogged(t *testing.T) {
	const long, logLimit = 5 * time.Minute, 30 * time.Second
	for name, c := range map[string]struct {
		fault func(*simulation)
		want  []string
	}{
		"delays": {func(s *simulation) { s.delay(long) }, []string{`call=OPEN for="the server" count=1 atLeast=25s retried=delay`}},
		"grace": {
			func(s *simulation) { s.with(func() { s.graceUntil = time.Now().Add(long) }) },
			[]string{`call=OPEN for="the server" count=1 atLeast=25s retried=grace`},
		},
		"a slow request": {func(s *simulation) { s.slowDown(long) }, []string{`call=OPEN for="the server" count=1 atLeast=25s` + "\n"}},
		"a killed process's slow request": {
			func(s *simulation) {
				s.slowDown(long)
				go s.process.Load().GetAttr(s.t.Context(), simRoot) //nolint:errcheck // the kill ends it
				time.Sleep(100 * time.Millisecond)
				s.kill(0)
			},
			[]string{`call=SEQUENCE for="the server" count=1 atLeast=25s retried=delay`, `call=OPEN for="the session's recovery, or a free slot"`},
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 2, func(s *simulation) {
				time.Sleep(time.Second)
				c.fault(s)
				reading := lab.Go(func() error { return s.read(s.t.Context(), s.newFile()) })
				reading.ExpectBlocked(s.t, logLimit)
				synctest.Wait()
				for _, want := range c.want {
					if !strings.Contains(s.log.String(), want) {
						s.t.Errorf("the log lacks %s:\n%s", want, &s.log)
					}
				}
				s.await("the read", reading)
			})
		})
	}
}
