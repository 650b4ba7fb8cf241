package fs

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/state"
)

const (
	// unusedPatience is how long a stat of an unused mount waits for the server.
	unusedPatience = 2 * time.Second
	// landingTime is how long after it was sent a write may still be stamped, for it to count as ours.
	landingTime = time.Second
)

var errChanged = errors.New("the file changed on the server while it was out of reach, after the volume was unmounted here")

// leaving sees a mount out while its server is away. The kubelet must be able to stat it once
// the last pod has gone, and the writes that it acknowledged must outlast the unmount. By the
// time that the server is back, the pod's successor may have written on another node. So such
// a mount lingers: it sends nothing more to a file until it has seen that the file is unchanged.
type leaving struct {
	record     state.Typed[leavingRecord]
	writes     atomic.Pointer[writeGeneration]
	unanswered atomic.Int32 // writes and commits
}

// writeGeneration is the writes that were started since a lingering mount last met an outage.
type writeGeneration struct {
	*generation
	mustCheck bool
}

// writeCheck is the verdict on one file, for one writeGeneration.
type writeCheck struct {
	gate    gate // guards what follows
	of      *writeGeneration
	verdict error
}

func (l *leaving) restore(fs *FS) (err error) {
	for r := range state.All[leavingRecord](fs.store, leavingKind) {
		l.record = r
	}
	if l.record.IsZero() {
		l.record, err = state.Put(fs.store, leavingKind, &leavingRecord{}, "")
	}
	l.writes.Store(&writeGeneration{newGeneration(fs.life), err == nil && fs.Lingering()})
	return err
}

func (l *leaving) isUnused() bool { return l.record.Fields().unused.Load() != 0 }

// SetUnused says whether every pod has left the mount.
func (fs *FS) SetUnused(unused bool) {
	var word uint64
	if unused {
		word = 1
	}
	fs.leaving.record.Fields().unused.Store(word)
}

// describeUnusedRoot never waits long. The kubelet stats the staging path before it unstages a
// volume, and if that hangs, every later pod of the claim does. No pod can be misled.
func describeUnusedRoot(r request, out *fuse.AttrOut) {
	var cancel context.CancelFunc
	r.ctx, cancel = context.WithTimeout(r.ctx, unusedPatience)
	defer cancel()
	if root := r.fs.nodes.root; r.fs.Outage() != nil || describe(r, root, (*node).freshAttr, &out.Attr, out.SetTimeout) != nil {
		out.Attr = lastDescription(root)
	}
}

// Lingering reports whether this or an earlier process has called Linger.
func (fs *FS) Lingering() bool { return fs.leaving.record.Fields().lingerUntil.Load() != 0 }

// Linger is Drain for a mount that has been unmounted. It gives up when keep has passed since its
// first call. begun runs once a successor would carry on with it.
func (fs *FS) Linger(ctx context.Context, keep time.Duration, begun func()) error {
	l := &fs.leaving
	until := &l.record.Fields().lingerUntil
	until.CompareAndSwap(0, time.Now().Add(keep).UnixNano())
	begun()
	ctx, cancel := context.WithDeadline(ctx, time.Unix(0, until.Load()))
	defer cancel()
	go func() {
		for wasOut := false; ctx.Err() == nil; time.Sleep(interrupt.Poll) {
			isOut := fs.Outage() != nil
			if isOut && !wasOut {
				// The client would send these again as soon as the server is back.
				l.writes.Swap(&writeGeneration{newGeneration(fs.life), true}).cancel()
			}
			wasOut = isOut
		}
	}()
	return fs.Drain(ctx)
}

// guard runs a write or commit of buffered data, again if Linger cuts it short.
func (l *leaving) guard(f *file, target nfs.File, as writeback.Writer, isWrite bool, send func(request) error) (err error) {
	fs := f.fs
	for {
		writes := l.writes.Load()
		r := fs.background(writes.ctx)
		if err = nil; isWrite && writes.mustCheck {
			err = f.check.run(r, writes, func() error { return l.checkUnchanged(r, f, target, as) })
		}
		if err == nil {
			if l.unanswered.Add(1) == 1 {
				l.noteContact(fs)
			}
			if err = send(r); err == nil {
				l.noteContact(fs)
			}
			l.unanswered.Add(-1)
		}
		if err == nil || writes == l.writes.Load() {
			return err
		}
	}
}

// noteContact follows an answer, and the first call after all were answered. The link was up
// at the last of these moments at the latest, so no write of ours can have landed much later.
func (l *leaving) noteContact(fs *FS) {
	if ownUntil, now := &l.record.Fields().ownUntil, fs.clock.ServerTime(); now > 0 && !fs.Lingering() {
		ownUntil.Store(now + int64(landingTime))
	}
}

func (c *writeCheck) run(r request, of *writeGeneration, check func() error) error {
	return c.gate.hold(r, func() error {
		if c.of != of {
			c.of, c.verdict = of, check()
		}
		return c.verdict
	})
}

// checkUnchanged waits for the server, and returns errChanged unless the file is as we left it.
func (l *leaving) checkUnchanged(r request, f *file, target nfs.File, as writeback.Writer) error {
	var attr nfs.Attr
	err := f.call(r, target, as, func(ctx context.Context) (err error) {
		attr, err = f.fs.client.GetAttr(ctx, target.Handle)
		return err
	})
	last, unknown := f.node.lastAttr()
	if err != nil || unknown == nil && attr.Change == last.Change || attr.Ctime.Std().UnixNano() <= l.record.Fields().ownUntil.Load() {
		return err
	}
	return explainedByOwnWrites(r, f, target, as, attr.Size)
}

// explainedByOwnWrites is for a server that was frozen, and on waking ran the writes that had
// reached it. It accepts a file that holds one of those, has no other byte where we have data,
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
