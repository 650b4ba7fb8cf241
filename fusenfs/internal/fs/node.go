package fs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/internal/dircache"
	"fusenfs.io/csi/fusenfs/internal/lockqueue"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/state"
)

// node is a file that the kernel knows by id. There may be millions, so all that
// is not needed of every one hangs from cache or file.
type node struct {
	fs       *FS
	id       uint64
	onServer atomic.Pointer[serverFile] // changes only for the root
	record   state.Typed[nodeRecord]    // guarded by nodeTable.mu
	fileType nfs.FileType
	pinned   bool // by file; guarded by nodeTable.mu

	mu        sync.Mutex
	cache     *nodeCache          // nil once the janitor has dropped it, which it never does under a file
	pagesAsOf coherence.PagesAsOf // what is left of a dropped cache
	file      *file
	// lockQueue is nil until a call has waited. It outlasts the file, for a program that opens that anew for each lock.
	lockQueue *lockqueue.Queue
}

type serverFile struct {
	handle nfs.Handle
	fileID uint64
}

// nodeCache is what was learnt of a node lately.
type nodeCache struct {
	coherence.Inode
	owner ownership.Cached
	at    place // where the kernel was last given it
	given givenNames
	names *dircache.Names // of a directory, once needed

	sentBack *sentBack // a rename's LOOKUP in this directory
	// sentBackFor is the latest LOOKUP that found this file, and was sent back for its other names.
	sentBackFor *sentBack
}

func (c *nodeCache) learn(attr nfs.Attr, trip coherence.RoundTrip, source coherence.Source) {
	if foreign := c.Learn(attr, trip, source); foreign {
		c.names.Forget()
	}
}

func (n *node) handle() nfs.Handle { return n.onServer.Load().handle }

func (n *node) fileID() uint64 { return n.onServer.Load().fileID }

func (n *node) is(entry nfs.Entry) bool {
	return n.fileType == entry.Attr.Type && n.handle() == entry.Handle && n.fileID() == entry.Attr.FileID
}

// confirm refuses the attributes of a different file, which a rebuilt server may give for an old handle.
func (n *node) confirm(attr nfs.Attr) error {
	if attr.Type != n.fileType || attr.FileID != n.fileID() {
		return syscall.ESTALE
	}
	return nil
}

// lock takes n.mu, and returns the cache that it guards.
func (n *node) lock() *nodeCache {
	n.mu.Lock()
	if n.cache == nil {
		n.cache = &nodeCache{Inode: n.fs.caches.NewInode(n.pagesAsOf)}
		n.fs.janitor.watch(n)
	}
	return n.cache
}

// with runs use under the node's lock.
func (n *node) with(use func(*nodeCache)) {
	defer n.mu.Unlock()
	use(n.lock())
}

// withNames is with for a directory's contents.
func (n *node) withNames(use func(*dircache.Names)) {
	n.with(func(c *nodeCache) {
		if c.names == nil {
			c.names = n.fs.caches.NewNames(&c.Inode)
		}
		use(c.names)
	})
}

func (n *node) learn(attr nfs.Attr, trip coherence.RoundTrip, source coherence.Source) {
	n.with(func(c *nodeCache) { c.learn(attr, trip, source) })
}

// changed notes a change of ours whose new attributes we were not told.
func (n *node) changed() { n.with((*nodeCache).Changed) }

// expire follows a failure which shows that the cache was wrong.
func (n *node) expire() {
	n.with(func(c *nodeCache) {
		c.Expire()
		c.names.Forget()
	})
}

func (n *node) openFile() *file {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.file
}

var errNoAttr = errors.New("no attributes are cached")

// lastAttr returns the attributes last learnt, however old.
func (n *node) lastAttr() (nfs.Attr, error) {
	attr, known := n.lock().Attr()
	n.mu.Unlock()
	if !known {
		return attr, errNoAttr
	}
	return attr, nil
}

// anyAttr returns the attributes last learnt, and asks only if there are none.
func (n *node) anyAttr(r request) (nfs.Attr, error) {
	if attr, err := n.lastAttr(); err == nil {
		return attr, nil
	}
	return n.fetchAttr(r)
}

// freshAttr returns attributes that are within their lifetime.
func (n *node) freshAttr(r request) (attr nfs.Attr, err error) {
	var known, fresh bool
	n.with(func(c *nodeCache) { attr, known = c.Attr(); fresh = c.Fresh() })
	if known && fresh {
		return attr, nil
	}
	return n.fetchAttr(r)
}

func (n *node) fetchAttr(r request) (attr nfs.Attr, err error) {
	// Anyone may ask for attributes, so none are needed to choose the identity.
	about := []*node{n}
	trip, err := r.askAs(r.identities(about, (*node).lastAttr), func(ctx context.Context) (err error) {
		attr, err = n.fs.client.GetAttr(ctx, n.handle())
		return err
	}, about)
	if err == nil {
		err = n.confirm(attr)
	}
	if err == nil {
		n.with(func(c *nodeCache) {
			c.learn(attr, trip, coherence.ByHandle)
			attr, _ = c.Attr() // another call's answer may be newer
		})
	}
	return attr, err
}

// settleSize comes before the kernel is given the size by which it places appends.
func (n *node) settleSize(r request) (err error) {
	for attempt := 0; err == nil && attempt < mostAttempts; attempt++ {
		var disputed bool
		if n.with(func(c *nodeCache) { disputed = c.Disputed() }); !disputed {
			break
		}
		_, err = n.fetchAttr(r)
	}
	return err
}

// notify tells the kernel what the node's state machine decides. It waits for other
// requests, so it needs every lock but the gate to be free.
func (n *node) notify(decide func(*nodeCache) coherence.Notice) (err error) {
	var notice coherence.Notice
	n.with(func(c *nodeCache) { notice = decide(c) })
	kernel := n.fs.kernel
	if notice.DropPages {
		err = kernel.InvalidateData(n.id, 0, 0)
	}
	if notice.Extend && err == nil {
		if err = kernel.Extend(n.id, notice.Size); err == nil {
			err = kernel.InvalidateAttr(n.id)
		}
	}
	n.with(func(c *nodeCache) { c.Notified(notice, err) })
	return err
}

// invalidate drops the kernel's pages in the background.
func (n *node) invalidate() {
	go func() {
		if err := n.notify((*nodeCache).Invalidate); err != nil {
			n.fs.log.Debug("could not invalidate pages", "error", err)
		}
	}()
}

func (n *node) invalidateAttr() {
	n.with((*nodeCache).Withdrawing)
	if err := n.fs.kernel.InvalidateAttr(n.id); err != nil {
		n.fs.log.Debug("could not invalidate attributes", "error", err)
	}
}

// growing runs change, which may make the file as long as end, if the quota has room for that.
func (n *node) growing(r request, end uint64, change func() error) error {
	before, err := n.anyAttr(r)
	if err == nil {
		err = n.awaitRoom(r, end)
	}
	if err != nil {
		return err
	}
	charged, err := n.charge(r, max(end, before.Size)-before.Size)
	if err != nil {
		return err
	}
	err = change()
	if after, unknown := n.lastAttr(); unknown == nil {
		_ = n.fs.count(n.handle(), min(int64(after.Size)-int64(before.Size)-charged, 0), 0)
	}
	return err
}
