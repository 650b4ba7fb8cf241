// Package bench counts round trips, as tests, and measures speed and memory, under the
// build tag "bench". docs/performance.md has the method and the results.
package bench

import (
	"archive/tar"
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	treeFiles         = 500
	filesPerDirectory = 50
	// user runs the workloads.
	user = 1000
)

// writeTree writes a tar of 500 files of 0.5 to 8 KiB in 12 directories, and returns its path.
func writeTree(t *testing.T) string {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	add := func(kind byte, name string, mode int64, data []byte) {
		lab.Check(t, w.WriteHeader(&tar.Header{
			Typeflag: kind, Name: name, Mode: mode, Size: int64(len(data)), ModTime: time.Unix(1_700_000_000, 0),
		}))
		_, err := w.Write(data)
		lab.Check(t, err)
	}
	add(tar.TypeDir, "tree/", 0o755, nil)
	add(tar.TypeDir, "tree/d0/", 0o755, nil)
	sizes := rand.New(rand.NewPCG(1, 1))
	for i := range treeFiles {
		directory := fmt.Sprintf("tree/d0/d%d/", i/filesPerDirectory)
		if i%filesPerDirectory == 0 {
			add(tar.TypeDir, directory, 0o755, nil)
		}
		add(tar.TypeReg, fmt.Sprint(directory, "f", i), 0o644, lab.Data(byte(i), 512+sizes.IntN(8192-512)))
	}
	lab.Check(t, w.Close())
	path := filepath.Join(lab.TempDir(t), "tree.tar")
	lab.Check(t, os.WriteFile(path, archive.Bytes(), 0o644))
	return path
}

// treeSteps run in this order, in the mount, with the tar as $1.
var treeSteps = []struct {
	name, script string
	cold         bool // on a fresh mount
}{
	{name: "untar", script: `tar -xf "$1" --no-same-owner`},
	{name: "cold ls -lR", script: `[ "$(ls -lR tree | grep -c '^-')" = 500 ]`, cold: true},
	{name: "re-stat", script: `[ "$(find tree -printf '%s\n' | wc -l)" = 512 ]`},
	{name: "rm -rf", script: `rm -rf tree`},
}
