package coherence

import "time"

// Transit is how long a request may take to arrive after the kernel has checked it against its caches.
const Transit = 2 * time.Second

// Owner is a file's ids, and the low twelve bits of its mode.
type Owner struct{ UID, GID, Mode uint32 }

// shownOwner is what the kernel checks permission against.
type shownOwner struct {
	owner Owner
	known bool
	// replaced says that the owner has changed, and the file has had a writer at every reply since.
	replaced bool
	// whole says that the kernel has not marked a part of the attributes as outdated, as it does with
	// the times after a read or a change.
	whole      bool
	heldUntil  Time   // when the last attributes expire that it was given
	doubtUntil Time   // before this, it may have checked against an earlier owner
	toldAt     Time   // by the last reply or notice, which has the kernel ignore the replies that it was waiting for
	changedAt  Time   // by the last chown or chmod on this node
	changedBy  uint32 // the thread of those within Transit before that, or zero for several
}

// showed notes that the kernel is given this owner, to keep for lifetime. Of two replies that
// cross it keeps the first, so an earlier owner may last for all of its own lifetime.
func (i *Inode) showed(owner Owner, lifetime time.Duration) {
	s, now := &i.kernel.shown, i.mount.Now()
	if s.known && s.owner != owner {
		s.replaced, s.doubtUntil = true, max(s.heldUntil, now)+Time(Transit)
	} else if f := i.kernel.open; f == nil || f.writers == 0 {
		s.replaced = false
	}
	s.toldAt = now
	s.owner, s.known, s.whole, s.heldUntil = owner, true, lifetime > 0, max(s.heldUntil, now+Time(lifetime))
}

// OwnerChanged notes a thread's chown or chmod on this node.
func (i *Inode) OwnerChanged(to Owner, thread uint32) {
	s := &i.kernel.shown
	if s.owner == to {
		return
	}
	if thread != s.changedBy && i.mount.Within(s.changedAt, Transit) {
		thread = 0
	}
	s.owner, s.changedAt, s.changedBy = to, i.mount.Now(), thread
}

// ChangeMayOvertake reports whether a thread's request may have been checked before a chown or chmod on this
// node. Nothing shows any more whether the owner that it was checked against was up to date.
func (i *Inode) ChangeMayOvertake(thread uint32) bool {
	s := &i.kernel.shown
	return i.mount.Within(s.changedAt, Transit) && (thread != s.changedBy || thread == 0)
}

// Shown returns the owner that the kernel was last given.
func (i *Inode) Shown() (owner Owner, known bool) {
	return i.kernel.shown.owner, i.kernel.shown.known
}

// ShownInDoubt reports whether the kernel may have checked a request against another owner than that.
func (i *Inode) ShownInDoubt() bool {
	return !i.kernel.shown.known || i.mount.Now() < i.kernel.shown.doubtUntil
}

// MayHoldOther reports whether the kernel may check against another owner than this one, and not ask first.
func (i *Inode) MayHoldOther(owner Owner) bool {
	s := &i.kernel.shown
	return i.mount.Now() < s.heldUntil && (s.owner != owner || i.ShownInDoubt())
}

// WouldMiss reports whether the kernel may go on with another owner than this one, if that is the answer to a request from then.
func (i *Inode) WouldMiss(owner Owner, asked Time) bool {
	s := &i.kernel.shown
	return s.toldAt > asked && (s.owner != owner || i.ShownInDoubt())
}

// ShownUnheeded reports whether the kernel may have ignored every reply since the owner changed, as it
// does one that a write overtakes. Asking it to check again would then be of no use.
func (i *Inode) ShownUnheeded() bool { return i.kernel.shown.replaced }

// ShownLately reports whether a request may yet arrive that was checked against what the kernel was given.
func (i *Inode) ShownLately() bool { return i.mount.Within(i.kernel.shown.heldUntil, Transit) }

// Withdrawing comes before the kernel is told to drop the attributes.
func (i *Inode) Withdrawing() {
	s, now := &i.kernel.shown, i.mount.Now()
	s.toldAt = now
	s.whole, s.heldUntil, s.doubtUntil = false, min(s.heldUntil, now), min(s.doubtUntil, now+Time(Transit))
}

// Listing notes that the kernel reads this directory, and so takes its access time for outdated.
func (i *Inode) Listing() { i.kernel.shown.whole = false }

// HeldWhole reports whether the kernel could answer a stat by itself. If it asks all the same,
// it has most likely refused somebody, and is about to check again.
func (i *Inode) HeldWhole() bool {
	return i.kernel.shown.whole && i.mount.Now() < i.kernel.shown.heldUntil
}
