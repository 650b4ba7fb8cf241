package fs

import (
	"context"
	"errors"
	"math"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Directory offsets are the server's cookies, so a listing survives a restart.
// These two, for entries that NFS leaves out, are ones that no server is likely to use.
const (
	afterDot    = math.MaxInt64 - 2
	afterDotDot = math.MaxInt64 - 1
)

// listing is an open directory and the server's latest page of it. The kernel reads
// one descriptor at a time. Every listing starts by asking the server, so it is never stale.
type listing struct {
	page nfs.DirPage
	from uint64 // the cookie that page follows
	exchange
	repeated *lastListing // stands in for the pages, if it is set
}

// OpenDir keeps nothing yet: a listing is made when it is first read.
func (fs *FS) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.Fh = in.Unique
	return fuse.OK
}

// ReleaseDir closes a directory.
func (fs *FS) ReleaseDir(in *fuse.ReleaseIn) { fs.opens.dropListing(in.Fh) }

// FsyncDir has nothing to do: NFS makes a change of names stable before answering.
func (fs *FS) FsyncDir(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return fuse.OK }

// ReadDirPlus lists a directory, with attributes.
func (fs *FS) ReadDirPlus(cancel <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	c, dir := fs.begin(cancel, &in.InHeader), fs.nodes.get(in.NodeId)
	l := fs.opens.listing(in.Fh)
	cookie, added := in.Offset, false
	if cookie == 0 {
		repeated, err := c.repeatableListing(dir)
		if err != nil {
			return c.status(err)
		}
		*l = listing{repeated: repeated} // rewinddir shows the directory as it is now
	}
	if cookie == 0 || cookie == afterDot || cookie == afterDotDot {
		if !fs.addDots(dir, cookie, out) {
			return fuse.OK
		}
		cookie = 0
	}
	if l.repeated != nil && l.repeated.addAfter(cookie, out) {
		return fuse.OK
	}
	for {
		entries, err := c.entriesAfter(dir, l, cookie)
		if err != nil && !added {
			return c.status(err)
		}
		if len(entries) == 0 {
			if err == nil && !added {
				fs.keepListing(dir, l)
			}
			return fuse.OK
		}
		for _, entry := range entries {
			cookie = entry.Cookie
			if reserved(entry.Name) {
				continue
			}
			slot := out.AddDirLookupEntry(dirEntryOf(entry))
			if slot == nil {
				return fuse.OK
			}
			added = true
			// Left without a node, the entry is looked up if it is wanted, and that reports the error.
			if fs.isOurs(entry.Attr) {
				if n, err := fs.lendChild(dir, entry.Name, entry.Entry, l.exchange, byName); err == nil {
					_ = c.describeChild(dir, n, l.askedAt, slot)
				}
			}
		}
	}
}

func dirEntryOf(entry nfs.DirEntry) fuse.DirEntry {
	return fuse.DirEntry{Name: entry.Name, Ino: entry.Attr.FileID, Mode: typeBits[entry.Attr.Type], Off: entry.Cookie}
}

func (fs *FS) addDots(dir *node, offset uint64, out *fuse.DirEntryList) (fitted bool) {
	self, parent := dir.fileID.Load(), dir.fileID.Load()
	fs.withNames(dir, func(m *names) {
		if m.parent != 0 {
			parent = m.parent
		}
	})
	if offset == 0 && out.AddDirLookupEntry(fuse.DirEntry{Name: ".", Ino: self, Mode: syscall.S_IFDIR, Off: afterDot}) == nil {
		return false
	}
	return offset == afterDotDot || out.AddDirLookupEntry(fuse.DirEntry{Name: "..", Ino: parent, Mode: syscall.S_IFDIR, Off: afterDotDot}) != nil
}

// rest returns the page's entries after cookie, if the page has that cookie.
func (l *listing) rest(cookie uint64) ([]nfs.DirEntry, bool) {
	if cookie == l.from {
		return l.page.Entries, true
	}
	at := slices.IndexFunc(l.page.Entries, func(e nfs.DirEntry) bool { return e.Cookie == cookie })
	return l.page.Entries[at+1:], at >= 0
}

// entriesAfter returns some entries that follow cookie, and none only at the end.
func (c call) entriesAfter(dir *node, l *listing, cookie uint64) ([]nfs.DirEntry, error) {
	var mutatedAt instant
	c.fs.withNames(dir, func(m *names) { mutatedAt = m.mutatedAt })
	if entries, ok := l.rest(cookie); ok && l.askedAt != 0 {
		// An outdated page would bring back names that have been removed since.
		current := l.askedAt > mutatedAt && l.askedAt.within(shortestStay)
		if len(entries) > 0 && current || len(entries) == 0 && l.page.EOF {
			return entries, nil
		}
	}

	from := nfs.Cursor{Cookie: cookie}
	if cookie != 0 {
		from.Verifier = l.page.Next.Verifier
	}
	err := c.readPage(dir, l, from)
	if errors.Is(err, nfs.ErrBadCookie) && cookie != 0 {
		return c.searchForCookie(dir, l, cookie)
	}
	for err == nil && len(l.page.Entries) == 0 && !l.page.EOF {
		err = c.readPage(dir, l, l.page.Next)
	}
	if err != nil {
		return nil, err
	}
	return l.page.Entries, nil
}

// searchForCookie lists from the start, for a server that wants a verifier we no longer have.
func (c call) searchForCookie(dir *node, l *listing, cookie uint64) ([]nfs.DirEntry, error) {
	for from := (nfs.Cursor{}); ; from = l.page.Next {
		if err := c.readPage(dir, l, from); err != nil {
			return nil, err
		}
		entries, found := l.rest(cookie)
		switch {
		case found && (len(entries) > 0 || l.page.EOF):
			return entries, nil
		case l.page.EOF:
			return nil, nfs.ErrBadCookie
		}
	}
}

func (c call) readPage(dir *node, l *listing, from nfs.Cursor) error {
	var page nfs.DirPage
	askedAt := now()
	err := c.ask(func(ctx context.Context) (err error) {
		page, err = c.fs.client.ReadDir(ctx, dir.handle(), from)
		return err
	}, dir)
	if err != nil {
		return err
	}
	if !page.EOF && page.Next.Cookie == from.Cookie {
		return errors.New("the server's listing makes no progress")
	}
	l.page, l.from, l.exchange = page, from.Cookie, answeredNow(askedAt)
	if page.Dir != nil && dir.confirm(*page.Dir) == nil {
		c.fs.learn(dir, *page.Dir, askedAt, byHandle)
	}
	if len(page.Entries) > 0 && !c.fs.isOurs(page.Entries[0].Attr) {
		_ = c.refuseCrossing(page.Entries[0].Attr) // notices a new fsid
	}
	return nil
}
