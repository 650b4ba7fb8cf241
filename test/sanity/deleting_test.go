package sanity

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/test/lab"
)

func forClaim(class pairs, namespace, name string) pairs {
	return with(class, pairs{"csi.storage.k8s.io/pvc/namespace": namespace, "csi.storage.k8s.io/pvc/name": name})
}

func TestDeletingOneClaimLeavesItsNeighbour(t *testing.T) {
	t.Parallel()
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t)
	class := with(classOn(g.Endpoint, lab.RootSquash), pairs{"subDir": "apps/${pvc.metadata.namespace}/${pvc.metadata.name}"})
	first := c.create(claim("pvc-1", forClaim(class, "shop", "db")))
	c.create(claim("pvc-2", forClaim(class, "shop", "db-logs")))
	c.delete(first)
	expectNames(t, g.Path(lab.RootSquash, "apps/shop"), "db-logs")

	// The claim is made again under the same name, and a late retry of the first deletion arrives.
	c.create(claim("pvc-3", forClaim(class, "shop", "db")))
	c.delete(first)
	expectNames(t, g.Path(lab.RootSquash, "apps/shop"), "db", "db-logs")
}

func TestSharedDirectoriesAreKept(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	onDisk(t, g.Path(lab.NoSquash), "mkdir older; echo precious >older/data")
	in := func(subDir, onDelete string) pairs {
		return with(classOn(g.Endpoint, lab.NoSquash), pairs{"subDir": subDir, "onDelete": onDelete})
	}

	c.delete(c.create(claim("guest", in("older", "delete"))))
	expectNames(t, g.Path(lab.NoSquash, "older"), ".fusenfs", "data")
	c.AwaitLog("it was there before this volume")

	maker, guest := c.create(claim("maker", in("shared", ""))), c.create(claim("second", in("shared/", "")))
	p := n.run(guest)
	p.Sh(t, "echo kept >data")
	c.delete(maker)
	c.AwaitLog("another volume uses it")
	p.Expect(t, "cat data", "kept")
	p.stop()

	maker = c.create(claim("maker-2", in("retained", "")))
	c.delete(c.create(claim("retains", in("retained", "retain"))))
	c.delete(maker)

	maker = c.create(claim("maker-3", in("visited", "")))
	c.delete(c.create(claim("visitor", in("visited", ""))))
	expectNames(t, g.Path(lab.NoSquash), "older", "retained", "shared", "visited")
	c.delete(maker)
	expectNames(t, g.Path(lab.NoSquash), "older", "retained", "shared")
}

func TestVolumesDoNotNest(t *testing.T) {
	t.Parallel()
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t)
	class := classOn(g.Endpoint, lab.NoSquash)
	outer := c.create(claim("outer", with(class, pairs{"subDir": "top/outer"})))

	_, err := c.tryCreate(claim("inner", with(class, pairs{"subDir": "top/outer/a/inner"})))
	expectRefusal(t, err, codes.FailedPrecondition, "inside the volume at /none/top/outer")
	_, err = c.tryCreate(claim("inner", classOn(g.Endpoint, "/none/top/outer")))
	expectRefusal(t, err, codes.FailedPrecondition, "inside the volume")
	_, err = c.tryCreate(claim("around", with(class, pairs{"subDir": "top"})))
	expectRefusal(t, err, codes.FailedPrecondition, `holds another volume, at "outer"`)
	expectNames(t, g.Path(lab.NoSquash, "top/outer"), ".fusenfs")

	// A class whose share lies deep in a volume cannot see that, so the deletion must.
	p := startNode(t).run(outer)
	p.Sh(t, "mkdir deep")
	p.stop()
	c.create(claim("hidden", classOn(g.Endpoint, "/none/top/outer/deep")))
	c.delete(outer)
	c.AwaitLog("another volume lies inside it")
	expectNames(t, g.Path(lab.NoSquash, "top/outer/deep"), "hidden")
}

