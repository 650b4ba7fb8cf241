package openstate

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// openOnGanesha returns a table with one file open.
func openOnGanesha(t *testing.T) (*Table, nfs.File) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{Protocols: "4"})
	table := newTable(t, nfs.Config{Source: options.Source{Server: g.Host}, Options: options.Defaults()})
	lab.Check(t, table.session.Dial(t.Context(), table, options.V42))
	t.Cleanup(table.session.Detach)
	table.Start()

	r, handle := &session.Request{Ops: []wire.Op{&wire.PutRootFH{}}, Mutates: true}, &wire.GetFH{}
	for name := range strings.SplitSeq(strings.Trim(lab.NoSquash, "/"), "/") {
		r.Ops = append(r.Ops, &wire.Lookup{Name: name})
	}
	op := table.BeginCreate(t.Context(), &r.Memo)
	op.Create, op.Name = true, "f"
	r.Ops = append(r.Ops, op, handle)
	lab.Check(t, table.Do(t.Context(), r))
	return table, nfs.File{Handle: handle.Res, Open: nfs.OpenID(r.Tag)}
}

func TestOwnersLeaveNoStateIDs(t *testing.T) {
	table, f := openOnGanesha(t)
	for owner := range uint64(20) {
		lock, write := nfs.Lock{Owner: owner / 2, End: 9}, &wire.Write{Data: []byte("under a lock")}
		lab.Check(t, table.Lock(t.Context(), f, lock))
		lab.Check(t, table.Do(t.Context(), session.On(f.Handle, write), Use{File: f, StateID: &write.StateID}))
		lab.Check(t, table.Unlock(t.Context(), f, lock))
	}
	table.mu.Lock()
	defer table.mu.Unlock()
	if left := table.opens[f.Open].owners; len(left) > 0 {
		t.Errorf("stateids are left: %v", left)
	}
}

func TestUnlockCannotSplitPastTheLimit(t *testing.T) {
	table, f := openOnGanesha(t)
	ctx, o := t.Context(), table.opens[f.Open]
	byteAt := func(at uint64) nfs.Lock { return nfs.Lock{Owner: 1, Start: at, End: at} }
	lab.Check(t, table.Lock(ctx, f, nfs.Lock{Owner: 1, End: nfs.ToEnd, Exclusive: true}))
	for i := range uint64(maxRanges - 2) {
		o.locks.Unlock(byteAt(10 + 2*i)) // which spares the server as many calls
	}
	lab.Check(t, table.Unlock(ctx, f, byteAt(5)))

	held, saved := o.locks.All(), slices.Clone(o.record.Bytes())
	lab.ExpectError(t, "an unlock that splits", table.Unlock(ctx, f, byteAt(1)), nfs.ErrNoLocks)
	if len(saved) == 0 || !bytes.Equal(o.record.Bytes(), saved) || !slices.Equal(o.locks.All(), held) {
		t.Error("the refused unlock changed the open")
	}
	if conflict, err := table.TestLock(ctx, f, nfs.Lock{Owner: 2, Start: 1, End: 1}); err != nil || conflict == nil {
		t.Errorf("the server has %v, %v on that byte", conflict, err)
	}

	for _, shortens := range []nfs.Lock{byteAt(0), byteAt(11)} {
		lab.Check(t, table.Unlock(ctx, f, shortens))
	}
	lab.Check(t, table.Unlock(ctx, f, byteAt(2)))
}
