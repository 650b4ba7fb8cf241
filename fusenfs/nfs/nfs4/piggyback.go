package nfs4

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/nfs/steps"
)

// longestWithSteps counts the operations of a RENAME between two directories that expects both names and has a First.
const longestWithSteps = 18

// firstPage is the part of a request in which the data of a WRITE must begin. If that begins in a later page, Linux's
// server stores the bytes from the start of that page (svc_fill_write_vector), and reports success.
const firstPage = 4096

var errNoRoom = errors.New("the steps must go as calls of their own")

// piggyback is one call's nfs.Piggyback, over all its attempts. It implements session.Steps.
type piggyback struct {
	nfs.Piggyback // First is nil once it is stable
	client        *client
	file          nfs.Handle // that the call itself starts with, if that is no directory

	vacancies nfs.Piggyback // its expectations that a name is free, which no COMPOUND can hold
	vacant    bool          // they were met since the last attempt
	ranApart  bool          // since the last attempt
	repeat    bool          // an attempt may have taken effect
	attempt
}

// attempt is the steps that are in one COMPOUND, and what became of them.
type attempt struct {
	before, after []wire.Op
	write         *wire.Write
	peek          *wire.Read
	contents      *wire.Read
	xattrs        *wire.ListXattrs
	followUp      *wire.GetAttr
	expectsOwn    bool // the call's own PUTFH is part of an expectation
	done          int  // how many of before succeeded, or -1 with no answer
	doneAfter     int  // and how many of after
	began         bool // the call's own PUTFH succeeded
}

// takePiggyback returns ctx's steps for a call on file, or on a directory if that is empty.
func (c *client) takePiggyback(ctx context.Context, file nfs.Handle) (*piggyback, context.Context) {
	p, ctx := nfs.TakePiggyback(ctx)
	if p.IsZero() {
		return nil, ctx
	}
	vacancies, p := steps.Vacancies(p)
	return &piggyback{Piggyback: p, vacancies: vacancies, client: c, file: file, attempt: attempt{done: -1}}, ctx
}

// around runs send, which makes a request with the steps that it is given. p may be nil.
func (p *piggyback) around(ctx context.Context, send func(context.Context, session.Steps) error) error {
	if p == nil {
		return send(ctx, nil)
	}
	err := send(ctx, p)
	for errors.Is(err, errNoRoom) {
		if p.repeat {
			ctx = uninterruptible(ctx)
		}
		apart, all := p.vacancies, !p.awaitsVacancies()
		if all {
			apart = p.Piggyback
		}
		if ctx, err = steps.Before(ctx, p.client, apart, p.repeat); err != nil {
			return err
		}
		if p.vacant = true; all {
			p.First, p.ranApart = nil, true
		}
		err = send(ctx, p)
	}
	if p.wrote() && p.First != nil {
		p.finishFirst(uninterruptible(ctx))
	}
	return p.blame(err)
}

func (p *piggyback) awaitsVacancies() bool { return !p.vacant && !p.vacancies.IsZero() }

// blame tells a step's refusal from the call's.
func (p *piggyback) blame(err error) error {
	switch {
	case !session.IsAnswer(err) || p.done < 0:
	case p.done < len(p.before) && p.write != nil && p.done >= len(p.before)-2:
		return &nfs.FirstError{Err: err}
	case p.done < len(p.before), p.expectsOwn && (!p.began || errors.Is(err, nfs.ErrStale)):
		return nfs.ErrUnexpected
	}
	return err
}

// Plan leaves out what is optional until the rest fits. Expectations that were checked apart are
// checked again for each attempt, since a grace period or a lost session may lie between two.
func (p *piggyback) Plan(r *session.Request, limits wire.Channel) (before, after []wire.Op, err error) {
	ranApart := p.ranApart
	p.attempt, p.ranApart, p.repeat = attempt{done: -1}, false, r.Uncertain
	r.LongReply = false
	if p.awaitsVacancies() {
		return nil, nil, errNoRoom
	}
	defer func() { p.vacant = err != nil }()
	if ranApart {
		return nil, nil, nil
	}
	if p.First != nil && p.client.weakWrites.Load() {
		return nil, nil, errNoRoom
	}
	for _, with := range []optional{
		{ifFree: true, contents: true, peek: true, followUp: true, xattrs: true}, {ifFree: true, contents: true, peek: true},
		{ifFree: true, peek: true}, {ifFree: true}, {ifFree: p.repeat},
	} {
		if a := p.compose(with); a.fits(r, limits) {
			p.attempt, r.Mutates = a, r.Mutates || a.write != nil
			r.LongReply = a.contents != nil && a.contents.Count+session.Overhead > limits.MaxResponseCached
			return a.before, a.after, nil
		}
	}
	return nil, nil, errNoRoom
}

// optional says which of the steps that may be left out are wanted.
type optional struct{ ifFree, contents, peek, followUp, xattrs bool }

