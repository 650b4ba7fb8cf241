package mounter

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"k8s.io/mount-utils"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var mounter mount.Interface = Mounter{}

type binding struct {
	From, To string
	Options  []string
}

// These run as root of a user namespace.
var (
	bind = lab.NewFunc(func(b binding) (lab.None, error) {
		return lab.None{}, mounter.Mount(b.From, b.To, "", b.Options)
	})
	unmount = lab.NewFunc(func(dir string) (lab.None, error) { return lab.None{}, mounter.Unmount(dir) })
	list    = lab.NewFunc(func(lab.None) ([]mount.MountPoint, error) { return mounter.List() })
	refs    = lab.NewFunc(mounter.GetMountRefs)
	mounted = lab.NewFunc(mounter.IsMountPoint)
	// mountUnserved makes a FUSE mount on which every request waits until the process ends.
	mountUnserved = lab.NewFunc(func(dir string) (lab.None, error) {
		device, err := unix.Open("/dev/fuse", unix.O_RDWR, 0)
		if err == nil {
			err = unix.Mount("test", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", device))
		}
		return lab.None{}, err
	})
)

func listed(t *testing.T, ns *lab.Namespace, dir string) mount.MountPoint {
	t.Helper()
	mounts := list.Run(t, ns.User, lab.None{})
	i := slices.IndexFunc(mounts, func(m mount.MountPoint) bool { return m.Path == dir })
	if i < 0 {
		t.Fatalf("%q is not in %v", dir, mounts)
	}
	return mounts[i]
}

func TestReadOnlyBindKeepsLockedFlags(t *testing.T) {
	// A user namespace may not clear the flags of a mount that it inherits.
	from, to := lab.TempDir(t), lab.TempDir(t)
	lab.Check(t, unix.Mount("test", from, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC|unix.MS_NOATIME, "mode=777"))
	t.Cleanup(func() { lab.Check(t, unix.Unmount(from, unix.MNT_DETACH)) })
	ns := lab.NewNamespace(t)
	bind.Run(t, ns.User, binding{from, to, []string{"bind", "ro"}})
	if got := strings.Join(listed(t, ns, to).Opts, ","); got != "ro,nosuid,nodev,noexec,noatime" {
		t.Errorf("the bind has %s", got)
	}
	ns.ExpectFailure(t, "touch "+to+"/file", "Read-only")
	ns.Sh(t, `touch "$1/file"; test -e "$2/file"`, from, to)
}

func TestDeviceTellsFilesystemsAndTheirDirsApart(t *testing.T) {
	ns, top := lab.NewNamespace(t), lab.TempDir(t)
	one, other, whole, part := top+"/one", top+"/other", top+"/a space", top+"/part"
	ns.Sh(t, `mkdir "$@"; mount -t tmpfs same "$1"; mount -t tmpfs same "$2"; mkdir "$1/sub"`, one, other, whole, part)
	bind.Run(t, ns.User, binding{one, whole, []string{"bind"}})
	bind.Run(t, ns.User, binding{one + "/sub", part, []string{"bind"}})
	device := listed(t, ns, one).Device
	if listed(t, ns, whole).Device != device || listed(t, ns, part).Device != device+"sub" || listed(t, ns, other).Device == device {
		t.Errorf("got %v", list.Run(t, ns.User, lab.None{}))
	}
}

func TestAHungMountIsNeverAsked(t *testing.T) {
	ns, from, to := lab.NewNamespace(t), lab.TempDir(t), lab.TempDir(t)
	p := ns.Process(t)
	lab.Check(t, lab.Go(func() error {
		_, mountErr := mountUnserved.Call(p, from)
		_, bindErr := bind.Call(p, binding{from, to, []string{"bind", "ro"}})
		others, refsErr := refs.Call(p, from)
		before, beforeErr := mounted.Call(p, to)
		_, unmountErr := unmount.Call(p, to)
		after, afterErr := mounted.Call(p, to)
		if !slices.Equal(others, []string{to}) || !before || after {
			t.Errorf("the binds are %q; mounted before: %t, after: %t", others, before, after)
		}
		return errors.Join(mountErr, bindErr, refsErr, beforeErr, unmountErr, afterErr)
	}).Wait(t))
}

func TestUnmountTakesABusyMountButFollowsNoLink(t *testing.T) {
	ns, dir, link := lab.NewNamespace(t), lab.TempDir(t), lab.TempDir(t)+"/link"
	ns.Sh(t, `mount -t tmpfs test "$1"; ln -s "$1" "$2"`, dir, link)
	p := ns.Process(t)
	open := p.Open(t, dir+"/file", os.O_CREATE|os.O_WRONLY)
	_, err := unmount.Call(p, link)
	lab.ExpectError(t, "unmounting a symlink", err, unix.EINVAL)
	unmount.Run(t, ns.User, dir)
	if ns.Mounted(dir) {
		t.Error("the mount is left")
	}
	lab.Check(t, open.Write([]byte("still open")))
}

func TestOtherOptionsAreRefused(t *testing.T) {
	for _, options := range [][]string{nil, {"ro"}, {"bind", "nosuid"}} {
		lab.ExpectError(t, fmt.Sprint(options), mounter.Mount("/missing", "/missing", "", options), errors.ErrUnsupported)
	}
	lab.ExpectError(t, "a sensitive option", mounter.MountSensitive("/missing", "/missing", "", []string{"bind"}, []string{"key=1"}), errors.ErrUnsupported)
}

func TestAMissingDirIsResolvedButIsNoMountPoint(t *testing.T) {
	top := lab.TempDir(t)
	lab.Check(t, errors.Join(os.Mkdir(top+"/real", 0o755), os.Symlink("real", top+"/link")))
	if got, err := Resolve(top + "/link/missing/below/"); got != top+"/real/missing/below" {
		t.Errorf("got %q, %v", got, err)
	}
	_, err := mounter.IsLikelyNotMountPoint(top + "/link/missing")
	if !os.IsNotExist(err) {
		t.Errorf("got %v", err)
	}
}
