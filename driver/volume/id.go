package volume

import (
	"net/url"
	"regexp"
	"strings"

	"fusenfs.io/csi/fusenfs/options"
)

// MaxID is the length in bytes of the longest volume or snapshot id.
const MaxID = 1024

// The formats are described in docs/formats/volumes.md.
const (
	volumeVersion   = "v1:"
	snapshotVersion = "s1:"
)

var (
	escaper    = strings.NewReplacer("%", "%25", "#", "%23")
	keyPattern = regexp.MustCompile(`^[a-z2-7]{16}$`)
	laterID    = regexp.MustCompile(`^[vs][0-9]+:.*#`)
	// csi-driver-nfs wrote SERVER/SHARE/SUBDIR before it took to "#".
	slashHandle = regexp.MustCompile(`^([^/]+)/(.*)/([^/]+)$`)
)

// ID returns the volume id.
func (v Volume) ID() string {
	key, onDelete := v.Key, string(v.OnDelete)
	if key == KeyOf(v.Dir) {
		key = ""
	}
	if v.OnDelete == Delete {
		onDelete = ""
	}
	return volumeVersion + join(v.Source.Server, v.Source.Path, v.Dir, key, onDelete, v.Options.ConnectionOptions())
}

// SnapshotID returns the id of a snapshot from SnapshotOn.
func (v Volume) SnapshotID() string {
	return snapshotVersion + join(v.Source.Server, v.Source.Path, v.Key, v.Options.ConnectionOptions())
}

func join(fields ...string) string {
	for i, field := range fields {
		fields[i] = escaper.Replace(field)
	}
	return strings.TrimRight(strings.Join(fields, "#"), "#")
}

// ParseID reads one of this driver's volume ids, or a handle of csi-driver-nfs.
// Any other text fails with ErrNotFound.
func ParseID(id string) (Volume, error) {
	rest, ours := strings.CutPrefix(id, volumeVersion)
	if !ours {
		return parseHandle(id)
	}
	fields, err := split(id, rest, 6)
	if err != nil {
		return Volume{}, err
	}
	v := Volume{Key: fields[3]}
	if v.Share, err = parseShare(fields[0], fields[1], fields[5]); err != nil {
		return v, badID(id, err)
	}
	if v.Dir, err = CleanDir(fields[2]); err != nil {
		return v, badID(id, err)
	}
	if v.OnDelete, err = ParseOnDelete(fields[4]); err != nil {
		return v, badID(id, err)
	}
	if v.Key == "" {
		v.Key = KeyOf(v.Dir)
	}
	if v.Dir == "" || !keyPattern.MatchString(v.Key) {
		return v, ErrInvalid.Errorf("id %.200q names no directory below the share, or its key is damaged", id)
	}
	return v, nil
}

// ParseSnapshotID reads a snapshot id. Text that is none fails with ErrNotFound.
func ParseSnapshotID(id string) (Volume, error) {
	rest, ours := strings.CutPrefix(id, snapshotVersion)
	if !ours {
		return Volume{}, unknownID(id)
	}
	fields, err := split(id, rest, 4)
	if err != nil {
		return Volume{}, err
	}
	share, err := parseShare(fields[0], fields[1], fields[3])
	if err != nil {
		return Volume{}, badID(id, err)
	}
	if !keyPattern.MatchString(fields[2]) {
		return Volume{}, ErrInvalid.Errorf("id %.200q has a damaged key", id)
	}
	return SnapshotOn(share, fields[2]), nil
}

// IsNFSHandle reports whether id has the form of a csi-driver-nfs handle, whatever its fields say.
func IsNFSHandle(id string) bool {
	return !laterID.MatchString(id) && (strings.Count(id, "#") >= 2 || slashHandle.MatchString(id))
}

func parseHandle(id string) (Volume, error) {
	if !IsNFSHandle(id) {
		return Volume{}, unknownID(id)
	}
	fields := strings.Split(id, "#")
	if len(fields) < 3 {
		fields = slashHandle.FindStringSubmatch(id)[1:]
	}
	// Its own examples of static volumes say SERVER/SHARE#SUBDIR#.
	server, top, _ := strings.Cut(fields[0], "/")
	share, err := parseShare(server, "/"+top+"/"+fields[1], "")
	if err != nil {
		return Volume{}, badID(id, err)
	}
	share.Options.Ownership = options.Native
	dir, err := CleanDir(fields[2])
	if err != nil {
		return Volume{}, badID(id, err)
	}
	return Volume{Share: share, Dir: dir, OnDelete: Retain}, nil
}

// split returns count fields, of which the last may be missing.
func split(id, rest string, count int) ([]string, error) {
	escaped := strings.Split(rest, "#")
	if len(id) > MaxID || len(escaped) > count {
		return nil, ErrInvalid.Errorf("id %.200q has more than %d bytes or %d fields", id, MaxID, count)
	}
	fields := make([]string, count)
	for i, field := range escaped {
		var err error
		if fields[i], err = url.PathUnescape(field); err != nil {
			return nil, badID(id, err)
		}
	}
	return fields, nil
}

func parseShare(server, share, list string) (Share, error) {
	source, err := options.NewSource(server, share)
	if err != nil {
		return Share{}, err
	}
	mount, err := options.Parse(list)
	return Share{Source: source, Options: mount}, err
}

func badID(id string, cause error) error { return ErrInvalid.Errorf("id %.200q: %w", id, cause) }

func unknownID(id string) error {
	if laterID.MatchString(id) && id[1:3] != "1:" {
		return ErrInvalid.Errorf("id %.200q was made by a later release of fusenfs: upgrade this one", id)
	}
	return ErrNotFound.Errorf("id %.200q is not one that this driver made, and does not say where its directory is", id)
}
