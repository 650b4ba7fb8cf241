package fs

import (
	"maps"
	"slices"
	"sync"

	"fusenfs.io/csi/fusenfs/nfs"
)

// openTable finds what is open. A handle's id is that of the request that opened
// it, so a replayed open finds the handle that its first run made.
type openTable struct {
	mu       sync.Mutex
	handles  map[uint64]*handle
	listings map[uint64]*listing
	files    map[*file]struct{}
	byOpenID map[nfs.OpenID]*file
}

func (t *openTable) init() {
	t.handles, t.listings = map[uint64]*handle{}, map[uint64]*listing{}
	t.files, t.byOpenID = map[*file]struct{}{}, map[nfs.OpenID]*file{}
}

func (t *openTable) handle(id uint64) *handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.handles[id]
}

func (t *openTable) addHandle(h *handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.handles[h.id] = h
}

func (t *openTable) dropHandle(h *handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.handles, h.id)
}

func (t *openTable) allHandles() []*handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.handles))
}

func (t *openTable) listing(id uint64) *listing {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.listings[id] == nil {
		t.listings[id] = &listing{}
	}
	return t.listings[id]
}

func (t *openTable) dropListing(id uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.listings, id)
}

func (t *openTable) addFile(f *file) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.files[f] = struct{}{}
}

func (t *openTable) dropFile(f *file) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.files, f)
}

func (t *openTable) allFiles() []*file {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.files))
}

func (t *openTable) fileOf(id nfs.OpenID) *file {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byOpenID[id]
}

func (t *openTable) renameFile(f *file, from, to nfs.OpenID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byOpenID, from)
	if to != 0 {
		t.byOpenID[to] = f
	}
}
