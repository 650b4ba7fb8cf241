package owners_test

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

// In these tests the store stays as it is, while files around it are replaced.

// expectKept checks the listing of "volume" on each kind of mount, after a walk, and in a copy.
func (s share) expectKept(t *testing.T, want string) {
	t.Helper()
	s.onDisk(t, "cp -a volume early")
	s.expectListing(t, "early", want)
	s.expectListing(t, "volume", want, "ro")
	s.expectListing(t, "volume", want)
	s.walk(t, s.a, "volume")
	s.expectListing(t, "volume", want, "ro")
	s.onDisk(t, "cp -a volume late")
	s.expectListing(t, "late", want)
}

func TestFilesRewrittenOnTheServerKeepTheirOwners(t *testing.T) {
	lab.Require(t, "rsync")
	onEachShare(t, func(t *testing.T, s share) {
		m := s.mount(t, s.a, "volume")
		want := m.Sh(t, `for i in {39..10}; do echo $i > f$i; chown $i:1$i f$i; done; chmod 664 f*; touch kept; chown 7:7 kept; `+listAll)
		m.Unmount()
		// Both runs of rsync leave files with each other's ids.
		s.whileStopped(t, `rsync -a --exclude .fusenfs volume/ backup/
			for f in volume/f1*; do echo damage >> $f; done; rsync -a backup/ volume/
			rm volume/f2*; rsync -a --inplace backup/ volume/
			sed -i s/3/three/ volume/f3*`)
		s.expectKept(t, want)
	})
}

func TestATreeThatAPodDeletedIsPutBack(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a)
		s.onDisk(t, "mkdir backup; cp -a volume/{home,target} backup")
		m := s.mount(t, s.a, "volume")
		m.Sh(t, "rm -r home target")
		m.Unmount()
		s.walk(t, s.a, "volume")
		s.whileStopped(t, "cp -a backup/* volume")
		s.expectKept(t, want)
	})
}

func TestAPodChangesAFileThatWasPutBack(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		s.filled(t, s.a)
		s.whileStopped(t, "for f in volume/{x,y,target,home}; do cp -a $f backup; rm -r $f; mv backup $f; done")
		m := s.mount(t, s.a, "volume")
		want := m.Sh(t, "chgrp 9 x; mv y dir/y; ln target linked; rm target; mv home moved; "+listAll)
		m.Expect(t, owners("x dir/y linked moved moved/own"), "28:9/644 27:0/644 30:0/644 33:34/755 33:34/660")
		m.Unmount()
		s.expectKept(t, want)
	})
}

func TestANewFileFromOutsideTakesItsDirectorysOwner(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		s.onDisk(t, "mkdir volume/data; touch volume/data/earlier; chown -R $identity volume")
		m := s.mount(t, s.a, "volume")
		lab.Eventually(t, "the existing files to be indexed", func() bool { return s.has("volume/.fusenfs/owners/names/complete") })
		m.Sh(t, "chown 999:998 data")
		m.Unmount()
		s.whileStopped(t, "cd volume/data; mkdir dir; touch new dir/below theirs; chown -R $identity new dir; chown 1500:1501 theirs")

		m = s.mount(t, s.a, "volume", "ro")
		m.Expect(t, "cd data; "+owners("earlier new dir dir/below theirs"), "0:0/644 999:998/644 999:998/755 999:998/644 1500:1501/644")
		want := m.Sh(t, listAll)
		m.Unmount()
		s.expectKept(t, want)
	})
}
