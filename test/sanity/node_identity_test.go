package sanity

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs/nfs3"
	"fusenfs.io/csi/test/lab"
)

// machine is what a node's plugin knows of where it runs. All machines have one source address, as behind NAT.
type machine struct{ name, boot, state, kubeletDir string }

func newMachine(t *testing.T) machine {
	return machine{name: "node1", boot: rand.Text(), state: lab.TempDir(t), kubeletDir: lab.TempDir(t)}
}

func (m machine) rebooted() machine {
	m.boot = rand.Text()
	return m
}

func (m machine) start(t *testing.T, flags ...string) *node {
	t.Helper()
	ns := lab.NewNamespace(t)
	ns.Sh(t, `echo "$1" >"$2/boot"; mount --bind "$2/boot" /proc/sys/kernel/random/boot_id`, m.boot, lab.TempDir(t))
	n := startNodeIn(t, ns, append(flags, "--node-id", m.name, "--state-dir", m.state)...)
	n.dir = m.kubeletDir
	return n
}

func tryLock(file lab.File) error { return file.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0) }

// lock has a process of the pod hold a lock on a file.
func (p *pod) lock(t *testing.T, name string) lab.File {
	t.Helper()
	file := p.Process(t).Open(t, name, os.O_RDWR|os.O_CREATE)
	lab.Check(t, tryLock(file))
	return file
}

func (p *pod) isLocked(t *testing.T, name string) bool {
	t.Helper()
	process := p.Process(t)
	defer process.Kill()
	conflict, err := process.Open(t, name, os.O_RDWR).Conflict(unix.F_WRLCK, 0, 0)
	lab.Check(t, err)
	return conflict.Type != unix.F_UNLCK
}

func (p *pod) expectLocked(t *testing.T, names ...string) {
	t.Helper()
	for _, name := range names {
		if !p.isLocked(t, name) {
			t.Errorf("the lock on %q is gone", name)
		}
	}
}

func TestTwoClustersOnOneHostAreTwoClients(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"vers=3", "vers=4.1"} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			g, kubeletDir := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.TempDir(t)
			v := &csi.Volume{VolumeId: "static", VolumeContext: classOn(g.Endpoint, lab.AllSquash)}
			first := startNode(t, "--node-id=node1")
			second := startNodeIn(t, lab.NewNamespaceBeside(t, g), "--node-id=node1")
			first.dir, second.dir = kubeletDir, kubeletDir

			p := first.run(v, version)
			locked := p.lock(t, "locked")
			p.Sh(t, "echo kept >unlinked")
			unlinked := p.Process(t).Open(t, "unlinked", os.O_RDWR|unix.O_DIRECT)
			p.Sh(t, "rm unlinked")

			other := second.run(v, version)
			other.expectLocked(t, "locked")
			lab.Check(t, second.Stop())
			unlinked.ExpectAt(t, []byte("kept\n"), 0)
			lab.Check(t, errors.Join(locked.Write([]byte("data")), locked.Sync()))
			if log := first.Log(); strings.Contains(log, "session has ended") {
				t.Errorf("the first cluster was disturbed:\n%s", log)
			}
		})
	}
}

func TestARebootedNodeFreesItsOwnV3Locks(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) lab.Endpoint{
		"ganesha": func(t *testing.T) lab.Endpoint { return lab.StartGanesha(t, lab.GaneshaConfig{}).Endpoint },
		"knfsd":   func(t *testing.T) lab.Endpoint { return lab.StartKnfsd(t).Endpoint },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := lab.StartProxy(t, start(t))
			v := &csi.Volume{VolumeId: "static", VolumeContext: with(classOn(proxy.Endpoint, lab.RootSquash), pairs{"vers": "3", "ownership": "native"})}
			m, witness := newMachine(t), startNode(t).run(v)
			newMachine(t).start(t).run(v).lock(t, "neighbour's")

			n := m.start(t)
			p := n.run(v)
			p.lock(t, "first")
			p.User = p.As(1000, 1000)
			p.Sh(t, "install -m 600 /dev/null private")
			p.lock(t, "private")
			n.Kill()
			witness.expectLocked(t, "first", "private")

			// The node comes up before its server does, and mounts nothing.
			proxy.BlackHole()
			n = m.rebooted().start(t)
			proxy.Heal()
			n.AwaitLog("freed the locks")
			if witness.isLocked(t, "first") || witness.isLocked(t, "private") {
				t.Error("a lock from before the reboot is still there")
			}
			witness.expectLocked(t, "neighbour's")
			lab.Eventually(t, "the list to go", func() bool { return len(m.lockLists(t)) == 0 })

			// With no reboot, the volume's next mount does it.
			n.run(v).lock(t, "second")
			n.killAndStart()
			n.run(v)
			lab.Eventually(t, "the dead mount's lock to go", func() bool { return !witness.isLocked(t, "second") })
			witness.expectLocked(t, "neighbour's")
		})
	}
}

