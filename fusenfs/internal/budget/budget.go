// Package budget bounds the data that all mounts of a process buffer. A volume may hold no
// more than is left free, so one whose server has stalled leaves room for the rest.
package budget

import (
	"sync"

	"fusenfs.io/csi/fusenfs/internal/broadcast"
)

// guaranteedBytes is what a volume may buffer whatever the others hold: two of the largest requests.
const guaranteedBytes = 2 << 20

// Budget is safe for concurrent use. No other lock is taken under its own.
type Budget struct {
	mu    sync.Mutex
	free  int64
	freed broadcast.Signal
}

// New returns a budget of the given size.
func New(bytes int64) *Budget { return &Budget{free: bytes} }

// Account is one volume's share.
type Account struct {
	budget  *Budget
	reclaim func()

	// Guarded by Budget.mu.
	held   int64
	closed bool
	busy   bool // since WasIdle last looked
}

// Open returns an account. reclaim starts to free what the volume holds.
func (b *Budget) Open(reclaim func()) *Account { return &Account{budget: b, reclaim: reclaim} }

// Take returns nil if it took the bytes, or else a channel that says when to try again.
func (a *Account) Take(bytes int) <-chan struct{} {
	b, wanted := a.budget, int64(bytes)
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.held+wanted > max(b.free-wanted, guaranteedBytes) {
		return b.freed.Next()
	}
	a.add(wanted)
	return nil
}

// Reserve waits until it can take the bytes, and makes room meanwhile.
func (a *Account) Reserve(bytes int, wait broadcast.Wait) error {
	for retry := a.Take(bytes); retry != nil; retry = a.Take(bytes) {
		a.reclaim()
		if err := wait(retry); err != nil {
			return err
		}
	}
	return nil
}

func (a *Account) add(bytes int64) {
	if !a.closed {
		a.held, a.busy = a.held+bytes, true
		a.budget.free -= bytes
	}
}

// Force counts data that is in memory already.
func (a *Account) Force(bytes int) {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(int64(bytes))
}

// Release gives bytes back.
func (a *Account) Release(bytes int) {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(-int64(bytes))
	a.budget.freed.Raise()
}

// WasIdle reports whether nothing was taken or released since the last call.
func (a *Account) WasIdle() bool {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	idle := !a.busy
	a.busy = false
	return idle
}

// Close gives back all that the account holds. It ignores whatever is released later.
func (a *Account) Close() {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(-a.held)
	a.closed = true
	a.budget.freed.Raise()
}
