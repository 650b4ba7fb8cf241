package owners

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// Former reads owners that were stored for the files of which a volume is a copy. It follows the
// names down from the root, each of which leads to a former file id and so to a record. It writes
// nothing, and is safe for concurrent use.
type Former struct {
	// Changed is when a record was last written, by the clock of the server that they come from.
	Changed time.Time

	table    *Table // for its identity and epoch
	listing  names.Listing
	index    *names.Index // nil if there are no names
	lastWalk int64
	rootID   uint64
	missing  string // names a part of the tables that is gone
	records  []storedRecord

	mu       sync.Mutex
	live     []bool // of each record: no tombstone ends it, and no name has led to it yet
	used     names.Seen
	newKeys  map[ownership.Key]ownership.Key // of directories
	unplaced map[uint64]nfs.FileType         // by file id; zero once another name has placed it
	absent   map[nfs.FileType]int            // files with a record and a name that the copy lacks
}

// nowhere is the key of a directory that has no former one.
var nowhere = ownership.Key{FileID: math.MaxUint64}

// ReadFormer reads the tables, which takes 40 bytes of memory for each record.
func ReadFormer(ctx context.Context, config Config, root nfs.Entry) (*Former, error) {
	t, c := newTable(config), config.Client
	f := &Former{table: t, newKeys: map[ownership.Key]ownership.Key{}, unplaced: map[uint64]nfs.FileType{}, absent: map[nfs.FileType]int{}}
	meta, err := metadir.Directory(ctx, c, root.Handle, MetaDir)
	if err != nil {
		return nil, err
	}
	t.identity = identity{meta.Attr.UID, meta.Attr.GID}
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
	return f, f.readTables(ctx, tablesIn(entries))
}

