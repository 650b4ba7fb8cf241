package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

const defaultDiskSize = 8 << 30

// Disk is an ext4 filesystem on a loop device. Its image is a sparse file in memory,
// so fsync is cheap and yet means something: see PowerCut.
type Disk struct {
	Dir string // the mount point

	t     testing.TB
	image string
	loop  *os.File // the device is detached once this is closed and nothing has it mounted
}

// NewDisk makes and mounts a disk of size bytes, with an inode for each 16 KiB or less.
func NewDisk(t testing.TB, size int64) *Disk {
	t.Helper()
	d := &Disk{t: t, Dir: TempDir(t), image: filepath.Join(TempDir(t), "image")}
	// The checksum seed lets ChangeIdentity do without a check of the filesystem.
	Run(t, "mkfs.ext4", "-q", "-m0", "-b4096", "-I256", "-Ometadata_csum_seed", "-Eassume_storage_prezeroed=1", d.image, fmt.Sprint(size>>10, "k"))
	d.attach()
	d.mount()
	t.Cleanup(func() {
		Check(t, unix.Unmount(d.Dir, unix.MNT_DETACH))
		d.loop.Close()
	})
	Check(t, os.Chmod(d.Dir, 0o755))
	return d
}

func (d *Disk) attach() {
	d.t.Helper()
	control, err := os.Open("/dev/loop-control")
	Check(d.t, err)
	defer control.Close()
	image, err := os.OpenFile(d.image, os.O_RDWR, 0)
	Check(d.t, err)
	defer image.Close()
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		Check(d.t, err)
		d.loop, err = os.OpenFile(fmt.Sprint("/dev/loop", number), os.O_RDWR, 0)
		if err == nil {
			err = unix.IoctlLoopConfigure(int(d.loop.Fd()), &config)
		}
		// Another test binary may have taken the same device, or be releasing it.
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) {
			Check(d.t, err)
			return
		}
		d.loop.Close()
	}
}

func (d *Disk) mount() {
	d.t.Helper()
	Check(d.t, unix.Mount(d.loop.Name(), d.Dir, "ext4", 0, "noinit_itable"))
}

// unmount waits out namespaces that are being made or torn down, which hold the disk briefly.
func (d *Disk) unmount() {
	d.t.Helper()
	Eventually(d.t, "the disk to unmount", func() bool { return unix.Unmount(d.Dir, 0) == nil })
	Eventually(d.t, "the disk to be released", func() bool { return isReleased(d.loop.Name()) })
}

func isReleased(device string) bool {
	f, err := os.OpenFile(device, os.O_RDONLY|os.O_EXCL, 0)
	f.Close()
	return err == nil
}

// PowerCut loses all file data that has not been synced, and mounts the disk again.
// Changes to directories and attributes survive, as an NFS server promises that they do.
// Nothing may have a file open on the disk.
func (d *Disk) PowerCut() {
	d.t.Helper()
	d.Fail()
	d.unmount()
	d.mount()
}

// Fail makes all further I/O on the disk fail with EIO.
func (d *Disk) Fail() {
	d.t.Helper()
	Check(d.t, shutDownFilesystem(d.Dir))
}

func shutDownFilesystem(dir string) error {
	const shutdown, flushLogOnly = 0x8004587d, 1 // EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_LOGFLUSH
	root, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.IoctlSetPointerInt(int(root.Fd()), shutdown, flushLogOnly)
}

// ChangeIdentity gives the disk a new UUID and device number, and so a new fsid.
// Files and inode numbers stay. Nothing may have a file open on the disk.
func (d *Disk) ChangeIdentity() {
	d.t.Helper()
	d.unmount()
	defer d.loop.Close() // only afterwards, so that the new device differs
	d.attach()
	Run(d.t, "tune2fs", "-U", "random", d.loop.Name())
	d.mount()
}
