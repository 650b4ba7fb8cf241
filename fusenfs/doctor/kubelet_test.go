package doctor_test

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// TestKubeletDir is not parallel, because the other tests would see its kubelet.
func TestKubeletDir(t *testing.T) {
	fusenfs := func(args ...string) (string, error) {
		out, err := exec.Command(lab.Binary(t), args...).CombinedOutput()
		return string(out), err
	}
	out, err := fusenfs("check-kubelet-dir", "/absent")
	expect(t, out, err, "could not check kubeletDir")

	dir, link := filepath.Join(lab.TempDir(t), "my kubelet"), filepath.Join(lab.TempDir(t), "link")
	lab.Check(t, os.MkdirAll(dir+"/pod-resources", 0o755))
	lab.Check(t, os.Symlink(dir, link))
	kubelet, err := net.Listen("unix", dir+"/pod-resources/1234567")
	lab.Check(t, err)
	defer kubelet.Close()
	lab.Check(t, os.Rename(dir+"/pod-resources/1234567", dir+"/pod-resources/kubelet.sock"))

	right := regexp.QuoteMeta(dir)
	out, err = fusenfs("doctor")
	expect(t, out, err, `^ok +kubelet +the kubelet uses `+right+`$`, `propagation +`+right)
	out, err = fusenfs("check-kubelet-dir", dir+"/")
	expect(t, out, err, "the kubelet uses this directory")
	for _, wrong := range []string{"/absent", filepath.Dir(dir), link} {
		out, err = fusenfs("doctor", "--kubelet-dir", wrong)
		expect(t, out, err, `^FAULT +kubelet`, `fix: .*--set kubeletDir=`+right+`$`)
		for _, command := range []string{"check-kubelet-dir", "share-kubelet-dir"} {
			if out, err = fusenfs(command, wrong); err == nil {
				t.Errorf("%s accepted %s", command, wrong)
			}
			expect(t, out, nil, `--set kubeletDir=`+right+`$`)
		}
	}
}
