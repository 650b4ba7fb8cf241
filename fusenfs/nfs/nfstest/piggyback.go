package nfstest

import (
	"context"
	"maps"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/steps"
)

// cargo is the part of an nfs.Piggyback that travels in the call itself.
type cargo struct {
	nfs.Piggyback // the caller's, so its steps are not to be touched once it has given up
	first         nfs.FirstWrite
	peek          nfs.Peek
	contents      nfs.Contents
	xattrs        nfs.XattrNames
	followUp      nfs.FollowUp
	granted       *delegation
}

// load puts ctx's steps into the request, or else runs them, and returns the request's context.
func (r *request) load(ctx context.Context) (_ context.Context, err error) {
	p, ctx := nfs.TakePiggyback(ctx)
	if !r.Op.takesPiggyback() {
		return ctx, nil
	}
	fits := r.Op == OpWrite && len(p.Expect) == 1 && p.First == nil
	s, all := r.client.server, p
	rest, p := steps.Vacancies(all)
	if s.isV3() || s.config.FewOperations && !fits {
		rest = all
		if p = (nfs.Piggyback{}); r.Op == OpOpen {
			var about *nfs.Expectation
			if about, rest = steps.About(rest, r.Handle); about != nil {
				p.Expect = []nfs.Expectation{*about}
			}
		}
	}
	s.mu.Lock()
	known := r.keptOutcome() != nil
	s.mu.Unlock()
	if !known {
		ctx, err = steps.Before(ctx, r.client, rest, false)
	}
	r.cargo.Piggyback = p
	r.cargo.Expect = slices.Clone(p.Expect)
	if p.First != nil {
		r.cargo.first = nfs.FirstWrite{File: p.First.File, Offset: p.First.Offset, Data: slices.Clone(p.First.Data)}
	}
	if p.Peek != nil {
		r.cargo.peek = nfs.Peek{File: p.Peek.File, Offset: p.Peek.Offset, Data: make([]byte, len(p.Peek.Data))}
	}
	if p.FollowUp != nil {
		r.cargo.followUp = *p.FollowUp
	}
	if p.Contents != nil {
		r.cargo.contents.Limit = p.Contents.Limit
	}
	if p.Xattrs != nil {
		r.cargo.xattrs.Limit = p.Xattrs.Limit
	}
	return ctx, err
}

// runStepsBefore is the server's side of Expect and First.
func (r *request) runStepsBefore() error {
	s := r.client.server
	for _, e := range r.cargo.Expect {
		if !s.meets(r.user, e) {
			return nfs.ErrUnexpected
		}
	}
	if r.cargo.First == nil {
		return nil
	}
	first := &r.cargo.first
	n, err := s.find(first.File)
	if err == nil {
		err = s.write(r.user, n, first.Offset, first.Data, true)
	}
	if err != nil {
		return &nfs.FirstError{Err: err}
	}
	first.Done = true
	return nil
}

func (s *Server) meets(u user, e nfs.Expectation) bool {
	n, dir := s.inodes[e.File], s.inodes[e.Dir]
	if n == nil || n.Attr.FileID != e.FileID {
		return false
	}
	if e.Name == "" || dir == nil {
		return e.Name == ""
	}
	named, err := s.child(u, dir, e.Name, 0)
	return err == nil && named == n
}

// runStepsAfter is the server's side of Contents, FollowUp, Peek and Xattrs.
func (r *request) runStepsAfter() {
	s, f := r.client.server, &r.cargo.followUp
	if n := s.inodes[f.File]; r.Op == OpWrite && n != nil && !n.readOnly && (f.Set.Mode == nil || !s.config.NoChmod) && !r.mustWait(n) {
		f.Done = s.setAttr(r.user, n, f.Set) == nil
		f.Attr = n.Attr
	}
	if c := &r.cargo.contents; r.Op == OpOpen && c.Limit > 0 && r.user.checkIO(r.inode, nfs.ReadAccess) == nil {
		c.Data, c.Done = r.inode.contents.read(0, uint64(c.Limit)), true
	}
	if x := &r.cargo.xattrs; r.Op == OpOpen && x.Limit > 0 && r.client.Info().Xattrs {
		const leastPerName = 8
		x.Names = slices.Sorted(maps.Keys(r.inode.xattrs))
		x.Done = leastPerName*len(x.Names) < x.Limit
	}
	peek := &r.cargo.peek
	if n := s.inodes[peek.File]; r.Op == OpOpen && n != nil && r.cargo.contents.Limit == 0 && r.user.checkIO(n, nfs.ReadAccess) == nil {
		copy(peek.Data, n.contents.read(peek.Offset, uint64(len(peek.Data))))
		peek.Done = true
	}
}

// unload tells the caller what the steps did.
func (c *cargo) unload() {
	if c.first.Done {
		c.First.Done = true
	}
	if c.followUp.Done {
		*c.FollowUp = c.followUp
	}
	if c.granted != nil {
		c.Delegate.Granted = c.granted
	}
	if c.contents.Done {
		*c.Contents = c.contents
	}
	if c.xattrs.Done {
		*c.Xattrs = c.xattrs
	}
	if c.peek.Done {
		copy(c.Peek.Data, c.peek.Data)
		c.Peek.Done = true
	}
}
