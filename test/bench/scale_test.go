//go:build bench

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

var memoryLine = regexp.MustCompile(`(?m)^(VmRSS|VmHWM):\s+(\d+) kB`)

// memoryMiB returns a process's resident memory, its shared state included, now and at its peak.
func memoryMiB(t *testing.T, d *lab.Daemon) (resident, peak float64) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.Pid()))
	lab.Check(t, err)
	sizes := map[string]float64{}
	for _, line := range memoryLine.FindAllStringSubmatch(string(status), -1) {
		sizes[line[1]], err = strconv.ParseFloat(line[2], 64)
		lab.Check(t, err)
	}
	return sizes["VmRSS"] / 1024, sizes["VmHWM"] / 1024
}

// fill makes a directory of empty files on a server's disk.
func fill(t *testing.T, directory string, files int) {
	t.Helper()
	lab.Check(t, os.MkdirAll(directory, 0o755))
	for i := range files {
		lab.Check(t, syscall.Mknod(filepath.Join(directory, "f"+strconv.Itoa(i)), syscall.S_IFREG|0o644, 0))
	}
}

// cpuSeconds returns the processor time that a process has used, in all its threads.
func cpuSeconds(t *testing.T, d *lab.Daemon) float64 {
	t.Helper()
	const schedulerClock = 2 // as in clock_getcpuclockid(3)
	var used unix.Timespec
	lab.Check(t, unix.ClockGettime(int32(^d.Pid()<<3|schedulerClock), &used))
	return time.Duration(used.Nano()).Seconds()
}

func TestMeasureDirectories(t *testing.T) {
	const few, many = 10_000, 100_000
	ganesha, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	scripts := []string{`mkdir directory; for ((i = 0; i < $1; i++)); do : >directory/f$i; done`, `ls -l directory`, `rm -rf directory`}
	type sample struct {
		files, step int
		cpu         bool
	}
	micros := map[sample][]float64{}
	for _, files := range []int{few, few, many, few, few} {
		m := ns.Mount(t, ganesha.Source(lab.RootSquash), "vers=4.1")
		for step, script := range scripts {
			if step == 1 {
				m.Remount()
			}
			before := cpuSeconds(t, m.Plugin)
			took := timed(t, m.As(user, user), script, strconv.Itoa(files))
			for s, spent := range map[sample]float64{{files, step, false}: took, {files, step, true}: cpuSeconds(t, m.Plugin) - before} {
				micros[s] = append(micros[s], spent*1e6/float64(files))
			}
		}
		m.Unmount()
	}

	var out table
	out.head("µs for each entry (of the plugin's processor time)", "create", "cold ls -l", "rm -rf")
	for _, files := range []int{few, many} {
		var figures []string
		for step := range scripts {
			figures = append(figures, fmt.Sprintf("%s (%s)", figure(median(micros[sample{files, step, false}])), figure(median(micros[sample{files, step, true}]))))
		}
		out.row(fmt.Sprint(files, " entries"), figures...)
	}
	publish(t, "directories.md", out.String())
}

func TestMeasureWalk(t *testing.T) {
	ganesha := lab.StartGanesha(t, lab.GaneshaConfig{DiskSize: 24 << 30})
	for i := range 1000 {
		fill(t, ganesha.Path(lab.NoSquash, "d"+strconv.Itoa(i)), 1000)
	}
	m := lab.NewNamespace(t).MountHeld(t, ganesha.Source(lab.NoSquash), "vers=4.1")
	took := timed(t, m.User, `[ "$(find . -type f -printf '%s\n' | wc -l)" = 1000000 ]`)
	walked, peak := memoryMiB(t, m.Plugin)
	m.Sh(t, `mount --options-mode ignore -i -o remount,nosuid,nodev "$1"`, m.Dir) // drops the kernel's unused names
	time.Sleep(15 * time.Second)
	forgotten, _ := memoryMiB(t, m.Plugin)

	var out table
	out.head("walking 1,000,000 files", "time, s", "peak, MiB", "after, MiB", "once the kernel forgets them, MiB")
	out.row(v41, figure(took), figure(peak), figure(walked), figure(forgotten))
	publish(t, "walk.md", out.String())
}
