package posix_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func TestUnlinkedFileStaysUsable(t *testing.T) {
	on(t, bothOwnerships, func(t *testing.T, v volume) {
		m := v.mount()
		m.Sh(t, "mkdir dir; echo removed >dir/removed; echo replaced >dir/replaced; chown 12:34 dir/*")
		m.Remount()
		p := m.Process(t)
		files := map[string]lab.File{}
		for _, name := range []string{"removed", "replaced"} {
			files[name] = p.Open(t, "dir/"+name, os.O_RDWR)
		}
		m.Expect(t, "rm dir/removed; echo new >new; mv new dir/replaced; ls -A dir", "replaced")
		m.Expect(t, "rm dir/replaced; rmdir dir; ls -A", "")
		v.mount().Expect(t, "ls -A", "")

		for name, f := range files {
			f.ExpectAt(t, []byte(name), 0)
			lab.Check(t, f.WriteAt(lab.Data(1, 5000), 0))
			lab.Check(t, f.Sync())
			f.ExpectAt(t, lab.Data(1, 5000), 0)
			stat, err := f.Stat()
			lab.Check(t, err)
			if stat.Nlink != 0 || stat.Size != 5000 || stat.Uid != 12 {
				t.Errorf("%s has %d links, size %d and owner %d; want 0, 5000 and 12", name, stat.Nlink, stat.Size, stat.Uid)
			}
			lab.Check(t, f.Close())
		}
	})
}

func TestUnlinkedFileLeavesNothingOnTheServer(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"3", "4.1"} {
		t.Run(version, func(t *testing.T) {
			g := lab.StartGanesha(t, lab.GaneshaConfig{})
			m := lab.NewNamespace(t).Mount(t, g.Source(lab.AllSquash), "vers="+version)
			p := m.Process(t)
			f := p.Open(t, "file", os.O_RDWR|os.O_CREATE)
			lab.Check(t, f.Write(make([]byte, 12345)))
			lab.Check(t, f.Sync())
			m.Sh(t, "rm file")
			p.Kill()
			lab.Eventually(t, "the file to go", func() bool {
				return lab.Run(t, "find", g.Path(lab.AllSquash), "-ignore_readdir_race", "-size", "12345c") == ""
			})
		})
	}
}

func TestLeftoversOfACrashAreCleared(t *testing.T) {
	t.Parallel()
	g, ns := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true}), lab.NewNamespace(t)
	leftovers := func() string {
		return lab.Run(t, "find", g.Path(lab.AllSquash), "-ignore_readdir_race", "-size", "12345c")
	}
	crashed := ns.Mount(t, g.Source(lab.AllSquash), "vers=3")
	crashed.Sh(t, "head -c 12345 /dev/zero >file")
	crashed.Process(t).Open(t, "file", os.O_RDONLY)
	crashed.Sh(t, "rm file")
	crashed.Plugin.Kill()

	ns.Mount(t, g.Source(lab.AllSquash), "vers=3").Unmount()
	if leftovers() == "" {
		t.Fatal("another mount cleared a file that could still be in use")
	}
	lab.Run(t, "touch", "--date=2 days ago", filepath.Dir(leftovers()))
	g.Restart() // it has cached the old time
	ns.Mount(t, g.Source(lab.AllSquash), "vers=3")
	lab.Eventually(t, "the leftover to go", func() bool { return leftovers() == "" })
}

var linkDescriptor = lab.NewFunc(func(fd int) (lab.None, error) {
	return lab.None{}, unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", fd), unix.AT_FDCWD, "dir/named", unix.AT_SYMLINK_FOLLOW)
})

func TestTmpfileCanBeGivenAName(t *testing.T) {
	on(t, bothOwnerships, func(t *testing.T, v volume) {
		m := v.mount()
		m.Sh(t, "install -d -m 2777 -g 50 dir")
		p := m.As(1000, 1000).Process(t)
		f, err := p.TryOpen("dir", unix.O_TMPFILE|os.O_RDWR)
		if v.name == "native" {
			lab.ExpectError(t, "O_TMPFILE", err, unix.EOPNOTSUPP)
			return
		}
		lab.Check(t, err)
		lab.Check(t, f.Write([]byte("one")))
		m.Expect(t, "ls -A dir", "")
		_, err = linkDescriptor.Call(p, f.FD)
		lab.Check(t, err)
		lab.Check(t, f.Write([]byte("two")))
		const describe, want = "cat dir/named; stat -c ' %h %u:%g %a' dir/named", "onetwo 1 1000:50 644"
		m.Expect(t, describe, want)
		lab.Check(t, f.Close())
		m.Expect(t, describe, want)
		p.Kill()
		m.Remount()
		m.Expect(t, describe, want)
	})
}

func TestTmpfileOutlivesThePluginAndLeavesNothing(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	proxy := lab.StartProxy(t, g.Endpoint)
	m := lab.NewNamespace(t).MountHeld(t, proxy.Source(lab.AllSquash), "vers=4.1")
	p := m.Process(t)
	lab.Check(t, p.Open(t, ".", unix.O_TMPFILE|os.O_RDWR).Close())

	proxy.BlackHoleAtReply(func(call lab.Call) bool { return call.Name == "OPEN" && bytes.Contains(call.Message, []byte(".tmp")) })
	var f lab.File
	opening := lab.Go(func() (err error) {
		f, err = p.TryOpen(".", unix.O_TMPFILE|os.O_RDWR)
		return err
	})
	lab.Eventually(t, "the server to make the file", proxy.IsBlackHole)
	m.Plugin.Kill()
	proxy.Heal()
	m.Resume()
	lab.Check(t, opening.Wait(t))
	lab.Check(t, f.Write(lab.Data(1, 5000)))
	m.KillAndResume()
	lab.Check(t, f.Sync())
	f.ExpectAt(t, lab.Data(1, 5000), 0)
	lab.Check(t, f.Close())
	lab.Eventually(t, "both files to go", func() bool {
		return lab.Run(t, "find", g.Path(lab.AllSquash, ".fusenfs/unlinked"), "-ignore_readdir_race", "-type", "f") == ""
	})
}
