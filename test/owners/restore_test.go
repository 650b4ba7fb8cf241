package owners_test

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

const restoring = "restoring the volume's owners"

// history adds to awkwardTree what a list of names as they were made would get wrong.
const history = awkwardTree + `
	mkdir -p old/a/b; touch old/a/b/deep old/a/gone first x y; chown -R 20:21 old; chown 22 old/a/b/deep; chmod 660 old/a/b/deep
	mv old renamed; mv renamed/a/b renamed/b; rm renamed/a/gone; mkdir old; chown 23 old
	chown 24:25 first; ln first renamed/second; ln first dir/third; rm first; chgrp 26 dir/third
	chown 27 x; chown 28 y; mv x swap; mv y x; mv swap y
	touch target draft; chown 29 target; chown 30 draft; mv draft target
	touch again; chown 31 again; rm again; mkdir again; chown 32 again
	install -d -o 33 -g 34 home; setpriv --reuid 33 --regid 34 --groups 8 sh -c 'umask 007; touch home/own; mkdir home/dir'
	`

// filled gives "volume" its history, and returns what pods see of it.
func (s share) filled(t *testing.T, node *lab.Namespace) (listing string) {
	t.Helper()
	m := s.mount(t, node, "volume")
	defer m.Unmount()
	return m.Sh(t, history+listAll)
}

// expectRestore mounts a copied volume, and sees that it has every owner and goes on keeping them.
func (s share) expectRestore(t *testing.T, volume, want string) {
	t.Helper()
	m := s.mount(t, s.a, volume)
	if !strings.Contains(m.Plugin.Log(), restoring) {
		t.Errorf("the first mount of %s logged %s", volume, m.Plugin.Log())
	}
	m.Expect(t, listAll, want)
	m.Expect(t, "chown 40 renamed/second; "+owners("dir/third"), "40:26/644")
	m.Sh(t, "chown 24 dir/third")
	m.Remount()
	m.Expect(t, listAll, want)
	if log := m.Plugin.Log(); strings.Contains(log, restoring) {
		t.Errorf("the second mount of %s logged %s", volume, log)
	}
	m.Unmount()
}

func (s share) expectRefusal(t *testing.T, volume, advice string, options ...string) {
	t.Helper()
	if _, err := s.tryMount(t, s.b, volume, options...); err == nil || !strings.Contains(err.Error(), advice) {
		t.Errorf("mounting %s with %q gave %v, want a refusal that names %q", volume, options, err, advice)
	}
}

func TestTheFirstMountRestoresACopy(t *testing.T) {
	lab.Require(t, "rsync")
	onEachShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a)
		// Each works on what the one before it restored.
		for _, script := range []string{
			"rsync -aHS volume/ backup/; rm -r volume; mv backup volume",
			"tar -cf backup.tar -C volume .; find volume -mindepth 1 -delete; tar -xpf backup.tar -C volume",
			"cp -a volume backup; rm volume/fifo; cp -a backup/. volume/; rm -r backup",
			"cp -a volume backup; touch -d tomorrow volume/.fusenfs/owners/0* volume/hard; rsync -aH backup/ volume/",
		} {
			t.Log(script)
			s.whileStopped(t, script)
			s.expectRestore(t, "volume", want)
		}
	})
}

func TestAnOlderBackupIsRestoredOverTheVolume(t *testing.T) {
	lab.Require(t, "rsync")
	onAShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a)
		s.onDisk(t, "cp -a volume backup; find backup -exec touch -h -d yesterday {} +")
		m := s.mount(t, s.a, "volume")
		m.Sh(t, "rm -r renamed; mv home moved; chown -hR 50:51 .; touch later")
		m.Unmount()
		s.whileStopped(t, "rsync -aHS --delete backup/ volume/")
		s.expectRestore(t, "volume", want)
	})
}

func TestACopyMovesFromServerToServer(t *testing.T) {
	t.Parallel()
	from := newShare(t, shareKinds[len(shareKinds)-1], 0)
	from.provision(t, "volume")
	want := from.filled(t, from.a)
	for _, kind := range shareKinds {
		to := newShare(t, kind, 0)
		to.onDisk(t, fmt.Sprintf("tar -cS -C %s volume | tar -xp; chown -hR $identity volume", from.dir))
		to.expectRestore(t, "volume", want)
		from = to
	}
}

func TestACopyOfAnIdleMountedVolumeIsComplete(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		m := s.mount(t, s.a, "volume")
		want := m.Sh(t, history+listAll)
		// Nothing tells when the mount has written all that it will, so copies are made until one is whole.
		copies := 0
		lab.Eventually(t, "a copy with every owner", func() bool {
			copies++
			copied := fmt.Sprint("copy", copies)
			s.onDisk(t, "sleep 1; cp -a volume "+copied+" || true") // a file in .fusenfs may be renamed meanwhile
			other, err := s.tryMount(t, s.b, copied)
			return err == nil && other.Sh(t, listAll) == want
		})
		m.Expect(t, listAll, want)
	})
}

