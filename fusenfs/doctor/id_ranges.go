package doctor

import (
	"math"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
)

// usualIDs covers the users of ordinary images, up to nobody.
const usualIDs = 65535

func (m machine) checkIDRanges(uid int) Finding {
	users, groups := m.mapped("proc/self/uid_map"), m.mapped("proc/self/gid_map")
	name := "USER"
	switch {
	case users < math.MaxUint32:
	case uid == 0:
		return skipped("real root has every id")
	default:
		name = strconv.Itoa(uid)
		if account, err := user.LookupId(name); err == nil {
			name = account.Username
		}
		users, groups = 1+m.subordinate("etc/subuid", name, uid), 1+m.subordinate("etc/subgid", name, uid)
		if _, err := exec.LookPath("newuidmap"); err != nil {
			return fault("newuidmap is missing, so a user namespace can have only one id").
				fix("install the package uidmap (Debian, Ubuntu) or shadow-utils (Fedora)")
		}
	}
	verdict := Warning
	switch {
	case min(users, groups) >= usualIDs:
		return ok("%d users and %d groups", users, groups)
	case min(users, groups) <= 1:
		verdict = Fault
	}
	return found(verdict, "only %d user and %d group ids can be used; a chown to any other fails with EINVAL", users, groups).
		fix("as the host's root, run 'usermod --add-subuids RANGE --add-subgids RANGE %s' with 65536 free ids, "+
			"such as 100000-165535, then make the namespace again", name)
}

// mapped counts the ids in a uid_map or gid_map.
func (m machine) mapped(file string) (total uint64) {
	for line := range strings.Lines(m.read(file)) {
		total += countIn(strings.Fields(line))
	}
	return total
}

// subordinate counts the ids that a subuid or subgid file gives to a user.
func (m machine) subordinate(file, name string, uid int) (total uint64) {
	for line := range strings.Lines(m.read(file)) {
		fields := strings.Split(strings.TrimSpace(line), ":")
		if fields[0] == name || fields[0] == strconv.Itoa(uid) {
			total += countIn(fields)
		}
	}
	return total
}

func countIn(fields []string) uint64 {
	if len(fields) != 3 {
		return 0
	}
	count, _ := strconv.ParseUint(fields[2], 10, 64)
	return count
}
