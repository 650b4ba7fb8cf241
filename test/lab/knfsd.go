package lab

import (
	"os"
	"path/filepath"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Knfsd is the Linux kernel's NFS server, in the guest. It has the same exports as Ganesha,
// a lease of 30 s and a grace period of 20 s. All tests of a binary share it.
type Knfsd struct{ *Guest }

// StartKnfsd returns the guest's server, and starts it on first use.
func StartKnfsd(t testing.TB) *Knfsd {
	t.Helper()
	k := &Knfsd{StartGuest(t)}
	knfsdOnce.Do(func() {
		_, knfsdErr = k.Try(`bash "$1" prepare "$2"; bash "$1" start "$2"`, knfsdScript, guestPackages)
	})
	Check(t, knfsdErr)
	return k
}

const (
	knfsdScript   = "/host" + guestDir + "/knfsd.sh"
	guestPackages = guestCache + "/packages"
	knfsdRoot     = "/export"
)

var (
	knfsdOnce sync.Once
	knfsdErr  error
)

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
	k.Sh(t, `bash "$1" stop "$2"`, knfsdScript, guestPackages)
}

// Start starts it again. Its grace period begins.
func (k *Knfsd) Start(t testing.TB) {
	t.Helper()
	k.Sh(t, `bash "$1" start "$2"`, knfsdScript, guestPackages)
}

var cutPower = NewFunc(func(dir string) (None, error) { return None{}, shutDownFilesystem(dir) })

// Crash stops the server, loses every write that was not committed, and starts it again.
func (k *Knfsd) Crash(t testing.TB) {
	t.Helper()
	k.Stop(t)
	_, err := cutPower.Call(k.Process(t), knfsdRoot)
	Check(t, err)
	k.Sh(t, `umount --recursive "$1"`, knfsdRoot)
	k.Start(t)
}
