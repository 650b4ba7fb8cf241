package server_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// Each run has a mount namespace of its own, where "ann" exists and has a subordinate range.
const demoScript = `
cd "$1"
mount -t tmpfs -o mode=755 tmpfs etc
printf 'root:x:0:0::/:/bin/sh\nann:x:4300:4300::/:/bin/sh\n' >etc/passwd
printf 'bob:100000:65536\nann:165536:65536\n' | tee etc/subuid >etc/subgid
for file in passwd subuid subgid; do mount --bind "etc/$file" "/etc/$file"; done
eval "$2"
shift 2
TMPDIR=$PWD/tmp exec "$@"`

func TestDemo(t *testing.T) {
	t.Parallel()
	lab.Require(t, "newuidmap", "setpriv")
	demo := filepath.Join(lab.TempDir(t), "demo")
	lab.Run(t, "go", "build", "-C", lab.Repository(t), "-o", demo, "./test/demo")
	ganesha := lab.StartGanesha(t, lab.GaneshaConfig{})
	ann := []string{"setpriv", "--reuid=4300", "--regid=4300", "--clear-groups"}
	const (
		closeFUSE = `mknod -m 600 etc/fuse c 10 229; mount --bind etc/fuse /dev/fuse`
		story     = `(?s).*create +hello.txt belongs to 1234:1234\n.*remount.*stat +hello.txt belongs to 5678:5678\nclean up`
	)
	for _, c := range []struct {
		name, prepare string
		as, flags     []string
		want          string
		fails         bool
	}{
		{name: "an ordinary user", as: ann, want: `as uid 4300\n.*host's uid 4300\n` + story},
		{name: "root", prepare: closeFUSE, want: `as uid 100000\n.*host's uid 100000\n` + story},
		{name: "root_squash", as: ann, flags: []string{"-nfs", ganesha.Source(lab.RootSquash), "-options", "vers=4.1,noatime"}, want: story},
		{name: "a wrong path", as: ann, flags: []string{"-nfs", ganesha.Source("/nowhere")}, want: "demo: CreateVolume: .*/nowhere", fails: true},
		{name: "no range", as: ann, prepare: `echo bob:100000:65536 >etc/subuid`, want: "sudo usermod --add-subuids 165536-231071 ann", fails: true},
		{name: "no newuidmap", as: append(ann, "env", "PATH=/nowhere"), want: "sudo apt-get install uidmap", fails: true},
		{name: "a closed device", as: ann, prepare: closeFUSE, want: "sudo chmod 666 /dev/fuse", fails: true},
		{name: "no device", as: ann, prepare: `mount -t tmpfs tmpfs /dev`, want: "sudo modprobe fuse", fails: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir := lab.TempDir(t)
			lab.Run(t, "mkdir", "-m", "777", dir+"/etc", dir+"/tmp")
			args := append([]string{"--mount", "bash", "-ec", demoScript, "bash", dir, c.prepare}, c.as...)
			out, err := exec.Command("unshare", append(append(args, demo, "-fusenfs", lab.Binary(t)), c.flags...)...).CombinedOutput()
			if (err != nil) != c.fails || !regexp.MustCompile(c.want).Match(out) || !c.fails && strings.Contains(string(out), "ERROR") {
				t.Errorf("the demo ended with %v, and should match %q:\n%s", err, c.want, out)
			}
			for _, directory := range []string{dir + "/tmp", ganesha.Path(lab.RootSquash)} {
				if left, err := os.ReadDir(directory); err != nil || len(left) > 0 {
					t.Errorf("the demo left %v in %s (%v)", left, directory, err)
				}
			}
		})
	}
}
