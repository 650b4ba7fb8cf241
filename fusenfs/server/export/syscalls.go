package export

import (
	"strconv"

	"golang.org/x/sys/unix"
)

func openBeneath(dirFD int, name string, flags int, mode uint32) (int, error) {
	return unix.Openat2(dirFD, name, &unix.OpenHow{
		Flags:   uint64(flags | unix.O_NOFOLLOW | unix.O_CLOEXEC),
		Mode:    uint64(mode),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
}

// procPath names the very inode that fd is open on, even if that is a symlink,
// for the calls that take no O_PATH descriptor.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func statx(fd int) (unix.Statx_t, error) { return statxAt(fd, "") }

// statxAt describes an entry of a directory or, with an empty name, what fd is open on.
func statxAt(fd int, name string) (stat unix.Statx_t, err error) {
	err = unix.Statx(fd, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	return stat, err
}

func nanoseconds(t unix.StatxTimestamp) uint64 { return uint64(t.Sec)*1e9 + uint64(t.Nsec) }