func TestACopyIsReadWithoutBeingChanged(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a)
		list, err := s.ownersCommand(t, "volume", "", "export")
		lab.Check(t, err)
		const changes = `find copy -printf '%p %C@\n' | sort`
		before := s.onDisk(t, "cp -a volume copy; "+changes)
		s.expectRefusal(t, "copy", "fusenfs owners restore", "ro")
		copied, err := s.ownersCommand(t, "copy", "", "export")
		lab.Check(t, err)
		expect(t, "the copy's export", copied, list)
		expect(t, "the server's files", s.onDisk(t, changes), before)

		for range 2 {
			_, err = s.ownersCommand(t, "copy", "", "restore")
			lab.Check(t, err)
			s.expectListing(t, "copy", want, "ro")
		}
	})
}

func TestHarmlessChangesOnTheServerAreNoRestore(t *testing.T) {
	s := newSite(t)
	source, want := s.filled(t)
	s.whileStopped(t, lab.AllSquash, "chown -hR 65534:65534 volume; cp -al volume linked-backup; mv volume moved; mv moved volume")
	// A read-only mount would refuse a volume that needs restoring.
	for _, options := range []string{"ro", "rw"} {
		m := s.a.Mount(t, source, options)
		m.Expect(t, listAll, want)
		m.Unmount()
	}
	s.ChangeFSID()
	s.a.Mount(t, source, "ro,vers=3").Expect(t, listAll, want)
}

// mountAtOnce mounts each of the volumes, on both nodes in turn.
func (s share) mountAtOnce(t *testing.T, volumes ...string) []*lab.Mount {
	t.Helper()
	mounts := make([]*lab.Mount, len(volumes))
	var started []*lab.Pending
	for i, volume := range volumes {
		started = append(started, lab.Go(func() (err error) {
			mounts[i], err = s.tryMount(t, []*lab.Namespace{s.a, s.b}[i%2], volume)
			return err
		}))
	}
	var failures error
	for _, mount := range started {
		failures = errors.Join(failures, mount.Wait(t))
	}
	lab.Check(t, failures)
	return mounts
}

func TestTwoNodesMountACopyAtOnce(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a)
		// Each restore then takes long enough for the other mount to begin during it.
		slow, proxy := s.behindProxy(t)
		for round := range *scale {
			copied := fmt.Sprint("copy", round)
			s.onDisk(t, "cp -a volume "+copied)
			proxy.SetDelay(10 * time.Millisecond)
			mounts := slow.mountAtOnce(t, copied, copied)
			proxy.SetDelay(0)
			for _, m := range mounts {
				m.Expect(t, listAll, want)
			}
			// Both must have ended up with the same store.
			for i, m := range mounts {
				m.Sh(t, fmt.Sprintf("install -o 6%d /dev/null new%[1]d", i))
				m.Unmount()
			}
			s.mount(t, s.a, copied, "ro").Expect(t, owners("new0 new1 target"), "60:0/755 61:0/755 30:0/644")
		}
	})
}

// retiresTheStore matches the first of the two renames that put a new store in the old one's place.
func retiresTheStore(call lab.Call) bool {
	return call.Name == "RENAME" && bytes.Contains(call.Message, []byte("\x06owners\x00")) && bytes.Contains(call.Message, []byte("owners.old"))
}

func TestARestoreSurvivesAKill(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		want := s.filled(t, s.a)
		proxied, proxy := s.behindProxy(t)
		s.onDisk(t, "cp -a volume trial")
		proxied.mount(t, s.a, "trial")
		calls := proxy.TakeCounts().Total()

		var copies []string
		killAt := func(last func(lab.Call) bool) {
			copied := fmt.Sprint("copy", len(copies))
			copies = append(copies, copied)
			s.onDisk(t, "cp -a volume "+copied)
			proxied, proxy := s.behindProxy(t)
			proxy.BlackHoleAtReply(last)
			plugin := s.a.StartFusenfs(t, "mount", "-o", s.options(nil), proxied.source(copied), lab.TempDir(t))
			plugin.Await(func() bool { return proxy.IsBlackHole() || strings.Contains(plugin.Log(), "msg=mounted") })
			plugin.Kill()
		}
		points := min(calls, 5**scale)
		for point := range points {
			var seen atomic.Int32
			killAt(func(lab.Call) bool { return int(seen.Add(1)) > calls*(point+1)/(points+1) })
		}
		killAt(retiresTheStore)
		if s.has(copies[points] + "/.fusenfs/owners") {
			t.Error("the last mount was not killed between its renames")
		}

		for _, m := range s.mountAtOnce(t, copies...) {
			m.Expect(t, listAll, want)
		}
	})
}
