package export

import (
	"errors"

	"golang.org/x/sys/unix"
)

// draftName is what a new file is called until it has all its attributes. A client that repeats a
// create after a crash knows its own file by those. The draft is in the file's own directory, to
// inherit that one's group, ACL and quota. One name is enough, since additions take turns.
// Clients never see it.
const draftName = StateName + ".new"

// publishDraft gives the draft its name. The caller holds f.entries, and has seen that the name is free.
func (f *File) publishDraft(name string) error {
	err := unix.Renameat2(f.fd, draftName, f.fd, name, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.EINVAL) {
		// The filesystem lacks the flag. Only a program on the server can have taken the name since.
		return unix.Renameat(f.fd, draftName, f.fd, name)
	}
	return err
}

// dropDraft removes a draft that has failed, or that an earlier process left, and says whether there
// was one. The caller holds f.entries, or Tree.names exclusively.
func (f *File) dropDraft() bool {
	err := unix.Unlinkat(f.fd, draftName, 0)
	if errors.Is(err, unix.EISDIR) {
		err = unix.Unlinkat(f.fd, draftName, unix.AT_REMOVEDIR)
	}
	if err == nil {
		f.changed()
	}
	return err == nil
}

// despiteDraft runs a call that needs f, if it is a directory, to be empty. f may be nil.
func (f *File) despiteDraft(call func() error) error {
	err := call()
	if f != nil && (errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST)) && f.dropDraft() {
		return call()
	}
	return err
}
