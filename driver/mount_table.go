package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/driver/volume"
	"fusenfs.io/csi/fusenfs"
)

// Nothing in this file makes the kernel send a FUSE request. This process would have to
// answer it, and a dead server, or a kill at that moment, would leave the call hanging.

const mountPointMode = 0o750

// mountTable lists the mounts of fusenfs, whether or not a process still serves them.
type mountTable []*mountinfo.Info

func readMountTable() (mountTable, error) {
	return mountinfo.GetMounts(mountinfo.FSTypeFilter(fusenfs.FSType))
}

// at returns the topmost mount at dir, or nil.
func (t mountTable) at(dir string) *mountinfo.Info {
	for _, m := range slices.Backward(t) {
		if m.Mountpoint == dir {
			return m
		}
	}
	return nil
}

// bindsOf returns the other mounts of the whole of m's filesystem: the volume's publishes.
func (t mountTable) bindsOf(m *mountinfo.Info) (binds mountTable) {
	for _, other := range t {
		if sameFilesystem(m, other) && other.Root == "/" && other.Mountpoint != m.Mountpoint {
			binds = append(binds, other)
		}
	}
	return binds
}

func sameFilesystem(a, b *mountinfo.Info) bool {
	return a != nil && b != nil && a.Major == b.Major && a.Minor == b.Minor
}

func isReadOnly(m *mountinfo.Info) bool { return slices.Contains(strings.Split(m.Options, ","), "ro") }

// mountPoint returns dir as the mount table spells it, without looking at dir itself.
func mountPoint(field, dir string) (string, error) {
	if dir == "" {
		return "", required(field)
	}
	if !filepath.IsAbs(dir) {
		return "", volume.ErrInvalid.Errorf("the %s %.200q is not absolute", field, dir)
	}
	parent, name := filepath.Split(filepath.Clean(dir))
	resolved, err := filepath.EvalSymlinks(parent)
	if errors.Is(err, fs.ErrNotExist) {
		resolved, err = mountPoint(field, parent)
	}
	return filepath.Join(resolved, name), err
}

// bind shows the mount at from also at to, in place of a dead mount that may be there.
func bind(from, to string, readOnly bool) error {
	clone, err := unix.OpenTree(unix.AT_FDCWD, from, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("binding %s, which needs Linux 5.12: %w", from, err)
	}
	defer unix.Close(clone)
	// The flag is set before the mount is attached: a later remount would not
	// propagate to the kubelet's mount namespace.
	if readOnly {
		if err := unix.MountSetattr(clone, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return fmt.Errorf("making %s read-only, which needs Linux 5.12: %w", to, err)
		}
	}
	if err := detach(to); err != nil {
		return err
	}
	if err := os.MkdirAll(to, mountPointMode); err != nil {
		return err
	}
	if err := unix.MoveMount(clone, "", unix.AT_FDCWD, to, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("binding %s to %s: %w", from, to, err)
	}
	return nil
}

// detach takes every mount of fusenfs off dir, even one that is dead or in use.
func detach(dir string) error {
	for {
		table, err := readMountTable()
		if err != nil || table.at(dir) == nil {
			return err
		}
		if err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
			return fmt.Errorf("unmounting %s: %w", dir, err)
		}
	}
}
