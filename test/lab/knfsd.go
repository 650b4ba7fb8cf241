package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Knfsd is the Linux kernel's NFS server, in the guest. It has the same exports as Ganesha,
// a lease of 30 s and a grace period of 20 s after a restart. All tests of a binary share it.
type Knfsd struct{ *Guest }

// StartKnfsd returns the guest's server, and starts it on first use.
func StartKnfsd(t testing.TB) *Knfsd {
	t.Helper()
	return startKnfsd(t, oldestLinux, "prepare", "start", "end_grace")
}

// StartNewerKnfsd is StartKnfsd in a second guest, with Linux 6.12 and tlshd.
func StartNewerKnfsd(t testing.TB) *Knfsd {
	t.Helper()
	Require(t, "openssl")
	return startKnfsd(t, newerLinux, "prepare", "start_tlshd", "start", "end_grace")
}

// StartKnfsdWithTLS is StartNewerKnfsd that also returns the mount options that use TLS, which
// the server accepts and does not demand.
func StartKnfsdWithTLS(t testing.TB) (k *Knfsd, options string) {
	t.Helper()
	k = StartNewerKnfsd(t)
	ca := filepath.Join(TempDir(t), "ca.crt")
	Check(t, os.WriteFile(ca, []byte(k.Sh(t, "cat /run/tls.crt")), 0o644))
	options = "xprtsec=tls,tlsServerName=knfsd.test,tlsCA=" + ca
	// knfsd drops a slow handshake, and in the first ones tlshd still reads its libraries from the host.
	ns := NewNamespace(t)
	Eventually(t, "a mount over TLS", func() bool {
		m, err := ns.TryMount(t, k.Source(NoSquash), "ro,"+options)
		if err == nil {
			m.Unmount()
		}
		return err == nil
	})
	return k, options
}

func startKnfsd(t testing.TB, linux string, steps ...string) *Knfsd {
	t.Helper()
	k := &Knfsd{startGuest(t, linux)}
	k.knfsdOnce.Do(func() {
		for _, step := range steps {
			if k.knfsdErr = k.control(step); k.knfsdErr != nil {
				return
			}
		}
	})
	Check(t, k.knfsdErr)
	return k
}

// control calls a function of guest/knfsd.sh.
func (k *Knfsd) control(args ...string) error {
	_, err := k.Try(`bash "$@"`, append([]string{"/host" + k.dir + "/knfsd.sh", k.build}, args...)...)
	return err
}

const knfsdRoot = "/export"

// Path returns where an export, or a file in it, lies in the guest.
func (k *Knfsd) Path(elements ...string) string {
	return filepath.Join(knfsdRoot, filepath.Join(elements...))
}

var makeDirectory = NewFunc(func(parent string) (string, error) {
	dir, err := os.MkdirTemp(parent, "")
	if err != nil {
		return "", err
	}
	return filepath.Base(dir), os.Chmod(dir, os.ModeSticky|0o777)
})

// NewDirectory makes an empty directory of mode 1777 in an export, and returns its path for Source.
func (k *Knfsd) NewDirectory(t testing.TB, export string) string {
	t.Helper()
	name, err := makeDirectory.Call(k.Process(t), k.Path(export))
	Check(t, err)
	return export + "/" + name
}

// NewBtrfs exports a new btrfs, with further export options such as "all_squash", and returns its
// path for Source. It holds the subvolumes "one" and "two", and "snapshot", a read-only one of "one".
// Each has a "file" that holds its subvolume's name, and all three files have one inode number.
func (k *Knfsd) NewBtrfs(t testing.TB, options string) string {
	t.Helper()
	Require(t, "mkfs.btrfs")
	return k.newExport(t, "make_btrfs", options)
}

// NewCrossmnt is NewBtrfs for an ext4 that is exported with crossmnt, and has another mounted on "child".
// Each has a "file", which holds "parent" or "child", and both files have one inode number.
func (k *Knfsd) NewCrossmnt(t testing.TB, options string) string {
	t.Helper()
	return k.newExport(t, "make_nested", "crossmnt,"+options)
}

var exportsMade atomic.Uint32

// newExport exports the filesystem that maker mounts. It does not outlive Stop or Crash.
func (k *Knfsd) newExport(t testing.TB, maker, options string) string {
	t.Helper()
	path := fmt.Sprint("/export", exportsMade.Add(1))
	Check(t, k.control("add_export", path, maker, strings.TrimSuffix(options, ",")))
	t.Cleanup(func() { Check(t, k.control("remove_export", path)) })
	return path
}

type quota struct{ UID, KiB uint64 }

var setQuota = NewFunc(func(q quota) (None, error) {
	const setUserQuota, blockLimits = 0x800008 << 8, 1 // QCMD(Q_SETQUOTA, USRQUOTA), QIF_BLIMITS
	limits := [9]uint64{0: q.KiB, 8: blockLimits}      // struct if_dqblk
	root, err := os.Open(knfsdRoot)
	if err != nil {
		return None{}, err
	}
	defer root.Close()
	_, _, errno := unix.Syscall6(unix.SYS_QUOTACTL_FD, root.Fd(), setUserQuota, uintptr(q.UID), uintptr(unsafe.Pointer(&limits)), 0, 0)
	if errno != 0 {
		return None{}, errno
	}
	return None{}, nil
})

// SetQuota limits how much a user of the server may store.
func (k *Knfsd) SetQuota(t testing.TB, uid, bytes uint64) {
	t.Helper()
	_, err := setQuota.Call(k.Process(t), quota{uid, bytes >> 10})
	Check(t, err)
}

// Stop stops the server, for all tests that use it.
func (k *Knfsd) Stop(t testing.TB) {
	t.Helper()
	Check(t, k.control("stop"))
}

// Start starts it again. Its grace period begins.
func (k *Knfsd) Start(t testing.TB) {
	t.Helper()
	Check(t, k.control("start"))
}

var cutPower = NewFunc(func(dir string) (None, error) { return None{}, shutDownFilesystem(dir) })

var isUnused = NewFunc(func(device string) (bool, error) { return isReleased(device), nil })

// Crash stops the server, loses every write that was not committed, and starts it again.
func (k *Knfsd) Crash(t testing.TB) {
	t.Helper()
	k.Stop(t)
	_, err := cutPower.Call(k.Process(t), knfsdRoot)
	Check(t, err)
	k.Sh(t, `umount --recursive "$1"`, knfsdRoot)
	// While any namespace has the disk mounted, a new mount would get the filesystem that was shut down.
	p := k.Process(t)
	Eventually(t, "the guest's disk to be released", func() bool {
		free, err := isUnused.Call(p, "/dev/vda")
		return free && err == nil
	})
	k.Start(t)
}
