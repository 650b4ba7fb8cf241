package ownership

import (
	"fmt"
	"os"
	"strings"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
)

// Nobody stands in for an id that cannot be shown or presented.
const Nobody = 65534

// Namespace knows which ids this process's user namespace maps. The kernel refuses to
// write or unlink a file whose owner or group is any other, whatever its mode.
type Namespace struct {
	uids, gids options.IDMap
}

// ReadNamespace reads this process's id maps.
func ReadNamespace() (n Namespace, err error) {
	if n.uids, err = readIDMap("/proc/self/uid_map"); err == nil {
		n.gids, err = readIDMap("/proc/self/gid_map")
	}
	return n, err
}

func readIDMap(path string) (options.IDMap, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("reading the ids of this user namespace: %w", err)
	}
	var ranges options.IDMap
	for line := range strings.Lines(string(text)) {
		var r options.IDRange
		if _, err := fmt.Sscan(line, &r.Inside, &r.Outside, &r.Count); err != nil {
			return nil, fmt.Errorf("reading %s: %w", path, err)
		}
		ranges = append(ranges, r)
	}
	return ranges, nil
}

// ShowUID returns uid, or a mapped substitute. Never store the result.
func (n Namespace) ShowUID(uid uint32) uint32 { return show(n.uids, uid) }

// ShowGID returns gid, or a mapped substitute. Never store the result.
func (n Namespace) ShowGID(gid uint32) uint32 { return show(n.gids, gid) }

func show(mapped options.IDMap, id uint32) uint32 {
	if _, ok := mapped.ToServer(id); ok && id != nfs.UnknownID {
		return id
	}
	if _, ok := mapped.ToServer(Nobody); ok {
		return Nobody
	}
	// The highest id is the least likely to be someone's.
	var highest uint32
	for _, r := range mapped {
		highest = max(highest, r.Inside+r.Count-1)
	}
	return highest
}
