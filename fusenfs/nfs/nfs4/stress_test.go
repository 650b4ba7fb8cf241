package nfs4

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/test/lab"
)

// Workers repeat each step under its key until a client answers, as the filesystem
// does, while takeovers and lost sessions come at any moment.
func TestBusyClientSurvivesTakeovers(t *testing.T) {
	const workers, takeovers = 8, 60
	_, r := onGanesha(t, lab.GaneshaConfig{})
	rival, shared := r.rival(), r.create("shared")
	var (
		current atomic.Pointer[client]
		keys    atomic.Uint64
		all     sync.WaitGroup
	)
	current.Store(r.client)
	step := func(what string, call func(context.Context, *client) error) {
		key := keys.Add(1)
		err := rpc.ErrClosed
		for ; errors.Is(err, rpc.ErrClosed) && r.ctx.Err() == nil; time.Sleep(100 * time.Microsecond) {
			err = call(nfs.WithKey(r.ctx, key), current.Load())
		}
		if err != nil {
			t.Errorf("%s: %v", what, err)
		}
	}
	running, stop := context.WithCancel(r.ctx)
	defer all.Wait()
	defer stop()
	for worker := range uint64(workers) {
		all.Go(func() {
			name, lock := fmt.Sprint(worker), nfs.Lock{Owner: worker, Start: worker, End: worker, Exclusive: true}
			for running.Err() == nil && !t.Failed() {
				var made nfs.Created
				step("create", func(ctx context.Context, c *client) (err error) {
					made, err = c.Create(ctx, r.root, name, private)
					return err
				})
				step("lock", func(ctx context.Context, c *client) error { return c.Lock(ctx, shared, lock) })
				for _, f := range []nfs.File{shared, made.File()} {
					step("write", func(ctx context.Context, c *client) error {
						_, err := c.Write(ctx, f, nfs.Write{Offset: worker, Data: []byte(name)})
						return err
					})
				}
				step("unlock", func(ctx context.Context, c *client) error { return c.Unlock(ctx, shared, lock) })
				step("remove", func(ctx context.Context, c *client) error {
					c.Close(made.File())
					_, err := c.Remove(ctx, r.root, name)
					return err
				})
			}
		})
	}

	random := rand.New(rand.NewPCG(3, 4))
	for i := range takeovers {
		time.Sleep(time.Duration(random.IntN(20_000)) * time.Microsecond)
		if i%10 == 9 {
			r.handleOf("shared")
			r.destroySession()
		}
		r.takeOver()
		current.Store(r.client)
	}
	stop()
	all.Wait()
	if locks := rival.lockMap(shared.Handle, workers); locks != "........" {
		t.Errorf("the locks are %s", locks)
	}
	r.Prune(keepNone, keepNone)
	for key := range keys.Load() {
		r.Settle(key + 1)
	}
	rival.awaitClosed(shared.Handle)
	lab.Eventually(t, "no record is left", func() bool { return r.records() == 0 })
}
