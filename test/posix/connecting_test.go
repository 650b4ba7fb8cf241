package posix_test

import (
	"os"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func expectWorkingMount(t *testing.T, g *lab.Ganesha, source, options string) {
	t.Helper()
	m := lab.NewNamespace(t).Mount(t, source, options)
	m.Sh(t, `printf %s "$1" >file`, source+options)
	m.Unmount()
	stored, err := os.ReadFile(g.Path(lab.RootSquash, "file"))
	lab.Check(t, err)
	lab.ExpectData(t, "the file on the server", stored, []byte(source+options))
}

func TestPastedOptions(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	for _, options := range []string{
		"vers=4.1,noatime",
		"nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport",
		"nfsvers=3,rsize=1048576,wsize=1048576,tcp,hard,nolock",
		"nfsvers=4,vers=4,proto=tcp,tcp",
		" NFSVers = 4.1 , Hard,, _netdev,nconnect=4,",
	} {
		t.Run(options, func(t *testing.T) { expectWorkingMount(t, g, g.Source(lab.RootSquash), options) })
	}
}

func TestAddressesAndNegotiation(t *testing.T) {
	t.Parallel()
	for _, only := range []string{"3", "4"} {
		t.Run("only-v"+only, func(t *testing.T) {
			g := lab.StartGanesha(t, lab.GaneshaConfig{Protocols: only})
			service := lab.Endpoint{Host: "nfs" + only + ".storage.svc.cluster.local"}
			lab.SetHostName(t, service.Host, g.Host)
			for _, server := range []lab.Endpoint{g.Endpoint, g.IPv6, service} {
				expectWorkingMount(t, g, server.Source(lab.RootSquash+"/"), "")
			}
		})
	}
}

func TestMountErrorsNameTheCause(t *testing.T) {
	t.Parallel()
	g, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	for _, c := range []struct{ path, options, want string }{
		{lab.Secure, "vers=3", "insecure"},
		{lab.Secure, "vers=4.1", "insecure"},
		{"/srv/wrong", "vers=3", lab.AllSquash},
		{"/srv/wrong", "vers=4.1", lab.AllSquash},
		{lab.AllSquash, "sec=krb5", "krb5"},
	} {
		if _, err := ns.TryMount(t, g.Source(c.path), c.options); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("mounting %s with %s: %v; want an error that names %q", c.path, c.options, err, c.want)
		}
	}
}
