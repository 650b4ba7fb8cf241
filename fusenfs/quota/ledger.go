package quota

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
)

const (
	censusName = "usage"
	walkName   = "usage.walk"

	// The walking mount touches its mark at every refresh.
	walkAbandonedAfter = 4 * time.Minute
	// Until the owners by name are complete, a backup lacks some, and mounts refresh more often.
	surveyAbandonedAfter = 25 * time.Second
	leftoverAfter        = time.Hour
)

// ledger is the size and usage files on the server, as last read. It is not safe for concurrent use.
type ledger struct {
	client   nfs.Client
	findRoot func(context.Context) (nfs.Entry, error)
	root     nfs.Entry
	dir      nfs.Handle

	files    map[string]nfs.Entry // the listing that the next three come from
	size     Size
	census   census
	counters counters // nil until the first read

	own      nfs.DirEntry // this mount's counter, if it has one
	walkMark nfs.Handle   // set while this mount walks
}

// read costs one call, and one more for each file that changed.
func (l *ledger) read(ctx context.Context) error {
	err := l.readChanged(ctx)
	if errors.Is(err, nfs.ErrStale) || errors.Is(err, nfs.ErrNoEnt) {
		l.root, l.dir = nfs.Entry{}, ""
		err = l.readChanged(ctx)
	}
	if err == nil && l.walkMark != "" {
		_, _ = l.client.SetAttr(ctx, nfs.File{Handle: l.walkMark}, nfs.SetAttr{Mtime: &nfs.SetTime{Now: true}})
	}
	return err
}

func (l *ledger) list(ctx context.Context) (entries []nfs.DirEntry, err error) {
	if l.root.Handle == "" {
		if l.root, err = l.findRoot(ctx); err != nil {
			return nil, err
		}
	}
	if l.dir == "" {
		dir, err := metadir.Find(ctx, l.client, l.root.Handle)
		// Under native ownership, the server identity may have no business in this directory.
		if errors.Is(err, nfs.ErrNoEnt) || errors.Is(err, nfs.ErrAccess) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		l.dir = dir.Handle
	}
	return metadir.List(ctx, l.client, l.dir)
}

func (l *ledger) readChanged(ctx context.Context) error {
	entries, err := l.list(ctx)
	if err != nil {
		return err
	}
	// A listing can miss a name that is being replaced, so size and census outlast it.
	size, last, all := sizeFile{Size: l.size}, l.census, counters{}
	files := map[string]nfs.Entry{}
	for _, entry := range entries {
		known := l.files[entry.Name]
		files[entry.Name] = entry.Entry
		same := known.Handle == entry.Handle && known.Attr.Change == entry.Attr.Change && known.Attr.Size == entry.Attr.Size
		switch name := entry.Name; {
		case name == l.own.Name:
			l.own.Entry, all[name] = entry.Entry, l.counters[name]
		case strings.HasPrefix(name, counterPrefix):
			file := counterFile{counter: l.counters[name]}
			if !same {
				err = ignoreDamage(metadir.ReadJSON(ctx, l.client, entry.Entry, &file))
			}
			all[name] = file.counter
		case name == censusName && !same:
			last = census{}
			err = ignoreDamage(metadir.ReadJSON(ctx, l.client, entry.Entry, &last))
		case name == sizeName && !same:
			err = metadir.ReadJSON(ctx, l.client, entry.Entry, &size)
		}
		if err != nil {
			return fmt.Errorf("reading %s/%s: %w", metadir.Name, entry.Name, err)
		}
	}
	if _, listed := files[l.own.Name]; !listed {
		l.own = nfs.DirEntry{}
	}
	l.files, l.size, l.census, l.counters = files, size.Size, last, all
	return nil
}

// ignoreDamage is for the files that the next walk makes good.
func ignoreDamage(err error) error {
	if errors.Is(err, metadir.ErrFormat) {
		return nil
	}
	return err
}

// claimWalk makes this the one mount that walks. Should two get through, both results are valid.
func (l *ledger) claimWalk(ctx context.Context, abandonedAfter time.Duration) bool {
	if mark, ok := l.files[walkName]; ok {
		if age(mark.Attr.Mtime.Std()) < abandonedAfter {
			return false
		}
		_, _ = l.client.Remove(ctx, l.dir, walkName)
	}
	made, err := l.client.Create(ctx, l.dir, walkName, nfs.SetAttr{Mode: new(uint32(0o644))})
	if err == nil {
		l.client.Close(made.File())
		l.walkMark = made.Handle
	}
	return err == nil
}

func (l *ledger) releaseWalk(ctx context.Context) {
	if l.walkMark != "" && ctx.Err() == nil {
		_, _ = l.client.Remove(ctx, l.dir, walkName)
		l.walkMark = ""
	}
}

// sweep removes old drafts, and the counters that a census has just taken in and that have long
// stood still. A mount whose counter is gone starts another.
func (l *ledger) sweep(ctx context.Context) {
	now := l.files[censusName].Attr.Mtime.Std()
	for name, file := range l.files {
		counted, isCounter := l.census.Counters[name]
		base, _, isDraft := strings.Cut(name, metadir.DraftMark)
		leftover := isCounter && counted == l.counters[name] || isDraft && (base == censusName || base == owners.ListName || base == sizeName)
		if !leftover || now.Sub(file.Attr.Mtime.Std()) < leftoverAfter {
			continue
		}
		if !l.isFree(name) || l.takeCounter(ctx, name) {
			_, _ = l.client.Remove(ctx, l.dir, name)
		}
	}
}
