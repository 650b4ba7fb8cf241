package dircache

import (
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
)

// Listing is an open directory and the server's latest page of it. Positions are the server's
// cookies, so a listing survives a restart. The zero Listing has read nothing. It needs no
// lock, since the kernel reads one descriptor at a time.
type Listing struct {
	Trip     coherence.RoundTrip // of the page
	Repeated bool                // the page is an earlier listing's, and its attributes are not to be used

	page nfs.DirPage
	from uint64 // the cookie that page follows
}

// ReadPage makes one READDIR.
type ReadPage func(from nfs.Cursor) (nfs.DirPage, coherence.RoundTrip, error)

// After returns some entries that follow cookie, and none only at the end.
// isCurrent is what Names.IsCurrent says of the page.
func (l *Listing) After(cookie uint64, isCurrent bool, read ReadPage) ([]nfs.DirEntry, error) {
	if entries, ok := l.rest(cookie); ok && (isCurrent || len(entries) == 0) {
		return entries, nil
	}
	from := nfs.Cursor{Cookie: cookie}
	if cookie != 0 {
		from.Verifier = l.page.Next.Verifier
	}
	entries, err := l.search(from, cookie, read)
	if errors.Is(err, nfs.ErrBadCookie) && cookie != 0 {
		// The server wants a verifier that we no longer have, so only the start is left to list from.
		return l.search(nfs.Cursor{}, cookie, read)
	}
	return entries, err
}

// rest returns the page's entries after cookie. It fails unless there are some, or the listing ends there.
func (l *Listing) rest(cookie uint64) ([]nfs.DirEntry, bool) {
	at := -1
	if cookie != l.from {
		if at = slices.IndexFunc(l.page.Entries, func(e nfs.DirEntry) bool { return e.Cookie == cookie }); at < 0 {
			return nil, false
		}
	}
	entries := l.page.Entries[at+1:]
	return entries, len(entries) > 0 || l.page.EOF
}

// search reads pages until one has what follows cookie.
func (l *Listing) search(from nfs.Cursor, cookie uint64, read ReadPage) ([]nfs.DirEntry, error) {
	next := Listing{}
	for page, err := range nfs.Pages(from, func(from nfs.Cursor) (page nfs.DirPage, err error) {
		next.from = from.Cookie
		page, next.Trip, err = read(from)
		return page, err
	}) {
		if err != nil {
			return nil, err
		}
		next.page = page
		*l = next
		if entries, ok := l.rest(cookie); ok {
			return entries, nil
		}
		if l.from == cookie {
			cookie = page.Next.Cookie // the page is empty, as one with only "." and ".." is
		}
	}
	return nil, nfs.ErrBadCookie
}
