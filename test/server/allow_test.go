package server_test

import (
	"testing"

	"fusenfs.io/csi/test/lab"
)

// The address exists only in the tests' private network namespace, where it is also the client's.
func TestAnotherAddressAdmitsOnlyTheAllowedNetworks(t *testing.T) {
	t.Parallel()
	b, ns := lab.StartBuiltin(t, lab.BuiltinConfig{}), lab.NewNamespace(t)
	b.Host = "10.254.0.1"
	lab.Run(t, "ip", "address", "add", b.Host+"/32", "dev", "lo")
	defer lab.Run(t, "ip", "address", "delete", b.Host+"/32", "dev", "lo")

	b.Config.Flags = []string{"--allow", "10.253.0.0/16"}
	b.Restart()
	expectRefusal(t, ns, b, "vers=4.1", b.Host)
	b.Daemon.AwaitLog("its address is not in --allow")

	b.Config.Flags = []string{"--allow", "10.253.0.0/16, 10.254.0.0/24"}
	b.Restart()
	m := ns.Mount(t, b.Source("/"), "")
	m.Expect(t, "echo text >f; cat f", "text")
	m.Unmount()
}
