package fs

import "sync"

// guaranteedBytes is what a volume may buffer whatever the others hold.
const guaranteedBytes = 2 * maxRequest

// Budget bounds the data that all mounts of a process buffer. A volume may hold no
// more than is left free, so one whose server has stalled leaves room for the rest.
type Budget struct {
	mu    sync.Mutex
	free  int64
	freed signal
}

// NewBudget returns a budget of the given size.
func NewBudget(bytes int64) *Budget { return &Budget{free: bytes} }

// account is one volume's share. It is guarded by Budget.mu.
type account struct {
	budget *Budget
	held   int64
	closed bool
	busy   bool // since wasIdle last looked
}

func (b *Budget) open() *account { return &account{budget: b} }

// take returns nil if it took the bytes, or else a channel that says when to try again.
func (a *account) take(bytes int) <-chan struct{} {
	b, wanted := a.budget, int64(bytes)
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.held+wanted > max(b.free-wanted, guaranteedBytes) {
		return b.freed.wait()
	}
	a.add(wanted)
	return nil
}

func (a *account) add(bytes int64) {
	if !a.closed {
		a.held, a.busy = a.held+bytes, true
		a.budget.free -= bytes
	}
}

// force counts data that is in memory already.
func (a *account) force(bytes int) {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(int64(bytes))
}

func (a *account) release(bytes int) {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(-int64(bytes))
	a.budget.freed.raise()
}

// wasIdle reports whether nothing was taken or released since the last call.
func (a *account) wasIdle() bool {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	idle := !a.busy
	a.busy = false
	return idle
}

func (a *account) close() {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(-a.held)
	a.closed = true
	a.budget.freed.raise()
}

// reserve waits for room to buffer a write, and makes room meanwhile.
func (fs *FS) reserve(c call, bytes int) error {
	for {
		retry := fs.buffers.take(bytes)
		if retry == nil {
			return nil
		}
		for _, h := range fs.opens.allHandles() {
			h.ahead.drop(fs)
		}
		for _, f := range fs.opens.allFiles() {
			f.beginCommit()
		}
		if err := c.wait(retry); err != nil {
			return err
		}
	}
}