func TestPathsThatLeadAstrayAreRefused(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	onDisk(t, g.Path(lab.NoSquash), "mkdir share outside; ln -s ../outside share/link; touch share/file")
	victim := c.create(claim("victim", classOn(g.Endpoint, "/none/outside")))
	class := classOn(g.Endpoint, "/none/share")

	for subDir, want := range map[string]string{
		"../outside/x":         `".."`,
		"/":                    "the share itself",
		"./":                   "the share itself",
		"${pvc.metadata.name}": "--extra-create-metadata",
		"a/${pvc.name}":        "unknown variable",
		"link/x":               "symlink",
		"link":                 "symlink",
		"file":                 "not a directory",
		".fusenfs/x":           "reserved",
	} {
		_, err := c.tryCreate(claim("pvc", with(class, pairs{"subDir": subDir})))
		expectRefusal(t, err, codes.InvalidArgument, want)
	}
	key := strings.Split(c.create(claim("victim", with(classOn(g.Endpoint, "/none"), pairs{"subDir": "outside/victim"}))).GetVolumeId(), "#")[3]
	for _, subDir := range []string{"../outside/victim", "link/victim", "", "."} {
		expectRefusal(t, c.tryDelete(fmt.Sprintf("v1:%s#/none/share#%s#%s", g.Host, subDir, key)), codes.InvalidArgument)
	}
	for _, subDir := range []string{"link", "link/victim", "../outside"} {
		static := &csi.Volume{VolumeId: "static", VolumeContext: with(class, pairs{"subDir": subDir})}
		expectRefusal(t, n.newPod(static).stage(), codes.InvalidArgument)
	}
	expectNames(t, g.Path(lab.NoSquash, "share"), "file", "link")
	expectNames(t, g.Path(lab.NoSquash, "outside"), "victim")
	c.delete(victim)
	expectNames(t, g.Path(lab.NoSquash, "outside"))
}

func TestTheIDCarriesTheConnection(t *testing.T) {
	t.Parallel()
	// With no portmapper, and a share that only 1500 may write, the defaults reach nothing.
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{Protocols: "3"}), startController(t)
	onDisk(t, g.Path(lab.RootSquash), "install -d -o 1500 -m 700 'odd #%,share'")
	server := lab.NewLoopback(t)
	forward(t, server.Address(3049), g.Address(lab.NFSPort))
	forward(t, server.Address(3048), g.Address(lab.MountPort))
	class := pairs{" SERVER ": " " + server.Host, "Share": "root/odd #%,share//", "serveruid": "1500 ", "MountOptions": "mountport=3048,,"}
	v := c.create(claim("pvc-1", class, "nfsvers=3,port=3049", " hard", "NFSVERS=3"))
	expectNames(t, g.Path(lab.RootSquash, "odd #%,share"), "pvc-1")
	c.killAndStart()
	c.delete(v)
	expectNames(t, g.Path(lab.RootSquash, "odd #%,share"))
}

func TestArchivesNeverReplaceEachOther(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	for _, subDir := range []string{"db", "apps/db"} {
		class := with(classOn(g.Endpoint, lab.AllSquash), pairs{"subDir": subDir, "onDelete": "Archive"})
		for _, name := range []string{"first", "second"} {
			v := c.create(claim(name, class))
			p := n.run(v)
			p.Sh(t, `touch "$1"`, name)
			p.stop()
			c.delete(v)
			c.delete(v)
		}
		expectNames(t, g.Path(lab.AllSquash, "archived-"+subDir), ".fusenfs", "first")
		expectNames(t, g.Path(lab.AllSquash, "archived-"+subDir+"-2"), ".fusenfs", "second")
	}
	expectNames(t, g.Path(lab.AllSquash), "apps", "archived-apps", "archived-db", "archived-db-2")
}

func TestAClaimNeverTakesOverAnArchive(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	class := classOn(g.Endpoint, lab.AllSquash)
	for _, subDir := range []string{"db", "apps/db"} {
		v := c.create(claim("first", with(class, pairs{"subDir": subDir, "onDelete": "archive"})))
		p := n.run(v)
		p.Sh(t, "echo rows >table; chown 5:6 table")
		p.stop()
		c.delete(v)

		archive := with(class, pairs{"subDir": "archived-" + subDir})
		for _, name := range []string{"first", "second"} {
			_, err := c.tryCreate(claim(name, archive))
			expectRefusal(t, err, codes.FailedPrecondition, "is the archive of", "static volume")
		}
		// The old PersistentVolume is pointed at its archive by hand, and then deleted.
		lab.Check(t, c.tryDelete(strings.NewReplacer("#"+subDir, "#archived-"+subDir, "#archive#", "##").Replace(v.GetVolumeId()+"#")))
		static := &csi.Volume{VolumeId: "recovered", VolumeContext: archive}
		p = n.run(static)
		p.Expect(t, "cat table; stat -c %u:%g table", "rows\n5:6")
		p.stop()
		c.delete(static)
		expectNames(t, g.Path(lab.AllSquash, "archived-"+subDir), ".fusenfs", "table")
	}

	// A live volume of such a name is no archive.
	live := with(class, pairs{"subDir": "archived-mail", "onDelete": "archive"})
	c.create(claim("maker", live))
	c.create(claim("maker", live))
	c.create(claim("guest", live))
}

