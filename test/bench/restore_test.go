//go:build bench

package bench

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

const filesInADirectory = 1000

// ownedVolume makes files on the server's disk, and gives each directory's an owner by an import.
func ownedVolume(t *testing.T, g *lab.Ganesha, files int) {
	t.Helper()
	list, err := os.Create(filepath.Join(lab.TempDir(t), "list"))
	lab.Check(t, err)
	defer list.Close()
	lines := bufio.NewWriter(list)
	fmt.Fprintln(lines, "fusenfs owners 1\nd 1 1 0755 \".\"")
	for d := range files / filesInADirectory {
		fill(t, g.Path(lab.NoSquash, "volume", fmt.Sprint("d", d)), filesInADirectory)
		fmt.Fprintf(lines, "d %d 1 0755 \"d%d\"\n", 1000+d, d)
		for f := range filesInADirectory {
			fmt.Fprintf(lines, "f %d %d 0644 \"d%d/f%d\"\n", 1000+d, 1000+f, d, f)
		}
	}
	fmt.Fprintln(lines, "end")
	lab.Check(t, lines.Flush())
	lab.Run(t, "sh", "-c", `"$0" owners import "$1" < "$2"`, lab.Binary(t), g.Source(lab.NoSquash+"/volume"), list.Name())
}

func TestMeasureRestore(t *testing.T) {
	var out table
	out.head("first mount after cp -a", "time, s", "the plugin's processor time, s", "its µs for each file", "the server's, s", "peak, MiB")
	for _, files := range []int{100_000, 1_000_000} {
		t.Run(fmt.Sprint(files), func(t *testing.T) {
			g, ns := lab.StartGanesha(t, lab.GaneshaConfig{DiskSize: 48 << 30, Graceless: true}), lab.NewNamespace(t)
			ownedVolume(t, g, files)
			g.Kill() // so that it has nothing cached
			lab.Run(t, "cp", "-a", g.Path(lab.NoSquash, "volume"), g.Path(lab.NoSquash, "copy"))
			g.Start()

			dir, began, serverBefore := lab.TempDir(t), time.Now(), cpuSeconds(t, g.Daemon)
			// This may take longer than the lab waits for a mount.
			plugin := ns.StartFusenfs(t, "mount", "-o", "vers=4.1", g.Source(lab.NoSquash+"/copy"), dir)
			for !ns.Mounted(dir) {
				if plugin.ExitsWithin(20 * time.Millisecond) {
					t.Fatal("the mount failed")
				}
			}
			took := time.Since(began).Seconds()
			_, peak := memoryMiB(t, plugin)
			used, server := cpuSeconds(t, plugin), cpuSeconds(t, g.Daemon)-serverBefore
			out.row(fmt.Sprint(files, " files"), figure(took), figure(used), figure(used*1e6/float64(files)), figure(server), figure(peak))

			if log := plugin.Log(); !strings.Contains(log, "restoring the volume's owners") {
				t.Errorf("the mount restored nothing: %s", log)
			}
			ns.In(dir).Expect(t, `find . -type f -printf '%p %U %G\n' | awk -F'[ /]' '$2 == "d" $4 - 1000 && $3 == "f" $5 - 1000' | wc -l`, fmt.Sprint(files))
		})
	}
	publish(t, "restore.md", out.String())
}
