// Package volume makes, copies and removes the directories behind volumes and snapshots.
// It speaks NFS itself, so it needs no mount and no privilege.
//
// A directory is built under a temporary name and renamed into place with its marker inside.
// To delete it, the marker is checked and the directory is renamed aside before it is emptied.
// Both temporary names derive from the volume's key, so a call that is repeated after a crash
// finds its own leftovers, and never touches a newer claim at the same path.
package volume

import (
	"crypto/sha256"
	"encoding/base32"
	"path"
	"strings"
	"unicode"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/options"
)

// Names on the server. None of them can be part of a subDir.
const (
	privateDir     = metadir.Name
	buildingPrefix = privateDir + "-building-"
	deletingPrefix = privateDir + "-deleting-"
	snapshotPrefix = privateDir + "-snapshot-"
)

const (
	archivePrefix = "archived-"
	maxName       = 255
)

// Share is an exported directory and the way to reach it.
type Share struct {
	Source  options.Source
	Options options.Mount
}

// OnDelete says what becomes of a deleted volume's directory.
type OnDelete string

// The values of the parameter onDelete.
const (
	Delete  OnDelete = "delete"
	Retain  OnDelete = "retain"
	Archive OnDelete = "archive"
)

// ParseOnDelete reads the parameter onDelete, which may be empty.
func ParseOnDelete(text string) (OnDelete, error) {
	switch policy := OnDelete(strings.ToLower(text)); policy {
	case "":
		return Delete, nil
	case Delete, Retain, Archive:
		return policy, nil
	}
	return "", ErrInvalid.Errorf("onDelete is %.80q: use delete, retain or archive", text)
}

// Volume says where the directory of a volume or a snapshot is.
type Volume struct {
	Share
	Dir      string // clean, and relative to the share; empty only if a static volume is the whole share
	Key      string // stands for the CSI name; empty for a volume that this driver did not provision
	OnDelete OnDelete
}

// KeyOf returns the key that stands for a CSI name.
func KeyOf(name string) string {
	sum := sha256.Sum256([]byte(name))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:10]))
}

// SnapshotOn returns the place of the snapshot with that key.
func SnapshotOn(share Share, key string) Volume {
	return Volume{Share: share, Dir: snapshotPrefix + key, Key: key, OnDelete: Delete}
}

// Directory returns the server and full path of the volume's directory.
func (v Volume) Directory() options.Source {
	return options.Source{Server: v.Source.Server, Path: path.Join(v.Source.Path, v.Dir)}
}

// place is the same for all volumes with one directory, whichever name of a moved server they have.
func (v Volume) place() string { return v.Directory().Current().String() }

// CleanDir checks a subDir and drops stray slashes and dots. The share itself comes out empty.
func CleanDir(subDir string) (string, error) {
	if strings.ContainsFunc(subDir, unicode.IsControl) {
		return "", ErrInvalid.Errorf("subDir %.200q has a control character", subDir)
	}
	var names []string
	for name := range strings.SplitSeq(subDir, "/") {
		switch {
		case name == "" || name == ".":
		case name == "..":
			return "", ErrInvalid.Errorf(`subDir %.200q has "..": name a directory below the share`, subDir)
		case len(name) > maxName:
			return "", ErrInvalid.Errorf("subDir %.200q has a name longer than %d bytes", subDir, maxName)
		case strings.HasPrefix(strings.ToLower(name), privateDir):
			return "", ErrInvalid.Errorf("subDir %.200q: names that begin with %s are reserved", subDir, privateDir)
		default:
			names = append(names, name)
		}
	}
	return strings.Join(names, "/"), nil
}
