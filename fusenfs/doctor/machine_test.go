package doctor

import (
	"net"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
)

// A test cannot turn a security module on, so these give the files that a kernel with one shows.
func TestSecurityModules(t *testing.T) {
	const (
		appArmor   = "sys/module/apparmor/parameters/enabled"
		restricted = "proc/sys/kernel/apparmor_restrict_unprivileged_userns"
		selinux    = "sys/fs/selinux/enforce"
		label      = "proc/self/attr/current"
	)
	for want, files := range map[string]map[string]string{
		"rule 'userns,'":           {appArmor: "Y\n", restricted: "1\n", label: "unprivileged_userns (enforce)\n"},
		"profile docker-default c": {appArmor: "Y\n", label: "docker-default (enforce)\n"},
		"spc_t":                    {selinux: "1", label: "system_u:system_r:container_t:s0:c1,c2\x00"},
		"seccomp":                  {appArmor: "Y\n", restricted: "1\n", label: "rootlesskit (unconfined)\n"},
	} {
		root := fstest.MapFS{}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := (machine{root}).mountFailure(syscall.EACCES, true); got.Verdict != Fault || !strings.Contains(got.String(), want) {
			t.Errorf("got %v, want %q", got, want)
		}
	}
}

func TestMTUs(t *testing.T) {
	for want, interfaces := range map[string][]net.Interface{
		"65520 on tap0":      {{Name: "tap0", MTU: 65520}, {Name: "cni0", MTU: 1500}},
		"--mtu=65520":        {{Name: "tap0", MTU: 1500}},
		"MTU to 1400 or les": {{Name: "tap0", MTU: 1400}, {Name: "cni0", MTU: 1500}},
		"no default route":   nil,
	} {
		if got := compareMTUs("tap0", interfaces); !strings.Contains(got.String(), want) {
			t.Errorf("got %v, want %q", got, want)
		}
	}
}
