package fs

import (
	"cmp"
	"context"
	"math/rand/v2"
	"path"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/test/model"
)

// cluster is a model.Cluster of simulated machines.
type cluster struct {
	t      *testing.T
	server *nfstest.Server
	random *rand.Rand // of the test's own goroutine

	mu       sync.Mutex
	machines [model.Nodes]*machine
}

// newCluster has a volume, and no machine yet.
func newCluster(t *testing.T, config nfstest.Config, seed uint64) *cluster {
	c := &cluster{t: t, server: nfstest.NewServer(config), random: rand.New(rand.NewPCG(seed, 1))}
	plant(t, c.server.Local())
	c.server.Intercept(nfstest.Jitter(seed, 10*time.Millisecond, 0.01))
	return c
}

// plant makes the volume that a model.Cluster starts with, for a server that squashes everyone.
func plant(t *testing.T, local nfs.Client) {
	ctx := t.Context()
	owned := func(o model.Owner) nfs.SetAttr {
		return nfs.SetAttr{UID: new(cmp.Or(o.UID, nfstest.Nobody)), GID: new(cmp.Or(o.GID, nfstest.Nobody)), Mode: &o.Mode}
	}
	root, err := local.Root(ctx)
	check(t, err)
	_, err = local.SetAttr(ctx, nfs.File{Handle: root.Handle}, owned(model.Owner{Mode: 0o777}))
	check(t, err)
	dir, err := local.Make(ctx, root.Handle, model.Outside, nfs.Object{Type: nfs.Directory, Set: owned(model.Owner{Mode: 0o777})})
	check(t, err)
	for _, p := range model.PlantedFiles() {
		f, err := local.Create(ctx, dir.Handle, path.Base(p.Path), owned(p.Owner))
		check(t, err)
		_, err = local.Write(ctx, f.File(), nfs.Write{Data: []byte(p.Path), Stable: true})
		check(t, err)
		local.Close(f.File())
	}
}

func (c *cluster) machine(node int) *machine {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.machines[node]
}

// use gives the last node a newer kernel.
func (c *cluster) use(node int, m *machine) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The kubelet has looked at a mount before a pod does. Or else a root whose first attributes
	// are overtaken by a notice would be closed to all.
	m.locked(func() { m.root.attr.Mode = cmp.Or(m.root.attr.Mode, syscall.S_IFDIR|0o777) })
	m.hidesCallers, c.machines[node] = node == model.Nodes-1, m
}

func (c *cluster) Inject(fault model.Fault, node int) (end func()) {
	m := c.machine(node)
	name, remount := m.config.ClientName, func() { c.use(node, m.remount()) }
	switch fault {
	case model.Restart:
		m.killAndResume()
	case model.Abort:
		m.abort()
		return remount
	case model.Unmount:
		check(c.t, m.unmount())
		return remount
	case model.CutOff:
		c.server.Disconnect(name)
		return func() { c.server.Reconnect(name) }
	case model.Slow:
		return c.server.Intercept(holdUp(name, c.random))
	case model.Evict:
		m.dropCaches()
	case model.Crash:
		c.server.Crash()
	case model.Fill:
		c.server.SetCapacity(0)
		return func() { c.server.SetCapacity(1 << 40) }
	}
	return func() {}
}

// holdUp delays a few of a client's calls, and often its writes, so that they land on what other
// nodes have done since. No call takes the 30 s after which it counts as never arriving.
func holdUp(client string, seeds *rand.Rand) nfstest.Hook {
	var mu sync.Mutex
	random, left := rand.New(rand.NewPCG(seeds.Uint64(), 0)), 6
	return nfstest.OnRequest(func(call nfstest.Call) bool {
		mu.Lock()
		defer mu.Unlock()
		if call.Client != client || left == 0 || random.IntN(8) > 0 && (call.Op != nfstest.OpWrite || random.IntN(3) == 0) {
			return false
		}
		left--
		return true
	}, func(ctx context.Context) error {
		mu.Lock()
		delay := 25 * time.Second >> random.IntN(10)
		mu.Unlock()
		return nfstest.Sleep(ctx, delay)
	})
}

func (c *cluster) Do(r model.Request) (result model.Result) {
	m, done := c.machine(r.Node).as(r.User)
	defer done()
	var err error
	switch r.Op {
	case model.Create, model.Open, model.OpenOrCreate:
		result, err = useOpenFile(m, r)
	case model.Mkdir:
		err = m.mkdir(r.Path, r.Mode)
	case model.Symlink:
		err = m.symlink(r.Tag, r.Path)
	case model.Link:
		err = m.link(r.Path, r.To)
	case model.Rename:
		err = m.rename(r.Path, r.To)
	case model.Unlink:
		err = m.unlink(r.Path)
	case model.Rmdir:
		err = m.rmdir(r.Path)
	case model.Chmod:
		err = m.chmod(r.Path, r.Mode)
	case model.Chown:
		err = m.chown(r.Path, r.UID, r.GID)
	case model.Stat:
		var attr fuse.Attr
		attr, err = m.stat(r.Path)
		result.Attr = shown(attr, err)
	case model.List:
		result.Names, err = m.list(r.Path)
	case model.ApplyGroup:
		err = m.plugin.fs.ApplyGroup(c.t.Context(), r.GID)
	}
	result.Errno = nfs.Errno(err)
	return result
}

func shown(attr fuse.Attr, err error) *model.Attr {
	if err != nil {
		return nil
	}
	return model.NewAttr(attr.Ino, attr.Uid, attr.Gid, attr.Mode)
}

func useOpenFile(m *machine, r model.Request) (result model.Result, _ error) {
	d, err := m.openFile(r.Path, uint32(r.Flags()), r.Mode)
	if err != nil {
		return result, err
	}
	result.Attr = shown(d.getattr(d.inode, 0))
	if r.Op == model.Create {
		result.Moved = d.write(0, []byte(r.Tag)) == nil
	} else if !r.Write {
		content, err := d.readAll()
		result.Content, result.Moved = string(content), err == nil
	}
	time.Sleep(r.Hold)
	result.Moved = d.close() == nil && result.Moved
	return result, nil
}
