package coherence

import "time"

// listingPause is how long after a listing of extended attributes the program is expected to list more.
const listingPause = time.Second

// xattrList is the names of a file's extended attributes. Their values are never kept.
type xattrList struct {
	names []string
	known bool
	asOf  Time // when they were asked for, or forgotten
}

// Xattrs returns the names of the extended attributes, if they were asked for since ForgetXattrs.
func (i *Inode) Xattrs() (names []string, known bool) { return i.xattrs.names, i.xattrs.known }

// LearnXattrs takes in the names that a call found. If it also brought attributes, those are learnt first.
func (i *Inode) LearnXattrs(names []string, sent Time) {
	if sent > i.xattrs.asOf {
		i.xattrs = xattrList{names, true, sent}
	}
}

// ForgetXattrs also voids the listings that are on their way. It comes before every open, and after a lock.
func (i *Inode) ForgetXattrs() { i.xattrs = xattrList{asOf: i.mount.Now()} }

// XattrsChanged is Changed for a call that set or removed one, or that may have.
func (i *Inode) XattrsChanged() {
	i.ForgetXattrs()
	i.Changed()
}

// ListingXattrs notes that a program has asked for a file's names.
func (m *Mount) ListingXattrs() { m.xattrsListedAt.Store(int64(m.Now())) }

// WantsXattrs reports whether an open should bring the names along, since cp -a and its like ask for each file's.
func (m *Mount) WantsXattrs() bool { return m.Within(Time(m.xattrsListedAt.Load()), listingPause) }
