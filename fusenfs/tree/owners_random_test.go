package tree

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
)

// randomStep makes one change. It has few names to choose from, so that they are used again.
func (n node) randomStep(random *rand.Rand, uid uint32) {
	n.t.Helper()
	paths := slices.Sorted(maps.Keys(n.want))
	at, dir := paths[random.IntN(len(paths))], paths[random.IntN(len(paths))]
	if n.entry(dir).Attr.Type != nfs.Directory {
		dir = path.Dir(dir)
	}
	to := path.Join(dir, fmt.Sprint(random.IntN(3)))
	_, taken := n.want[to]
	file := n.entry(at)
	switch step := random.IntN(7); {
	case step == 0 && !taken:
		n.make(uid, to+"/")
	case step == 1 && !taken:
		n.make(uid, to)
	case step == 2 && (file.Attr.Type == nfs.Directory || file.Attr.Nlink == 1):
		n.chown(at, uid)
	case step == 3 && !taken && at != "." && !strings.HasPrefix(to, at+"/"):
		n.rename(at, to)
	case step == 4 && !taken && file.Attr.Type == nfs.Regular:
		n.link(at, to)
	case step > 4 && (file.Attr.Type == nfs.Regular || at != "." && len(n.list(at)) == 0):
		n.remove(at)
	}
}

func TestCopyAfterPodsOnTwoNodesRacedAWalk(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			onEachServer(t, func(t *testing.T, config nfstest.Config) {
				random := rand.New(rand.NewPCG(seed, 0))
				s, first := fillShare(t, config)
				nodes, walker := []node{first, s.mount()}, s.mount()
				s.server.Intercept(nfstest.OnRequest(nfstest.Calls(fmt.Sprint(s.dialed)), func(ctx context.Context) error { return nfstest.Sleep(ctx, 300*time.Millisecond) }))
				for round := range uint32(3) {
					var walk sync.WaitGroup
					walk.Go(walker.walk)
					time.Sleep(15*time.Minute - 5*time.Second)
					for step := range uint32(40) {
						time.Sleep([]time.Duration{0, 0, time.Second}[random.IntN(3)])
						nodes[random.IntN(2)].randomStep(random, 1000+100*round+step)
					}
					walk.Wait()
					time.Sleep(10 * time.Second)
					s.backup().mount().expectOwners()
				}
			})
		})
	}
}
