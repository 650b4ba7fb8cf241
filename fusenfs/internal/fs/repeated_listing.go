package fs

import (
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
)

// lastListing is a whole directory as the kernel was last given it. While the kernel still holds
// those entries' attributes, the next listing needs only proof that the names are the same.
type lastListing struct {
	entries []fuse.DirEntry
	change  uint64
	askedAt instant
}

// clockTick is the longest that a server may go on stamping changes with this ctime.
func clockTick(attr *nfs.Attr) time.Duration {
	if attr.Ctime.Nsec == 0 {
		return 2 * time.Second
	}
	return 25 * time.Millisecond
}

// repeatWindow leaves the caller of a repeated listing time to stat what it lists.
func (fs *FS) repeatWindow(dir *node) time.Duration {
	return min(fs.nameLifetime(dir)/2, fs.options.FileAttrMin/2, fs.options.DirAttrMin/2, shortestStay)
}

// keepListing follows the end of a listing, and keeps it if it was one page.
func (fs *FS) keepListing(dir *node, l *listing) {
	if l.from != 0 || !l.page.EOF {
		return
	}
	fs.withNames(dir, func(m *names) {
		// Only a change attribute that was already old cannot hide a change made since.
		cache := dir.cache
		if cache.attr.Type == 0 || l.askedAt <= m.mutatedAt || l.askedAt-cache.changeSeenAt < instant(clockTick(&cache.attr)) {
			return
		}
		m.last = &lastListing{entries: make([]fuse.DirEntry, 0, len(l.page.Entries)), change: cache.attr.Change, askedAt: l.askedAt}
		for _, entry := range l.page.Entries {
			if !reserved(entry.Name) {
				m.last.entries = append(m.last.entries, dirEntryOf(entry))
			}
		}
	})
}

// repeatableListing returns the last listing, if the server says that the directory has not changed since.
func (c call) repeatableListing(dir *node) (last *lastListing, err error) {
	window := c.fs.repeatWindow(dir)
	c.fs.withNames(dir, func(m *names) {
		if m.last != nil && m.last.askedAt > m.mutatedAt && m.last.askedAt.within(window) {
			last = m.last
		}
	})
	if last == nil {
		return nil, nil
	}
	if attr, err := c.fetchAttr(dir); err != nil || attr.Change != last.change {
		return nil, err
	}
	return last, nil
}

// addAfter lists what follows cookie, with no attributes. It fails on a cookie that it does not have.
func (last *lastListing) addAfter(cookie uint64, out *fuse.DirEntryList) bool {
	at := slices.IndexFunc(last.entries, func(e fuse.DirEntry) bool { return e.Off == cookie })
	if at < 0 && cookie != 0 {
		return false
	}
	for _, entry := range last.entries[at+1:] {
		if out.AddDirLookupEntry(entry) == nil {
			break
		}
	}
	return true
}
