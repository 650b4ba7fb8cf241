package fs

import (
	"cmp"
	"context"
	"math"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/nfs"
)

// Directory offsets are the server's cookies. These two, for the entries that NFS
// leaves out, are ones that no server is likely to use.
const (
	afterDot    = math.MaxInt64 - 2
	afterDotDot = math.MaxInt64 - 1
)

// OpenDir keeps nothing yet: a listing is made when it is first read.
func (fs *FS) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.Fh = in.Unique
	return fuse.OK
}

// ReleaseDir closes a directory.
func (fs *FS) ReleaseDir(in *fuse.ReleaseIn) { fs.listings.delete(in.Fh) }

// FsyncDir has nothing to do: NFS makes a change of names stable before answering.
func (fs *FS) FsyncDir(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return fuse.OK }

// ReadDirPlus lists a directory, with attributes. Every listing starts by asking the server.
func (fs *FS) ReadDirPlus(signal <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	r, dir := fs.begin(signal, &in.InHeader), fs.nodes.get(in.NodeId)
	defer dir.with((*nodeCache).Listing)
	l, cookie := fs.listings.get(in.Fh), in.Offset
	if l == nil || cookie == 0 { // rewinddir shows the directory as it is now
		l = &dircache.Listing{}
		fs.listings.put(in.Fh, l)
	}
	if cookie == 0 {
		if err := repeatListing(r, dir, l); err != nil {
			return r.status(err)
		}
	}
	if cookie == 0 || cookie == afterDot || cookie == afterDotDot {
		if !addDots(dir, cookie, out) {
			return fuse.OK
		}
		cookie = 0
	}
	read := func(from nfs.Cursor) (nfs.DirPage, coherence.RoundTrip, error) { return readPage(r, dir, from) }
	for added := false; ; {
		var isCurrent bool
		dir.withNames(func(names *dircache.Names) { isCurrent = names.IsCurrent(l.Trip.Sent) })
		entries, err := l.After(cookie, isCurrent, read)
		if len(entries) == 0 {
			if added {
				return fuse.OK // the kernel asks again, and hears of any error then
			}
			if err == nil {
				dir.withNames(func(names *dircache.Names) { names.Listed(l) })
			}
			return r.status(err)
		}
		for _, entry := range entries {
			if cookie = entry.Cookie; reserved(entry.Name) {
				continue
			}
			slot := out.AddDirLookupEntry(fuse.DirEntry{Name: entry.Name, Ino: entry.Attr.FileID, Mode: typeBits[entry.Attr.Type], Off: cookie})
			if slot == nil {
				return fuse.OK
			}
			// Left without a node, the entry is looked up if it is wanted, and that reports any error.
			if added = true; !l.Repeated && fs.nodes.isOurs(entry.Attr) {
				_, _ = child{dir, entry.Name, entry.Entry, l.Trip, coherence.ByName}.introduce(r, nil, slot)
			}
		}
	}
}

// repeatListing gives l the last listing, if that will do and the server says that the directory has not changed.
func repeatListing(r request, dir *node, l *dircache.Listing) (err error) {
	var canRepeat bool
	if dir.withNames(func(names *dircache.Names) { canRepeat = names.CanRepeat() }); canRepeat {
		if _, err = dir.fetchAttr(r); err == nil {
			dir.withNames(func(names *dircache.Names) { *l = names.Repeat() })
		}
	}
	return err
}

func addDots(dir *node, offset uint64, out *fuse.DirEntryList) (fitted bool) {
	self, parent := dir.fileID(), uint64(0)
	dir.withNames(func(names *dircache.Names) { parent = cmp.Or(names.Parent, self) })
	if offset == 0 && out.AddDirLookupEntry(fuse.DirEntry{Name: ".", Ino: self, Mode: syscall.S_IFDIR, Off: afterDot}) == nil {
		return false
	}
	return offset == afterDotDot || out.AddDirLookupEntry(fuse.DirEntry{Name: "..", Ino: parent, Mode: syscall.S_IFDIR, Off: afterDotDot}) != nil
}

func readPage(r request, dir *node, from nfs.Cursor) (page nfs.DirPage, trip coherence.RoundTrip, err error) {
	trip, err = r.ask(func(ctx context.Context) (err error) {
		page, err = r.fs.client.ReadDir(ctx, dir.handle(), from)
		return err
	}, dir)
	if err == nil && page.Dir != nil && dir.confirm(*page.Dir) == nil {
		dir.learn(*page.Dir, trip, coherence.ByHandle)
	}
	if err == nil && len(page.Entries) > 0 {
		_ = r.fs.nodes.refuseCrossing(r, page.Entries[0].Attr) // notices a new fsid
	}
	return page, trip, err
}
