package fs

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// Permission is the kernel's to check. This file is for the few races in which it cannot be made to.

const mayRead, mayWrite, mayExecute, mayAll = 4, 2, 1, 7

// unknownID is what a kernel with idmapped mounts sends as the caller of all but creates.
const unknownID = math.MaxUint32

// credentials are what is known of a caller.
type credentials struct {
	uid          uint32
	groups       []uint32
	capabilities uint64
	whole        bool // or else there may be more groups, and root is taken to have every capability
}

// statedCredentials returns what the request itself says.
func (r request) statedCredentials() credentials {
	c := credentials{uid: r.caller.UID, groups: []uint32{r.caller.GID}}
	if c.uid == 0 {
		c.capabilities = math.MaxUint64
	}
	return c
}

// credentials looks in /proc. That tells nothing of a caller in another user namespace, who may come
// through an idmapped mount.
func (r request) credentials() credentials {
	stated := r.statedCredentials()
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.thread))
	field := func(name string, base int) (values []uint64) {
		_, line, _ := bytes.Cut(status, []byte("\n"+name+":"))
		line, _, _ = bytes.Cut(line, []byte("\n"))
		for word := range strings.FieldsSeq(string(line)) {
			value, _ := strconv.ParseUint(word, base, 64)
			values = append(values, value)
		}
		return values
	}
	const forFiles = 3 // after the real, effective and saved ids
	uids, gids, capabilities := field("Uid", 10), field("Gid", 10), field("CapEff", 16)
	if len(uids) <= forFiles || len(gids) <= forFiles || len(capabilities) == 0 {
		return stated
	}
	c := credentials{uid: uint32(uids[forFiles]), capabilities: capabilities[0], whole: true}
	for _, gid := range append(field("Groups", 10), gids[forFiles]) {
		c.groups = append(c.groups, uint32(gid))
	}
	if stated.uid != unknownID && stated.uid != c.uid || !sharesUserNamespace(r.thread) {
		return stated
	}
	return c
}

// sharesUserNamespace compares the id maps, since the namespace's own link is not for everyone to read.
func sharesUserNamespace(thread uint32) bool {
	ours, _ := os.ReadFile("/proc/self/uid_map")
	theirs, err := os.ReadFile(fmt.Sprintf("/proc/%d/uid_map", thread))
	return err == nil && bytes.Equal(ours, theirs)
}

func (c credentials) has(capability int) bool { return c.capabilities&(1<<capability) != 0 }

// granted returns the access that the caller surely has to a file, and that which they may have.
func (fs *FS) granted(c credentials, owner ownership.Owner) (surely, possibly uint32) {
	user, group, other := owner.Mode>>6&mayAll, owner.Mode>>3&mayAll, owner.Mode&mayAll
	switch {
	case c.uid == unknownID:
		return user & group & other, mayAll
	case c.has(unix.CAP_DAC_OVERRIDE):
		return mayAll, mayAll
	case c.uid == fs.namespace.ShowUID(owner.UID):
		surely, possibly = user, user
	case slices.Contains(c.groups, fs.namespace.ShowGID(owner.GID)):
		surely, possibly = group, group
	case c.whole:
		surely, possibly = other, other
	default:
		surely, possibly = group&other, group|other
	}
	if c.has(unix.CAP_DAC_READ_SEARCH) {
		surely, possibly = surely|mayRead, possibly|mayRead
	}
	return surely, possibly
}

// surelyMay reports whether the kernel would grant the caller all of the wanted access.
func (r request) surelyMay(owner ownership.Owner, wanted uint32) bool {
	stated := r.statedCredentials()
	stated.capabilities = 0 // a pod's root may have dropped them
	surely, _ := r.fs.granted(stated, owner)
	if surely&wanted != wanted {
		surely, _ = r.fs.granted(r.credentials(), owner)
	}
	return surely&wanted == wanted
}

// neededToOpen returns the access that an open with these flags needs.
func neededToOpen(flags uint32) (wanted uint32) {
	const forExec = 0x20 // the kernel's __FMODE_EXEC
	if flags&forExec != 0 {
		return mayExecute
	}
	if accessOf(flags)&nfs.ReadAccess != 0 {
		wanted |= mayRead
	}
	if accessOf(flags)&nfs.WriteAccess != 0 || flags&syscall.O_TRUNC != 0 {
		wanted |= mayWrite
	}
	return wanted
}

// confirmAccess refuses what the kernel surely would have, had it heeded the owner that it was shown.
// It ignores a reply that a write or another reply overtakes.
func (n *node) confirmAccess(r request, wanted uint32) error {
	c := n.lock()
	owner, known := c.shownOwner()
	doubt := n.inDoubt(c) || c.ShownUnheeded()
	n.mu.Unlock()
	if known && doubt {
		if _, possibly := r.fs.granted(r.credentials(), owner); possibly&wanted != wanted {
			return syscall.EACCES
		}
	}
	return nil
}
