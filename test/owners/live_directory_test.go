package owners_test

import (
	"os"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestRsyncOverTheLiveDirectory(t *testing.T) {
	lab.Require(t, "rsync")
	// Neither touches .fusenfs/owners, and both leave files with each other's ids.
	for name, script := range map[string]string{
		"replacing": "for f in volume/f*; do echo damage >> $f; done; rsync -a --delete backup/ volume/",
		"in place":  "rm volume/f*; rsync -a --delete --inplace backup/ volume/",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			source := s.provision(t)
			m := s.a.Mount(t, source, "")
			want := m.Sh(t, `for i in {29..10}; do echo $i > f$i; chown $i:$i f$i; done; touch kept; chown 7:7 kept; `+listAll)
			m.Unmount()
			list := s.run(t, `"$1" owners export "$2"`, source) + "\n"
			saved := s.Path(lab.AllSquash, "volume/.fusenfs/owners.list")
			lab.Check(t, os.WriteFile(saved, []byte(list), 0o644))
			// A volume with a size is walked at once.
			s.whileStopped(t, lab.AllSquash, `echo '{"version":1,"bytes":1000000}' > volume/.fusenfs/size; rsync -aS volume/ backup/; `+script)

			m = s.a.Mount(t, source, "")
			m.Expect(t, `for i in {10..29}; do stat -c %u f$i | grep -vxE "0|$i" || true; done; stat -c %u kept`, "7")
			const warning = "some files have lost their owners"
			lab.Eventually(t, "the mount warns, and its walk ends", func() bool {
				log := m.Plugin.Log()
				return strings.Contains(log, warning) && strings.Contains(log, "cannot save the volume's owners")
			})
			if log := m.Plugin.Log(); strings.Count(log, warning) != 1 || !strings.Contains(log, "fusenfs owners export --saved") {
				t.Errorf("the mount logged %s", log)
			}
			m.Unmount()
			after, err := os.ReadFile(saved)
			lab.Check(t, err)
			expect(t, "the saved list", string(after), list)
			if out, err := s.a.Fusenfs(t, "owners", "export", source); err == nil || !strings.Contains(out, "export --saved") || strings.Contains(out, "kept") {
				t.Errorf("export gave %s, %v", out, err)
			}

			s.run(t, `"$1" owners export --saved "$2" | "$1" owners import "$2"`, source)
			s.b.Mount(t, source, "").Expect(t, listAll, want)
			expect(t, "a second export", s.run(t, `"$1" owners export "$2"`, source)+"\n", list)

			// Imported records are checked too, and an empty list accepts the loss.
			s.whileStopped(t, lab.AllSquash, "for f in volume/f*; do echo damage >> $f; done; rsync -a --exclude .fusenfs backup/ volume/")
			if out, err := s.a.Fusenfs(t, "owners", "export", source); err == nil {
				t.Errorf("after a second restore, export gave %s", out)
			}
			_, err = s.importList(t, "fusenfs owners 1\nend", source)
			lab.Check(t, err)
			expect(t, "an untouched file", s.run(t, `"$1" owners export "$2" | grep kept`, source), `f 7 7 0644 "kept"`)
		})
	}
}

// walked mounts a volume, and returns once its background walk has ended.
func (s site) walked(t *testing.T, source string) *lab.Mount {
	t.Helper()
	s.whileStopped(t, lab.AllSquash, `cd volume/.fusenfs; rm -f usage*; echo '{"version":1,"bytes":1000000}' > size`)
	m := s.a.Mount(t, source, "")
	lab.Eventually(t, "the walk ends", func() bool {
		_, err := os.Stat(s.Path(lab.AllSquash, "volume/.fusenfs/usage"))
		return err == nil
	})
	return m
}

func TestOneFileIsPutBack(t *testing.T) {
	s := newSite(t)
	source, _ := s.filled(t)
	s.whileStopped(t, lab.AllSquash, "install -o 65534 -g 65534 /dev/null volume/foreign")
	m := s.walked(t, source)
	m.Sh(t, "mv foreign fifo; rm dir/end; touch dir/end; chown 8:9 dir/end; mv dir moved; mv link dir")
	m.Unmount()
	m = s.walked(t, source)
	if log := m.Plugin.Log(); strings.Contains(log, "owner") {
		t.Errorf("after a pod's own changes, the mount logged %s", log)
	}
	want := m.Sh(t, listAll)
	s.onServer(t, lab.AllSquash, "cp -a volume/moved/end backup")
	m.Sh(t, "rm moved/end")
	m.Unmount()
	const saved = "cat volume/.fusenfs/owners.list"
	list := s.whileStopped(t, lab.AllSquash, "cp -a backup volume/moved/end; "+saved)

	m = s.walked(t, source)
	m.Plugin.AwaitLog("fusenfs owners export --saved")
	m.Expect(t, owners("moved/end"), "0:0/644")
	m.Unmount()
	expect(t, "the saved list", s.onServer(t, lab.AllSquash, saved), list)
	if out, err := s.a.Fusenfs(t, "owners", "export", source); err == nil || !strings.Contains(out, "moved/end") {
		t.Errorf("export gave %s, %v", out, err)
	}

	const repair = `"$1" owners export --saved "$2" | "$1" owners import "$2"`
	s.run(t, repair, source)
	// With no walk since the import.
	s.whileStopped(t, lab.AllSquash, "cp -a backup again; mv again volume/moved/end")
	if out, err := s.a.Fusenfs(t, "owners", "export", source); err == nil || !strings.Contains(out, "moved/end") {
		t.Errorf("after a second restore, export gave %s, %v", out, err)
	}
	s.run(t, repair, source)
	m = s.walked(t, source)
	m.Expect(t, listAll, want)
	m.Unmount()
	s.whileStopped(t, lab.AllSquash, "cp -a backup volume/elsewhere")
	s.walked(t, source).Plugin.AwaitLog("example=elsewhere")
}
