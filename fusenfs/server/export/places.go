package export

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// The layout is described in docs/formats/server.md.
const (
	recordSize     = 8 + 8 + 1 + MaxName
	pageSize       = 4096
	recordsPerPage = pageSize / recordSize
	pagesPerShard  = 256
	maxCachedPages = 1024
)

// place is one name of a file. The zero place is "unknown".
type place struct {
	parent uint64
	name   string
}

type record struct {
	place
	changeFloor uint64 // see File.changed
}

// places is the table of records by inode number, in sparse files. It is never synced.
type places struct {
	dir       *os.Root
	maxShards int // open at once

	mu      sync.Mutex
	shards  map[uint64]*os.File
	pages   map[uint64]*[pageSize]byte // written through
	unsaved map[uint64]record          // what a full disk had no room for
}

func newPlaces(dir *os.Root, maxShards int) *places {
	return &places{dir: dir, maxShards: maxShards, shards: map[uint64]*os.File{}, pages: map[uint64]*[pageSize]byte{}, unsaved: map[uint64]record{}}
}

func position(inode uint64) (shard uint64, offset int64) {
	page := inode / recordsPerPage
	return page / pagesPerShard, int64(page%pagesPerShard*pageSize + inode%recordsPerPage*recordSize)
}

func shardName(shard uint64) string { return strconv.FormatUint(shard, 16) }

func (p *places) get(inode uint64) (record, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.read(inode)
}

// update changes a record and returns what it was. It cannot fail: the
// file has changed already, and memory can stand in for the disk.
func (p *places) update(inode uint64, change func(*record)) record {
	p.mu.Lock()
	defer p.mu.Unlock()
	old, err := p.read(inode)
	r := old
	if change(&r); r == old && err == nil {
		return old
	}
	if p.write(inode, r) == nil {
		delete(p.unsaved, inode)
	} else {
		p.unsaved[inode] = r
	}
	return old
}

func (p *places) set(inode uint64, at place) place {
	return p.update(inode, func(r *record) { r.place = at }).place
}

func (p *places) forget(inode uint64) {
	p.update(inode, func(r *record) { *r = record{} })
}

func (p *places) read(inode uint64) (record, error) {
	if r, ok := p.unsaved[inode]; ok {
		return r, nil
	}
	page, err := p.page(inode)
	if err != nil {
		return record{}, err
	}
	b := page[inode%recordsPerPage*recordSize:]
	return record{place{binary.BigEndian.Uint64(b), string(b[17:][:b[16]])}, binary.BigEndian.Uint64(b[8:])}, nil
}

func (p *places) page(inode uint64) (*[pageSize]byte, error) {
	if page := p.pages[inode/recordsPerPage]; page != nil {
		return page, nil
	}
	page := dropAny(p.pages, maxCachedPages)
	if page == nil {
		page = new([pageSize]byte)
	}
	clear(page[:])
	shard, offset := position(inode)
	file, err := p.open(shard, 0)
	if err == nil {
		_, err = file.ReadAt(page[:], offset-offset%pageSize)
	}
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	p.pages[inode/recordsPerPage] = page
	return page, nil
}

func (p *places) write(inode uint64, r record) error {
	page, err := p.page(inode)
	if err != nil {
		return err
	}
	shard, offset := position(inode)
	file, err := p.open(shard, os.O_CREATE)
	if err != nil {
		return err
	}
	b := page[offset%pageSize:][:recordSize]
	clear(b)
	binary.BigEndian.PutUint64(b, r.parent)
	binary.BigEndian.PutUint64(b[8:], r.changeFloor)
	b[16] = byte(copy(b[17:], r.name))
	if _, err := file.WriteAt(b, offset); err != nil {
		return err
	}
	if *page == [pageSize]byte{} {
		p.shrink(shard, file, offset-offset%pageSize)
	}
	return nil
}

// shrink frees an empty page, or the table would grow for ever where inode numbers are never reused.
func (p *places) shrink(shard uint64, file *os.File, offset int64) {
	fd := int(file.Fd())
	_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, pageSize)
	if _, err := unix.Seek(fd, 0, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) && p.dir.Remove(shardName(shard)) == nil {
		_ = file.Close()
		delete(p.shards, shard)
	}
}

func (p *places) open(shard uint64, flags int) (*os.File, error) {
	if file := p.shards[shard]; file != nil {
		return file, nil
	}
	file, err := p.dir.OpenFile(shardName(shard), os.O_RDWR|flags, 0o600)
	if err != nil {
		return nil, err
	}
	if dropped := dropAny(p.shards, p.maxShards); dropped != nil {
		_ = dropped.Close()
	}
	p.shards[shard] = file
	return file, nil
}

// dropAny makes room in a full cache. Any entry will do: a listing comes in no order of inodes.
func dropAny[T any](cache map[uint64]*T, limit int) *T {
	if len(cache) >= limit {
		for key, dropped := range cache {
			delete(cache, key)
			return dropped
		}
	}
	return nil
}

func (p *places) closeShards() {
	for _, file := range p.shards {
		_ = file.Close()
	}
}
