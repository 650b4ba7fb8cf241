package options

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// maxIDRanges is the kernel's limit for the map of a user namespace.
const maxIDRanges = 340

// IDRange maps Count ids, from Inside in the cluster, to ids from Outside on the server.
type IDRange struct {
	Inside, Outside, Count uint32
}

// IDMap translates ids between the cluster and the server. An empty one changes nothing.
type IDMap []IDRange

// ToServer returns the server's id for an id in the cluster.
func (m IDMap) ToServer(id uint32) (uint32, bool) {
	for _, r := range m {
		if id >= r.Inside && id-r.Inside < r.Count {
			return id - r.Inside + r.Outside, true
		}
	}
	return id, len(m) == 0
}

// ToCluster returns the cluster's id for an id on the server.
func (m IDMap) ToCluster(id uint32) (uint32, bool) {
	for _, r := range m {
		if id >= r.Outside && id-r.Outside < r.Count {
			return id - r.Outside + r.Inside, true
		}
	}
	return id, len(m) == 0
}

func (r IDRange) String() string { return fmt.Sprintf("%d:%d:%d", r.Inside, r.Outside, r.Count) }

// String returns the map as uidMap and gidMap take it.
func (m IDMap) String() string {
	ranges := make([]string, len(m))
	for i, r := range m {
		ranges[i] = r.String()
	}
	return strings.Join(ranges, "+")
}

func parseIDMap(text string) (any, error) {
	if strings.Count(text, "+") >= maxIDRanges {
		return nil, fmt.Errorf("at most %d ranges are allowed", maxIDRanges)
	}
	var m IDMap
	for part := range strings.SplitSeq(text, "+") {
		r, err := parseIDRange(part)
		if err != nil {
			return nil, err
		}
		if slices.Contains(m, r) {
			continue
		}
		for _, other := range m {
			if other.overlaps(r) {
				return nil, fmt.Errorf("ranges %s and %s overlap", other, r)
			}
		}
		m = append(m, r)
	}
	slices.SortFunc(m, func(a, b IDRange) int { return cmp.Compare(a.Inside, b.Inside) })
	return m, nil
}

func parseIDRange(text string) (IDRange, error) {
	errForm := errors.New("write inside:outside:count, such as 0:100000:65536, and join several with +")
	fields := strings.Split(text, ":")
	if len(fields) != 3 {
		return IDRange{}, errForm
	}
	var n [3]uint64
	for i, field := range fields {
		var err error
		if n[i], err = strconv.ParseUint(strings.TrimSpace(field), 10, 32); err != nil {
			return IDRange{}, errForm
		}
	}
	r := IDRange{Inside: uint32(n[0]), Outside: uint32(n[1]), Count: uint32(n[2])}
	if r.Count == 0 || max(n[0], n[1])+n[2] > math.MaxUint32 {
		return IDRange{}, fmt.Errorf("range %s is empty or goes past the highest id, %d", r, maxID)
	}
	return r, nil
}

func (r IDRange) overlaps(other IDRange) bool {
	return r.Inside < other.Inside+other.Count && other.Inside < r.Inside+r.Count ||
		r.Outside < other.Outside+other.Count && other.Outside < r.Outside+r.Count
}
