package fs

import (
	"bytes"
	"context"
	"errors"

	"fusenfs.io/csi/fusenfs/internal/broadcast"
	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/state"
)

var errChanged = errors.New("the file changed on the server while it was out of reach, after its writer here had gone")

// writeGuard keeps the data of a writer who went during an outage from landing on a successor's.
// By the time that the server is back, the pod may have started anew on another node. So nothing
// is sent, or sent again, until the file is seen to be unchanged. Writes that are on their way are
// left to be answered: a server that was only slow must not look like another writer.
// It is guarded by node.mu.
type writeGuard struct {
	file     *file
	record   state.Typed[guardRecord] // zero unless a check is due
	changed  bool                     // the check has failed
	checking gate
	sending  int // writes
	ended    broadcast.Signal
}

// raiseIfDeserted is called during an outage.
func (g *writeGuard) raiseIfDeserted() {
	f, fs := g.file, g.file.fs
	cache := f.node.lock()
	defer f.node.mu.Unlock()
	if !g.record.IsZero() || f.queue.Empty() || f.hasWritableHandle() && !fs.Lingering() {
		return
	}
	attr, _ := cache.Attr()
	fields := guardRecord{node: f.node.id}
	fields.ownUntil.Store(max(fs.leaving.Fields().ownUntil.Load(), attr.Ctime.Std().UnixNano()))
	var err error
	if g.record, err = state.Put(fs.store, guardKind, &fields, ""); err != nil {
		fs.log.Warn("cannot hold a closed file's data back until the file is checked", "inode", f.node.fileID(), "error", err)
	}
}

func (g *writeGuard) isRaised() (raised bool) {
	g.file.node.with(func(*nodeCache) { raised = !g.record.IsZero() })
	return raised
}

// reset needs an empty queue.
func (g *writeGuard) reset() {
	g.record.Free()
	g.changed = false
}

// settle comes before an open, so that a new writer's data does not share the fate of the old.
func (g *writeGuard) settle(r request) (err error) {
	g.file.withQueue(func(q *writeback.Queue) {
		if !g.record.IsZero() {
			if err = q.Commit(r.wait); q.Empty() {
				g.reset()
			}
		}
	})
	return err
}

// write sends an extent, once the guard lets it. A commit needs no guard: it changes nothing,
// and if the server has lost the data, the writes come again.
func (g *writeGuard) write(target nfs.File, as writeback.Writer, send func(request) (nfs.Written, error)) (written nfs.Written, err error) {
	for fs, n := g.file.fs, g.file.node; ; {
		if r := fs.background(fs.life); g.isRaised() {
			if err := g.checking.hold(r, func() error { return g.check(r, target, as) }); err != nil {
				return written, err
			}
		}
		ctx, stop := rpc.WithVeto(fs.life, g.isRaised)
		n.with(func(*nodeCache) { g.sending++ })
		written, err = send(fs.background(ctx))
		vetoed := err != nil && errors.Is(context.Cause(ctx), rpc.ErrVetoed)
		stop()
		n.with(func(*nodeCache) {
			g.sending--
			g.ended.Raise()
			switch {
			case err != nil || g.record.IsZero():
			case written.Attr == nil:
				g.record.Free() // the link has held, and there is no stamp to go by
			default:
				ownUntil := &g.record.Fields().ownUntil
				ownUntil.Store(max(ownUntil.Load(), written.Attr.Ctime.Std().UnixNano()))
			}
		})
		if !vetoed {
			return written, err
		}
	}
}

// check waits for the server, and returns errChanged unless the file is as we left it.
func (g *writeGuard) check(r request, target nfs.File, as writeback.Writer) (err error) {
	f := g.file
	f.node.mu.Lock()
	for err == nil && g.sending > 0 && !g.record.IsZero() {
		ended := g.ended.Next()
		f.node.mu.Unlock()
		err = r.wait(ended)
		f.node.mu.Lock()
	}
	if g.changed {
		err = errChanged
	}
	if err != nil || g.record.IsZero() {
		f.node.mu.Unlock()
		return err
	}
	ownUntil := g.record.Fields().ownUntil.Load()
	f.node.mu.Unlock()

	var attr nfs.Attr
	err = f.call(r, target, as, func(ctx context.Context) (err error) {
		attr, err = f.fs.client.GetAttr(ctx, target.Handle)
		return err
	})
	if err == nil && attr.Ctime.Std().UnixNano() > ownUntil {
		err = explainedByOwnWrites(r, f, target, as, attr.Size)
	}
	f.node.with(func(*nodeCache) {
		if g.changed = errors.Is(err, errChanged); err == nil {
			g.record.Free() // from here on the changes are ours, also for a successor
		}
	})
	return err
}

// explainedByOwnWrites is for a server that was frozen until its connection was given up, and on
// waking ran the writes that had reached it. It accepts a file that holds one of those, has no other byte where we have data,
// and either has all of our data or ends where the part that it has does.
func explainedByOwnWrites(r request, f *file, target nfs.File, as writeback.Writer, size uint64) error {
	var ranges []writeback.Range
	f.withQueue(func(q *writeback.Queue) { ranges = q.Ranges() })
	landed, complete, endsWithOurs := false, true, false
	for _, extent := range ranges {
		if extent.Start >= size {
			complete = false
			continue
		}
		var ours writeback.Overlay
		f.withQueue(func(q *writeback.Queue) { ours = q.Overlay(extent.Start, extent.End) })
		var there []byte
		err := f.call(r, target, as, func(ctx context.Context) (err error) {
			there, err = metadir.ReadAt(ctx, f.fs.client, target.Handle, extent.Start, int(extent.End-extent.Start))
			return err
		})
		if err != nil {
			return err
		}
		want := make([]byte, extent.End-extent.Start)
		if ours.Apply(want, 0); !bytes.Equal(there, want) {
			return errChanged
		}
		landed, endsWithOurs = landed || !extent.Answered, endsWithOurs || extent.End == size
	}
	if landed && (complete || endsWithOurs) {
		return nil
	}
	return errChanged
}
