package session

import (
	"context"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/record"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/test/lab"
)

func (r *rig) succeed() {
	r.Client = New(r.config, record.NewStore(r.config.State, r.config.Log))
	_, err := r.Load()
	lab.Check(r.t, err)
	lab.Check(r.t, r.Resume(r))
}

// The first statement of Detach runs while a call has a slot and is not yet in the journal.
func TestNothingIsSentOnceTheRecordsAreClosed(t *testing.T) {
	r, ctx := newRig(t), nfs.WithKey(t.Context(), 5)
	request := On("dir", &wire.Remove{Name: "once"})
	request.Mutates, request.Keyed = true, true
	err := r.Do(ctx, request, Hooks{Prepare: func(wire.Channel) ([]wire.Op, error) {
		r.records.Close()
		return nil, nil
	}})
	lab.ExpectError(t, "the first call", err, rpc.ErrClosed)
	r.Detach()
	r.succeed()
	lab.Check(t, r.remove(ctx, "once", 0))
	r.expect("remove once")
}

// Finish releases the open to the cleaner, so by then no call may overtake the request.
func TestClientIsFencingWhenAnUnansweredMutationFinishes(t *testing.T) {
	r := newRig(t)
	ctx, cancel := context.WithCancel(t.Context())
	r.change(func() { r.swallow = cancel })
	request := On("dir", &wire.Remove{Name: "first"})
	request.Mutates = true
	_ = r.Do(ctx, request, Hooks{Finish: func(nfs.Status) {
		r.Client.mu.Lock()
		defer r.Client.mu.Unlock()
		if r.phase() == ready {
			t.Error("other calls may still be sent")
		}
	}})
}
