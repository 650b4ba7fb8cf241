package nfs3

import (
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/lockset"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

var wholeFile = nfs.Lock{End: nfs.ToEnd}

// lockUser says through which open an owner took a lock.
type lockUser struct {
	open  nfs.OpenID
	owner uint64
}

// boot names one run of the server by its write verifier. Only a writer can learn that.
// A reader has the file's ctime in its place: while that stays, no lapse of its lock did harm.
type boot struct {
	known    bool
	verifier nfs.Verifier
}

// heldLocks is what this client's owners hold on one file. The server knows them as
// one owner, who holds their union.
type heldLocks struct {
	set   lockset.Set
	users []lockUser
	cred  auth.Cred // of the last lock, for the calls made in the background
	boot  boot      // in which the locks were last known to be held
}

func (h *heldLocks) clone() heldLocks {
	clone := heldLocks{users: slices.Clone(h.users), cred: h.cred, boot: h.boot}
	for _, lock := range h.set.All() {
		clone.set.Lock(lock)
	}
	return clone
}

func (h *heldLocks) lock(open nfs.OpenID, lock nfs.Lock) {
	h.set.Lock(lock)
	if user := (lockUser{open, lock.Owner}); !slices.Contains(h.users, user) {
		h.users = append(h.users, user)
	}
}

func (h *heldLocks) unlock(lock nfs.Lock) {
	h.set.Unlock(lock)
	if !h.set.Holds(lock.Owner) {
		h.users = slices.DeleteFunc(h.users, func(user lockUser) bool { return user.owner == lock.Owner })
	}
}

// close frees all that was locked through an open, and reports whether there was anything.
func (h *heldLocks) close(open nfs.OpenID) (freed bool) {
	for _, user := range slices.Clone(h.users) {
		if user.open == open {
			h.unlock(nfs.Lock{Owner: user.owner, End: nfs.ToEnd})
			freed = true
		}
	}
	return freed
}

// downgrade makes shared whatever exclusive bytes want would, and reports whether there were any.
func (h *heldLocks) downgrade(want nfs.Lock) (changed bool) {
	for _, held := range h.set.All() {
		if !want.Exclusive && held.Exclusive && held.Owner == want.Owner && overlap(held, want) {
			h.set.Lock(nfs.Lock{Owner: want.Owner, Start: max(held.Start, want.Start), End: min(held.End, want.End)})
			changed = true
		}
	}
	return changed
}

// union returns what the server should hold, in order. Locks that overlap are all shared.
func (h *heldLocks) union() []nfs.Lock {
	var union lockset.Set
	for _, lock := range h.set.All() {
		lock.Owner = 0
		union.Lock(lock)
	}
	return union.All()
}

// gaps returns the longest unlocked ranges that touch near. Unlocking all of a gap
// costs nothing more, and frees what a dead mount of the same name left there.
func (h *heldLocks) gaps(near nfs.Lock) []nfs.Lock {
	var free lockset.Set
	free.Lock(wholeFile)
	for _, lock := range h.union() {
		free.Unlock(lock)
	}
	return slices.DeleteFunc(free.All(), func(gap nfs.Lock) bool { return !overlap(gap, near) })
}

func overlap(a, b nfs.Lock) bool { return a.Start <= b.End && b.Start <= a.End }
