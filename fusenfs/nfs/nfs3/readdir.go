package nfs3

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

const (
	minDirPage = 8 << 10
	maxDirPage = 256 << 10 // about 1,500 entries
	// parallelCalls bounds the calls that one task has in flight.
	parallelCalls = 16
)

type listed struct {
	name   string
	cookie uint64
	found
}

type listing struct {
	dir     *nfs.Attr
	entries []listed // without "." and ".."
	next    nfs.Cursor
	eof     bool
}

func (c *client) ReadDir(ctx context.Context, dir nfs.Handle, from nfs.Cursor) (nfs.DirPage, error) {
	list, err := c.list(ctx, dir, from)
	if err != nil {
		return nfs.DirPage{}, err
	}
	page := nfs.DirPage{Entries: make([]nfs.DirEntry, len(list.entries)), Next: list.next, EOF: list.eof, Dir: list.dir}
	var lookups errgroup.Group
	lookups.SetLimit(parallelCalls)
	for i, entry := range list.entries {
		if entry.complete() {
			page.Entries[i] = nfs.DirEntry{Name: entry.name, Cookie: entry.cookie, Entry: nfs.Entry{Handle: entry.handle, Attr: *entry.attr}}
			continue
		}
		lookups.Go(func() error {
			file, err := c.complete(ctx, dir, entry.name, entry.found)
			if errors.Is(err, nfs.ErrNoEnt) || entry.handle != "" && errors.Is(err, nfs.ErrStale) {
				return nil // removed since it was listed
			}
			page.Entries[i] = nfs.DirEntry{Name: entry.name, Cookie: entry.cookie, Entry: file}
			return err
		})
	}
	if err := lookups.Wait(); err != nil {
		return nfs.DirPage{}, err
	}
	page.Entries = slices.DeleteFunc(page.Entries, func(e nfs.DirEntry) bool { return e.Name == "" })
	return page, nil
}

func (c *client) list(ctx context.Context, dir nfs.Handle, from nfs.Cursor) (list listing, err error) {
	plus, proc := !c.noPlus.Load(), procReadDir
	size := uint32(min(max(c.info.MaxRead, minDirPage), maxDirPage))
	args := argsOn(dir)
	args.Uint64(from.Cookie)
	args.Fixed(from.Verifier[:])
	args.Uint32(size)
	if plus {
		proc = procReadDirPlus
		args.Uint32(size)
	}
	err = c.do(ctx, &request{proc: proc, args: args, results: func(d *xdr.Decoder) { list = decodeListing(d, plus, from.Cookie) }})
	switch {
	case plus && errors.Is(err, nfs.ErrNotSupp):
		c.noPlus.Store(true)
		return c.list(ctx, dir, from)
	case err == nil && !list.eof && list.next.Cookie == from.Cookie:
		err = fmt.Errorf("%w: a listing neither goes on nor ends", xdr.ErrMalformed)
	}
	return list, err
}

func decodeListing(d *xdr.Decoder, plus bool, from uint64) listing {
	list := listing{dir: decodeOptionalAttr(d), next: nfs.Cursor{Cookie: from, Verifier: decodeVerifier(d)}}
	for d.Bool() {
		d.Uint64() // fileid
		entry := listed{name: d.String(maxName), cookie: d.Uint64()}
		if plus {
			entry.attr, entry.handle = decodeOptionalAttr(d), decodeOptionalHandle(d)
		}
		if !isPlainName(entry.name) {
			d.Failf("%q is not a file name", entry.name)
		}
		if list.next.Cookie = entry.cookie; !isDots(entry.name) {
			list.entries = append(list.entries, entry)
		}
	}
	list.eof = d.Bool()
	return list
}
