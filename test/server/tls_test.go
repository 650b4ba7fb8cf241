package server_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// identity is a certificate and its key, also in files that every user can read.
type identity struct {
	certificate       *x509.Certificate
	key               ed25519.PrivateKey
	certFile, keyFile string
}

// issue makes a certificate for the name "nfs.test", or a CA if there is no issuer.
func issue(t *testing.T, issuer *identity, usage ...x509.ExtKeyUsage) *identity {
	public, key, err := ed25519.GenerateKey(nil)
	lab.Check(t, err)
	dir := lab.TempDir(t)
	id := &identity{key: key, certFile: filepath.Join(dir, "tls.crt"), keyFile: filepath.Join(dir, "tls.key"), certificate: &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, DNSNames: []string{"nfs.test"}, ExtKeyUsage: usage, PublicKey: public,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: issuer == nil, BasicConstraintsValid: true,
	}}
	if issuer == nil {
		issuer = id
	}
	certificate, err := x509.CreateCertificate(rand.Reader, id.certificate, issuer.certificate, public, issuer.key)
	lab.Check(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	lab.Check(t, err)
	lab.Check(t, os.WriteFile(id.certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), 0o644))
	lab.Check(t, os.WriteFile(id.keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o644))
	return id
}

func (id *identity) serving() []string {
	return []string{"--tls-cert", id.certFile, "--tls-key", id.keyFile}
}

func (id *identity) trusted() string { return "tlsServerName=nfs.test,tlsCA=" + id.certFile }

func (id *identity) presented() string {
	return ",xprtsec=mtls,tlsCert=" + id.certFile + ",tlsKey=" + id.keyFile
}

func expectRefusal(t *testing.T, ns *lab.Namespace, b *lab.Builtin, options, why string) {
	t.Helper()
	if _, err := ns.TryMount(t, b.Source("/"), options); err == nil || !strings.Contains(err.Error(), why) {
		t.Errorf("-o %s: got %v, want a refusal with %q", options, err, why)
	}
}

func TestMutualTLSAdmitsOnlyItsCA(t *testing.T) {
	t.Parallel()
	ca, otherCA := issue(t, nil), issue(t, nil)
	server := issue(t, ca, x509.ExtKeyUsageServerAuth)
	client, stranger := issue(t, ca, x509.ExtKeyUsageClientAuth), issue(t, otherCA, x509.ExtKeyUsageClientAuth)
	clientCA := filepath.Join(lab.TempDir(t), "ca.crt")
	lab.Run(t, "cp", ca.certFile, clientCA)
	b := lab.StartBuiltin(t, lab.BuiltinConfig{Flags: append(server.serving(), "--tls-client-ca", clientCA)})
	ns := lab.NewNamespace(t)

	m := ns.Mount(t, b.Source("/"), ca.trusted()+client.presented())
	sum := m.Sh(t, "head -c 5000000 /dev/urandom | tee data | md5sum")
	b.Restart()
	m.Expect(t, "cp data copy; md5sum <copy", sum)

	expectRefusal(t, ns, b, "vers=4.1", "xprtsec")
	expectRefusal(t, ns, b, ca.trusted()+",xprtsec=tls", "certificate required")
	expectRefusal(t, ns, b, ca.trusted()+stranger.presented(), "unknown certificate authority")
	expectRefusal(t, ns, b, ca.trusted()+server.presented(), "bad certificate")
	expectRefusal(t, ns, b, otherCA.trusted()+client.presented(), "unknown authority")

	lab.Run(t, "cp", otherCA.certFile, clientCA)
	ns.Mount(t, b.Source("/"), ca.trusted()+stranger.presented()).Expect(t, "md5sum <data", sum)
	expectRefusal(t, ns, b, ca.trusted()+client.presented(), "unknown certificate authority")

	renewed := issue(t, otherCA, x509.ExtKeyUsageServerAuth)
	lab.Run(t, "cp", renewed.certFile, renewed.keyFile, filepath.Dir(server.certFile))
	ns.Mount(t, b.Source("/"), otherCA.trusted()+stranger.presented()).Expect(t, "md5sum <data", sum)
}

func TestNeitherSideFallsBackToPlainText(t *testing.T) {
	t.Parallel()
	ca, ns := issue(t, nil), lab.NewNamespace(t)
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	expectRefusal(t, ns, b, ca.trusted()+",xprtsec=tls", "does not offer RPC over TLS")

	b.Config.Flags = issue(t, ca, x509.ExtKeyUsageServerAuth).serving()
	b.Restart()
	expectRefusal(t, ns, b, "", "xprtsec")
	ns.Mount(t, b.Source("/"), ca.trusted()+",xprtsec=tls").Expect(t, "echo text >f; cat f", "text")
}
