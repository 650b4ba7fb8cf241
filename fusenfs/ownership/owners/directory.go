package owners

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	directoryName = "owners"
	directoryPath = MetaDir + "/" + directoryName
	headerName    = "header"
	anchorName    = "anchor"

	// A server with scattered file ids has a table file for each file, so both are bounded.
	tablesCheckedAtOnce = 64
	tablesRemembered    = 1024
)

// errAbsent stands for a directory or table file that nothing was written to yet.
var errAbsent = errors.New("no owners are stored there")

// directory is a verified .fusenfs/owners on the server.
type directory struct {
	client   nfs.Client
	clock    *coherence.Clock
	rootID   uint64
	handle   nfs.Handle
	header   nfs.Entry
	layout   layout
	era      uint32 // of the handles that this client gets
	probedAt nfs.Time

	opening       turns[uint64]
	mu            sync.Mutex
	tables        map[uint64]nfs.Handle // those whose binding was checked
	flags         [fullHeader]byte      // the header as it was read, and the flags set since
	names         *namesDirectory       // nil until it is found
	namesAbsentAt time.Time
}

func newDirectory(c nfs.Client, clock *coherence.Clock, rootID uint64, dir nfs.Handle) *directory {
	return &directory{client: c, clock: clock, rootID: rootID, handle: dir, layout: paged, tables: map[uint64]nfs.Handle{}}
}

// open checks that the directory is whole, and belongs to the files in its root. With create,
// it completes an empty one, unless made says that it has been complete before.
func (f *directory) open(ctx context.Context, create, made bool) error {
	// The header is complete before any table exists, and a table exists before its flag is set.
	// So the header is read on both sides of the listing.
	headerErr := f.checkHeader(ctx, create)
	if headerErr != nil && !errors.Is(headerErr, errAbsent) {
		return headerErr
	}
	tables, err := f.listTables(ctx)
	if err != nil {
		return err
	}
	if headerErr != nil && len(tables) > 0 {
		headerErr, made = f.checkHeader(ctx, create), true
	}
	switch {
	case errors.Is(headerErr, errAbsent) && made:
		return &RestoredError{Evidence: directoryPath + "/" + headerName + " is missing"}
	case errors.Is(headerErr, errAbsent) && create:
		return f.writeHeader(ctx)
	case headerErr != nil:
		return headerErr
	}
	var checks errgroup.Group
	checks.SetLimit(8)
	for _, index := range slices.Collect(maps.Keys(tables))[:min(len(tables), tablesCheckedAtOnce)] {
		checks.Go(func() error {
			err := f.adoptTable(ctx, index, tables[index], false)
			if err == nil && create {
				_ = f.setFlag(ctx, f.layout.flagAt(index)) // release 0.1.0 sets none, and the next mount tries again
			}
			return ignoreAbsent(err)
		})
	}
	return checks.Wait()
}

// listTables goes on only until it has met a table for each flag, since there may be one for each file.
// A listing can miss both a flag's new table and the one that a sweep then removes, so it takes two to show a loss.
func (f *directory) listTables(ctx context.Context) (map[uint64]nfs.Entry, error) {
	tables, unmet := map[uint64]nfs.Entry{}, flagsIn(f.flags[:])
	for range 2 {
		err := f.eachPageOfTables(ctx, func(more map[uint64]nfs.Entry) bool {
			maps.Copy(tables, more)
			unmet.meet(more)
			return unmet.missing() != ""
		})
		if err != nil || unmet.missing() == "" {
			return tables, err
		}
	}
	return tables, &RestoredError{Evidence: unmet.missing()}
}

// eachPageOfTables lists the directory for as long as use returns true.
func (f *directory) eachPageOfTables(ctx context.Context, use func(map[uint64]nfs.Entry) bool) error {
	for page, err := range nfs.Pages(func(from nfs.Cursor) (nfs.DirPage, error) { return f.client.ReadDir(ctx, f.handle, from) }) {
		if err != nil {
			return err
		}
		for _, entry := range page.Entries {
			f.clock.Saw(entry.Attr.Ctime, f.clock.Now())
		}
		if !use(tablesIn(page.Entries)) {
			break
		}
	}
	return nil
}

func (f *directory) checkHeader(ctx context.Context, writable bool) (err error) {
	if f.header, err = f.client.Lookup(ctx, f.handle, headerName); err != nil {
		return absentIfMissing(err)
	}
	header, err := metadir.ReadAt(ctx, f.client, f.header.Handle, 0, fullHeader)
	if err != nil {
		return err
	}
	copy(f.flags[:], header)
	if unbound(header) {
		return errAbsent
	}
	f.layout = layoutOf(header)
	if err := f.layout.checkBinding(header, headerName, f.rootID, f.header.Attr); err != nil {
		return err
	}
	if len(header) < epochAt {
		return &RestoredError{Evidence: directoryPath + "/" + headerName + " is damaged"}
	}
	anchor, err := f.client.Lookup(ctx, f.handle, anchorName)
	if err != nil && !errors.Is(err, nfs.ErrNoEnt) {
		return err
	}
	known, version := decodeWitness(header[witnessAt:]), f.client.Info().Version
	if err != nil || !known.recognises(anchor, version) {
		return &RestoredError{Evidence: directoryPath + "/" + anchorName + " is not the original"}
	}
	f.era = eraOf(anchor.Handle)
	if now := known.seeing(anchor, version); writable && now != known {
		// The old witness still holds, so a failure costs nothing now.
		if metadir.WriteAt(ctx, f.client, f.header.Handle, witnessAt, now.encode()) == nil {
			copy(f.flags[witnessAt:], now.encode())
		}
	}
	return nil
}

