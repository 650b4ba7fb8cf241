package faults_test

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestSoftTimeoutLeavesInnerMounts(t *testing.T) {
	t.Parallel()
	proxy := lab.StartProxy(t, lab.StartBuiltin(t, lab.BuiltinConfig{}).Endpoint)
	ns := lab.NewNamespace(t)
	m := ns.Mount(t, proxy.Source("/"), "vers=4.2,soft,timeo=30,retrans=0,lookupcache=none,actimeo=60")
	m.Sh(t, "mkdir dir; touch file; mount -t tmpfs inner dir; touch dir/inner; mount --bind dir/inner file")
	proxy.BlackHole()
	_, _ = m.Try("stat dir file") // it may fail
	if _, err := m.Try("stat missing"); err == nil {
		t.Error("a name that was never there is found")
	}
	proxy.Heal()
	for _, inner := range []string{"dir", "file"} {
		if !ns.Mounted(m.Path(inner)) {
			t.Errorf("the mount on %s was detached", inner)
		}
	}
	ns.Sh(t, `umount --lazy "$1" "$2" || true`, m.Path("file"), m.Path("dir"))
}

// Linux 6.1 detaches whatever is mounted on a name whose lookup fails.
func TestSoftTimeoutOnOldestKernel(t *testing.T) {
	t.Parallel()
	lab.StartGuest(t).RunTests(t, `^TestSoftTimeoutLeavesInnerMounts$`)
}
