package fs

import (
	"context"
	"errors"
	"syscall"

	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/writeback"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// victim is the file that is about to lose a name.
type victim struct {
	namedFile
	file    *file   // set for a regular file, whose gate keeps opens out until release
	request request // that holds it
}

// findVictim is find for the file that loses its name.
func (c *nameChange) findVictim(r request, at place, mayBeAbsent bool) (v victim, err error) {
	id, decided := r.Decided()
	if !decided {
		id = dircache.Unknown
	}
	var recalled bool
	if v.namedFile, recalled = recall(r, at, asVictim); !recalled {
		v.namedFile, err = c.find(r, at, id, mayBeAbsent)
	}
	if err == nil && v.node != nil && v.node.fileType == nfs.Regular {
		err = v.hold(r)
	}
	return v, err
}

func (v *victim) hold(r request) error {
	f, err := useFile(v.node)
	if errors.Is(err, syscall.ESTALE) {
		return nil // forgotten by the kernel, so not open
	}
	if err != nil {
		return err
	}
	if err := r.wait(f.gate); err != nil {
		f.unuse()
		return err
	}
	v.file, v.request = f, r
	f.withQueue(func(q *writeback.Queue) {
		if len(f.handles) == 0 {
			// Its last mapped pages may be on their way, and would count as lost. The removal reports any failure.
			_ = q.Commit(r.wait)
		}
	})
	return nil
}

// release also removes a hidden name that is no longer needed, before the caller hears that the file is gone. The
// kernel tells us of a close only after that has returned. So a program that closes a file, removes it and
// writes the next could find the first one's space still in use.
func (v *victim) release() {
	f := v.file
	if f == nil {
		return
	}
	f.gate.release()
	var closed bool
	if f.node.with(func(*nodeCache) { closed = len(f.handles) == 0 && !f.hidden.IsZero() }); !closed {
		f.unuse()
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		f.finish(f.fs.background(f.fs.life))
	}()
	_ = v.request.wait(done) // the name has gone in any case
}

// blame returns the error of a call that was to take the name. A directory that is not empty may have come after the
// check, which in a sticky directory the caller may have no right to. The call has changed nothing, so it can be made again.
func (v *victim) blame(r request, err error) error {
	full := errors.Is(err, nfs.ErrNotEmpty) || errors.Is(err, nfs.ErrExist)
	if !full || !isSticky(v.at.dir) {
		return err
	}
	if now, _, failure := askForName(r, v.at.dir, v.at.name); failure == nil && now.Handle != v.entry.Handle {
		return nfs.ErrUnexpected
	}
	return err
}

// asTarget is the victim's place, for a rename. NFSv4 checks a victim in the same call, but not that there is none.
func (v *victim) asTarget() ownership.Place {
	to, dir := v.at.forModel(), v.at.dir.asKnown()
	to.Raced = func(change nfs.DirChange) bool {
		return dir.missed(change) && (v.entry.Handle == "" || isUnmoved(change))
	}
	return to
}

// mustHide reports whether the file needs another name to stay open on this node.
func (v *victim) mustHide(r request) (must bool) {
	if v.file != nil {
		_, must = r.Decided()
		v.file.node.with(func(*nodeCache) { must = must || len(v.file.handles) > 0 && v.file.hidden.IsZero() })
	}
	return must
}

// losingName comes before the file loses a name, while its file id is still its own. The
// result does the books afterwards; if unsure, the name may have been another file's by then.
// begun is for readBeforeRemoval.
func (v *victim) losingName(r request, begun bool) (func(unsure bool), error) {
	fs, n, entry := r.fs, v.node, v.entry
	isLast := entry.Handle != "" && (entry.Attr.Type == nfs.Directory || entry.Attr.Nlink <= 1)
	file := ownership.File{Entry: entry}
	var counted bool
	if !v.recalled.IsZero() {
		file.Cached, counted = v.recalled.Fields().owner(), v.recalled.Fields().noted.Load() != 0
	}
	var forgetOwner func()
	if isLast {
		if err := readBeforeRemoval(r, begun || !v.recalled.IsZero(), func(ctx context.Context) (err error) {
			forgetOwner, err = fs.owners.Removing(ctx, file)
			return err
		}); err != nil {
			return nil, err
		}
	}
	return func(unsure bool) {
		if n != nil {
			n.with(func(c *nodeCache) { c.Unlinked(isLast && !unsure) })
		}
		if !isLast || unsure && !isGone(r, entry.Handle) {
			return
		}
		if forgetOwner(); counted {
			return
		}
		if entry.Attr.Type != nfs.Regular {
			entry.Attr.Size = 0 // the quota counts only files' lengths
		}
		_ = fs.count(entry.Handle, -int64(entry.Attr.Size), -1)
	}, nil
}

func isGone(r request, h nfs.Handle) bool {
	var attr nfs.Attr
	err := r.uninterruptible().run(func(ctx context.Context) (err error) {
		attr, err = r.fs.client.GetAttr(ctx, h)
		return err
	})
	return errors.Is(err, nfs.ErrStale) || err == nil && attr.Nlink == 0
}
