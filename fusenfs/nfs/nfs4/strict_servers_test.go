package nfs4

import (
	"slices"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/test/lab"
)

// The first copy has spent the sequence number, and the next request under it would get that one's reply.
func TestRefusedRepeatDoesNotCostTheNextWrite(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	f, copies := r.create("f"), 0
	strike(s, 2, func(c *compound, _ *wire.Write, _ int) {
		if copies++; copies == 2 {
			c.refuse(0, nfs.ErrServerFault)
		}
	})
	r.proxy.DropReply(named("WRITE"))
	first := r.write(f, "one")
	lab.Check(t, r.write(f, "two"))
	r.expectText(f.Handle, "two")
	lab.Check(t, first)
}

func TestRepliesTooBigToCache(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	s.set(func(c *compound) {
		if sequence, index := opOf[*wire.Sequence](c); index >= 0 && sequence.CacheThis && len(c.ops) > 5 {
			c.refuse(index, wire.ErrRepTooBigToCache)
		}
	})
	for _, m := range mutations {
		call, check := r.stage(m, "uncached")
		check(call(r.ctx))
	}
}

func TestCloseGoesFirstWhereRemovedFilesAreStale(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	files := map[string]nfs.File{"first": r.create("first"), "second": r.create("second")}
	var removed []nfs.Handle
	s.set(func(c *compound) {
		for i, op := range c.ops {
			switch op := op.(type) {
			case *wire.Remove:
				removed = append(removed, files[op.Name].Handle)
			case *wire.PutFH:
				if slices.Contains(removed, op.Handle) {
					c.refuse(i, nfs.ErrStale)
					return
				}
			}
		}
	})
	// The link lets the rival look at the file afterwards.
	_, _, err := r.Link(r.ctx, files["second"].Handle, r.root, "witness")
	lab.Check(t, err)
	_, err = r.Remove(r.ctx, r.root, "first")
	lab.Check(t, err)
	r.Close(files["first"])
	lab.Check(t, r.opens.FlushCloses(r.ctx))

	r.Close(files["second"])
	_, err = r.Remove(r.ctx, r.root, "second")
	lab.Check(t, err)
	lab.Check(t, r.opens.FlushCloses(r.ctx))
	if r.rival().isOpen(files["second"].Handle, false) {
		t.Error("the server is left with an open that nothing can close")
	}
}

func TestCloseHasTheWholeStateID(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	h := r.rival().create("f").Handle
	var (
		opened  wire.StateID
		closes  []wire.StateID
		written []uint32
	)
	s.set(func(c *compound) {
		if write, index := opOf[*wire.Write](c); index >= 0 {
			written = append(written, write.StateID.Seq)
		}
		if open, index := opOf[*wire.Open](c); index >= 0 {
			c.forward(c.ops...)
			opened = open.Res.StateID
		} else if op, index := opOf[*wire.Close](c); index >= 0 {
			// The server acts as if it had seen a later OPEN, whose reply was lost.
			if closes = append(closes, op.StateID); op.StateID.Seq != 0 {
				c.refuse(index, wire.ErrOldStateID)
			}
		}
	})
	f, _, err := r.Open(r.ctx, nfs.File{Handle: h}, nfs.ReadAccess)
	lab.Check(t, err)
	_, _, err = r.Open(r.ctx, f, both)
	lab.Check(t, err)
	lab.Check(t, r.write(f, "text"))
	r.Close(f)
	lab.Check(t, r.opens.FlushCloses(r.ctx))
	s.set(nil)
	if want := []wire.StateID{opened, {Other: opened.Other}}; opened.Seq < 2 || !slices.Equal(closes, want) {
		t.Errorf("the CLOSEs had %v, want %v", closes, want)
	}
	if !slices.Equal(written, []uint32{0}) {
		t.Errorf("the WRITEs had the seqids %v, want one of zero", written)
	}
}