// writeHeader needs no lock: what racing nodes write is equally valid, and ends before the epoch.
func (f *directory) writeHeader(ctx context.Context) error {
	_, err := makeEmpty(ctx, f.client, f.handle, anchorName, nfs.Symlink)
	if err != nil && !errors.Is(err, nfs.ErrExist) {
		return err
	}
	anchor, err := f.client.Lookup(ctx, f.handle, anchorName)
	if err != nil {
		return err
	}
	if f.header, err = metadir.EnsureFile(ctx, f.client, f.handle, headerName); err != nil {
		return err
	}
	f.era = eraOf(anchor.Handle)
	header := append(f.layout.encodeBinding(f.rootID, f.header.Attr), witness{}.seeing(anchor, f.client.Info().Version).encode()...)
	copy(f.flags[:], header)
	return metadir.WriteAt(ctx, f.client, f.header.Handle, 0, header)
}

func tableName(index uint64) string { return fmt.Sprintf("%012x", index) }

// table returns a table file whose binding is right, or errAbsent.
func (f *directory) table(ctx context.Context, index uint64, create bool) (nfs.Handle, error) {
	if handle, ok := f.knownTable(index); ok {
		return handle, nil
	}
	done, err := f.opening.take(ctx, f.client, index)
	if err != nil {
		return "", err
	}
	defer done()
	if handle, ok := f.knownTable(index); ok {
		return handle, nil
	}
	var file nfs.Entry
	if create {
		file, err = metadir.EnsureFile(ctx, f.client, f.handle, tableName(index))
	} else {
		file, err = f.client.Lookup(ctx, f.handle, tableName(index))
		err = absentIfMissing(err)
	}
	if err != nil {
		return "", err
	}
	return file.Handle, f.adoptTable(ctx, index, file, create)
}

func (f *directory) knownTable(index uint64) (nfs.Handle, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	handle, ok := f.tables[index]
	return handle, ok
}

func (f *directory) forgetTable(index uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.tables, index)
}

func (f *directory) adoptTable(ctx context.Context, index uint64, file nfs.Entry, bind bool) (err error) {
	var start []byte
	if file.Attr.Size > 0 {
		if start, err = metadir.ReadAt(ctx, f.client, file.Handle, 0, bindingSize); err != nil {
			return err
		}
	}
	switch {
	case !unbound(start) || file.Attr.Size > bindingSize:
		err = f.layout.checkBinding(start, tableName(index), f.rootID, file.Attr)
	case bind && f.hasFlag(f.layout.flagAt(index)):
		err = f.writeAt(ctx, file.Handle, 0, f.layout.encodeBinding(f.rootID, file.Attr))
	case bind:
		binding := &nfs.FirstWrite{File: file.Handle, Data: f.layout.encodeBinding(f.rootID, file.Attr)}
		err = f.writeFlag(nfs.WithPiggyback(ctx, nfs.Piggyback{First: binding}), f.layout.flagAt(index))
		if failure, failed := errors.AsType[*nfs.FirstError](err); failed {
			err = failure.Err
		}
	default:
		err = errAbsent
	}
	if err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.tables) >= tablesRemembered {
		clear(f.tables)
	}
	f.tables[index] = file.Handle
	return nil
}

// read returns size bytes of a table, with zeros past its end.
func (f *directory) read(ctx context.Context, table, offset uint64, size int) ([]byte, error) {
	file, err := f.table(ctx, table, false)
	if err != nil {
		return nil, err
	}
	data, err := metadir.ReadAt(ctx, f.client, file, offset, size)
	return append(data, make([]byte, size-len(data))...), err
}

// write starts at an offset in a slot's record.
func (f *directory) write(ctx context.Context, s slot, offset int, data []byte) error {
	at := f.layout.locate(s)
	file, err := f.table(ctx, at.table, true)
	if err != nil {
		return err
	}
	return f.writeAt(ctx, file, at.record+uint64(offset), data)
}

func (f *directory) writeAt(ctx context.Context, file nfs.Handle, offset uint64, data []byte) error {
	return metadir.WriteAt(ctx, f.client, file, offset, data)
}

func absentIfMissing(err error) error {
	if errors.Is(err, nfs.ErrNoEnt) {
		return errAbsent
	}
	return err
}
