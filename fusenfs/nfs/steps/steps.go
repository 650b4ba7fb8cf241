// Package steps runs the steps of an nfs.Piggyback as calls of their own. NFSv3 always needs
// that, and NFSv4 does where a COMPOUND has no room for them.
package steps

import (
	"context"
	"errors"
	"slices"
	"sync"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Before runs the steps that precede a call, and returns the context for that call. ctx must
// come from nfs.TakePiggyback. If an earlier copy of the call may have taken effect, the name may
// be another file's by now, so a repeat pays for the expectations that are IfFree too.
func Before(ctx context.Context, server nfs.Client, p nfs.Piggyback, repeat bool) (context.Context, error) {
	for _, e := range p.Expect {
		if e.IfFree && !repeat {
			continue
		}
		if _, err := Check(ctx, server, e); err != nil {
			return ctx, err
		}
	}
	if p.First == nil {
		return ctx, nil
	}
	_, err := server.Write(ctx, nfs.File{Handle: p.First.File}, nfs.Write{Offset: p.First.Offset, Data: p.First.Data, Stable: true})
	if isRefusal(err) {
		return ctx, &nfs.FirstError{Err: err}
	} else if err != nil {
		return ctx, err
	}
	p.First.Done = true
	// EINTR would tell the caller that nothing has happened.
	return interrupt.With(ctx, nil), nil
}

// Check returns the attributes of the expected file, or nfs.ErrUnexpected.
func Check(ctx context.Context, server nfs.Namespace, e nfs.Expectation) (nfs.Attr, error) {
	var (
		found nfs.Entry
		err   error
	)
	if e.Name != "" {
		found, err = server.Lookup(ctx, e.Dir, e.Name)
	}
	if e.File == "" && errors.Is(err, nfs.ErrNoEnt) {
		return nfs.Attr{}, nil
	} else if e.File == "" && err == nil {
		return nfs.Attr{}, nfs.ErrUnexpected
	}
	// Another handle with the same id is a second handle of the file, or that of a later file.
	if e.Name == "" || err == nil && found.Attr.FileID == e.FileID && found.Handle != e.File {
		found.Attr, err = server.GetAttr(ctx, e.File)
	}
	if isRefusal(err) || err == nil && found.Attr.FileID != e.FileID {
		return nfs.Attr{}, nfs.ErrUnexpected
	}
	return found.Attr, err
}

// Vacancies takes out of p the expectations that a name is free.
func Vacancies(p nfs.Piggyback) (vacancies, rest nfs.Piggyback) {
	all := p.Expect
	p.Expect = nil
	for _, e := range all {
		if e.File == "" {
			vacancies.Expect = append(vacancies.Expect, e)
		} else {
			p.Expect = append(p.Expect, e)
		}
	}
	return vacancies, p
}

// About takes out of p an expectation whose Check can stand in for a GETATTR of h, if it has one.
func About(p nfs.Piggyback, h nfs.Handle) (about *nfs.Expectation, rest nfs.Piggyback) {
	at := slices.IndexFunc(p.Expect, func(e nfs.Expectation) bool { return e.File == h })
	if at < 0 || p.First != nil {
		return nil, p
	}
	about, p.Expect = &p.Expect[at], slices.Concat(p.Expect[:at], p.Expect[at+1:])
	return about, p
}

// ReadBeside starts to read the contents of the file that an Open is about to check. contents may be nil.
func ReadBeside(ctx context.Context, server nfs.Data, h nfs.Handle, contents *nfs.Contents) (wait func()) {
	var reading sync.WaitGroup
	if contents != nil {
		reading.Go(func() {
			buf := make([]byte, contents.Limit)
			n, _, err := server.Read(ctx, nfs.File{Handle: h}, 0, buf)
			contents.Data, contents.Done, contents.Unordered = buf[:n], err == nil, true
		})
	}
	return reading.Wait
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[nfs.Status](err)
	return refused
}