func (p *piggyback) compose(with optional) attempt {
	a := attempt{done: -1}
	for _, e := range p.Expect {
		if e.IfFree && !with.ifFree {
			continue
		}
		// The PUTFH of the file shows that its id has not gone to a later one.
		if e.Name != "" && e.File == p.file && p.First == nil {
			a.expectsOwn = true
		} else {
			a.before = append(a.before, &wire.PutFH{Handle: e.File})
		}
		if e.Name != "" {
			a.before = append(a.before, &wire.PutFH{Handle: e.Dir}, &wire.Lookup{Name: e.Name})
		}
		a.before = append(a.before, &wire.Verify{Attrs: wire.Attrs{Mask: wire.BitmapOf(wire.AttrFileID), FileID: e.FileID}})
	}
	if p.First != nil {
		a.write = &wire.Write{Offset: p.First.Offset, Stable: wire.FileSync, Data: p.First.Data}
		a.before = append(a.before, &wire.PutFH{Handle: p.First.File}, a.write)
	}
	// An owner that came as a name cannot be sent back as a number.
	if f := p.FollowUp; f != nil && with.followUp && !p.client.weakWrites.Load() && (f.Set.UID == nil || *f.Set.UID != nfs.UnknownID) {
		a.followUp = getAttrs()
		a.after = append(a.after, &wire.PutFH{Handle: f.File}, &wire.SetAttr{Attrs: attrsToSet(f.Set)}, a.followUp)
	}
	// A COMPOUND gets one READ. Once a reply has data in it, Linux 6.12 reads further data into the wrong
	// page (nfsd_iter_read), and sends what the right one held before. Nothing in the reply shows that.
	if p.Contents != nil && with.contents {
		// The stateid is the anonymous one, since not every server knows that of the current OPEN.
		a.contents = &wire.Read{Count: uint32(p.Contents.Limit)}
		a.after = append(a.after, a.contents)
	} else if p.Peek != nil && with.peek {
		a.peek = &wire.Read{Offset: p.Peek.Offset, Count: uint32(len(p.Peek.Data))}
		a.after = append(a.after, &wire.PutFH{Handle: p.Peek.File}, a.peek)
	}
	if p.Xattrs != nil && with.xattrs && p.client.Info().Xattrs {
		if a.peek != nil {
			a.after = append(a.after, &wire.PutFH{Handle: p.file})
		}
		a.xattrs = &wire.ListXattrs{MaxCount: uint32(p.Xattrs.Limit)}
		a.after = append(a.after, a.xattrs)
	}
	return a
}

// read returns the attempt's READ, or nil.
func (a *attempt) read() *wire.Read { return cmp.Or(a.contents, a.peek) }

func (a *attempt) fits(r *session.Request, limits wire.Channel) bool {
	ops := slices.Concat(a.before, r.Ops, a.after)
	if len(a.before)+len(a.after) == 0 {
		return true
	}
	if read := a.read(); 1+len(ops) > int(limits.MaxOps) || read != nil && read.Count > limits.MaxResponse-session.Overhead {
		return false
	}
	for i, op := range ops {
		if _, writes := op.(*wire.Write); writes && mostBytes(ops[:i]) > firstPage {
			return false
		}
	}
	return mostBytes(ops) <= int(limits.MaxRequest)
}

// mostBytes is the size of a request with these operations and the longest headers.
func mostBytes(ops []wire.Op) int {
	var m wire.Message
	m.Call(0, ops...)
	return m.Len() + session.Overhead
}

// Took takes in an attempt's answer.
func (p *piggyback) Took(before, own, after int) {
	p.done, p.began, p.doneAfter = before, own > 0, after
	if w := p.write; p.wrote() && int(w.Res.Count) == len(w.Data) && w.Res.Committed == wire.FileSync {
		p.First.Done = true
		p.First = nil
	}
	if read := p.contents; read != nil && p.ranAfter(read) && len(read.Res.Data) <= p.Contents.Limit {
		p.Contents.Data, p.Contents.Done = read.Res.Data, true
	}
	if list := p.xattrs; list != nil && p.ranAfter(list) && isWholeList(list) {
		p.Xattrs.Names, p.Xattrs.Done = list.Res.Names, true
	}
	if p.peek == nil || !p.ranAfter(p.peek) {
		return
	}
	if got := p.peek.Res; len(got.Data) == len(p.Peek.Data) || len(got.Data) < len(p.Peek.Data) && got.EOF {
		clear(p.Peek.Data[copy(p.Peek.Data, got.Data):])
		p.Peek.Done = true
	}
}

// finishFollowUp follows a write that the server has made stable in full. p may be nil.
func (p *piggyback) finishFollowUp() {
	if p != nil && p.followUp != nil && p.doneAfter == len(p.after) {
		attr, err := attrOf(&p.followUp.Res)
		p.FollowUp.Attr, p.FollowUp.Done = attr, err == nil
	}
}

// Consume keeps what was read beyond the life of the reply.
func (p *piggyback) Consume() {
	if read := p.read(); read != nil {
		read.Res.Data = bytes.Clone(read.Res.Data)
	}
}

func (a *attempt) ranAfter(op wire.Op) bool { return slices.Contains(a.after[:a.doneAfter], op) }

func (a *attempt) wrote() bool { return a.write != nil && a.done == len(a.before) }

// finishFirst does what the server left undone of First. The call has run by now, so a failure
// is not the call's, and only shows in that Done stays false.
func (p *piggyback) finishFirst(ctx context.Context) {
	first, res := p.First, p.write.Res
	file, stable := nfs.File{Handle: first.File}, min(int(res.Count), len(first.Data))
	if res.Committed != wire.FileSync {
		p.client.weakWrites.Store(true)
		if committed, err := p.client.Commit(ctx, file); err != nil || committed.Verifier != res.Verifier {
			stable = 0
		}
	}
	if stable < len(first.Data) {
		rest := nfs.Write{Offset: first.Offset + uint64(stable), Data: first.Data[stable:], Stable: true}
		if _, err := p.client.Write(ctx, file, rest); err != nil {
			return
		}
	}
	first.Done = true
}
