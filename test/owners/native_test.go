package owners_test

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestNativeIDMaps(t *testing.T) {
	for _, version := range []string{"3", "4.1"} {
		t.Run(version, func(t *testing.T) {
			s := newSite(t)
			s.onServer(t, lab.NoSquash, "touch mapped outside; chown 21001:31001 mapped; chown 5:5 outside; chmod 666 *")
			m := s.a.Mount(t, s.Source(lab.NoSquash), "ownership=native,uidMap=0:0:1+1000:21000:10,gidMap=0:0:1+1000:31000:10,vers="+version)
			m.Expect(t, owners("mapped outside"), "1001:1001/666 65534:65534/666")
			m.As(1002, 1003).Sh(t, "umask 022; touch new; echo usable >> outside")
			m.Sh(t, "chown 1004:1005 mapped; chmod 600 outside")
			m.ExpectFailure(t, "chown 2000 mapped", "Invalid argument")
			expect(t, "real owners", s.onServer(t, lab.NoSquash, owners("new mapped outside")), "21002:31003/644 21004:31005/666 5:5/600")
			expect(t, "the export", s.onServer(t, lab.NoSquash, "echo $(ls -A)"), "mapped new outside")
		})
	}
}

func TestNativeChownThatIsRefusedOrIgnored(t *testing.T) {
	s := newSite(t)
	for _, export := range []string{lab.RootSquash, lab.AllSquash} {
		for _, version := range []string{"3", "4.1"} {
			m := s.a.Mount(t, s.Source(export), "ownership=native,vers="+version)
			before := m.As(1234, 1234).Sh(t, `: > "$1"; `+owners("$1"), version)
			m.ExpectFailure(t, "chown 5678 "+version, "not permitted")
			if export == lab.AllSquash {
				m.ExpectFailure(t, "chgrp 5678 "+version, "not permitted")
			}
			m.Expect(t, owners(version), before)
			m.Unmount()
		}
	}
}

func TestNativeSetIDNeedsOptingIn(t *testing.T) {
	s := newSite(t)
	const script = `touch $1; chmod 6755 $1 || true
		perl -e 'sysopen(F, $ARGV[0], 65, 06755)' $1.created
		mkdir $1.dir; chmod 2755 $1.dir`
	s.a.Mount(t, s.Source(lab.NoSquash), "ownership=native").Sh(t, script, "default")
	expect(t, "set-id files", s.onServer(t, lab.NoSquash, "find . -perm /6000"), "./default.dir")
	s.a.Mount(t, s.Source(lab.NoSquash), "ownership=native,nativeSetID").Sh(t, script, "allowed")
	expect(t, "with nativeSetID", s.onServer(t, lab.NoSquash, owners("allowed")), "0:0/6755")
}
