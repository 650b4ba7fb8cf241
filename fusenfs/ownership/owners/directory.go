package owners

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"

	"golang.org/x/sync/errgroup"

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
	rootID   uint64
	handle   nfs.Handle
	header   nfs.Entry
	era      uint32 // of the handles that this client gets
	newest   int64  // the latest ctime in it when it was opened
	probedAt nfs.Time

	opening turns[uint64]
	mu      sync.Mutex
	tables  map[uint64]nfs.Handle // those whose binding was checked
}

// openDirectory checks that dir belongs to the files in this root. With create, it completes an empty one.
func openDirectory(ctx context.Context, c nfs.Client, rootID uint64, dir nfs.Handle, create bool) (*directory, error) {
	f := &directory{client: c, rootID: rootID, handle: dir, tables: map[uint64]nfs.Handle{}}
	// The listing comes first: a header is complete before any table file exists.
	listing, err := c.ReadDir(ctx, dir, nfs.Cursor{})
	if err != nil {
		return nil, err
	}
	tables := map[uint64]nfs.Entry{}
	for _, entry := range listing.Entries {
		f.newest = max(f.newest, nanoseconds(entry.Attr.Ctime))
		if index, err := strconv.ParseUint(entry.Name, 16, 64); err == nil && entry.Name == tableName(index) && len(tables) < tablesCheckedAtOnce {
			tables[index] = entry.Entry
		}
	}
	switch err = f.checkHeader(ctx, create); {
	case errors.Is(err, errAbsent) && len(tables) > 0:
		return nil, &RestoredError{directoryPath + "/" + headerName + " is missing"}
	case errors.Is(err, errAbsent) && create:
		return f, f.writeHeader(ctx)
	case err != nil:
		return nil, err
	}
	var checks errgroup.Group
	checks.SetLimit(8)
	for index, file := range tables {
		checks.Go(func() error {
			if err := f.adoptTable(ctx, index, file, false); !errors.Is(err, errAbsent) {
				return err
			}
			return nil
		})
	}
	return f, checks.Wait()
}

func (f *directory) checkHeader(ctx context.Context, writable bool) (err error) {
	if f.header, err = f.client.Lookup(ctx, f.handle, headerName); err != nil {
		return absentIfMissing(err)
	}
	header, err := metadir.ReadAt(ctx, f.client, f.header.Handle, 0, epochAt)
	if err != nil {
		return err
	}
	if unbound(header) {
		return errAbsent
	}
	if err := checkBinding(header, headerName, f.rootID, f.header.Attr); err != nil {
		return err
	}
	if len(header) < epochAt {
		return &RestoredError{directoryPath + "/" + headerName + " is damaged"}
	}
	anchor, err := f.client.Lookup(ctx, f.handle, anchorName)
	if err != nil && !errors.Is(err, nfs.ErrNoEnt) {
		return err
	}
	known, version := decodeWitness(header[witnessAt:]), f.client.Info().Version
	if err != nil || !known.recognises(anchor, version) {
		return &RestoredError{directoryPath + "/" + anchorName + " is not the original"}
	}
	f.era = eraOf(anchor.Handle)
	if now := known.seeing(anchor, version); writable && now != known {
		// The old witness still holds, so a failure costs nothing now.
		_ = metadir.WriteAt(ctx, f.client, f.header.Handle, witnessAt, now.encode())
	}
	return nil
}

// writeHeader needs no lock: what racing nodes write is equally valid, and ends before the epoch.
func (f *directory) writeHeader(ctx context.Context) error {
	_, err := f.client.Make(ctx, f.handle, anchorName, nfs.Object{Type: nfs.Symlink, Target: headerName})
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
	header := append(encodeBinding(f.rootID, f.header.Attr), witness{}.seeing(anchor, f.client.Info().Version).encode()...)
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

func (f *directory) adoptTable(ctx context.Context, index uint64, file nfs.Entry, bind bool) (err error) {
	var start []byte
	if file.Attr.Size > 0 {
		if start, err = metadir.ReadAt(ctx, f.client, file.Handle, 0, bindingSize); err != nil {
			return err
		}
	}
	switch {
	case !unbound(start) || file.Attr.Size > bindingSize:
		err = checkBinding(start, tableName(index), f.rootID, file.Attr)
	case bind:
		err = metadir.WriteAt(ctx, f.client, file.Handle, 0, encodeBinding(f.rootID, file.Attr))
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

// read returns size bytes of a page, with zeros past the end of its file.
func (f *directory) read(ctx context.Context, page uint64, offset, size int) ([]byte, error) {
	file, err := f.table(ctx, page/pagesPerTable, false)
	if err != nil {
		return nil, err
	}
	data, err := metadir.ReadAt(ctx, f.client, file, page%pagesPerTable*pageSize+uint64(offset), size)
	return append(data, make([]byte, size-len(data))...), err
}

func (f *directory) write(ctx context.Context, page uint64, offset int, data []byte) error {
	file, err := f.table(ctx, page/pagesPerTable, true)
	if err != nil {
		return err
	}
	return metadir.WriteAt(ctx, f.client, file, page%pagesPerTable*pageSize+uint64(offset), data)
}

func absentIfMissing(err error) error {
	if errors.Is(err, nfs.ErrNoEnt) {
		return errAbsent
	}
	return err
}
