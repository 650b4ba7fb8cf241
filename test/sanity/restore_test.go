package sanity

import (
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/test/lab"
)

// copyInPlace gives every file in a directory of the share another file id, as a restore from a backup does.
func copyInPlace(t *testing.T, g *lab.Ganesha, pattern string) {
	t.Helper()
	g.Kill()
	onDisk(t, g.Path(lab.AllSquash), `for dir in `+pattern+`; do cp -a "$dir" ../backup; rm -r "$dir"; mv ../backup "$dir"; done`)
	g.Start()
}

func TestCopiesOfRestoredSourcesKeepTheirOwners(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true}), startController(t), startNode(t)
	class := classOn(g.Endpoint, lab.AllSquash)
	v := c.create(claim("source", class))
	p := n.run(v)
	p.Sh(t, makeTree)
	want := p.Sh(t, describeTree)
	p.stop()
	expectTree := func(copied *csi.Volume) {
		t.Helper()
		p := n.run(copied)
		p.Expect(t, describeTree, want)
		p.stop()
	}

	early := c.snapshot("early", v, nil)
	copyInPlace(t, g, "source .fusenfs-snapshot-*")
	expectTree(c.create(restored(claim("of-a-snapshot", class), early)))
	clone := c.create(cloned(claim("of-a-volume", class), v))
	copyInPlace(t, g, "source of-a-volume")
	expectTree(c.create(restored(claim("of-a-later-snapshot", class), c.snapshot("late", v, nil))))
	expectTree(clone)
	expectTree(v)
}

// slowRestore is a node, and copies of a volume whose restores take minutes until the proxy's delay ends.
type slowRestore struct {
	*node
	server *lab.Ganesha
	proxy  *lab.Proxy
}

const deepFile = `$(printf 'd/%.0s' {1..300})file`

func newSlowRestore(t *testing.T, copies ...string) slowRestore {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	s := slowRestore{startNode(t, "--inline-volumes"), g, lab.StartProxy(t, g.Endpoint)}
	onDisk(t, g.Path(lab.AllSquash), "install -d -o 65534 -g 65534 volume")
	m := s.ns.Mount(t, g.Source(lab.AllSquash+"/volume"), "")
	// Nothing can list a directory before the one above it.
	m.Sh(t, "install -D -o 7 -g 8 /dev/null "+deepFile)
	m.Unmount()
	onDisk(t, g.Path(lab.AllSquash), "for copy in "+strings.Join(copies, " ")+"; do cp -a volume $copy; done")
	s.proxy.SetDelay(200 * time.Millisecond)
	return s
}

func (s slowRestore) podOf(copied string, more pairs) *pod {
	return s.newPod(&csi.Volume{VolumeId: copied, VolumeContext: with(classOn(s.proxy.Endpoint, lab.AllSquash+"/"+copied), more)})
}

// awaitRestored asks the node nothing. A read-only mount refuses a volume until its owners are restored.
func (s slowRestore) awaitRestored(t *testing.T, copied string) {
	t.Helper()
	lab.Eventually(t, copied+" to be restored", func() bool {
		_, err := s.ns.TryMount(t, s.server.Source(lab.AllSquash+"/"+copied), "ro")
		return err == nil
	})
}

func TestARestoreOutlastsItsCall(t *testing.T) {
	t.Parallel()
	s := newSlowRestore(t, "staged", "inline", "permissions", "unstaged", "unpublished")
	ephemeral := pairs{"csi.storage.k8s.io/ephemeral": "true"}
	staged, inline, permissions := s.podOf("staged", nil), s.podOf("inline", ephemeral), s.podOf("permissions", pairs{"mountPermissions": "0750"})
	unstaged, unpublished := s.podOf("unstaged", nil), s.podOf("unpublished", ephemeral)
	expectNoMounts := func() {
		t.Helper()
		for _, point := range s.ns.MountPoints() {
			if strings.HasPrefix(point, s.dir+"/") {
				t.Errorf("%s is mounted", point)
			}
		}
	}

	var calls []*lab.Pending
	for _, call := range []func() error{staged.stage, inline.publish, permissions.stage, unstaged.stage, unpublished.publish} {
		calls = append(calls, lab.Go(call))
	}
	for _, call := range calls {
		expectRefusal(t, call.Wait(t), codes.Aborted, "goes on in the background")
	}
	expectPrompt(t, "unstage", unstaged.unstage)
	expectPrompt(t, "unpublish", unpublished.unpublish)

	s.proxy.SetDelay(0)
	for _, copied := range []string{"staged", "inline", "permissions"} {
		s.awaitRestored(t, copied)
	}
	expectNoMounts()

	const owner = "stat -c %u:%g " + deepFile
	staged.start().Expect(t, owner, "7:8")
	staged.stop()
	lab.Check(t, inline.publish())
	inline.Expect(t, owner, "7:8")
	lab.Check(t, inline.unpublish())
	// This one is given up while it is ready, and the next while it was at work.
	lab.Check(t, permissions.unstage())
	expectNoMounts()
	permissions.start().Expect(t, "stat -c %a .; "+owner, "750\n7:8")
	lab.Eventually(t, "the volume to be staged again", func() bool { return unstaged.stage() == nil })
	unstaged.start().Expect(t, owner, "7:8")
}
