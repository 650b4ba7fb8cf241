package delegation

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

// stuckFetches reads the first files of a directory. Each open of a later one runs stuck, until all
// fetches that can run at once are in it. It returns one such file, and one whose fetch waits for its turn.
func (r *rig) stuckFetches(stuck func(context.Context) error) (running, queued nfs.Expectation) {
	const read = 8
	ctx := r.t.Context()
	var names []nfs.Expectation
	for i := range 100 {
		names = append(names, r.plant(fmt.Sprintf("%02d", i)))
	}
	for _, err := range nfs.Pages(func(from nfs.Cursor) (nfs.DirPage, error) { return r.ReadDir(ctx, r.root, from) }) {
		r.check(err)
	}
	for _, name := range names[:2] {
		r.check(second(r.read(ctx, name)))
	}
	var calls atomic.Int32
	entered := make(chan nfs.Handle, len(names))
	r.server.Intercept(func(ctx context.Context, call nfstest.Call, execute func() error) error {
		later := slices.ContainsFunc(names[read:], func(name nfs.Expectation) bool { return name.File == call.Handle })
		if call.Op == nfstest.OpOpen && later && calls.Add(1) <= mostFetches {
			entered <- call.Handle
			if err := stuck(ctx); err != nil {
				return err
			}
		}
		return execute()
	})
	for _, name := range names[2:read] {
		r.check(second(r.read(ctx, name)))
		synctest.Wait()
	}
	if len(entered) != mostFetches {
		r.t.Fatalf("%d fetches are under way", len(entered))
	}
	first := <-entered
	return names[slices.IndexFunc(names, func(name nfs.Expectation) bool { return name.File == first })], names[read+2*mostFetches]
}

func TestNoCallWaitsForAFetchThatItCouldDoWithout(t *testing.T) {
	simulate(t, func(r *rig) {
		ctx := r.t.Context()
		running, queued := r.stuckFetches(func(ctx context.Context) error { return nfstest.Sleep(ctx, time.Minute) })
		if r.files[byHandle(queued.File)] == nil {
			t.Fatal("no fetch waits for its turn")
		}
		calls := map[string]func() error{
			"a stat":                              func() error { return second(r.GetAttr(ctx, running.File)) },
			"a lookup":                            func() error { return second(r.Lookup(ctx, r.root, running.Name)) },
			"an open behind other files' fetches": func() error { return second(r.read(ctx, queued)) },
		}
		done := make(chan struct{})
		for name, call := range calls {
			go func() {
				began := time.Now()
				if err := call(); err != nil || time.Since(began) > 0 {
					t.Errorf("%s ended after %v with %v", name, time.Since(began), err)
				}
				done <- struct{}{}
			}()
		}
		for range calls {
			<-done
		}
		time.Sleep(time.Minute)
	})
}

// The client sends a call again after NFS4ERR_DELAY as it does after this loss, with pauses that grow.
func TestAFetchIsSentOnce(t *testing.T) {
	simulate(t, func(r *rig) {
		running, _ := r.stuckFetches(nfstest.Fail(nfstest.ErrLost))
		var resent atomic.Int32
		r.server.Intercept(func(_ context.Context, call nfstest.Call, execute func() error) error {
			if call.Resent {
				resent.Add(1)
			}
			return execute()
		})
		if data, err := r.read(r.t.Context(), running); data != running.Name {
			t.Errorf("the file reads %q, %v", data, err)
		}
		if time.Sleep(time.Second); resent.Load() != 0 {
			t.Errorf("%d fetches were sent again", resent.Load())
		}
	})
}