func (m machine) lockLists(t *testing.T) []string {
	t.Helper()
	lists, err := filepath.Glob(filepath.Join(m.state, "locks/*/*"))
	lab.Check(t, err)
	return lists
}

func TestNoNodeFreesTheLocksOfALiveMount(t *testing.T) {
	t.Parallel()
	g, m := lab.StartGanesha(t, lab.GaneshaConfig{}), newMachine(t)
	v := &csi.Volume{VolumeId: "static", VolumeContext: with(classOn(g.Endpoint, lab.AllSquash), pairs{"vers": "3"})}
	holder := filepath.Join(lab.TempDir(t), "hold.sock")
	n, witness := m.start(t, "--holder", holder), startNode(t).run(v)
	n.ns.StartFusenfs(t, "hold", "--socket", holder).AwaitListening("unix", holder)
	p := n.run(v)
	file := p.lock(t, "file")

	// Each impostor goes through a mount's whole life, which gives it time to do harm.
	passBy := func(impostor machine) {
		t.Helper()
		impostor.kubeletDir = lab.TempDir(t)
		other := impostor.start(t)
		other.run(v).stop()
		lab.Check(t, other.Stop())
		witness.expectLocked(t, "file")
	}
	passBy(m.rebooted()) // as in a container with a boot id of its own

	// While the plugin is away, only the holder has the mount.
	n.Kill()
	copied, renamed := m.rebooted(), m.rebooted()
	copied.state, renamed.name = lab.TempDir(t), "node2"
	lab.Run(t, "cp", "-aT", m.state, copied.state)
	for _, impostor := range []machine{m, copied, renamed} {
		passBy(impostor)
	}

	n.start()
	lab.Check(t, errors.Join(file.Write([]byte("data")), file.Sync()))
	witness.expectLocked(t, "file")
	lab.Check(t, file.Close())
	lab.Check(t, errors.Join(p.unpublish(), p.unstage()))
	if lists := m.lockLists(t); len(lists) > 0 {
		t.Errorf("the unmounted volume left %q", lists)
	}
}

func TestUnstagingADeadMountFreesItsV3Locks(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	v := &csi.Volume{VolumeId: "static", VolumeContext: with(classOn(g.Endpoint, lab.AllSquash), pairs{"vers": "3"})}
	witness, n := startNode(t).run(v), newMachine(t).start(t)
	p := n.run(v)
	p.lock(t, "file")
	n.killAndStart()
	witness.expectLocked(t, "file")
	lab.Check(t, errors.Join(p.unpublish(), p.unstage()))
	lab.Eventually(t, "the dead mount's lock to go", func() bool { return !witness.isLocked(t, "file") })
}

func TestARepairUnderAnotherNameFreesTheV3Locks(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	v := &csi.Volume{VolumeId: "static", VolumeContext: with(classOn(g.Endpoint, lab.AllSquash), pairs{"vers": "3"})}
	m := newMachine(t)
	witness, n := startNode(t).run(v), m.start(t)
	p := n.run(v)
	p.lock(t, "first")
	plain, err := nfs3.ReadListOwner(m.lockLists(t)[0])
	lab.Check(t, err)

	// While its plain name is taken, the mount gets a numbered one.
	n.killAndStart()
	taken, err := net.ListenPacket("unixgram", fmt.Sprintf("@fusenfs-%x", sha256.Sum256([]byte(plain.ClientName))))
	lab.Check(t, err)
	lab.Check(t, p.publish())
	witness.expectLocked(t, "first") // whoever has the name may be alive
	p.lock(t, "file")
	if !slices.ContainsFunc(m.lockLists(t), func(list string) bool {
		owner, _ := nfs3.ReadListOwner(list)
		return owner.ClientName == plain.ClientName+"-2"
	}) {
		t.Fatal("the mount has no numbered name")
	}
	lab.Check(t, taken.Close())

	n.killAndStart()
	witness.expectLocked(t, "file")
	lab.Check(t, p.publish())
	lab.Eventually(t, "the dead mount's lock to go", func() bool { return !witness.isLocked(t, "file") })
	p.lock(t, "file")
}
