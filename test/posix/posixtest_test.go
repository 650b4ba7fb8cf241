package posix_test

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"

	"fusenfs.io/csi/test/lab"
)

// insideVariable is set when the test runs again as a child, with the mount as its directory.
const insideVariable = "POSIXTEST_INSIDE"

// exceptions gives each result other than PASS. docs/testing.md has the reasons.
func exceptions(s server) map[string]string {
	results := map[string]string{
		// It wants a process's lock to conflict with that same process's, so it fails on ext4 too.
		"FcntlFlockLocksFile": "FAIL",
		"FallocateKeepSize":   "FAIL", // no version of NFS can allocate past the end
		"XAttrLarge":          "SKIP", // more than ext4 holds
	}
	if !s.sparse {
		results["Fallocate"] = "FAIL"
	}
	if !s.setsSymlinkTimes() {
		results["SetattrSymlink"] = "FAIL"
	}
	if !s.xattrs {
		results["XAttr"] = "SKIP"
	}
	return results
}

func TestPosixtest(t *testing.T) {
	if os.Getenv(insideVariable) != "" {
		runPosixtest(t)
		return
	}
	onEachServer(t, func(t *testing.T, v volume) {
		cmd := v.mount().TestCommand("^TestPosixtest$")
		cmd.Env = append(cmd.Env, insideVariable+"=1")
		out, _ := cmd.CombinedOutput() // each result is judged below
		for name := range posixtest.All {
			got := "no result"
			if match := regexp.MustCompile(`--- (\w+): TestPosixtest/` + name + ` `).FindSubmatch(out); match != nil {
				got = string(match[1])
			}
			if want := cmp.Or(exceptions(v.server)[name], "PASS"); got != want {
				said := regexp.MustCompile(`RUN +TestPosixtest/` + name + `\n( .*\n){0,5}`).Find(out)
				t.Errorf("%s: %s, want %s\n%s", name, got, want, said)
			}
		}
	})
}

func runPosixtest(t *testing.T) {
	for name, test := range posixtest.All {
		t.Run(name, func(t *testing.T) {
			dir, err := filepath.Abs(name)
			lab.Check(t, err)
			lab.Check(t, os.Mkdir(dir, 0o755))
			test(t, dir)
		})
	}
}
