package posix_test

import (
	"errors"
	"flag"
	"os"
	"path/filepath"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

var (
	concurrentSeed  = flag.Uint64("concurrent.seed", 1, "chooses each thread's operations in the TestConcurrent tests")
	concurrentScale = flag.Int("concurrent.scale", 1, "multiplies the number of their operations")
)

var createSharedFiles = lab.NewFunc(func(path string) (lab.None, error) {
	return lab.None{}, visitSharedFiles(path, os.O_WRONLY|os.O_CREATE, func(l *fileLedger, f *os.File) error {
		l.length.Store(tailStart)
		return l.writeTo(f, blocks{0, tailStart})
	})
})

var checkSharedFiles = lab.NewFunc(func(path string) (lab.None, error) {
	return lab.None{}, visitSharedFiles(path, os.O_RDONLY, func(l *fileLedger, f *os.File) error {
		return errors.Join(l.checkSize(f), l.readFrom(f, blocks{0, fileBlocks}))
	})
})

func visitSharedFiles(ledgerPath string, flags int, visit func(*fileLedger, *os.File) error) error {
	l, err := openLedger(ledgerPath)
	if err != nil {
		return err
	}
	return eachSharedFile(l, func(shared *sharedFile) error {
		f, err := os.OpenFile(shared.name, flags, 0o644)
		if err != nil {
			return err
		}
		return errors.Join(visit(shared.fileLedger, f), f.Close())
	})
}

// runOn runs w on some nodes at once, with the faults spread evenly over its operations.
// Then a new node must find the last version of every block.
func (w workload) runOn(v volume, nodes int, faults ...func()) {
	t := v.t
	w.Ledger, w.Shared = filepath.Join(lab.TempDir(t), "ledger"), nodes > 1
	w.Holes, w.Operations = v.sparse, w.Operations**concurrentScale
	if v.name == "knfsd" {
		w.Operations /= 5 // its processor is emulated
	}
	lab.Check(t, errors.Join(os.WriteFile(w.Ledger, nil, 0), os.Chmod(w.Ledger, 0o666)))
	l, err := openLedger(w.Ledger)
	lab.Check(t, err)
	for i := range l.files {
		l.files[i].id = uint64(i)
	}

	var running []*lab.Pending
	for node := range nodes {
		m := v.mount()
		if node == 0 {
			createSharedFiles.Run(t, m.User, w.Ledger)
		}
		p, w := m.Process(t), w
		w.Seed = *concurrentSeed<<8 | uint64(node)
		running = append(running, lab.Go(func() error {
			_, err := runWorkload.Call(p, w)
			return err
		}))
	}
	total, stretches := nodes*w.Threads*w.Operations, (len(faults)+1)**concurrentScale
	for i := 1; i <= stretches && !l.failed.Load(); i++ {
		// Only a standstill fails: a slow server on a busy machine may take longer than one wait allows.
		for done := l.operations.Load(); done < int64(total*i/stretches) && !l.failed.Load(); done = l.operations.Load() {
			lab.Eventually(t, "the threads to get on", func() bool { return l.failed.Load() || l.operations.Load() > done })
		}
		if len(faults) > 0 && i < stretches {
			faults[(i-1)%len(faults)]()
		}
	}
	for node, p := range running {
		if err := p.Wait(t); err != nil {
			t.Errorf("node %d: %v", node, err)
		}
	}
	if !t.Failed() {
		checkSharedFiles.Run(t, v.mount().User, w.Ledger)
	}
}

// knfsd is slow, so its two versions share out the tests.
func TestConcurrentThreadsOfOneNode(t *testing.T) {
	on(t, []server{ganesha3, ganesha41, knfsd42, builtin42}, func(_ *testing.T, v volume) {
		workload{Threads: 6, Operations: 100, Locks: true}.runOn(v, 1)
	})
}

func TestConcurrentNodesUnderLocks(t *testing.T) {
	on(t, []server{ganesha3, ganesha41, knfsd3, builtin42}, func(_ *testing.T, v volume) {
		workload{Threads: 2, Operations: 80, Locks: true}.runOn(v, 2)
	})
}

func TestConcurrentThreadsThroughFaults(t *testing.T) {
	t.Parallel()
	run := func(v volume, target lab.Endpoint, path string, crash func(), w workload, nodes int) {
		proxy := lab.StartProxy(v.t, target)
		proxy.SetDelay(time.Millisecond)
		v.source = proxy.Source(path)
		w.runOn(v, nodes, proxy.DropConnections, crash, proxy.DropConnections)
	}
	for _, s := range []server{ganesha3, ganesha41} {
		t.Run(s.name+"-"+s.version, func(t *testing.T) {
			t.Parallel()
			// With no grace period a crash takes no time, but would lose every lock.
			g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
			run(volume{server: s, t: t}, g.Endpoint, lab.AllSquash, g.Crash, workload{Threads: 6, Operations: 50}, 1)
		})
	}
	t.Run("builtin-4.2", func(t *testing.T) {
		t.Parallel()
		b := lab.StartBuiltin(t, lab.BuiltinConfig{})
		run(volume{server: builtin42, t: t}, b.Endpoint, "/", b.Crash, workload{Threads: 3, Operations: 30, Locks: true}, 2)
	})
}
