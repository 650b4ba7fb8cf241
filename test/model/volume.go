package model

import (
	"fmt"
	"path"
	"strings"
)

// Nodes is the size of a Cluster.
const Nodes = 3

// The groups that are applied as an fsGroup. Each has some of the users.
var fsGroups = []uint32{3001, 3002, 3003}

// sharedGroup has two of the users.
const sharedGroup = 2001

// Users holds all who make calls, with root first.
var Users = []User{
	{},
	{1001, 1001, []uint32{sharedGroup, 3001, 3002}},
	{1002, 1002, []uint32{sharedGroup, 3001, 3003}},
	{1003, 1003, []uint32{3001}},
}

// Outside is a directory that was put on the server directly. Like the volume's root, it belongs
// to the server identity and has mode 0777.
const Outside = "outside"

// Planted is a file in Outside, whose content is its path.
type Planted struct {
	Path string
	// Owner is the one on the server, where zero stands for the server identity.
	Owner
}

// PlantedFiles returns the files that a volume must hold before it is first mounted.
func PlantedFiles() (files []Planted) {
	for i := range 10 {
		owner := Owner{Mode: 0o644}
		if i%3 == 2 {
			// The server identity cannot move this one's ctime, and needs its real mode to open it.
			owner = Owner{1002, sharedGroup, 0o666}
		}
		files = append(files, Planted{fmt.Sprint(Outside, "/p", i), owner})
	}
	return files
}

// isDirName reports whether a path is one of those that only directories have. Their parents never
// change, which lets the checker settle them before the names of files.
func isDirName(p string) bool {
	name := path.Base(p)
	return strings.HasPrefix(name, "dir") || name == sticky || name == shared
}

// Directories that stay for a whole run.
const (
	sticky = "sticky"
	shared = "shared" // has the setgid bit
)
