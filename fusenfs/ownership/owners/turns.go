package owners

import (
	"context"
	"sync"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// turns is a mutex for each key, for work that waits on the server. Whoever comes
// second finds the first one's result, and so needs no call of its own.
type turns[K comparable] struct {
	mu   sync.Mutex
	busy map[K]chan struct{}
}

// take waits for key, and gives up when a call to the server under ctx would.
func (t *turns[K]) take(ctx context.Context, c nfs.Client, key K) (done func(), err error) {
	for {
		t.mu.Lock()
		ahead, busy := t.busy[key]
		if !busy {
			break
		}
		t.mu.Unlock()
		if err := interrupt.Await(ctx, c, ahead); err != nil {
			return nil, err
		}
	}
	defer t.mu.Unlock()
	if t.busy == nil {
		t.busy = map[K]chan struct{}{}
	}
	mine := make(chan struct{})
	t.busy[key] = mine
	return func() {
		t.mu.Lock()
		delete(t.busy, key)
		t.mu.Unlock()
		close(mine)
	}, nil
}