func TestNativeVolumesAreCopiedAndDeletedAsEachOwner(t *testing.T) {
	t.Parallel()
	g, c, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t), startNode(t)
	class := with(classOn(g.Endpoint, lab.RootSquash), pairs{"ownership": "native", "mountPermissions": "0777"})
	v := c.create(claim("pvc-1", class))
	p := n.run(v)
	p.As(1001, 1001).Sh(t, "umask 077; mkdir -p a/locked; echo one >a/locked/f; chmod 500 a/locked")
	p.As(1002, 1002).Sh(t, "umask 077; mkdir b; echo two >b/f")
	p.stop()

	snapshot := c.snapshot("snap", v, nil)
	c.delete(v)
	p = n.run(c.create(restored(claim("pvc-2", classOn(g.Endpoint, lab.AllSquash)), snapshot)))
	p.Expect(t, "stat -c '%u %a' a/locked b/f; cat a/locked/f b/f", "1001 500\n1002 600\none\ntwo")
	c.deleteSnapshot(snapshot)
	expectNames(t, g.Path(lab.RootSquash))
}

func TestControllerKilledInMidDelete(t *testing.T) {
	t.Parallel()
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t)
	proxy := lab.StartProxy(t, g.Endpoint)
	class := with(classOn(proxy.Endpoint, lab.AllSquash), pairs{"subDir": "db"})
	v := c.create(claim("old", class))
	p := startNode(t).run(v)
	p.Sh(t, "seq 600 | xargs touch")
	p.stop()

	proxy.SetDelay(200 * time.Millisecond)
	_, err := c.DeleteVolume(hasty(t), &csi.DeleteVolumeRequest{VolumeId: v.GetVolumeId()})
	expectUnfinished(t, err)
	aside := awaitPartial(t, g.Path(lab.AllSquash, ".fusenfs-deleting-*"), 600)
	c.killAndStart()
	if left := len(namesIn(aside)); left < 2 {
		t.Fatalf("the kill came too late: %d names are left", left)
	}
	proxy.SetDelay(0)

	c.create(claim("new", class))
	c.delete(v)
	expectNames(t, g.Path(lab.AllSquash), "db")
}

func TestInterruptedCreatesCanBeRepeatedOrDeleted(t *testing.T) {
	t.Parallel()
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t)
	proxy := lab.StartProxy(t, g.Endpoint)
	request := claim("pvc-1", classOn(proxy.Endpoint, lab.AllSquash))
	interrupt := func() {
		proxy.SetDelay(100 * time.Millisecond)
		_, err := c.CreateVolume(hasty(t), request)
		expectUnfinished(t, err)
		lab.Eventually(t, "the directory to be begun", func() bool { return len(namesIn(g.Path(lab.AllSquash))) > 0 })
		c.killAndStart()
		proxy.SetDelay(0)
	}
	interrupt()
	v := c.create(request)
	expectNames(t, g.Path(lab.AllSquash), "pvc-1")
	c.delete(v)
	interrupt()
	c.delete(v)
	expectNames(t, g.Path(lab.AllSquash))
}

func TestAnArchiveNeverLandsInAnotherVolume(t *testing.T) {
	t.Parallel()
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{}), startController(t)
	class := with(classOn(g.Endpoint, lab.AllSquash), pairs{"onDelete": "archive"})
	c.create(claim("other", with(class, pairs{"subDir": "archived-apps"})))
	c.delete(c.create(claim("db", with(class, pairs{"subDir": "apps/db"}))))
	expectNames(t, g.Path(lab.AllSquash, "archived-apps"), ".fusenfs")
	expectNames(t, g.Path(lab.AllSquash, "apps"), "archived-db")
}
