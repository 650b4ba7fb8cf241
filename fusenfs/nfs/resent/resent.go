// Package resent finds the true outcome of a mutation that may have been sent twice.
//
// If the first copy of a CREATE ran and its reply was lost, the second meets EEXIST. That
// happens on NFSv3 when the server's reply cache misses, and on NFSv4.1 when the session
// is lost too. The client then looks at the result to see whether the change is its own.
// docs/semantics.md lists the races in which another client's change can mislead it.
package resent

import (
	"context"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// clockTick is how far a kernel's file times may lag behind its clock.
const clockTick = 10 * time.Millisecond

// Check recognises the effect of one mutation.
type Check struct {
	// Refusal is what a second copy meets after the first has taken effect.
	Refusal nfs.Status
	// Look says whether the effect is there, and returns the file if it met one.
	// It is nil where the refusal is evidence enough, as ENOENT is that a name is gone.
	Look func(context.Context) (found nfs.Entry, ours bool, err error)
	// Name, in Dir, is the one that the mutation takes away, if any.
	Dir  nfs.Handle
	Name string
}

// Outcome takes the error of a mutation's last copy. It returns no error, and the file
// that Look found, if an earlier copy caused it.
func (c Check) Outcome(ctx context.Context, err error) (nfs.Entry, error) {
	if !errors.Is(err, c.Refusal) {
		return nfs.Entry{}, err
	}
	if c.Look == nil {
		return nfs.Entry{}, nil
	}
	// EINTR would tell the caller that nothing has happened.
	found, ours, lookErr := c.Look(interrupt.With(ctx, nil))
	if _, refused := errors.AsType[nfs.Status](lookErr); refused || lookErr == nil && !ours {
		return nfs.Entry{}, err
	}
	return found, lookErr
}

// Mark gives a new file a birthmark, and returns it: an access time that is all but now,
// and that no other client will pick. An access time that the caller asks for serves instead.
// A symlink gets none, since not every server sets its times and its target is as good a mark.
//
// The verifier of an exclusive create does the same job, but it leaves nonsense in the
// times, and the SETATTR that puts them right either costs a round trip or erases the
// verifier before the reply is out.
func Mark(what *nfs.Object, birthmark nfs.Time) nfs.Time {
	if asked := what.Set.Atime; asked != nil && !asked.Now {
		return asked.Time
	}
	if what.Type != nfs.Symlink {
		what.Set.Atime = &nfs.SetTime{Time: birthmark}
	}
	return birthmark
}

// Create recognises a file that went through Mark. Unless sent is zero, it also
// accepts one that was born at that time and is still as it was born.
func Create(server nfs.Namespace, dir nfs.Handle, name string, what nfs.Object, sent time.Time) Check {
	return Check{Refusal: nfs.ErrExist, Look: func(ctx context.Context) (nfs.Entry, bool, error) {
		found, err := server.Lookup(ctx, dir, name)
		if err != nil || found.Attr.Type != what.Type {
			return found, false, err
		}
		if what.Type == nfs.Symlink {
			target, err := server.ReadLink(ctx, found.Handle)
			return found, target == what.Target, err
		}
		return found, bearsMark(found.Attr, what.Set.Atime.Time) || isHalfMade(found.Attr, sent), nil
	}}
}

// bearsMark allows for servers that keep times more coarsely. A whole second is too
// weak a mark by itself, so the server must keep no finer times and the file be empty.
func bearsMark(attr nfs.Attr, mark nfs.Time) bool {
	for _, unit := range []uint32{1, 100, 1e3, 1e6} {
		if attr.Atime == (nfs.Time{Sec: mark.Sec, Nsec: mark.Nsec / unit * unit}) {
			return true
		}
	}
	return attr.Atime == nfs.Time{Sec: mark.Sec} && attr.Ctime.Nsec == 0 && isEmpty(attr)
}

// isHalfMade recognises a file whose server died before it set the access time.
func isHalfMade(attr nfs.Attr, sent time.Time) bool {
	age := attr.Ctime.Std().Sub(sent)
	untouched := attr.Atime == attr.Mtime && age >= -clockTick && age < time.Second
	return isEmpty(attr) && (untouched || bearsMark(attr, nfs.TimeOf(sent)))
}

func isEmpty(attr nfs.Attr) bool { return attr.Size == 0 || attr.Type == nfs.Directory }

// Link recognises a new name of h by its file id, since one file can have several handles.
func Link(server nfs.Namespace, h, dir nfs.Handle, name string) Check {
	return Check{Refusal: nfs.ErrExist, Look: func(ctx context.Context) (nfs.Entry, bool, error) {
		found, err := server.Lookup(ctx, dir, name)
		if err != nil {
			return found, false, err
		}
		attr, err := server.GetAttr(ctx, h)
		return nfs.Entry{Handle: h, Attr: attr}, attr.FileID == found.Attr.FileID && attr.FSID == found.Attr.FSID, err
	}}
}

// Remove recognises that a name is gone.
func Remove(dir nfs.Handle, name string) Check {
	return Check{Refusal: nfs.ErrNoEnt, Dir: dir, Name: name}
}

// Rename recognises that the old name is gone and the new one is there.
func Rename(server nfs.Namespace, fromDir nfs.Handle, fromName string, toDir nfs.Handle, toName string) Check {
	return Check{Refusal: nfs.ErrNoEnt, Dir: fromDir, Name: fromName, Look: func(ctx context.Context) (nfs.Entry, bool, error) {
		found, err := server.Lookup(ctx, toDir, toName)
		return found, true, err
	}}
}
