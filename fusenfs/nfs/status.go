package nfs

import (
	"errors"
	"fmt"
	"syscall"

	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Status is a server's refusal, numbered as in NFSv4, which extends NFSv3's numbers.
// Test for one with errors.Is.
type Status uint32

// The refusals that reach callers of a Client.
const (
	ErrPerm        Status = 1
	ErrNoEnt       Status = 2
	ErrIO          Status = 5
	ErrNXIO        Status = 6
	ErrAccess      Status = 13
	ErrExist       Status = 17
	ErrXDev        Status = 18
	ErrNoDev       Status = 19
	ErrNotDir      Status = 20
	ErrIsDir       Status = 21
	ErrInval       Status = 22
	ErrFBig        Status = 27
	ErrNoSpc       Status = 28
	ErrROFS        Status = 30
	ErrMLink       Status = 31
	ErrNameTooLong Status = 63
	ErrNotEmpty    Status = 66
	ErrDQuot       Status = 69
	ErrStale       Status = 70 // also for a bad or expired handle
	ErrBadCookie   Status = 10003
	ErrNotSupp     Status = 10004
	ErrServerFault Status = 10006
	ErrBadType     Status = 10007
	ErrDenied      Status = 10010
	ErrLocked      Status = 10012
	ErrShareDenied Status = 10015
	ErrWrongSec    Status = 10016
	ErrSymlink     Status = 10029
	ErrAttrNotSupp Status = 10032
	ErrOpenMode    Status = 10038
	ErrBadOwner    Status = 10039
	ErrBadChar     Status = 10040
	ErrBadName     Status = 10041
	ErrDeadlock    Status = 10045
	ErrFileOpen    Status = 10046
	ErrWrongType   Status = 10083
	ErrNoXattr     Status = 10095
	ErrXattrTooBig Status = 10096
)

// Failures that are not a server's answer.
var (
	ErrTimeout  = rpc.ErrTimeout
	ErrLockLost = errors.New("the server dropped a lock on this file")
	ErrNoLocks  = errors.New("the server offers no safe locks")
)

var statuses = map[Status]struct {
	name  string
	errno syscall.Errno
}{
	ErrPerm:        {"PERM", syscall.EPERM},
	ErrNoEnt:       {"NOENT", syscall.ENOENT},
	ErrIO:          {"IO", syscall.EIO},
	ErrNXIO:        {"NXIO", syscall.ENXIO},
	ErrAccess:      {"ACCESS", syscall.EACCES},
	ErrExist:       {"EXIST", syscall.EEXIST},
	ErrXDev:        {"XDEV", syscall.EXDEV},
	ErrNoDev:       {"NODEV", syscall.ENODEV},
	ErrNotDir:      {"NOTDIR", syscall.ENOTDIR},
	ErrIsDir:       {"ISDIR", syscall.EISDIR},
	ErrInval:       {"INVAL", syscall.EINVAL},
	ErrFBig:        {"FBIG", syscall.EFBIG},
	ErrNoSpc:       {"NOSPC", syscall.ENOSPC},
	ErrROFS:        {"ROFS", syscall.EROFS},
	ErrMLink:       {"MLINK", syscall.EMLINK},
	ErrNameTooLong: {"NAMETOOLONG", syscall.ENAMETOOLONG},
	ErrNotEmpty:    {"NOTEMPTY", syscall.ENOTEMPTY},
	ErrDQuot:       {"DQUOT", syscall.EDQUOT},
	ErrStale:       {"STALE", syscall.ESTALE},
	ErrBadCookie:   {"BAD_COOKIE", syscall.EIO},
	ErrNotSupp:     {"NOTSUPP", syscall.EOPNOTSUPP},
	ErrServerFault: {"SERVERFAULT", syscall.EIO},
	ErrBadType:     {"BADTYPE", syscall.EPERM},
	ErrDenied:      {"DENIED", syscall.EAGAIN},
	ErrLocked:      {"LOCKED", syscall.EAGAIN},
	ErrShareDenied: {"SHARE_DENIED", syscall.EACCES},
	ErrWrongSec:    {"WRONGSEC", syscall.EPERM},
	ErrSymlink:     {"SYMLINK", syscall.ELOOP},
	ErrAttrNotSupp: {"ATTRNOTSUPP", syscall.EOPNOTSUPP},
	ErrOpenMode:    {"OPENMODE", syscall.EBADF},
	ErrBadOwner:    {"BADOWNER", syscall.EPERM},
	ErrBadChar:     {"BADCHAR", syscall.EINVAL},
	ErrBadName:     {"BADNAME", syscall.EINVAL},
	ErrDeadlock:    {"DEADLOCK", syscall.EDEADLK},
	ErrFileOpen:    {"FILE_OPEN", syscall.EBUSY},
	ErrWrongType:   {"WRONG_TYPE", syscall.EINVAL},
	ErrNoXattr:     {"NOXATTR", syscall.ENODATA},
	ErrXattrTooBig: {"XATTR2BIG", syscall.E2BIG},
}

func (s Status) Error() string {
	if known, ok := statuses[s]; ok {
		return fmt.Sprintf("the server answered %s (%v)", known.name, known.errno)
	}
	return fmt.Sprintf("the server answered with NFS status %d", uint32(s))
}

// NeedRegular returns the refusal that RFC 8881 prescribes for data calls on other types.
func (t FileType) NeedRegular() error {
	if t == Directory {
		return ErrIsDir
	}
	return t.need(Regular, ErrWrongType)
}

// NeedDir returns the refusal that RFC 8881 prescribes for a lookup in other types.
func (t FileType) NeedDir() error { return t.need(Directory, ErrNotDir) }

func (t FileType) need(want FileType, otherwise Status) error {
	switch t {
	case want:
		return nil
	case Symlink:
		return ErrSymlink
	}
	return otherwise
}

// Errno is the one place where a failure becomes what a program sees.
// Only a bare errno passes through: one inside a network error is not the caller's.
func Errno(err error) syscall.Errno {
	if errno, ok := err.(syscall.Errno); ok { //nolint:errorlint // see above
		return errno
	}
	if first, ok := errors.AsType[*FirstError](err); ok {
		err = first.Err
	}
	var status Status
	switch {
	case err == nil:
		return 0
	case errors.Is(err, interrupt.Err):
		return syscall.EINTR
	case errors.Is(err, ErrNoLocks):
		return syscall.ENOLCK
	case errors.As(err, &status) && statuses[status].errno != 0:
		return statuses[status].errno
	}
	return syscall.EIO
}
