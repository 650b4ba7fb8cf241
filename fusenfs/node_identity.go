package fusenfs

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs/nfs3"
)

// The entries of HostConfig.StateDir. docs/formats/node.md describes them.
const (
	nodeIDName   = "node-id"
	lockListsDir = "locks"
)

// identity tells this node from every other that a server may see. Its name does not: clusters
// made by one tool have the same node names and paths, and on one machine the same boot id too.
type identity struct {
	id     string // the same after a reboot; empty with no state directory
	boot   string // empty where the kernel's boot id is hidden
	device uint64 // of the state directory, which differs in a snapshot of its filesystem
	lists  string // the directory of this node's lists of locked files, or empty
}

// loadIdentity never fails, since mounts must be resumed even if the node's disk is full.
func loadIdentity(config HostConfig) identity {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	node := identity{boot: strings.TrimSpace(string(boot))}
	if config.StateDir == "" {
		return node
	}
	stored, file, err := loadNodeID(config.StateDir)
	if err != nil {
		config.Log.Warn("cannot keep the node's id, so it has a new one for each process, and cannot free its NFSv3 locks after a reboot", "error", err)
		node.id = rand.Text()
		return node
	}
	// A copy of the directory must not pass for the original, or it would free a live node's locks.
	// A copied file has another inode, and a cloned machine another name or firmware id.
	firmware, _ := os.ReadFile("/sys/class/dmi/id/product_uuid") // only the machine's real root may
	node.id, node.device = digest(stored, file.Ino, config.NodeName, firmware), file.Dev
	node.lists = filepath.Join(config.StateDir, lockListsDir, node.id)
	return node
}

// loadNodeID makes the id if there is none. It is a symlink's target, so it is never half
// written, and of two processes that start together one wins.
func loadNodeID(dir string) (id string, file unix.Stat_t, err error) {
	path := filepath.Join(dir, nodeIDName)
	if err = os.MkdirAll(dir, 0o700); err == nil {
		err = os.Symlink(rand.Text(), path)
	}
	if err == nil || errors.Is(err, fs.ErrExist) {
		id, err = os.Readlink(path)
	}
	if err == nil {
		err = unix.Lstat(path, &file)
	}
	return id, file, err
}

func digest(parts ...any) string {
	sum := sha256.New()
	for _, part := range parts {
		_, _ = fmt.Fprintf(sum, "%v\x00", part)
	}
	return fmt.Sprintf("%.12x", sum.Sum(nil))
}

// lockList returns where a mount lists the files that it locks over NFSv3, or nothing.
func (m *Mount) lockList() string {
	if m.host.node.lists == "" {
		return ""
	}
	return filepath.Join(m.host.node.lists, digest(m.saved.ClientName, m.saved.Spec.Source))
}

// FreeDeadLocks frees the NFSv3 locks that this node's mounts held before it rebooted, whether or
// not it mounts those volumes again. It waits for their servers until ctx ends, and logs what it
// leaves for the next process. Call it after resuming.
func (h *Host) FreeDeadLocks(ctx context.Context) {
	lists, _ := os.ReadDir(h.node.lists) // there is no such directory before the first lock
	var servers sync.WaitGroup
	for _, list := range lists {
		servers.Go(func() {
			if err := nfs3.FreeDeadLocks(ctx, filepath.Join(h.node.lists, list.Name()), h.node.boot, h.config.Log); err != nil {
				h.config.Log.Warn("the server may keep locks from before the node's reboot", "error", err)
			}
		})
	}
	servers.Wait()
}
