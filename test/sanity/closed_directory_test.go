package sanity

import (
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labcsi"
)

func TestAnotherUsersLookupsDoNotOpenAClosedDirectory(t *testing.T) {
	onEachVersion(t, func(t *testing.T, g *lab.Ganesha, n *labcsi.Node, dir, vers string) {
		onDisk(t, g.Path(lab.RootSquash), "mkdir -m 777 "+dir+"; cd "+dir+`; umask 022; mkdir -p home/sub home/listed home/many/{1..20}
			echo secret | tee home/note home/sub/note home/linked; ln home/linked linked; chown -R 1000:1000 home; chmod 700 home home/many`)
		time.Sleep(5 * time.Second) // the names of younger files from outside are never cached, which would hide a leak
		proxy := lab.StartProxy(t, g.Endpoint)
		p := n.NewPod(static("v", classOn(proxy.Endpoint, lab.RootSquash+"/"+dir)), vers).WithGroup("4000").Start()
		owner, other := p.As(1000, 1000, 4000), p.As(1002, 1002, 4000)
		for _, c := range []struct{ owners, strangers string }{
			{"cat home/note", "cat home/note"}, {"cat home/sub/note", "cat home/sub/note"},
			{"ls home/sub", "ls home/sub"}, {"ls home", "ls home"}, {"ls -l home", "ls home/listed"},
			{"mkdir -p home/made", "ls home/made"}, {"stat home/many/{1..10}", "ls home/many/20"},
			{"mkdir -p home/many/moved; mv home/many/moved home/moved$$; ln -sfn home/moved$$ moved", "ls moved/"},
		} {
			for _, stranger := range []lab.User{other, p.User} {
				owner.Sh(t, c.owners)
				stranger.ExpectFailure(t, c.strangers, "denied")
			}
		}
		other.Sh(t, "cat linked")
		owner.Sh(t, "cat home/linked")
		other.Expect(t, "cat linked", "secret")

		proxy.TakeCounts()
		owner.Sh(t, "for i in {1..200}; do test -e home/sub/note; done")
		if calls := proxy.TakeCounts(); calls.Total() > 50 {
			t.Errorf("the owner's 200 looks through the closed directory took %v", calls)
		}
	})
}

// withClosedHome has a pod with an fsGroup, on a volume whose directory "home" the server opens only to user 1000.
func withClosedHome(t *testing.T, test func(t *testing.T, proxy *lab.Proxy, root, owner, other lab.User)) {
	onEachVersion(t, func(t *testing.T, g *lab.Ganesha, n *labcsi.Node, dir, vers string) {
		onDisk(t, g.Path(lab.RootSquash), "mkdir -m 777 "+dir+"; cd "+dir+`; umask 022; mkdir -p home/sub
			echo secret | tee home/note home/linked; ln home/linked linked; chown -R 1000:1000 home; chmod 700 home`)
		time.Sleep(5 * time.Second) // the names of younger files from outside are never cached
		proxy := lab.StartProxy(t, g.Endpoint)
		p := n.NewPod(static("v", classOn(proxy.Endpoint, lab.RootSquash+"/"+dir)), vers).WithGroup("4000").Start()
		test(t, proxy, p.User, p.As(1000, 1000, 4000), p.As(1002, 1002, 4000))
	})
}

func TestFileCannotBeLinkedOutOfAClosedDirectory(t *testing.T) {
	withClosedHome(t, func(t *testing.T, _ *lab.Proxy, root, owner, other lab.User) {
		for _, stranger := range []lab.User{other, root} {
			owner.Sh(t, "stat home/note")
			stranger.ExpectFailure(t, "ln home/note taken", "denied")
		}
		owner.Sh(t, "stat home/linked")
		other.Expect(t, "ln linked third && cat third", "secret")
		owner.Expect(t, "ln home/note home/second && cat home/second", "secret")
	})
}

func TestMoveOutOfAClosedDirectoryDoesNotSlowTheTargetDown(t *testing.T) {
	withClosedHome(t, func(t *testing.T, proxy *lab.Proxy, _, owner, _ lab.User) {
		owner.Sh(t, "mkdir -m 770 team; mkdir -m 755 team/sub; touch team/sub/file")
		_, _ = owner.Try("mv home/note team/") // the server refuses the rename, to the owner too
		time.Sleep(4 * time.Second)
		proxy.TakeCounts()
		owner.Sh(t, "for i in {1..200}; do test -e team/sub/file; done")
		if calls := proxy.TakeCounts(); calls.Total() > 50 {
			t.Errorf("200 looks through a directory of the server identity's took %v", calls)
		}
	})
}

func TestFileMovesBetweenAClosedDirectoryAndAPrivateOne(t *testing.T) {
	withClosedHome(t, func(t *testing.T, _ *lab.Proxy, _, owner, _ lab.User) {
		owner.Sh(t, "mkdir -m 770 team; echo plan >team/file; mv team/file home/; mv home/note team/")
		owner.Expect(t, "cat home/file team/note; ls team", "plan\nsecret\nnote")
	})
}

func TestOwnersRemovalsBelowAClosedDirectoryNeedNoLookups(t *testing.T) {
	withClosedHome(t, func(t *testing.T, proxy *lab.Proxy, _, owner, other lab.User) {
		owner.Sh(t, "touch home/sub/f{1..100}")
		other.ExpectFailure(t, "unlink home/sub/f1", "denied")
		time.Sleep(time.Second)
		proxy.TakeCounts()
		owner.Sh(t, "rm home/sub/f*")
		if calls := proxy.TakeCounts(); calls["LOOKUP"] > 100 {
			t.Errorf("100 removals took %v", calls)
		}
	})
}