func (f *Former) readHeader(ctx context.Context, d *directory, entries []nfs.DirEntry) (err error) {
	var header []byte
	if i := slices.IndexFunc(entries, func(e nfs.DirEntry) bool { return e.Name == headerName }); i >= 0 {
		f.table.identity = identity{entries[i].Attr.UID, entries[i].Attr.GID}
		header, err = metadir.ReadAt(ctx, d.client, entries[i].Handle, 0, fullHeader)
	}
	if len(header) < epochAt || !strings.HasPrefix(string(header), magic) {
		// Without the epoch, no group or mode is known. The names cannot make up for that.
		f.missing, f.lastWalk = directoryPath+"/"+headerName+" is missing or damaged", -1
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
	if f.lastWalk == 0 {
		f.lastWalk, err = f.listing.LastWalk(ctx, d.client)
	}
	return err
}

func (f *Former) readTables(ctx context.Context, tables map[uint64]nfs.Entry) error {
	const pagesPerRead = 16
	var ended []ownership.Key
	for index, table := range tables {
		if changed := table.Attr.Mtime.Std(); changed.After(f.Changed) {
			f.Changed = changed
		}
		for first := uint64(0); first < pagesPerTable && first*pageSize < table.Attr.Size; first += pagesPerRead {
			data, err := metadir.ReadAt(ctx, f.table.config.Client, table.Handle, first*pageSize, int(min(pagesPerRead*pageSize, table.Attr.Size-first*pageSize)))
			if err != nil {
				return err
			}
			if first == 0 && !strings.HasPrefix(string(data[:min(len(data), len(magic))]), magic) {
				if table.Attr.Size > bindingSize {
					f.missing = directoryPath + "/" + tableName(index) + " is damaged"
				}
				break
			}
			data = append(data, make([]byte, -len(data)&(pageSize-1))...)
			for id := (index*pagesPerTable + first) * slotsPerPage; len(data) > 0; data = data[pageSize:] {
				for range slotsPerPage {
					if s := slotOf(id); order.Uint32(data[s.recordOffset():]) != 0 {
						f.records = append(f.records, storedRecord{id, [recordSize]byte(data[s.recordOffset():])})
						if there := contentsOf(data, s); there.tombstone.nonce == there.record.nonce {
							ended = append(ended, ownership.Key{FileID: id})
						}
					}
					id++
				}
			}
		}
	}
	slices.SortFunc(f.records, byFileID)
	f.live = slices.Repeat([]bool{true}, len(f.records))
	for _, key := range ended {
		i, _ := f.recordAt(key.FileID)
		f.live[i] = false
	}
	return nil
}

func (f *Former) recordAt(fileID uint64) (int, bool) {
	return slices.BinarySearchFunc(f.records, storedRecord{fileID: fileID}, byFileID)
}

// Indexed reports whether every file had an entry, and none of those is lost.
func (f *Former) Indexed() bool { return f.listing.Complete() }

// recordOf returns the index of the record that an entry speaks of.
func (f *Former) recordOf(e names.Entry) (int, bool) {
	if e.IsIntent() {
		// Each mount leaves but a few intents open, so this needs no index.
		i := slices.IndexFunc(f.records, func(s storedRecord) bool {
			return order.Uint32(s.bytes[nonceAt:]) == e.File.Nonce && s.decode().stamp > e.Time-int64(time.Minute)
		})
		return i, i >= 0
	}
	i, found := f.recordAt(e.File.FileID)
	if !found {
		return 0, false
	}
	r := f.records[i].decode()
	f.mu.Lock()
	defer f.mu.Unlock()
	// A mount of release 0.1.0 writes no entry when it gives a file its first record.
	return i, r.nonce == e.File.Nonce || e.File.Nonce == 0 && e.Kind == names.Named && r.Type == e.Type && f.live[i]
}

// resolve returns the latest that is stored for an entry's file.
func (f *Former) resolve(ctx context.Context, e names.Entry) (_ names.Entry, err error) {
	if i, found := f.recordOf(e); found {
		return f.take(i, e), nil
	}
	e.Owner, err = f.index.OwnerOf(ctx, e)
	return e, err
}

func (f *Former) take(i int, e names.Entry) names.Entry {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.live[i] = false
	found := f.records[i].decode().finding(f.records[i].fileID)
	e.Kind, e.File, e.Owner, e.Fields = names.Named, found.key, found.Owner, names.All
	return e
}

// Owner returns the owner of a file, with ByName if one is stored for it, and with its former key.
// If nothing speaks of the file, that is what listed gives, or else what a new file from outside gets, with Unsure.
func (f *Former) Owner(ctx context.Context, file ownership.File, listed func() (ownership.Owner, bool)) (ownership.Cached, error) {
	t, attr, at := f.table, file.Attr, place{name: names.RootName}
	var err error
	if file.At.Dir != nil {
		if at, err = t.placeOf(ctx, attr.FileID, file.At); err != nil {
			return ownership.Cached{}, err
		}
	}
	var a names.Answer
	if f.index != nil {
		if a, err = f.index.Look(ctx, names.Fresh{}, at.dir.Key, at.name, true); err != nil {
			return ownership.Cached{}, err
		}
	}
	attr.FileID, attr.Ctime = math.MaxUint64, nfs.TimeOf(time.Unix(0, math.MaxInt64)) // those of the copy mean nothing
	e, evidence := a.Match(attr, true)
	matched := e
	if evidence != names.None {
		e, err = f.resolve(ctx, e)
	} else if i, found := f.recordByID(file); found {
		e, evidence = f.take(i, e), names.ByName
	}
	found := t.fromEntry(attr, e, e.Owner, evidence)
	if evidence == names.None {
		found = f.unknown(attr, at, listed)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if a.Lost != nil {
		f.listing.Lost = a.Lost
	}
	if matched.Kind != 0 {
		f.used.Add(matched)
	}
	if _, known := f.unplaced[file.Attr.FileID]; found.unsure && !known && t.Owns(attr) {
		f.unplaced[file.Attr.FileID] = attr.Type
	} else if !found.unsure && attr.Nlink > 1 && attr.Type != nfs.Directory {
		f.unplaced[file.Attr.FileID] = 0
	}
	cached := t.epoch().cached(found, attr.FileID, time.Now())
	cached.ByName = found.fields != 0
	return cached, err
}

// recordByID finds the root's record, and that of a file which the copy has left alone.
func (f *Former) recordByID(file ownership.File) (int, bool) {
	if file.At.Dir == nil {
		return f.recordAt(f.rootID)
	}
	i, found := f.recordAt(file.Attr.FileID)
	return i, found && f.records[i].decode().isMarkOf(file.Handle) && f.records[i].decode().describes(file.Attr)
}

func (f *Former) unknown(attr nfs.Attr, at place, listed func() (ownership.Owner, bool)) finding {
	t := f.table
	found := t.nothingStored(attr)
	o, isListed := listed()
	switch found.key, found.unsure = nowhere, !isListed; {
	case isListed && o != t.epoch().show(found.Owner):
		found.Owner, found.fields = t.epoch().store(attr.Type, o), names.All
	case !isListed && at.name != names.RootName && f.Indexed():
		found = t.inherit(found, attr, at.dir)
	}
	return found
}

// Moved notes the key that a directory has in a Rebuild.
func (f *Former) Moved(former, now ownership.Key) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.newKeys[former], f.newKeys[ownership.Key{FileID: former.FileID}] = now, now
}

// Finish follows Owner for every file. If into is not nil, it gives that the entries which led to
// no file, for those that the copy has yet to bring. It returns how many of the server identity's
// files nothing spoke of, and why that may have cost them their owners, if it may.
func (f *Former) Finish(ctx context.Context, into *Rebuild) (unplaced int, obstacle string, err error) {
	if f.index != nil {
		if err := f.carryOver(ctx, into); err != nil {
			return 0, "", err
		}
	}
	moved := 0
	for _, fileType := range f.unplaced {
		if fileType != 0 {
			unplaced++
			moved += min(f.absent[fileType], 1)
		}
	}
	// A walk has seen to every record from before it began, so those with no name are of removed files.
	nameless := 0
	for i, live := range f.live {
		if live && f.records[i].decode().stamp >= f.lastWalk {
			nameless++
		}
	}
	switch lost := strings.Join(f.listing.Lost, ", "); {
	case f.lastWalk < 0, f.missing != "" && !f.Indexed():
		obstacle = f.missing + ", and the owners that are kept by name cannot make up for that"
	case unplaced > 0 && lost != "":
		obstacle = fmt.Sprintf("%d files have no entry, and %s/%s lacks %s", unplaced, directoryPath, namesName, lost)
	case unplaced > 0 && f.missing != "":
		// Only their records could show that entries were cut off a journal, or never written.
		obstacle = fmt.Sprintf("%d files have no entry, and %s", unplaced, f.missing)
	case unplaced > 0 && nameless > 0:
		obstacle = fmt.Sprintf("%d files have no entry, and %d stored owners have no name, as when release 0.1.0 wrote last", unplaced, nameless)
	case moved > 0:
		obstacle = fmt.Sprintf("%d files have no entry while others with one are absent, so they may have been renamed, "+
			"as by a node just before it died", moved)
	}
	return unplaced, obstacle, nil
}

func (f *Former) carryOver(ctx context.Context, into *Rebuild) error {
	f.used.Sort()
	salt := rand.Uint64() // keeps the former ids apart from the present ones
	salted := func(key ownership.Key) ownership.Key {
		return ownership.Key{FileID: key.FileID ^ salt, Nonce: key.Nonce}
	}
	for e, err := range names.Histories(ctx, f.table.config.Client, f.listing) {
		if err != nil {
			return err
		}
		if e.Name == names.RootName || e.Kind != names.Formerly && f.used.Has(e) {
			continue
		}
		kind := e.Kind
		if i, found := f.recordOf(e); found && f.live[i] && kind != names.Missing && kind != names.Unnamed && kind != names.Formerly {
			f.absent[e.Type]++
		}
		if kind != names.Formerly {
			if e, err = f.resolve(ctx, e); err != nil {
				return err
			}
		}
		if into == nil {
			continue
		}
		if e.Kind, e.Time = kind, min(e.Time, into.began-int64(time.Minute)); kind != names.Formerly && kind != names.Unnamed {
			e.Kind, e.Time = names.Missing, into.began
		}
		dir, moved := f.newKeys[e.Dir]
		if e.File = salted(e.File); !moved {
			dir = salted(e.Dir)
		}
		e.Dir = dir
		if err := into.enter(ctx, e); err != nil {
			return err
		}
	}
	return nil
}

// KeepEpoch makes a Rebuild count epochs as these owners do. It comes before the first Add.
func (f *Former) KeepEpoch(into *Rebuild) { into.epoch = f.table.epoch() }
