package model

import (
	"math/rand/v2"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Cluster is Nodes mounts of one volume, which starts with Outside and PlantedFiles.
type Cluster interface {
	// Do makes a call. Calls overlap.
	Do(Request) Result
	// Inject brings a fault about, and returns what ends it.
	Inject(fault Fault, node int) (end func())
}

// Config describes a run.
type Config struct {
	Seed  uint64
	Calls int           // at least this many are made
	Tick  time.Duration // about as long as a call takes
	// Faults come in this order, again and again, with about Gap calls between two.
	Faults []Fault
	Gap    int
	// Pauses are the choices for how long a fault lasts, and for the rests between rounds.
	Pauses []time.Duration
	// Grouped says that FirstGroup was applied before the nodes mounted. Regroup applies fsGroups now and then.
	Grouped, Regroup bool
	// Late is how long a request may be under way when nobody waits for it: the release of a
	// file, or a call that was cut short.
	Late time.Duration
	// Forgetful says that the server forgets, in a fault, which calls it has run.
	Forgetful bool
}

// FirstGroup is the fsGroup that every user has.
const FirstGroup = 3001

// patience is far longer than a call may wait for a node that has died.
const patience = 4 * time.Minute

// Runner makes calls and records them.
type Runner struct {
	t       testing.TB
	cluster Cluster
	config  Config
	author  *author
	began   time.Time

	dead     [Nodes]atomic.Bool
	full     atomic.Bool
	upsets   atomic.Int64 // odd while a fault may have calls sent again
	stranded sync.WaitGroup

	mu      sync.Mutex
	history []*Call
	noted   int // how many of them the author has been told of
	last    time.Duration
}

// Run makes the calls of one run, and leaves every node mounted and every fault ended.
func Run(t testing.TB, cluster Cluster, config Config) *Runner {
	a := &author{Rand: rand.New(rand.NewPCG(config.Seed, 0)), tick: config.Tick, nodes: allNodes(), taken: map[string]bool{}, planted: PlantedFiles()}
	r := &Runner{t: t, cluster: cluster, config: config, author: a, began: time.Now()}
	r.prepare()
	for faults, next := 0, config.Gap; r.length() < config.Calls; {
		if r.length() < next || len(config.Faults) == 0 {
			r.step()
			continue
		}
		r.suffer(config.Faults[faults%len(config.Faults)])
		faults, next = faults+1, r.length()+config.Gap
	}
	return r
}

func allNodes() (nodes []int) {
	for node := range Nodes {
		nodes = append(nodes, node)
	}
	return nodes
}

func (r *Runner) prepare() {
	if r.config.Grouped {
		r.history = append(r.history, &Call{Request: Request{Op: ApplyGroup, Owner: Owner{GID: FirstGroup}}, Start: -time.Hour, End: time.Second - time.Hour})
	}
	for _, p := range PlantedFiles() {
		r.author.taken[p.Path] = true
	}
	for _, request := range []Request{
		{Op: Mkdir, Path: sticky, Owner: Owner{Mode: 0o1777}},
		{Op: Mkdir, Path: shared, Owner: Owner{Mode: 0o777}},
		{Op: Chown, Path: shared, Owner: Owner{UID: Keep, GID: sharedGroup}},
		{Op: Chmod, Path: shared, Owner: Owner{Mode: 0o2777}},
	} {
		if c := r.do(request); c.Errno != 0 {
			r.t.Fatal(c)
		}
	}
}

// History returns the calls so far.
func (r *Runner) History() []*Call {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.history)
}

func (r *Runner) length() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.history)
}

// now never gives the same time twice, not even in a simulation, where time stands still.
func (r *Runner) now() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.last = max(r.last+1, time.Since(r.began))
	return r.last
}

func (r *Runner) record(c *Call) *Call {
	c.End = r.now()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history = append(r.history, c)
	return c
}

func (r *Runner) do(request Request) *Call {
	upsets := r.upsets.Load()
	c := &Call{Request: request, Full: r.full.Load(), Closing: r.config.Late, Start: r.now()}
	c.Result = r.cluster.Do(request)
	c.Cut = c.Errno != 0 && r.dead[c.Node].Load()
	c.Resent = r.config.Forgetful && (upsets%2 == 1 || r.upsets.Load() != upsets)
	return r.record(c)
}

// start runs a round's scripts. Those that use the node away join stranded, and the rest are waited for.
func (r *Runner) start(round []script, away int) (wait func()) {
	var running sync.WaitGroup
	for _, s := range round {
		group := &running
		if slices.ContainsFunc(s.requests, func(request Request) bool { return request.Node == away }) {
			group = &r.stranded
		}
		group.Go(func() {
			time.Sleep(s.delay)
			for _, request := range s.requests {
				if !r.dead[request.Node].Load() {
					r.do(request)
				}
			}
		})
	}
	return func() { r.await(&running) }
}

func (r *Runner) await(running *sync.WaitGroup) {
	done := make(chan struct{})
	go func() { running.Wait(); close(done) }()
	select {
	case <-done:
	case <-time.After(patience):
		history := r.History()
		for _, c := range history[max(len(history)-20, 0):] {
			r.t.Log(c)
		}
		r.t.Fatalf("a call has not returned after %v", patience)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for ; r.noted < len(r.history); r.noted++ {
		r.author.note(r.history[r.noted])
	}
}

const nobody = -1

// step runs a round, and now and then rests, lists a directory or applies an fsGroup.
func (r *Runner) step() {
	a := r.author
	round := a.round()
	if r.config.Regroup && a.IntN(40) == 0 {
		round = append(round, script{a.upTo(2 * a.tick), []Request{{Node: a.node(), Op: ApplyGroup, Owner: Owner{GID: pick(a, fsGroups...)}}}})
	}
	r.start(round, nobody)()
	if a.IntN(5) == 0 {
		time.Sleep(min(pick(a, r.config.Pauses...), 2*CacheTime))
	}
	if a.IntN(6) == 0 {
		var running sync.WaitGroup
		node, dir := a.node(), path.Dir(a.focus()[0])
		running.Go(func() { list(r.do, node, dir, func(*Call) {}) })
		r.await(&running)
	}
}

// Remount has a node mount anew, so that nothing that it then shows may lag.
func (r *Runner) Remount(node int) { r.remounting(node, r.cluster.Inject(Unmount, node)) }

func (r *Runner) remounting(node int, mount func()) {
	c := &Call{Request: Request{Node: node, Op: mounted}, Start: r.now()}
	mount()
	r.record(c)
}
