package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

func checkPropagation(kubeletDir string) Finding {
	dir, err := filepath.EvalSymlinks(kubeletDir)
	if err != nil {
		return skipped("there is no kubelet directory here: %v", err)
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return skipped("the mount table cannot be read: %v", err)
	}
	point, shared := mountHolding(mounts, dir)
	if !shared {
		return warning("%s lies on the mount %s, which is not shared, so pods would not see volumes", kubeletDir, point).
			fix("leave the chart's node.shareKubeletDir on, or run 'mount --make-rshared %s' where the kubelet runs", point)
	}
	return ok("%s is on a shared mount", kubeletDir)
}

// mountHolding finds the topmost mount that a path free of symlinks lies on.
func mountHolding(mounts []*mountinfo.Info, dir string) (point string, shared bool) {
	for _, mount := range mounts {
		above := mount.Mountpoint == "/" || strings.HasPrefix(dir+"/", mount.Mountpoint+"/")
		if above && len(mount.Mountpoint) >= len(point) {
			point = mount.Mountpoint
			shared = slices.ContainsFunc(strings.Fields(mount.Optional), func(tag string) bool { return strings.HasPrefix(tag, "shared:") })
		}
	}
	return point, shared
}

// ShareKubeletDir makes the mount that holds dir shared, in the mount namespace of pid 1.
// It returns the mount point that it changed, or nothing if it was shared already.
func ShareKubeletDir(dir string) (changed string, err error) {
	var thread sync.WaitGroup
	thread.Go(func() {
		// Never unlocked: the thread ends with the goroutine, since it has left our namespace.
		runtime.LockOSThread()
		changed, err = shareFromThisThread(dir)
	})
	thread.Wait()
	return changed, err
}

func shareFromThisThread(dir string) (string, error) {
	table, err := os.Open("/proc/1/mountinfo")
	if err != nil {
		return "", err
	}
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, nil)
	if err != nil {
		return "", err
	}
	namespace, err := os.Open("/proc/1/ns/mnt")
	if err != nil {
		return "", err
	}
	defer namespace.Close()
	// setns(2) refuses a thread that shares its root and working directory with others.
	if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)); err != nil {
		return "", fmt.Errorf("enter the mount namespace of pid 1: %w", err)
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return "", err
	}
	point, shared := mountHolding(mounts, dir)
	if shared {
		return "", nil
	}
	if err := unix.Mount("", point, "", unix.MS_SHARED|unix.MS_REC, ""); err != nil {
		return "", fmt.Errorf("make %s shared: %w", point, err)
	}
	return point, nil
}
