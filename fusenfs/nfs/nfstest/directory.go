package nfstest

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"fusenfs.io/csi/fusenfs/nfs"
)

// listing is a directory's entries. Each keeps its cookie for as long as it exists.
type listing struct {
	byName     map[string]dirEntry
	byCookie   []dirEntry
	lastCookie uint64
}

type dirEntry struct {
	name   string
	cookie uint64
	inode  *inode
}

func (l *listing) add(name string, n *inode) {
	if l.byName == nil {
		// Cookies 1 and 2 are reserved (RFC 8881, section 18.23.3).
		l.byName, l.lastCookie = map[string]dirEntry{}, 2
	}
	l.lastCookie++
	l.byName[name] = dirEntry{name, l.lastCookie, n}
	l.byCookie = append(l.byCookie, l.byName[name])
}

func (l *listing) remove(name string) {
	at := l.after(l.byName[name].cookie)
	l.byCookie = slices.Delete(l.byCookie, at-1, at)
	delete(l.byName, name)
}

// after returns the index of the first entry whose cookie is greater.
func (l *listing) after(cookie uint64) int {
	at, found := slices.BinarySearchFunc(l.byCookie, cookie, func(e dirEntry, cookie uint64) int { return cmp.Compare(e.cookie, cookie) })
	if found {
		at++
	}
	return at
}

// child checks that u has the access to dir, and returns the file of that name, or nil.
func (s *Server) child(u user, dir *inode, name string, access uint32) (*inode, error) {
	switch {
	case !dir.isDir():
		return nil, nfs.ErrNotDir
	case !u.may(dir, mayExec|access):
		return nil, nfs.ErrAccess
	case len(name) > s.config.Info.MaxName:
		return nil, nfs.ErrNameTooLong
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return nil, nfs.ErrBadName
	}
	return dir.listing.byName[name].inode, nil
}

// existing is child for a name that must be there.
func (s *Server) existing(u user, dir *inode, name string, access uint32) (*inode, error) {
	n, err := s.child(u, dir, name, access)
	if err == nil && n == nil {
		return nil, nfs.ErrNoEnt
	}
	return n, err
}

// Root finds Config.Source.Path below the server's root.
func (c *client) Root(ctx context.Context) (nfs.Entry, error) {
	return do(ctx, c, Call{Op: OpRoot, Handle: c.server.root.Handle}, func(r *request) (_ nfs.Entry, err error) {
		n := r.inode
		for _, name := range strings.FieldsFunc(c.config.Source.Path, func(r rune) bool { return r == '/' }) {
			if n, err = c.server.existing(r.user, n, name, 0); err != nil {
				return nfs.Entry{}, err
			}
		}
		return n.Entry, nil
	})
}

func (c *client) Lookup(ctx context.Context, dir nfs.Handle, name string) (nfs.Entry, error) {
	return do(ctx, c, Call{Op: OpLookup, Handle: dir, Name: name}, func(r *request) (nfs.Entry, error) {
		n, err := c.server.existing(r.user, r.inode, name, 0)
		if err != nil {
			return nfs.Entry{}, err
		}
		return n.Entry, nil
	})
}

func (c *client) ReadDir(ctx context.Context, dir nfs.Handle, from nfs.Cursor) (nfs.DirPage, error) {
	s := c.server
	return do(ctx, c, Call{Op: OpReadDir, Handle: dir, Offset: from.Cookie}, func(r *request) (nfs.DirPage, error) {
		switch {
		case !r.inode.isDir():
			return nfs.DirPage{}, nfs.ErrNotDir
		case !r.user.may(r.inode, mayRead|mayExec):
			return nfs.DirPage{}, nfs.ErrAccess
		}
		rest := r.inode.listing.byCookie[r.inode.listing.after(from.Cookie):]
		page := nfs.DirPage{Next: from, EOF: len(rest) <= s.config.PageEntries, Dir: s.optionalAttr(r.inode)}
		for _, e := range rest[:min(len(rest), s.config.PageEntries)] {
			page.Entries = append(page.Entries, nfs.DirEntry{Name: e.name, Cookie: e.cookie, Entry: e.inode.Entry})
			page.Next.Cookie = e.cookie
		}
		return page, nil
	})
}

func (c *client) ReadLink(ctx context.Context, h nfs.Handle) (string, error) {
	return do(ctx, c, Call{Op: OpReadLink, Handle: h}, func(r *request) (string, error) {
		if r.inode.Attr.Type != nfs.Symlink {
			return "", nfs.ErrInval
		}
		return r.inode.target, nil
	})
}
