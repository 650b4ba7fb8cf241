package coherence

import "time"

// listingPause is how long after a listing of extended attributes the program is expected to list more.
const listingPause = time.Second

// xattrList is the names of a file's extended attributes. Their values are never kept.
type xattrList struct {
	names []string
	sent  Time
	// If settled, any later change of the names moves the change attribute from this value.
	change  uint64
	settled bool
}

// Xattrs returns the names of the extended attributes, if they are as fresh as attributes must be.
func (i *Inode) Xattrs() (names []string, known bool) {
	switch list := i.xattrs; {
	case list == nil:
		return nil, false
	case list.settled && list.change == i.attr.Change && i.Fresh():
		return list.names, true
	default:
		return list.names, list.sent > i.foreignChangeAt && i.mount.Within(list.sent, i.Lifetime())
	}
}

// LearnXattrs takes in the names that a call found. If it also brought attributes, those are learnt first.
func (i *Inode) LearnXattrs(names []string, sent Time) {
	if !i.ChangedSince(sent) && (i.xattrs == nil || i.xattrs.sent < sent) {
		i.xattrs = &xattrList{names, sent, i.attr.Change, i.Settled(sent, i.Tick())}
	}
}

// Made notes that we made the file with a call sent then, so that it began with no extended attributes.
func (i *Inode) Made(sent Time) { i.xattrs = &xattrList{sent: sent} }

// ForgetXattrs follows a listing that is not kept, so that no earlier one answers after it.
func (i *Inode) ForgetXattrs() { i.xattrs = nil }

// XattrsChanged is Changed for a call that set or removed one, or that may have.
func (i *Inode) XattrsChanged() {
	i.ForgetXattrs()
	i.Changed()
}

// ListingXattrs notes that a program has asked for a file's names.
func (m *Mount) ListingXattrs() { m.xattrsListedAt.Store(int64(m.Now())) }

// WantsXattrs reports whether an open should bring the names along, since cp -a and its like ask for each file's.
func (i *Inode) WantsXattrs() bool {
	_, known := i.Xattrs()
	return !known && i.mount.Within(Time(i.mount.xattrsListedAt.Load()), listingPause)
}
