package fs

func (fs *FS) invalidateAttr(n *node) {
	if err := fs.kernel.InvalidateAttr(n.id); err != nil {
		fs.log.Debug("could not invalidate attributes", "error", err)
	}
}

// emptyPageCache makes the kernel write out f's mapped pages, and drop all of them.
// It needs f.gate, so that nobody skips it while it is under way.
func (fs *FS) emptyPageCache(f *file) error {
	f.node.mu.Lock()
	needed := f.mayHavePages
	f.mayHavePages, f.pagesOutdated = false, false
	f.node.mu.Unlock()
	f.version.Add(1)
	if !needed {
		return nil
	}
	err := fs.dropAllPages(f)
	if err != nil {
		f.node.mu.Lock()
		defer f.node.mu.Unlock()
		f.mayHavePages = true
	}
	return err
}

// invalidateData drops f's pages for no request in particular.
func (fs *FS) invalidateData(f *file) {
	f.version.Add(1)
	if err := fs.dropAllPages(f); err != nil {
		fs.log.Debug("could not invalidate pages", "error", err)
	}
}

// knownEnd returns where the file ends as far as this node knows, or nil.
func (f *file) knownEnd() *uint64 {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	attr := &f.fs.cacheOf(f.node).attr
	return given(max(attr.Size, f.queue.end), attr.Type != 0)
}

// tellKernel passes on a change that another node made, for a caller who must see it at
// once. formerEnd is knownEnd from before the server was asked. It needs f.gate.
func (fs *FS) tellKernel(f *file, formerEnd *uint64, dropPages bool) error {
	n := f.node
	n.mu.Lock()
	cache := fs.cacheOf(n)
	untold, size := cache.untold, max(cache.attr.Size, f.queue.end)
	cache.untold = false
	if untold && formerEnd != nil && *formerEnd < cache.attr.Size {
		f.formerEnd = formerEnd
	}
	n.mu.Unlock()
	// The old last page goes first: past the old end it holds zeros.
	if untold || dropPages {
		if err := fs.emptyPageCache(f); err != nil {
			return err
		}
	}
	if !untold {
		return nil
	}
	mayOvershoot := func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		cache.shrunk = true
	}
	// The kernel takes an append's offset from the size it has, without asking.
	mayOvershoot() // a truncate here can overtake this
	defer mayOvershoot()
	if err := fs.kernel.Extend(n.id, size); err != nil {
		return err
	}
	return fs.kernel.InvalidateAttr(n.id)
}
