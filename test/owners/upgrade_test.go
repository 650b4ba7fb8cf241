package owners_test

import (
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// turns are taken by one mount after the other, each on files that the other has made or changed.
var turns = []struct {
	uid    int
	script string
}{
	{0, "chown 0:0 .; chmod 755 .; mkdir -m 777 shared"},
	{11, "cd shared; umask 027; mkdir -p a/b; touch a/b/file a/gone a/replaced; ln -s b a/link"},
	{0, "cd shared; chown 12:13 a/b/file; chgrp -h 14 a/link; chmod 2775 a/b; chmod 777 a"},
	{15, "cd shared; umask 007; touch draft mine; mv draft a/replaced; rm -f a/gone; mkfifo fifo"},
	{0, "cd shared; mv a moved; ln moved/b/file hard; chown 16 mine"},
	{0, "cd shared; rm moved/b/file; mv moved/b b; chmod 4710 hard; mv mine moved/gone; mkdir a; chown 17:18 a"},
	{17, "cd shared; touch a/new; chmod 604 a/new"},
	{0, "cd shared; mv hard swap; mv fifo hard; mv swap fifo; chown 19 a/new"},
}

func TestAMountJoinsOneOfTheLastRelease(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) { s.shareVolume(t, s.a.Released(t), s.b) })
}

func TestAMountOfTheLastReleaseJoins(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) { s.shareVolume(t, s.b, s.a.Released(t)) })
}

// shareVolume has two nodes change one volume, which must stay like a local directory with the same changes.
func (s share) shareVolume(t *testing.T, nodes ...*lab.Namespace) {
	t.Helper()
	var mounts []*lab.Mount
	for _, node := range nodes {
		mounts = append(mounts, s.mount(t, node, "volume", "actimeo=0", "lookupcache=none"))
	}
	local := s.a.In(s.a.In(lab.TempDir(t)).Sh(t, "mkdir tree; realpath tree"))
	agree := func() (want string) {
		want = local.Sh(t, listAll)
		for _, m := range mounts {
			awaitOutput(t, m, listAll, want) // the last release writes a new file's record late
		}
		return want
	}
	for i, turn := range turns {
		local.As(turn.uid, turn.uid).Sh(t, turn.script)
		mounts[i%2].As(turn.uid, turn.uid).Sh(t, turn.script)
		agree()
	}

	// At the same time, in one directory.
	const busy = `cd shared; for i in {1..8}; do touch $1$i; chown $1$i:$i $1$i; chmod 64$((i % 8)) $1$i; mv $1$i $1$i.done; done; rm $1[246].done`
	awaitAll(t, inBackground(mounts[0].User, busy, "3"), inBackground(mounts[1].User, busy, "4"), inBackground(local, busy, "3"), inBackground(local, busy, "4"))
	want := agree()
	for _, m := range mounts {
		m.Unmount()
	}

	s.walk(t, s.b, "volume")
	s.expectListing(t, "volume", want)
	s.onDisk(t, "cp -a volume copy")
	s.expectListing(t, "copy", want)
}

func TestAVolumeOfTheLastReleaseOpensWhole(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a.Released(t))
		s.expectListing(t, "volume", want, "ro")
		m := s.mount(t, s.a, "volume")
		m.Expect(t, listAll, want)
		lab.Eventually(t, "the volume to be indexed", func() bool { return s.has("volume/.fusenfs/owners/names/complete") })
		m.Unmount()
		s.onDisk(t, "cp -a volume copy")
		s.expectRestore(t, "copy", want)
	})
}

func TestTheLastReleaseMountsWhatThisOneWrote(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a)
		s.onDisk(t, "cp -a volume copy")
		s.expectListing(t, "copy", want)
		for _, volume := range []string{"volume", "copy"} {
			old := s.mount(t, s.a.Released(t), volume)
			old.Expect(t, listAll, want)
			changed := old.Sh(t, "chown 70 target; install -o 71 /dev/null new; "+listAll)
			old.Unmount()
			s.expectListing(t, volume, changed)
		}
	})
}

func TestABackupOfTheLastReleaseIsRestoredFromItsList(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		old := s.a.Released(t)
		want := s.filled(t, old)
		s.onDisk(t, "cp -a volume unlisted")
		s.walk(t, old, "volume")
		s.onDisk(t, "cp -a volume listed")
		m := s.mount(t, old, "volume")
		m.Sh(t, "chown 80 target")
		m.Unmount()
		s.onDisk(t, "cp -a volume behind")

		s.expectRestore(t, "listed", want)
		s.expectRefusal(t, "unlisted", "fusenfs owners")
		s.expectRefusal(t, "behind", "fusenfs owners")
		saved, err := s.ownersCommand(t, "behind", "", "export", "--saved")
		lab.Check(t, err)
		_, err = s.ownersCommand(t, "behind", saved[strings.Index(saved, "fusenfs owners 1"):strings.LastIndex(saved, "\nend")]+"\nend", "import")
		lab.Check(t, err)
		s.expectListing(t, "behind", want)
	})
}

func TestAListOfTheLastReleaseIsImported(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		old := s.a.Released(t)
		want := s.filled(t, old)
		list, err := old.Fusenfs(t, "owners", "export", s.source("volume"))
		lab.Check(t, err)
		s.onDisk(t, "cp -a volume copy; rm -r copy/.fusenfs")
		_, err = s.ownersCommand(t, "copy", list, "import")
		lab.Check(t, err)
		s.expectListing(t, "copy", want)
		again, err := s.ownersCommand(t, "copy", "", "export")
		lab.Check(t, err)
		expect(t, "this release's export", again, list)
	})
}

func TestAHeldMountOfTheLastReleaseKeepsItsPendingRecords(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		proxied, proxy := s.behindProxy(t)
		m := slowMaker{s.a.Released(t).MountHeld(t, proxied.source("volume"), s.options(nil)), s, proxy}
		m.Sh(t, history+makeParents)
		made := m.makeAndHold(t, makings...)
		m.Plugin.Kill()
		proxy.DropConnections()
		m.Upgrade()
		m.Resume()
		m.Plugin.AwaitLog("resumed")
		m.release(t, made)
		expectMakers(t, m.Mount, makings...)
		m.As(90, 91).Sh(t, "touch 1/later")
		want := m.Sh(t, "mv renamed again/; "+listAll)
		m.Unmount()

		expectMakers(t, s.mount(t, s.b, "volume", "ro"), makings...)
		s.expectListing(t, "volume", want)
		s.walk(t, s.b, "volume")
		s.onDisk(t, "cp -a volume copy")
		s.expectListing(t, "copy", want)
	})
}
