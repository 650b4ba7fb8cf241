package owners

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// ReadFormer reads the tables, which takes 50 bytes of memory for each record.
func ReadFormer(ctx context.Context, config Config, root nfs.Entry) (*Former, error) {
	t, c := newTable(config), config.Client
	f := &Former{
		table: t, newKeys: map[ownership.Key]ownership.Key{}, twins: map[ownership.Key][]ownership.Key{},
		unplaced: map[uint64]nfs.FileType{}, outdated: map[uint64]names.Entry{}, absent: map[nfs.FileType]int{},
		listed: map[uint64]listedOwner{},
	}
	meta, err := metadir.Directory(ctx, c, root.Handle, MetaDir)
	if err != nil {
		return nil, err
	}
	t.identity = identityOf(meta.Attr)
	dir, err := metadir.Directory(ctx, c, meta.Handle, directoryName)
	if errors.Is(err, nfs.ErrNoEnt) {
		dir, err = metadir.Directory(ctx, c, meta.Handle, retiredName)
	}
	if errors.Is(err, nfs.ErrNoEnt) {
		f.missing = directoryPath + " is missing"
		return f, nil
	} else if err != nil {
		return nil, err
	}
	entries, err := metadir.List(ctx, c, dir.Handle)
	if err != nil {
		return nil, err
	}
	d := newDirectory(c, t.clock, root.Attr.FileID, dir.Handle)
	if err := f.readHeader(ctx, d, entries); err != nil {
		return nil, err
	}
	if err := f.readNames(ctx, d); err != nil {
		return nil, err
	}
	if err := f.readTables(ctx, c, tablesIn(entries)); err != nil {
		return nil, err
	}
	f.missing, f.taken = cmp.Or(f.missing, f.damaged), make([]bool, len(f.records))
	return f, f.scanNames(ctx)
}

// scanNames gathers what no single name can tell.
func (f *Former) scanNames(ctx context.Context) error {
	f.dirIDs, f.named, f.wasBare = map[uint32]uint64{}, make([]bool, len(f.records)), make([]bool, len(f.records))
	for i, r := range f.records {
		f.wasBare[i] = r.decode().nonce&bareMask == bareBits
	}
	f.recordedAt, f.oneNameAt = map[int]int64{}, map[int]int64{}
	f.movers, f.takenOver = map[ownership.Key]uint64{}, map[uint32]int{}
	roots := map[ownership.Key]names.Entry{}
	for e, err := range f.listing.Histories(ctx, f.table.config.Client) {
		if err != nil {
			return err
		}
		if i, found := f.recordAt(e.Dir.FileID); !found || f.records[i].decode().nonce != e.Dir.Nonce {
			f.dirIDs[e.Dir.Nonce] = e.Dir.FileID
		} else if e.Kind == names.Formerly && e.File == (ownership.Key{FileID: e.Dir.FileID}) {
			if f.wasBare[i] = true; f.records[i].ended {
				f.recordedAt[i] = e.Time
			}
			if e.Last {
				f.oneNameAt[i] = e.Time
			}
		} else if e.Kind == names.Formerly && e.File.FileID == e.Dir.FileID {
			f.takenOver[e.File.Nonce] = i
		}
		if i, found := f.recordOf(e); found && e.File.Nonce != 0 {
			f.named[i] = true
		}
		if e.Kind == names.Moving {
			f.movers[e.File] = 0
		}
		if e.Name == names.RootName && e.Time >= roots[e.File].Time {
			roots[e.File] = e
		}
	}
	if len(roots) == 0 && f.listing.Complete() {
		f.listing.Lost = []string{names.Everything} // a walk leaves at least the root's
	}
	f.rankRoots(roots)
	return nil
}

// rankRoots puts first the root of the store that the header and its tables are of, which was copied last.
func (f *Former) rankRoots(roots map[ownership.Key]names.Entry) {
	own := ownership.Key{FileID: f.rootID}
	if i, found := f.recordAt(f.rootID); found {
		own.Nonce = f.records[i].decode().nonce
		roots[own] = names.Entry{Kind: names.Named, Name: names.RootName, File: own}
	} else if _, entered := roots[own]; !entered && f.rootID != 0 {
		// Until the first walk the root has no entry, while the files that pods have made in it do.
		roots[own] = names.Entry{Kind: names.Named, Name: names.RootName, File: own}
	}
	rank := func(e names.Entry) int {
		return slices.Index([]bool{e.File == own && own.Nonce != 0, e.File.FileID == own.FileID, true}, true)
	}
	for _, e := range slices.SortedFunc(maps.Values(roots), func(a, b names.Entry) int {
		return cmp.Or(rank(a)-rank(b), cmp.Compare(b.Time, a.Time))
	}) {
		// A key with a nonce also leads to the entries from before it had one.
		if e.File.Nonce != 0 || !slices.ContainsFunc(f.roots, func(l lead) bool { return l.File.FileID == e.File.FileID }) {
			f.roots = append(f.roots, lead{Entry: e, evidence: names.ByName})
		}
	}
}

func (f *Former) readHeader(ctx context.Context, d *directory, entries []nfs.DirEntry) (err error) {
	var header []byte
	if i := slices.IndexFunc(entries, func(e nfs.DirEntry) bool { return e.Name == headerName }); i >= 0 {
		f.table.identity = identityOf(entries[i].Attr)
		header, err = metadir.ReadAt(ctx, d.client, entries[i].Handle, 0, fullHeader)
	}
	if len(header) < epochAt || !strings.HasPrefix(string(header), magic) {
		// Without the epoch, no group or mode is known. The names cannot make up for that.
		f.missing = directoryPath + "/" + headerName + " is missing or damaged"
		return err
	}
	copy(d.flags[:], header)
	f.table.current.Store(order.Uint64(d.flags[epochAt:]))
	f.rootID, f.missing = order.Uint64(header[16:]), missingTable(header, tablesIn(entries))
	return nil
}

func (f *Former) readNames(ctx context.Context, d *directory) (err error) {
	if f.listing, err = d.listNames(ctx); err != nil || d.names == nil {
		return err
	}
	f.index = names.NewIndex(d.client, d.names.handle, d.clock, true)
	// Only a reader of the journals finds the holes in them.
	a, err := f.index.Look(ctx, names.Fresh{}, ownership.Key{}, 0, false)
	if err != nil {
		return err
	}
	f.listing.Lost = a.Lost
	walk, err := f.listing.LastWalk(ctx, d.client)
	if walk == d.walkAt(walk.Began) {
		f.lastWalk = walk.Began
	}
	return err
}
