package nfs4

import (
	"context"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/test/lab"
)

func (r *rig) openWithContents(ctx context.Context, name string, e nfs.Expectation) (*nfs.Contents, error) {
	contents := &nfs.Contents{Limit: 64 << 10}
	e.Name = name
	_, _, err := r.Open(nfs.WithPiggyback(ctx, nfs.Piggyback{Expect: []nfs.Expectation{e}, Contents: contents}), nfs.File{Handle: e.File}, nfs.ReadAccess)
	return contents, err
}

func TestRefusedContentsDoNotFailTheOpen(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	r.create("f")
	e := r.expectation("f")
	for _, status := range []nfs.Status{nfs.ErrLocked, wire.ErrDelay, wire.ErrBadStateID} {
		strike(s, 1, refusing[*wire.Read](status))
		if contents, err := r.openWithContents(r.ctx, "f", e); err != nil || contents.Done {
			t.Errorf("after %v the open returned %v, and Done is %v", status, err, contents.Done)
		}
	}
}

func TestContentsFitEightOperations(t *testing.T) {
	s, r := newSabotagedRig(t, narrowing(session.MinOps, 1<<20))
	lab.Check(t, r.write(r.create("f"), "text"))
	e := r.expectation("f")
	got := s.watch(func() {
		contents, err := r.openWithContents(r.ctx, "f", e)
		if lab.Check(t, err); string(contents.Data) != "text" {
			t.Errorf("it read %q", contents.Data)
		}
	})
	if want := "LOOKUP VERIFY OPEN GETATTR READ"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// TestNewerKnfsd in test/client shows what a second READ brings from Linux 6.12, but only with -long.
func TestACompoundHasOneRead(t *testing.T) {
	s, r := newSabotagedRig(t, nil)
	r.create("f")
	e := r.expectation("f")
	p := nfs.Piggyback{Contents: &nfs.Contents{Limit: 4096}, Peek: &nfs.Peek{File: e.File, Data: make([]byte, 32)}}
	got := s.watch(func() {
		_, _, err := r.Open(nfs.WithPiggyback(r.ctx, p), nfs.File{Handle: e.File}, nfs.ReadAccess)
		lab.Check(t, err)
	})
	if want := "OPEN GETATTR READ"; got != want || !p.Contents.Done || p.Peek.Done {
		t.Errorf("got %s, want %s; the contents were read: %v, and the record: %v", got, want, p.Contents.Done, p.Peek.Done)
	}
}

// The server keeps no reply that has a file's contents, so nothing but another OPEN can tell the stateid.
func TestOpenWhoseLongReplyIsLostIsClosed(t *testing.T) {
	for name, end := range map[string]func(r, rival *rig, cancel func()){
		"the caller goes":  func(r, _ *rig, cancel func()) { cancel() },
		"the process dies": func(r, _ *rig, _ func()) { r.Detach() },
		"the repeat fails": func(r, rival *rig, _ func()) {
			_, _, err := rival.Rename(r.ctx, r.root, "f", r.root, "moved")
			lab.Check(r.t, err)
			r.proxy.Heal()
		},
	} {
		t.Run(name, func(t *testing.T) {
			_, r := newSabotagedRig(t, forgetfulServer())
			f, rival := r.create("f"), r.rival()
			r.Close(f)
			e := r.expectation("f")
			ctx, cancel := context.WithCancel(r.ctx)
			defer cancel()
			wait := r.strandNext(afterServer, func() error {
				_, err := r.openWithContents(ctx, "f", e)
				return err
			})
			if !rival.isOpen(f.Handle, true) {
				t.Fatal("the OPEN did not reach the server")
			}
			if end(r, rival, cancel); wait() == nil {
				t.Fatal("the open succeeded")
			}
			if r.proxy.Heal(); name == "the process dies" {
				r.takeOver()
				r.Prune(keepNone, keepAll)
			}
			rival.awaitClosed(f.Handle)
			lab.Eventually(t, "no record is left", func() bool { return r.records() == 0 })
		})
	}
}

// forgetfulServer keeps only the replies that it is asked to, as Linux's does.
func forgetfulServer() func(*compound) {
	uncached := map[wire.Sequence]bool{}
	return func(c *compound) {
		op, index := opOf[*wire.Sequence](c)
		if index < 0 {
			return
		}
		id := wire.Sequence{Session: op.Session, Slot: op.Slot, Sequence: op.Sequence}
		if uncached[id] {
			c.refuse(0, wire.ErrRetryUncachedRep)
		} else {
			uncached[id] = !op.CacheThis
		}
	}
}
