package options

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestFromParameter(t *testing.T) {
	for _, c := range []struct{ key, value, want string }{
		{" ServerUID ", " 1000\n", "ServerUID=1000"},
		{"nolock", "True", "nolock"},
		{"nolock", "", "nolock"},
		{"nolock", "false", ""},
		{"nativeSetID", "false", "nativeSetID=false"},
	} {
		if got, known, err := FromParameter(c.key, c.value); got != c.want || !known || err != nil {
			t.Errorf("%q: %q gives %q, %t, %v; want %q", c.key, c.value, got, known, err, c.want)
		}
	}
	if _, known, _ := FromParameter("subDir", "a"); known {
		t.Error("subDir was taken for a mount option")
	}
}

func TestParameterCannotAddOptions(t *testing.T) {
	for _, value := range []string{"4.1,nativeSetID", `4.1",nativeSetID,comment="`, "4.1\nnativeSetID"} {
		option, _, err := FromParameter("vers", value)
		if err == nil {
			_, err = Parse(option)
		}
		if err == nil {
			t.Errorf("vers: %q was accepted", value)
		}
	}
}

// Volume ids hold this text, so it must never change.
func TestConnectionOptions(t *testing.T) {
	const all = `vers=3,port=1,mountport=2,proto=tcp6,noresvport,xprtsec=mtls,tlsCA="/a,b",tlsCert=/c,tlsKey=/d,tlsServerName=nas,` +
		"ownership=native,serverUID=3,serverGID=4,uidMap=0:5:6,gidMap=0:7:8+8:20:1,nativeSetID"
	for list, want := range map[string]string{"ro,soft,ownership=emulated,tcp": "", all + ",noatime,nconnect=2": all} {
		if got := mustParse(t, list).ConnectionOptions(); got != want {
			t.Errorf("%s gives %q, want %q", list, got, want)
		}
	}
}

func TestLoadCertificates(t *testing.T) {
	file := filepath.Join(t.TempDir(), "pem")
	if err := os.WriteFile(file, []byte("file"), 0o600); err != nil {
		t.Fatal(err)
	}
	secret := map[string]string{"tls.crt": "cert", "tls.key": "key"}
	for _, c := range []struct {
		list   string
		secret map[string]string
		want   string
	}{
		{"", secret, "[||]"},
		{"xprtsec=tls,tlsCA=" + file, secret, "[file||]"},
		{"xprtsec=mtls,tlsCA=" + file + ",tlsCert=" + file, secret, "[file|cert|key]"},
		{"xprtsec=mtls,tlsCert=" + file, nil, "needs a client certificate"},
		{"xprtsec=tls,tlsCA=" + file + "x", nil, "tlsCA: open"},
		{"xprtsec=tls,tlsCA=/dev/zero", nil, "larger than 1 MiB"},
	} {
		m := mustParse(t, c.list)
		err := m.LoadCertificates(c.secret)
		got := "[" + string(m.Certificates.CA) + "|" + string(m.Certificates.Cert) + "|" + string(m.Certificates.Key) + "]"
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", c.list, got, c.want)
		}
	}
}
