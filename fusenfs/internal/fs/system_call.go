package fs

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// systemCall is what a request is part of. No request says so, and a few need different answers by it.
type systemCall struct {
	kind callKind
	// registers has its arguments. They are the same in the kernel's second try, so other ones show that the call has ended.
	registers string
	// trustsCache says that the kernel would take every name of its path from the cache.
	trustsCache bool
	// trustsDirectories says that it would take from there every name that leads to a directory.
	trustsDirectories bool
}

type callKind int

const (
	unseenCall callKind = iota // the caller is outside our pid namespace, or we may not trace it
	openCall
	truncateCall
	renameCall
	removeCall
	chownCall
	otherCall // or one of a 32-bit program, or an io_uring's
)

// systemCallOf looks in /proc for the call that a thread is waiting in.
func systemCallOf(thread uint32) systemCall {
	// A thread that has sent a request may not have gone to sleep yet, and shows nothing until then.
	for pause := 20 * time.Microsecond; thread != 0 && pause < 100*time.Millisecond; pause *= 2 {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", thread))
		first, registers, _ := strings.Cut(string(line), " ")
		if number, err := strconv.Atoi(first); err == nil {
			kind, arguments := callNumbered(number), strings.Fields(registers)
			trusts := trustsCache(number, arguments)
			return systemCall{kind, registers, trusts, trusts || kind == removeCall || kind == chownCall || opensWithout(unix.O_EXCL, number, arguments)}
		}
		if !strings.HasPrefix(first, "running") {
			break
		}
		time.Sleep(pause)
	}
	return systemCall{}
}

func callNumbered(number int) callKind {
	// Later architectures lack these calls, so package unix does not name them everywhere.
	const amd64Rmdir, amd64Unlink, amd64Chown, amd64Lchown = 84, 87, 92, 94
	const amd64Open, amd64Rename, amd64Creat, amd64Renameat, arm64Renameat = 2, 82, 85, 264, 38
	amd64, arm64 := runtime.GOARCH == "amd64", runtime.GOARCH == "arm64"
	switch {
	case number == unix.SYS_OPENAT, number == unix.SYS_OPENAT2, amd64 && (number == amd64Open || number == amd64Creat):
		return openCall
	case number == unix.SYS_TRUNCATE:
		return truncateCall
	case number == unix.SYS_RENAMEAT2, amd64 && (number == amd64Rename || number == amd64Renameat), arm64 && number == arm64Renameat:
		return renameCall
	case number == unix.SYS_UNLINKAT, amd64 && (number == amd64Unlink || number == amd64Rmdir):
		return removeCall
	case number == unix.SYS_FCHOWNAT, amd64 && (number == amd64Chown || number == amd64Lchown):
		return chownCall
	}
	return otherCall
}

// trustsCache knows the calls that only look at a file, and the opens that make none.
func trustsCache(number int, arguments []string) bool {
	const amd64Stat, amd64Lstat, amd64Access, amd64Readlink, amd64Fstatat, arm64Fstatat = 4, 6, 21, 89, 262, 79
	amd64, arm64 := runtime.GOARCH == "amd64", runtime.GOARCH == "arm64"
	return opensWithout(unix.O_CREAT, number, arguments) ||
		slices.Contains([]int{unix.SYS_STATX, unix.SYS_FACCESSAT, unix.SYS_FACCESSAT2, unix.SYS_READLINKAT}, number) ||
		amd64 && slices.Contains([]int{amd64Stat, amd64Lstat, amd64Access, amd64Readlink, amd64Fstatat}, number) ||
		arm64 && number == arm64Fstatat
}

// opensWithout reports whether a call is an open whose flags can be seen, and lack this one.
func opensWithout(flag uint64, number int, arguments []string) bool {
	const amd64Open = 2
	flagsAt := len(arguments)
	switch {
	case number == unix.SYS_OPENAT:
		flagsAt = 2
	case runtime.GOARCH == "amd64" && number == amd64Open:
		flagsAt = 1
	}
	if flagsAt >= len(arguments) {
		return false
	}
	flags, err := strconv.ParseUint(arguments[flagsAt], 0, 64)
	return err == nil && flags&flag == 0
}
