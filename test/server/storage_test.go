package server_test

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func TestOpenFilesAndOwnersSurviveACrashThatLosesTheTable(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	m := lab.NewNamespace(t).Mount(t, b.Source("/"), "")
	m.Sh(t, "mkdir -p a/b; touch a/b/f; chown 1234:5678 a/b/f")
	p := m.Process(t)
	f, data := p.Open(t, "a/b/f", os.O_RDWR), lab.Data(1, 3<<20)
	lab.Check(t, f.WriteAt(data, 0))
	m.Sh(t, "mv a/b c; ln c/f g; rm c/f")
	b.Kill()
	lab.Check(t, os.RemoveAll(filepath.Join(b.Dir, ".fusenfs-server", "places")))
	b.Disk.PowerCut()
	b.Start()
	lab.Check(t, f.Close())
	p.Kill()
	m.Remount()
	m.ExpectFile(t, "g", data)
	m.Expect(t, "stat -c %u:%g g; ls -A", "1234:5678\na\nc\ng")
}

func TestAReadOnlyFileStaysWritableThroughItsDescriptor(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	m := lab.NewNamespace(t).Mount(t, b.Source("/"), "ownership=native")
	f := m.Process(t).Open(t, "f", os.O_RDWR|os.O_CREATE)
	path := filepath.Join(b.Dir, "f")
	lab.Check(t, os.Chmod(path, 0o400))
	b.Restart()
	lab.Check(t, f.Write([]byte("text")))
	lab.Check(t, f.Close())
	if got := lab.Run(t, "stat", "-c", "%a %s", path); got != "400 4" {
		t.Errorf("mode and size are %q, want 400 4", got)
	}
}

func TestAFullDiskCanBeListedLockedAndEmptied(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{DiskSize: 32 << 20})
	lab.Run(t, "setpriv", "--reuid", strconv.Itoa(lab.BuiltinUID), "sh", "-c",
		`cd "$1"; mkdir d; cd d; touch $(seq 100); cat /dev/zero >../big; sync -f .; for f in *; do echo >$f; done; true`, "sh", b.Dir)
	b.Restart()
	m := lab.NewNamespace(t).Mount(t, b.Source("/"), "ownership=native,noatime")
	m.Expect(t, "ls -l d | wc -l", "101")
	f := m.Process(t).Open(t, "d/100", os.O_RDWR)
	lab.Check(t, f.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
	lab.ExpectError(t, "a write", cmp.Or(f.Write(lab.Data(1, 1<<20)), f.Sync()), unix.ENOSPC)
	m.Expect(t, "rm big; echo room >d/1; cat d/1", "room")
}

func TestMountsInsideTheDirectoryAreNotExported(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	outside, inside := filepath.Join(b.Disk.Dir, "outside"), filepath.Join(b.Dir, "inside")
	lab.Run(t, "mkdir", "-m", "777", outside, inside)
	lab.Check(t, unix.Mount(outside, inside, "", unix.MS_BIND, ""))
	defer func() { lab.Check(t, unix.Unmount(inside, 0)) }()
	lab.Run(t, "touch", outside+".file", inside+".file")
	lab.Check(t, unix.Mount(outside+".file", inside+".file", "", unix.MS_BIND, ""))
	defer func() { lab.Check(t, unix.Unmount(inside+".file", 0)) }()
	m := lab.NewNamespace(t).Mount(t, b.Source("/"), "")
	m.Expect(t, "ls -A", "")
	m.ExpectFailure(t, "touch inside/f", "No such file")
	m.ExpectFailure(t, "mkdir inside", "Permission denied")
}

func TestServeSaysWhyItCannotStart(t *testing.T) {
	t.Parallel()
	ns, closed := lab.NewNamespace(t), lab.TempDir(t)
	lab.Check(t, os.Chmod(closed, 0o755))
	out, err := ns.As(1000, 1000).Fusenfs(t, "serve", "--listen", "127.0.0.1:0", closed)
	if err == nil || !strings.Contains(out, "must be writable by uid 1000") {
		t.Errorf("got %v: %s", err, out)
	}
}

func TestSIGTERMEndsTheServerUnderAMount(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	m := lab.NewNamespace(t).Mount(t, b.Source("/"), "")
	m.Sh(t, "echo before >f")
	lab.Check(t, b.Daemon.Stop())
	b.Start()
	m.Expect(t, "echo after >>f; cat f", "before\nafter")
}

// A container's own filesystem is an overlay, which gives out no kernel handles.
func TestHandlesWorkOnOverlayfs(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	b.Dir = filepath.Join(b.Disk.Dir, "merged")
	lab.Run(t, "sh", "-ec", `cd "$1"; mkdir lower upper work merged; chown "$2:$2" upper
		mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged`, "sh", b.Disk.Dir, strconv.Itoa(lab.BuiltinUID))
	b.Restart()
	if format := lab.Run(t, "cat", filepath.Join(b.Dir, ".fusenfs-server", "format")); !strings.Contains(format, "birth-time") {
		t.Errorf("the format is %s", format)
	}
	m := lab.NewNamespace(t).Mount(t, b.Source("/"), "")
	m.Sh(t, "mkdir d; for i in 1 2 3; do rm -f d/f; echo $i >d/f; done; chown 1234 d/f")
	f := m.Process(t).Open(t, "d/f", os.O_RDWR|os.O_APPEND)
	m.Sh(t, "mv d e")
	b.Restart()
	lab.Check(t, cmp.Or(f.Write([]byte("4")), f.Close()))
	m.Expect(t, "stat -c %u e/f; cat e/f", "1234\n3\n4")
}
