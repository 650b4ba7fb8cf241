package builtin

import (
	"crypto/tls"
	"crypto/x509"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"fusenfs.io/csi/test/lab"
)

func TestCertificatesAreMadeOnceAndTogether(t *testing.T) {
	for name, existing := range map[string]string{
		"neither Secret":    `{}`,
		"only the server's": `{secrets/fusenfs-server-tls: {data: {tls.crt: b2xk}}}`,
		"only the clients'": `{secrets/fusenfs-client-tls: {data: {tls.crt: b2xk}}}`,
	} {
		t.Run(name, func(t *testing.T) {
			c, api := newCluster(t, existing)
			lab.Check(t, c.EnsureCertificates(t.Context()))
			var server, client corev1.Secret
			for name, secret := range map[string]*corev1.Secret{serverSecret: &server, clientSecret: &client} {
				_, err := c.get(t.Context(), secrets, name, secret)
				lab.Check(t, err)
			}
			lab.Check(t, verify(server, client, x509.VerifyOptions{DNSName: "fusenfs-server.storage.svc"}))
			lab.Check(t, verify(client, server, x509.VerifyOptions{KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}))

			both := func() string { return api.text("secrets/"+serverSecret) + api.text("secrets/"+clientSecret) }
			before := both()
			lab.Check(t, c.EnsureCertificates(t.Context()))
			if both() != before {
				t.Error("a second run changed the Secrets")
			}
		})
	}
}

func verify(shown, peer corev1.Secret, options x509.VerifyOptions) error {
	pair, err := tls.X509KeyPair(shown.Data["tls.crt"], shown.Data["tls.key"])
	if err == nil {
		options.Roots = x509.NewCertPool()
		options.Roots.AppendCertsFromPEM(peer.Data["ca.crt"])
		_, err = pair.Leaf.Verify(options)
	}
	return err
}

func TestExistingCertificatesAreMarkedAndNotChanged(t *testing.T) {
	c, api := newCluster(t, `{secrets/fusenfs-server-tls: {data: {tls.crt: b2xk}}, secrets/fusenfs-client-tls: {data: {tls.crt: b2xk}}}`)
	lab.Check(t, c.EnsureCertificates(t.Context()))
	for _, name := range []string{serverSecret, clientSecret} {
		for _, want := range []string{`"data":{"tls.crt":"b2xk"}`, `"helm.sh/resource-policy":"keep"`, "Prune=false"} {
			api.expect(t, "secrets/"+name, want)
		}
	}
}
