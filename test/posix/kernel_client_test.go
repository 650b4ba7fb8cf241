package posix_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func TestKernelClientReadsWhatWeWrote(t *testing.T) {
	t.Parallel()
	k := lab.StartKnfsd(t)
	for _, version := range []string{"3", "4.2"} {
		t.Run(version, func(t *testing.T) {
			directory := k.NewDirectory(t, lab.NoSquash)
			m := lab.NewNamespace(t).Mount(t, k.Source(directory), "ownership=native,vers="+version)
			m.Sh(t, `mkdir -m 750 dir; head -c 3000000 /dev/urandom >dir/data; ln dir/data hard; ln -s dir/data soft
				chown 1234:5678 dir/data; touch -h -d @1000.123456789 hard soft dir`)
			const describe = `cd "$1"; stat -c '%N %F %a %u:%g %h %s %i %.9Y' dir dir/data soft; md5sum <soft`
			dir := k.MountNFS(t, "localhost:"+directory, "vers="+version)
			if ours, theirs := m.Sh(t, describe, "."), k.Sh(t, describe, dir); ours != theirs {
				t.Errorf("we see\n%s\nthe kernel's client sees\n%s", ours, theirs)
			}
			sum := k.Sh(t, `cd "$1"; echo more >>hard; md5sum <hard`, dir)
			m.Expect(t, "md5sum <dir/data", sum)
		})
	}
}

func TestKernelClientLocksExcludeOurs(t *testing.T) {
	t.Parallel()
	k := lab.StartKnfsd(t)
	directory := k.NewDirectory(t, lab.AllSquash)
	ours := lab.NewNamespace(t).Mount(t, k.Source(directory), "vers=4.2").Process(t)
	dir, theirs := k.MountNFS(t, "localhost:"+directory, "vers=4.2,lookupcache=none"), k.Process(t)
	for kind, lock := range lockKinds {
		a := ours.Open(t, kind, os.O_RDWR|os.O_CREATE)
		b := theirs.Open(t, dir+"/"+kind, os.O_RDWR)
		for turn, pair := range [][2]lab.File{{a, b}, {b, a}} {
			holder, waiter := pair[0], pair[1]
			lab.Check(t, lock(holder, unix.F_WRLCK, true))
			lab.Check(t, holder.WriteAt(lab.Data(byte(turn), 100), 0))
			lab.ExpectError(t, kind, lock(waiter, unix.F_RDLCK, false), unix.EAGAIN)
			lab.Check(t, lock(holder, unix.F_UNLCK, false))

			lab.Check(t, lock(waiter, unix.F_RDLCK, true))
			waiter.ExpectAt(t, lab.Data(byte(turn), 100), 0)
			lab.Check(t, lock(waiter, unix.F_UNLCK, false))
		}
	}
}
