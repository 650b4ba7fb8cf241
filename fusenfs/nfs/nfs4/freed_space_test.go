package nfs4

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/test/lab"
)

// A removed file keeps its space until the server has heard of its close.
func TestAWriteOnAFullDiskGetsTheSpaceOfFilesJustRemoved(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{DiskSize: 16 << 20})
	r, data := newRig(t, b.Endpoint, "/"), string(make([]byte, 512<<10))
	target := r.create("target")
	var files []nfs.File
	for err := error(nil); !errors.Is(err, nfs.ErrNoSpc); {
		lab.Check(t, err)
		files = append(files, r.create(fmt.Sprint(len(files))))
		err = r.write(files[len(files)-1], data)
	}
	// The removals carry the CLOSEs of the files that stay.
	for _, f := range slices.Backward(files) {
		r.Close(f)
	}
	for _, name := range []string{"0", "1"} {
		_, err := r.Remove(r.ctx, r.root, name)
		lab.Check(t, err)
	}
	lab.Check(t, r.write(target, data))
}

func TestARefusalForSpaceIsFinalOnceNothingWaitsToGoBack(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	for key, c := range []struct {
		closed, returned bool
		refusals         int
		want             error
	}{
		{refusals: 1, want: nfs.ErrDQuot},
		{closed: true, refusals: 1},
		{returned: true, refusals: 1},
		{closed: true, refusals: 2, want: nfs.ErrDQuot},
	} {
		f, refusals := r.create(fmt.Sprint("file", key)), c.refusals
		s.set(func(call *compound) {
			if _, index := opOf[*wire.Create](call); index >= 0 && refusals > 0 {
				refusals--
				call.refuse(index, nfs.ErrDQuot)
			} else if op, index := opOf[*wire.Open](call); index >= 0 {
				call.forward(call.ops...)
				op.Res.DelegateType, op.Res.Delegation = wire.DelegateRead, wire.StateID{Seq: 1, Other: [12]byte{1}}
			}
		})
		if c.closed {
			r.Close(f)
		}
		if c.returned {
			r.open(f.Handle) // the delegation was not asked for, and so is on its way back
		}
		// The repeat of a keyed call must get the outcome that its caller got.
		for round := range 2 {
			_, err := r.Make(nfs.WithKey(r.ctx, uint64(key+1)), r.root, fmt.Sprint(key), nfs.Object{Type: nfs.Directory})
			if !errors.Is(err, c.want) {
				t.Errorf("with %+v the mkdir gave %v", c, err)
			}
			if round == 0 {
				r.Close(r.create(fmt.Sprint("closed", key))) // which is no reason to send it again
			}
		}
		s.set(nil)
		lab.Check(t, r.opens.FlushCloses(r.ctx))
	}
}

// A second COMMIT could succeed although the data is gone.
func TestARefusedCommitIsNotRepeated(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f := r.create("file")
	strike(s, 1, refusing[*wire.Commit](nfs.ErrNoSpc))
	r.Close(r.create("closed"))
	_, err := r.Commit(r.ctx, f)
	lab.ExpectError(t, "the commit", err, nfs.ErrNoSpc)
}
